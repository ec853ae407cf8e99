"""A rectangular part of a logical tensor."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor

from parallel_core._geometry.regions import Region
from parallel_core.comm.group import Group
from parallel_core.errors import LayoutError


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


def box_along(shape: Sequence[int], dim: int, held: range, **options: Any) -> Box:
    """The box that spans `held` along `dim`, and everything along the other dimensions."""
    start, size = [0] * len(shape), list(shape)
    start[dim], size[dim] = held.start, len(held)
    return Box(tuple(shape), tuple(start), tuple(size), **options)


def partial_boxes(boxes: Sequence[Box]) -> list[Box]:
    """Those whose gradient must be summed with other ranks'."""
    return [box for box in boxes if box.partial_over is not None and box.partial_over.size > 1]
