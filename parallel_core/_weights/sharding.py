"""The record of which parts of which logical tensors a local tensor holds."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from parallel_core._autograd.weight_grads import WeightGradSink, accumulate
from parallel_core._geometry.partition import split_ranges
from parallel_core._geometry.regions import Region
from parallel_core._weights.randomness import Init
from parallel_core.comm.collectives import all_reduce
from parallel_core.comm.group import Group, GroupLike
from parallel_core.errors import LayoutError, require_choice
from parallel_kernels.dispatch import apply

Role = Literal["weight", "router", "head", "embedding"]
ROLES: tuple[Role, ...] = get_args(Role)  # A tensor with several uses has the last of their roles.


@dataclass(frozen=True)
class Box:
    """A rectangular part of one logical tensor, and its place in a local tensor.

    Any other rank with the same box of the same name holds a copy. Other boxes must not overlap it.

    Attributes:
        shape: The whole logical tensor's shape.
        start: Where the box begins in the logical tensor.
        size: The box's extent.
        name: The logical tensor's name within its module. By default, the parameter's own.
        local_start: Where the box begins in the local tensor; by default, at its origin. Extra leading
            entries index a local tensor that stacks several logical ones.
        partial_over: A group whose ranks that hold this box each compute only a part of its gradient.
    """

    shape: tuple[int, ...]
    start: tuple[int, ...]
    size: tuple[int, ...]
    _: KW_ONLY
    name: str = ""
    local_start: tuple[int, ...] = ()
    partial_over: Group | None = None

    def __post_init__(self) -> None:
        if not len(self.shape) == len(self.start) == len(self.size) or any(
            start < 0 or size < 0 or start + size > whole
            for whole, start, size in zip(self.shape, self.start, self.size, strict=True)
        ):
            raise LayoutError(
                f"A box of size {self.size} at {self.start} does not fit in shape {self.shape}."
            )

    @property
    def slices(self) -> tuple[slice, ...]:
        """The index of this box in the logical tensor."""
        return tuple([slice(at, at + size) for at, size in zip(self.start, self.size, strict=True)])

    @property
    def _place(self) -> Hashable:
        """All but the name, which differs between a module's own record and the whole model's."""
        return self.shape, self.start, self.size, self.local_start, self.partial_over

    @property
    def _region(self) -> Region:
        return Region(self.start, self.size)

    @property
    def _local_region(self) -> Region:
        """Where it lies in the local tensor, with an extent of 1 along the dimensions of a stack."""
        origin = self.local_start or (0,) * len(self.size)
        return Region(origin, (1,) * (len(origin) - len(self.size)) + self.size)

    def view(self, local: Tensor) -> Tensor:
        """The part of the local tensor (or of its gradient) that holds this box."""
        origin = self.local_start or (0,) * len(self.size)
        stacked = len(origin) - len(self.size)
        spans = [slice(at, at + size) for at, size in zip(origin[stacked:], self.size, strict=True)]
        index: tuple[int | slice, ...] = (*origin[:stacked], *spans)
        return local[index]


@dataclass(frozen=True)
class Sharding:
    """What one parameter or buffer holds on this rank.

    A module declares these in a method `shardings(self) -> dict[str, Sharding]`, keyed by its parameter and
    buffer names. What it leaves out is replicated. Initialisation, gradient reduction and saving read
    nothing else. `split` and `replicated` make the usual records.

    Attributes:
        boxes: The parts that are held. Elements that no box covers are padding.
        split_over: The groups whose ranks, between them, hold all of the logical tensors.
        init: How `initialize` fills the tensor: `Normal`, `Uniform`, `Constant`, or any element-wise function
            of float64 draws in (0, 1). With `None`, the module's `reset_parameters()` does it.
        expert: The gradient is summed over `mesh.expert_dp`, not `mesh.dp_cp`.
        role: `"embedding"` for a table that is looked up, `"head"` for an output layer, `"router"` for what
            chooses experts, or else `"weight"`. Muon and weight decay go by it.
    """

    boxes: tuple[Box, ...]
    _: KW_ONLY
    split_over: tuple[Group, ...] = ()
    init: Init | None = None
    expert: bool = False
    role: Role = "weight"

    def __post_init__(self) -> None:
        require_choice("role", self.role, ROLES)

    @staticmethod
    def split(
        shape: Sequence[int],
        dim: int,
        group: GroupLike,
        *,
        unit: int = 1,
        init: Init | None = None,
        role: Role = "weight",
    ) -> Sharding:
        """A logical tensor of `shape`, cut along `dim` in whole units. The first ranks take one unit more."""
        group = Group.of(group)
        if not -len(shape) <= dim < len(shape):
            raise LayoutError(f"A tensor of shape {tuple(shape)} has no dimension {dim}.")
        mine = split_ranges(shape[dim], group.size, unit=unit)[group.rank]
        return Sharding((box_along(shape, dim, mine),), split_over=(group,), init=init, role=role)

    @staticmethod
    def replicated(
        shape: Sequence[int],
        *,
        partial_over: GroupLike = None,
        init: Init | None = None,
        role: Role = "weight",
    ) -> Sharding:
        """A tensor that is whole on every rank. With `partial_over`, forward must use `complete_grad`."""
        group = None if partial_over is None else Group.of(partial_over)
        box = Box(tuple(shape), (0,) * len(shape), tuple(shape), partial_over=group)
        return Sharding((box,), init=init, role=role)

    @property
    def local_shape(self) -> tuple[int, ...]:
        """The smallest shape that holds all the boxes."""
        ends = [map(sum, zip(*box._local_region, strict=True)) for box in self.boxes]
        return tuple(max(column) for column in zip(*ends, strict=True))

    @property
    def _partial_boxes(self) -> list[Box]:
        """The boxes whose gradient must be summed with other ranks'."""
        return [box for box in self.boxes if box.partial_over is not None and box.partial_over.size > 1]

    def complete_grad(self, parameter: Tensor) -> Tensor:
        """The parameter, for use in a forward pass whose backward will add up its partial gradients."""
        for box in self.boxes:
            if box.partial_over is not None and box.partial_over.size > 1:
                return complete_grads([(self, parameter)])[0]
        return parameter


def box_along(shape: Sequence[int], dim: int, held: range, **options: Any) -> Box:
    """The box that spans `held` along `dim`, and everything along the other dimensions."""
    start, size = [0] * len(shape), list(shape)
    start[dim], size[dim] = held.start, len(held)
    return Box(tuple(shape), tuple(start), tuple(size), **options)


def is_for_one_rank(records: Collection[Sharding]) -> bool:
    """Whether these are the records of a layer that takes a group, and was given none."""
    sizes = [group.size for record in records for group in record.split_over]
    sizes += [box.partial_over.size for each in records for box in each.boxes if box.partial_over is not None]
    return bool(sizes) and max(sizes) == 1 and not any(record.expert for record in records)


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


def complete_grads(pairs: Sequence[tuple[Sharding, Tensor]]) -> list[Tensor]:
    """`Sharding.complete_grad` for parameters of one dtype and one operation, with one all-reduce for all."""
    completed = [parameter for _, parameter in pairs]
    chosen = [i for i, (record, tensor) in enumerate(pairs) if tensor.requires_grad and record._partial_boxes]
    if chosen:
        views = apply(_CompleteGrads, [pairs[i][0] for i in chosen], *[completed[i] for i in chosen])
        for i, view in zip(chosen, views, strict=True):
            completed[i] = view
    return completed


def _add_by_box(sharding: Sharding, grad: Tensor, buffers: Sequence[Tensor], into: Any) -> Tensor:
    """Partial boxes go to their own `buffers`, since other uses of the weight add complete gradients to `into`."""
    grad, apart = grad.detach().to_dense(), dict(zip(sharding._partial_boxes, buffers, strict=True))
    for box in sharding.boxes:
        (apart[box] if box in apart else box.view(into)).add_(box.view(grad))
    return into


class _CompleteGrads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shardings: Sequence[Sharding], *parameters: Tensor) -> tuple[Tensor, ...]:
        ctx.shardings = shardings
        ctx.sinks = [WeightGradSink(parameter, defer=False) for parameter in parameters]
        return tuple([parameter.view_as(parameter) for parameter in parameters])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        results: list[Tensor | None] = []
        parts: list[tuple[Box, Tensor]] = []
        for sharding, sink, grad in zip(ctx.shardings, ctx.sinks, grads, strict=True):
            owner = sink._owner()
            buffers = owner and owner.partial_buffers([box._place for box in sharding._partial_boxes])
            if buffers:  # The optimizer sums these boxes over the ranks, once a step.
                results.append(accumulate(sink, partial(_add_by_box, sharding, grad, buffers)))
                continue
            grad = grad.clone(memory_format=torch.contiguous_format)
            results.append(grad)
            parts += [(box, box.view(grad)) for box in sharding._partial_boxes]
        sum_partial_boxes(parts)
        return None, *results
