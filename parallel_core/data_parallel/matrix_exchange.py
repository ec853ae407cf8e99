"""Brings each logical matrix of the gradient buckets, whole, to one rank of the job, and its result back.

A rank's part of a matrix is a run of elements of its tp or expert box, since buckets are shared out flat. So the
state stays sharded as any optimizer's is, and only the update travels: one all-to-all each way for each round.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parallel_core import _torch
from parallel_core._geometry.regions import Region, Shape, regions_of_span, tiling_fault
from parallel_core.comm.collectives import all_gather, all_to_all
from parallel_core.comm.mesh import Mesh
from parallel_core.data_parallel.buckets import Bucket, BucketView
from parallel_core.data_parallel.copies import gather_over_shards
from parallel_core.data_parallel.matrix_owners import Holder, Matrix, plan_rounds
from parallel_core.data_parallel.muon import takes_muon
from parallel_core.errors import LayoutError


class _Piece(NamedTuple):
    """Some of this rank's gradient, on its way to or from `peer`."""

    peer: int
    grad: Tensor
    view: BucketView
    shape: Shape


class _Part(NamedTuple):
    """A span of a box of the `matrix`-th matrix that this rank owns in a round, on its way from or to `peer`."""

    peer: int
    matrix: int
    box: Region
    span: range


class _Round(NamedTuple):
    """This rank's side of a round. Both ends list what passes between them in the same order."""

    dtype: torch.dtype
    leaving: list[_Piece]
    arriving: list[_Part]
    shapes: list[Shape]
    returning: list[_Part]
    results: list[_Piece]


class MatrixExchange:
    """It moves nothing until `plan`."""

    def __init__(self, mesh: Mesh, buckets: Sequence[Bucket]) -> None:
        self._mesh, self._buckets = mesh, buckets
        self.device = buckets[0].values.device if buckets else mesh.device
        self._rounds: list[_Round] = []
        self._unsharded: list[Bucket] = []

    def plan(self) -> None:
        """Collective. Learn of all the matrices in the job, and of the ranks that hold their parts."""
        buckets = [bucket for bucket in self._buckets if takes_muon(bucket.views[0].placement.held)]
        world, views = self._mesh.world, [view for bucket in buckets for view in bucket.views]
        boxes = {
            (box.name, box.start): (view, box.view(view.grad))
            for view in views
            for box in view.placement.held.sharding.boxes
        }
        self._unsharded = [bucket for bucket in buckets if not bucket.sharded and bucket.group.size > 1]
        for members in plan_rounds(_survey(views, self._mesh), world.size):
            turn = _Round(torch.float64 if members[0][0].double else torch.bfloat16, [], [], [], [], [])
            for matrix, owner in members:
                for holder in matrix.holders:
                    if world.rank in holder.ranks:
                        view, grad = boxes[matrix.name, holder.start]
                        runs = _runs(grad, holder.span(holder.ranks.index(world.rank)))
                        pieces = [_Piece(owner, run, view, matrix.shape) for run in runs]
                        turn.leaving.extend(pieces if holder.source else [])
                        turn.results.extend(pieces)
                    if owner == world.rank:
                        box, index = Region(holder.start, holder.size), len(turn.shapes)
                        parts = [_Part(rank, index, box, span) for rank, span in holder.spans()]
                        turn.arriving.extend(parts if holder.source else [])
                        turn.returning.extend(parts)
                if owner == world.rank:
                    turn.shapes.append(matrix.shape)
            for each in (turn.leaving, turn.arriving, turn.returning, turn.results):
                each.sort(key=lambda item: item.peer)
            self._rounds.append(turn)

    def apply(
        self, function: Callable[[Tensor], Tensor], factor: Callable[[BucketView, Shape], float]
    ) -> None:
        """Collective. Replace each matrix in the buckets' gradients by `factor * function(matrix)`.

        `function` takes and returns a stack of matrices of one shape.
        """
        for turn in self._rounds:
            stacks = [
                torch.empty(len(list(same)), *shape, dtype=turn.dtype, device=self.device)
                for shape, same in itertools.groupby(turn.shapes)
            ]
            leaving, results = (
                [(each.peer, each.grad) for each in some] for some in (turn.leaving, turn.results)
            )
            self._move(leaving, _views(turn.arriving, stacks), turn.dtype)
            for index in range(len(stacks)):
                stacks[index] = function(stacks[index])
            self._move(_views(turn.returning, stacks), results, turn.dtype)
            if results:
                factors = [factor(piece.view, piece.shape) for piece in turn.results]
                _torch.foreach_mul_([grad for _, grad in results], factors)
        for bucket in self._unsharded:
            all_gather(
                bucket.grads[bucket.share.start : bucket.share.stop], bucket.group, out=bucket.grads
            ).wait()

    def _move(
        self, sources: list[tuple[int, Tensor]], targets: list[tuple[int, Tensor]], dtype: torch.dtype
    ) -> None:
        """One all-to-all. Each tensor comes with the rank that it goes to, or comes from."""
        world = self._mesh.world
        send, receive = (_counts(side, world.size) for side in (sources, targets))
        message = torch.empty(sum(send), dtype=dtype, device=self.device)
        _torch.copy_pairs(_slots(message, sources))
        message = all_to_all(message, world, send=send, receive=receive).wait()
        _torch.copy_pairs((tensor, slot) for slot, tensor in _slots(message, targets))


def _survey(views: Sequence[BucketView], mesh: Mesh) -> list[Matrix]:
    """Collective. Data ranks hold the same boxes, so only the ranks that split the model are asked."""
    place = {rank: index for index, rank in enumerate(mesh.world.ranks)}
    reports = []
    for expert, group in ((False, mesh.dp_cp), (True, mesh.expert_dp)):
        rows = [
            row
            for view in views
            if view.placement.held.sharding.expert == expert
            for row in _rows(view, mesh)
        ]
        reports += gather_over_shards([[place[rank] for rank in group.ranks], rows], mesh, expert=expert)
    matrices: dict[tuple[str, int], Matrix] = {}
    for ranks, rows in ((tuple(ranks), rows) for ranks, rows in reports):
        for name, stage, shape, double, start, size, *rest in rows:
            holders = matrices.setdefault((name, stage), Matrix(name, tuple(shape), double, [])).holders
            holder = Holder(ranks, tuple(start), tuple(size), *rest)
            # The other ranks of a dry run answer as this one does.
            if not (mesh.world._simulated and holder in holders):
                holders.append(holder)
    for matrix in () if mesh.world._simulated else matrices.values():
        sources = [Region(each.start, each.size) for each in matrix.holders if each.source]
        if fault := tiling_fault(matrix.shape, sources):
            raise LayoutError(
                f"Muon needs all of {matrix.name}, but over the ranks that train it, {fault}. Freeze a weight on "
                "all ranks or on none, and check its Sharding."
            )
    return list(matrices.values())


def _rows(view: BucketView, mesh: Mesh) -> Iterator[list[Any]]:
    """A line of JSON for each box. Stages may use one name for different tensors, unless those are tied."""
    stage, double = -1 if view.placement.tied else mesh.pp.rank, view.grad.dtype == torch.float64
    counted = {(box.name, box.start) for box in view.placement.counted}
    for box in view.placement.held.sharding.boxes:
        if all(box.size):
            grad = box.view(view.grad)
            where = grad.storage_offset(), grad.stride(0), len(view.bucket.share)
            yield [
                box.name,
                stage,
                box.shape,
                double,
                box.start,
                box.size,
                *where,
                (box.name, box.start) in counted,
            ]


def _runs(box: Tensor, span: range) -> list[Tensor]:
    """Views of the elements `span` of a matrix that may be a strided view itself."""
    if box.is_contiguous():
        return [box.view(-1)[span.start : span.stop]] if span else []
    whole = Region.whole(box.shape)
    return [box[region.within(whole)] for region in regions_of_span(whole.size, span.start, span.stop)]


def _views(parts: Sequence[_Part], stacks: Sequence[Tensor]) -> list[tuple[int, Tensor]]:
    matrices, origin = [matrix for stack in stacks for matrix in stack], Region.whole((0, 0))
    return [
        (part.peer, run)
        for part in parts
        for run in _runs(matrices[part.matrix][part.box.within(origin)], part.span)
    ]


def _counts(side: Sequence[tuple[int, Tensor]], ranks: int) -> list[int]:
    counts: Counter[int] = Counter()
    for peer, tensor in side:
        counts[peer] += tensor.numel()
    return [counts[rank] for rank in range(ranks)]


def _slots(message: Tensor, side: Sequence[tuple[int, Tensor]]) -> list[tuple[Tensor, Tensor]]:
    """Each tensor of a side, after its place in the message."""
    slots = message.split([tensor.numel() for _, tensor in side]) if side else ()
    return [(slot.view(tensor.shape), tensor) for slot, (_, tensor) in zip(slots, side, strict=True)]
