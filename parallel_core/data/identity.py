"""Tells whether a source is the one that a state was saved with, from a few reads and with no path."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from xxhash import xxh3_64

from parallel_core.data.draws import global_generators_kept, seed_draws
from parallel_core.data.objective import Objective

Identity = dict[str, Any]
_PROBES, _PROBES_IN_MEMORY = 8, 256


def identities(sources: Sequence[Any], *, in_worker: bool) -> list[Identity]:
    """Each source's sizes and a `digest` of some of its content, which is `None` if two reads differ.

    Args:
        sources: Datasets that are no blends.
        in_worker: Read a user's dataset in another process. One that opens a file at its first read would
            otherwise hand the same open file to all the workers that are forked later.
    """
    elsewhere = in_worker and not all(isinstance(source, Objective | list | tuple) for source in sources)
    with global_generators_kept():
        if not elsewhere:
            return [_identity(source) for source in sources]
        return list(
            DataLoader(_Identities(sources), batch_size=None, num_workers=1, generator=torch.Generator())
        )


def same_sizes(one: Identity, other: Identity) -> bool:
    return one | {"digest": None} == other | {"digest": None}


def may_be_same(one: Identity, other: Identity) -> bool:
    digests = one["digest"], other["digest"]
    return (digests[0] == digests[1] or None in digests) and same_sizes(one, other)


class _Identities(Dataset[Identity]):
    def __init__(self, sources: Sequence[Any]) -> None:
        self.sources = sources

    def __len__(self) -> int:
        return len(self.sources)

    def __getitem__(self, index: int) -> Identity:
        return _identity(self.sources[index])


def _identity(source: Any) -> Identity:
    if isinstance(source, Objective):
        return source._identity()
    if isinstance(source, list | tuple):
        stored = partial((list if isinstance(source, list) else tuple).__getitem__, source)
        digest = _digest(stored, len(source), _PROBES_IN_MEMORY)
    else:
        first, second = (_digest(partial(_seeded_read, source), len(source), _PROBES) for _ in range(2))
        digest = first if first == second else None
    return {"samples": len(source), "digest": digest}


def _seeded_read(source: Any, index: int) -> Any:
    seed_draws(source, 0, index)
    return source[index]


def _digest(read: Callable[[int], Any], length: int, probes: int) -> str | None:
    digest = xxh3_64()
    try:
        for index in sorted({probe * (length - 1) // (probes - 1) for probe in range(probes)}):
            item = read(index)
            for sample in item if isinstance(item, list | tuple) else [item]:
                # A resumed run may well add a key, or mask other targets.
                for key in ["input_ids"] if "input_ids" in sample else sorted(sample):
                    if (array := np.asarray(sample[key])).dtype.kind in "biuf":
                        digest.update(array.astype(np.float64).tobytes() + b",")
    except Exception:
        return None  # The step that needs the bad sample raises, on all ranks together.
    return digest.hexdigest()
