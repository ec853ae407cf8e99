"""Remembers which boxes of a module count towards its norm, so that the ranks compare their records only once."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import nn

from parallel_core._weights.boxes import Box
from parallel_core._weights.logical import ShardedTensorInfo, held_tensors, spread_groups
from parallel_core.comm.mesh import Mesh
from parallel_core.comm.values import fail_together, vote
from parallel_core.data_parallel.copies import LayoutSurvey
from parallel_core.data_parallel.validation import check_stages

T = TypeVar("T")


class _Survey(NamedTuple):
    """It refers to no tensor. `serial` is the same on all ranks that took part, and rises with each survey."""

    serial: int
    records: list[object]
    counted: list[list[Box]]


_surveys: WeakKeyDictionary[Mesh, WeakKeyDictionary[nn.Module, _Survey]] = WeakKeyDictionary()
_serials: WeakKeyDictionary[Mesh, int] = WeakKeyDictionary()


def _records(module: nn.Module, held: list[ShardedTensorInfo]) -> list[object]:
    """All of this rank's that a survey reads."""
    declared = (each.declared for each in held)
    return [spread_groups(module), *((each.boxes, each.split_over, each.expert) for each in declared)]


def map_counted(module: nn.Module, mesh: Mesh, read: Callable[[ShardedTensorInfo, list[Box]], T]) -> list[T]:
    """Collective. `read(tensor, boxes)` for each persistent tensor, with its boxes that no earlier rank holds.

    The module may have changed on one rank alone, as when a pipeline stage gets an adapter. So the hosts still
    agree, in one all-reduce of two numbers, that the last survey holds. If `read` raises, all ranks raise.
    """
    surveys = _surveys.setdefault(mesh, WeakKeyDictionary())
    last, serial, results = surveys.get(module), 0, []
    if last is not None:
        try:
            held = [each for each in held_tensors(module) if each.persistent]
            if _records(module, held) == last.records:
                results, serial = list(map(read, held, last.counted)), last.serial
        except Exception:  # The new survey meets it again, and tells the other ranks.
            serial = 0
    if vote([serial, -serial], mesh.world, torch.int64).wait() == [serial, -serial] and serial:
        return results

    _serials[mesh] = serial = _serials.get(mesh, 0) + 1
    placements = LayoutSurvey(module, mesh).placements
    check_stages(module, mesh)
    held, counted = [each.held for each in placements], [each.counted for each in placements]
    surveys[module] = _Survey(serial, _records(module, held), counted)
    with fail_together(mesh.world):
        return list(map(read, held, counted))
