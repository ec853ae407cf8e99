"""State that each rank has for itself."""

from __future__ import annotations

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from parallel_core import _devices as devices


@dataclass(frozen=True)
class PerRank:
    """Marks a value, or an object with `state_dict()`, that may differ between ranks.

    Rank i gets back what rank i saved. On another number of ranks that has no meaning, so it loads there only
    if all the ranks had saved the same.

    Attributes:
        value: A plain value, which `load` returns unwrapped, or an object, which is loaded in place.
    """

    value: Any


class RandomState(PerRank):
    """The global generators of Python, NumPy, torch's CPU and the current GPU, as an entry of a state.

    Each rank keeps its own. Where they can't be restored, on another number of ranks, `load` warns and leaves
    them as they are. The streams of `pc.Dropout` do not need this: they are saved with their module.
    """

    def __init__(self) -> None:
        super().__init__(_GlobalGenerators())


class _GlobalGenerators:
    def state_dict(self) -> dict[str, Any]:
        host = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
        return {**host, "torch": torch.get_rng_state(), "gpu": devices.gpu_generator_state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        devices.restore_gpu_generator(state["gpu"])
