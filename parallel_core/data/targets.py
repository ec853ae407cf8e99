"""Tells when samples say what to predict as another library's do, so that a count of `targets` would be wrong."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parallel_core._devices import host_list
from parallel_core.data.collation import as_numbers
from parallel_core.data.objective import IGNORED

LOSS_MASKS = ("loss_mask", "completion_mask", "assistant_masks")  # Megatron's, and TRL's.
_LABELS = ("labels", "shift_labels")


class Targets(NamedTuple):
    """A count of targets, and whether it is in doubt: `foreign` is not 0 if the samples define others."""

    total: int
    foreign: int


def has_token_labels(sample: Mapping[str, Any]) -> bool:
    """Whether labels stand in for the targets. Those of a classifier are one integer, or floats."""
    found = (_numbers(sample, key) for key in _LABELS if "targets" not in sample)
    return any(x is not None and x.numel() > 1 and not x.is_floating_point() for x in found)


def masks_targets(samples: Mapping[str, Any]) -> bool:
    """Whether a loss mask hides a target that is not -100, in a sample or in a microbatch, which may be trimmed."""
    for key in LOSS_MASKS:
        if (mask := _numbers(samples, key)) is None or (targets := _numbers(samples, "targets")) is None:
            continue
        mask = mask[..., : targets.shape[-1]] if mask.ndim and targets.ndim else mask
        if mask.shape == targets.shape and host_list(((mask.cpu() == 0) & (targets.cpu() != IGNORED)).any()):
            return True
    return False


def _numbers(sample: Mapping[str, Any], key: str) -> Tensor | None:
    if (value := sample.get(key)) is None or isinstance(value, Tensor):
        return value
    array = as_numbers(key, value)
    return None if array is None else torch.from_numpy(array.copy())
