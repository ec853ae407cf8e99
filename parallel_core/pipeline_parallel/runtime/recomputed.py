"""Finds the layers of a pipeline that recompute, so that their waiting weight gradients do not undo the saving."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import nn

from parallel_core.comm.group import Group
from parallel_core.comm.values import gather_values
from parallel_core.pipeline_parallel.schedules.memory import ROOM, Footprint

# The share of its activation that a Llama layer keeps. Ranks go by these and by counts of layers, never by bytes:
# a waiting gradient may gather over tp, so ranks with uneven shards must still agree on when it runs.
_KEPT = {"none": 1.0, "selective": 2 / 3, "full": 1 / 16}


class Deferral(NamedTuple):
    """What a step defers.

    Attributes:
        footprint: What that holds, the same on all ranks.
        at_once: The `id` of each of this rank's weights whose gradient is taken with the input's.
    """

    footprint: Footprint
    at_once: frozenset[int] = frozenset()

    @classmethod
    def plain(cls, stages: int) -> Deferral:
        return cls(Footprint.of(stages, 1, 1))


def plan_deferral(
    stages: Mapping[int, nn.Module], placement: Sequence[int], group: Group, microbatches: int, *, limit: bool
) -> Deferral:
    """Collective. With `limit`, a stage defers only as many fully recomputed layers as there is room for."""
    layers = {stage: list(_layers(module)) for stage, module in sorted(stages.items())}
    counts = [[sum(mode == wanted for mode, _ in found) for wanted in _KEPT] for found in layers.values()]
    by_rank = [iter(theirs) for theirs in gather_values(counts, group)]
    by_stage = [dict(zip(_KEPT, next(by_rank[rank]), strict=True)) for rank in placement]
    footprint, room = deferral_of(by_stage, group.size, microbatches, limit=limit)
    # A stage's first layers defer: backward reaches them last, when the others' memory has been freed.
    at_once = frozenset(
        id(weight)
        for found in layers.values()
        for layer in [layer for mode, layer in found if mode == "full"][room:]
        for weight in layer.parameters()
    )
    return Deferral(footprint, at_once)


def deferral_of(
    by_stage: Sequence[Mapping[str, int]], ranks: int, microbatches: int, *, limit: bool
) -> tuple[Footprint, int]:
    """From each stage's layers by mode: the footprint, and how many fully recomputed layers a stage defers."""
    total = sum(sum(modes.values()) for modes in by_stage)
    if total == sum(modes.get("none", 0) for modes in by_stage):
        return Footprint.of(len(by_stage), 1, 1), total
    in_flight = total * min(1, microbatches / ranks)
    room = max(1, int((ROOM - _KEPT["full"]) * in_flight)) if limit else total
    unit = total / len(by_stage)
    kept = [sum(_KEPT[mode] * count for mode, count in modes.items()) / unit for modes in by_stage]
    waiting = [(sum(modes.values()) - max(0, modes.get("full", 0) - room)) / unit for modes in by_stage]
    return Footprint.of(len(by_stage), kept, waiting), room


def _layers(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that name a mode in `recompute`, as `transformer.Block` does.

    A layer that offloads keeps as little on the device as one that is fully recomputed, and counts as one.
    """
    mode = "full" if getattr(module, "offload", None) is True else getattr(module, "recompute", None)
    if isinstance(mode, str) and mode in _KEPT:
        yield mode, module
        return
    for child in module.children():
        yield from _layers(child)
