"""Finds out which other ranks hold the same boxes as this one, and makes those copies equal."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from parallel_core._weights.boxes import Box
from parallel_core._weights.logical import ShardedTensorInfo, held_tensors, spread_groups
from parallel_core.comm.collectives import broadcast
from parallel_core.comm.group import Group
from parallel_core.comm.mesh import Mesh
from parallel_core.comm.pending import dtype_named
from parallel_core.comm.values import agreeing, fail_together, gather_values
from parallel_core.errors import LayoutError

_Key = tuple[str, tuple[int, ...], tuple[int, ...]]


@dataclass(eq=False)
class Placement:
    """One tensor, and its copies beyond its data ranks.

    The order of a sum over ranks, and the rounding of a vectorised step, depend on where an element lies in
    its bucket. So copies stay bit-identical only if they lie at the same place in buckets of the same size.

    Attributes:
        data_group: The ranks over which its gradient is summed.
        counted: The boxes that no earlier tp, ep or pp rank holds.
        extent: Its room in a bucket, which is the same on all ranks that hold copies.
        lead: The padding in front of it in that room, which lines the copies up.
        sharers: Who holds copies. Only tensors that agree on this share a bucket.
        tied: Another pipeline rank holds it too.
    """

    held: ShardedTensorInfo
    data_group: Group
    counted: list[Box]
    extent: int
    lead: int = 0
    sharers: list[object] = field(default_factory=list)
    tied: bool = False


class _Holder(NamedTuple):
    rank: int
    offset: int
    numel: int
    dtype: str


def flat_offset(box: Box, shape: torch.Size) -> int:
    """Where a box begins in a flattened local tensor of `shape`."""
    return sum(at * math.prod(shape[dim + 1 :]) for dim, at in enumerate(box.local_start))


def _key(box: Box) -> _Key:
    return box.name, box.start, box.size


class LayoutSurvey:
    """Collective. The placement of every parameter and persistent buffer of a model."""

    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        self.mesh = mesh
        with fail_together(mesh.world):
            self.placements = [_place(held, mesh) for held in held_tensors(model) if held.persistent]
            stages = spread_groups(model)
            for group in stages:
                if group.ranks != mesh.pp.ranks:
                    raise LayoutError(
                        f"The model's layers are spread over ranks {list(group.ranks)}, which is not the pp "
                        f"axis of {mesh}. Pass the mesh that the model was built on."
                    )
        self._dense = [each for each in self.placements if not each.held.sharding.expert]
        self._experts = [each for each in self.placements if each.held.sharding.expert]
        self._copied: list[tuple[Group, list[Placement], dict[_Key, list[_Holder]]]] = []
        self._survey(mesh.tp, self._dense)
        self._survey(mesh.expert_tp, self._experts)
        self._survey(mesh.ep, self._experts)
        if stages:  # Otherwise each pp rank has a module of its own, and equal names mean nothing.
            self._survey(mesh.pp, self.placements, ties=True)

    def _survey(self, group: Group, placements: list[Placement], *, ties: bool = False) -> None:
        if group.size == 1:
            return
        rows = [
            [*_key(box), flat_offset(box, tensor.shape), tensor.numel(), str(tensor.dtype)]
            for each in placements
            for tensor in [each.held.tensor]
            for box in each.held.declared.boxes
            if all(box.size)
        ]
        holders: dict[_Key, list[_Holder]] = {}
        for rank, theirs in enumerate(gather_values(rows, group)):
            for name, start, size, *where in theirs:
                holders.setdefault((name, tuple(start), tuple(size)), []).append(_Holder(rank, *where))
        copied = {key: ranks for key, ranks in holders.items() if len(ranks) > 1}
        self._copied.append((group, placements, copied))
        for each in placements:
            later = [box for box in each.counted if _key(box) in copied]
            later = [box for box in later if copied[_key(box)][0].rank != group.rank]
            each.counted = [box for box in each.counted if box not in later]
            first = next((box for box in each.held.declared.boxes if _key(box) in copied), None)
            if first is None:
                continue
            ranks = copied[_key(first)]
            if ties:
                # Stages list their tied weights in orders of their own, so each gets its own bucket.
                each.tied = True
                each.sharers.append(first.name)
                continue
            each.sharers.append((group.name, *[holder.rank for holder in ranks]))
            furthest = max(holder.offset for holder in ranks)
            each.lead = furthest - flat_offset(first, each.held.tensor.shape)
            each.extent = max(furthest - holder.offset + holder.numel for holder in ranks)

    def compare_data_ranks(self, trained: set[torch.Tensor]) -> None:
        """Collective. Raise on every rank unless data ranks hold, and train, the same tensors."""
        mesh, advice = self.mesh, "They must hold the same model."
        for group, placements in ((mesh.dp_cp, self._dense), (mesh.expert_dp, self._experts)):
            lines = [
                f"{held.name} ({'trained' if held.tensor in trained else 'not trained'}, {held.tensor.dtype}, "
                f"shape {tuple(held.tensor.shape)})"
                for held in (each.held for each in placements)
            ]
            with (
                fail_together(mesh.world),
                agreeing(group, who="Data ranks", advice=advice, error=LayoutError) as facts,
            ):
                facts |= {f"tensor {index}": line for index, line in enumerate([*lines, "nothing"])}

    def equalize(self, device: torch.device) -> None:
        """Collective. Overwrite every copy with the one on the first rank that holds it."""
        for each in self.placements:
            if each.data_group.size > 1 and each.held.local.numel():
                values = each.held.local
                values.copy_(broadcast(values.contiguous(), each.data_group).wait())
        for group, placements, copied in self._copied:
            mine = {_key(b): b.view(each.held.local) for each in placements for b in each.held.declared.boxes}
            for key, (source, *_) in copied.items():
                values = torch.empty(key[2], dtype=dtype_named(source.dtype), device=device)
                if source.rank == group.rank:
                    values.copy_(mine[key])
                values = broadcast(values, group, source=source.rank).wait()
                if key in mine:
                    mine[key].copy_(values)


def data_group_of(held: ShardedTensorInfo, mesh: Mesh) -> Group:
    return mesh.expert_dp if held.declared.expert else mesh.dp_cp


def gather_over_shards(value: Any, mesh: Mesh, *, expert: bool) -> list[Any]:
    """Collective. The values of the ranks that hold one copy of the experts, or of the other weights, between them."""
    values = [value]
    for group in (mesh.expert_tp, mesh.ep, mesh.pp) if expert else (mesh.tp, mesh.pp):
        values = [each for theirs in gather_values(values, group) for each in theirs]
    return values


def _place(held: ShardedTensorInfo, mesh: Mesh) -> Placement:
    record = held.declared
    axes = (mesh.ep, mesh.expert_tp, mesh.pp) if record.expert else (mesh.tp, mesh.pp)
    data_group = data_group_of(held, mesh)
    allowed = set(mesh.world.ranks) - set(data_group.ranks[: data_group.rank])
    allowed -= set(data_group.ranks[data_group.rank + 1 :])
    for group in record.split_over:
        if group.size > math.prod(axis.size for axis in axes) or not allowed.issuperset(group.ranks):
            raise LayoutError(
                f"{held.name} is split over ranks {list(group.ranks)}, but {mesh} does not split weights "
                "that way. Pass the mesh whose groups the model was built with."
            )
    return Placement(held, data_group, list(record.boxes), held.tensor.numel())
