"""Sums the gradients of boxes of which each of several ranks computes only a part."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from parallel_core._autograd.weight_grads import WeightGradSink, accumulate
from parallel_core._weights.boxes import Box, partial_boxes
from parallel_core.comm.collectives import all_reduce
from parallel_core.comm.group import Group
from parallel_kernels.dispatch import apply


class Record(Protocol):
    """A `Sharding`."""

    @property
    def boxes(self) -> tuple[Box, ...]: ...


def sum_partial_boxes(parts: Sequence[tuple[Box, Tensor]]) -> None:
    """Add up the gradients of partial boxes in place, in one all-reduce for each group.

    Each box is laid into its whole logical tensor, with zeros around it. That way ranks meet just those that
    hold the same box, and no smaller group is needed.
    """
    # By key, since torch.compile can't trace a comparison of groups.
    by_group: dict[str, list[tuple[Box, Tensor]]] = {}
    for box, grad in parts:
        by_group.setdefault(Group.of(box.partial_over)._key, []).append((box, grad))
    for members in by_group.values():
        _sum_over(members, Group.of(members[0][0].partial_over))


def _sum_over(parts: Sequence[tuple[Box, Tensor]], group: Group) -> None:
    sizes = [torch.Size(box.shape).numel() for box, _ in parts]
    flat = parts[0][1].new_zeros(sum(sizes))
    offset = 0
    for (box, grad), size in zip(parts, sizes, strict=True):
        flat[offset : offset + size].view(box.shape)[box.slices].copy_(grad)
        offset += size
    for (box, grad), whole in zip(parts, all_reduce(flat, group).wait().split(sizes), strict=True):
        grad.copy_(whole.view(box.shape)[box.slices])


def complete_grads(pairs: Sequence[tuple[Record, Tensor]]) -> list[Tensor]:
    """`Sharding.complete_grad` for parameters of one dtype and one operation, with one all-reduce for all."""
    completed = [parameter for _, parameter in pairs]
    chosen = [i for i, (record, x) in enumerate(pairs) if x.requires_grad and partial_boxes(record.boxes)]
    if chosen:
        views = apply(_CompleteGrads, [pairs[i][0] for i in chosen], *[completed[i] for i in chosen])
        for i, view in zip(chosen, views, strict=True):
            completed[i] = view
    return completed


def _add_by_box(boxes: Sequence[Box], grad: Tensor, buffers: Sequence[Tensor], into: Any) -> Tensor:
    """Partial boxes go to their own `buffers`, since other uses of the weight add complete gradients to `into`."""
    grad, apart = grad.detach().to_dense(), dict(zip(partial_boxes(boxes), buffers, strict=True))
    for box in boxes:
        (apart[box] if box in apart else box.view(into)).add_(box.view(grad))
    return into


class _CompleteGrads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shardings: Sequence[Record], *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.shardings = shardings  # `_autograd.splits` reads them from the graph too.
        ctx.sinks = [WeightGradSink(parameter, defer=False) for parameter in parameters]
        return tuple([parameter.view_as(parameter) for parameter in parameters])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        results: list[Tensor | None] = []
        parts: list[tuple[Box, Tensor]] = []
        for sharding, sink, grad in zip(ctx.shardings, ctx.sinks, grads, strict=True):
            owner, boxes = sink._owner(), sharding.boxes
            buffers = owner and owner.partial_buffers([box._place for box in partial_boxes(boxes)])
            if buffers:  # The optimizer sums these boxes over the ranks, once a step.
                results.append(accumulate(sink, partial(_add_by_box, boxes, grad, buffers)))
                continue
            grad = grad.clone(memory_format=torch.contiguous_format)
            results.append(grad)
            parts += [(box, box.view(grad)) for box in partial_boxes(boxes)]
        sum_partial_boxes(parts)
        return None, *results
