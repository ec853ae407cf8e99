"""The geometry of rectangular parts of a tensor."""

from __future__ import annotations

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

Shape: TypeAlias = tuple[int, ...]
_PRIME = (1 << 61) - 1


class Region(NamedTuple):
    start: Shape
    size: Shape

    @staticmethod
    def whole(shape: Sequence[int]) -> Region:
        return Region((0,) * len(shape), tuple(shape))

    @property
    def numel(self) -> int:
        return math.prod(self.size)

    def within(self, outer: Region) -> tuple[slice, ...]:
        """The index of this region in a tensor that holds just `outer`."""
        return tuple(
            [slice(at - base, at - base + n) for at, n, base in zip(*self, outer.start, strict=True)]
        )

    def cut(self, dim: int, first: int, count: int) -> Region:
        """This region, with `count` entries from `first` in place of its extent along `dim`."""
        start, size = self
        return Region((*start[:dim], first, *start[dim + 1 :]), (*size[:dim], count, *size[dim + 1 :]))

    def overlap(self, other: Region) -> Region | None:
        start, size = [], []
        for mine, extent, theirs, their_extent in zip(*self, *other, strict=True):
            low, high = max(mine, theirs), min(mine + extent, theirs + their_extent)
            if high <= low:
                return None
            start.append(low)
            size.append(high - low)
        return Region(tuple(start), tuple(size))

    def without(self, other: Region) -> list[Region]:
        """Disjoint regions that hold what `other` leaves of this one."""
        common = self.overlap(other)
        if common is None:
            return [self]
        rest, core = [], self
        for dim, (at, extent, low, count) in enumerate(zip(*self, *common, strict=True)):
            rest += [core.cut(dim, at, low - at), core.cut(dim, low + count, at + extent - low - count)]
            core = core.cut(dim, low, count)
        return [region for region in rest if region.numel]


def strides_of(shape: Sequence[int]) -> Shape:
    return tuple([math.prod(shape[dim + 1 :]) for dim in range(len(shape))])


def reach(size: Shape, strides: Shape) -> int:
    """How many elements lie from the first to the last of a region, in a tensor with these strides."""
    return 1 + sum([(count - 1) * stride for count, stride in zip(size, strides, strict=True)])


def slabs(region: Region, strides: Shape, limit: int) -> Iterator[Region]:
    """The region in row-major order, in parts that each reach over at most `limit` elements."""
    total = reach(region.size, strides)
    if total <= limit:
        yield region
        return
    dim = next(dim for dim, count in enumerate(region.size) if count > 1)
    first, count = region.start[dim], region.size[dim]
    row = total - (count - 1) * strides[dim]
    step = max(1, (limit - row) // strides[dim] + 1)
    for at in range(0, count, step):
        yield from slabs(region.cut(dim, first + at, min(step, count - at)), strides, limit)


def regions_of_span(shape: Shape, first: int, stop: int) -> list[Region]:
    """The regions that hold elements `first` to `stop` of the flattened tensor, in order. Each is contiguous."""
    if stop <= first:
        return []
    if not shape:
        return [Region((), ())]
    row = math.prod(shape[1:])

    def inside(index: int, low: int, high: int) -> list[Region]:
        inner = regions_of_span(shape[1:], low - index * row, high - index * row)
        return [Region((index, *start), (1, *size)) for start, size in inner]

    top, bottom = -(-first // row), stop // row
    if top > bottom:
        return inside(bottom, first, stop)
    rows = [Region.whole(shape).cut(0, top, bottom - top)] if bottom > top else []
    return [*inside(top - 1, first, top * row), *rows, *inside(bottom, bottom * row, stop)]


def tiling_fault(shape: Shape, regions: Sequence[Region]) -> str | None:
    """Why these regions, none of them empty, do not hold each element of `shape` exactly once, if they don't.

    Each coordinate gets a random number, and a box the product of the differences between its ends. Boxes tile a
    shape if their products add up to its own, and otherwise do so once in 2^56 draws (Schwartz and Zippel).
    """
    for start, size in regions:
        if not len(start) == len(size) == len(shape) or any(
            at + count > whole for at, count, whole in zip(start, size, shape, strict=True)
        ):
            return f"a box of size {list(size)} at {list(start)} lies outside the shape {list(shape)}"
    held, needed = sum([region.numel for region in regions]), math.prod(shape)
    if held != needed:
        return f"its boxes hold {held:,} elements, and its shape {list(shape)} has {needed:,}"
    if len(regions) < 2:
        return None
    draw = random.Random().getrandbits
    marks: list[dict[int, int]] = [defaultdict(lambda: draw(61)) for _ in shape]

    def measure(region: Region) -> int:
        return math.prod(
            [mark[at + count] - mark[at] for mark, at, count in zip(marks, *region, strict=True)]
        )

    tiled = (sum(map(measure, regions)) - measure(Region.whole(shape))) % _PRIME == 0
    return None if tiled else "some of its boxes overlap, and leave a gap elsewhere"


def make_disjoint(regions: Iterable[Region]) -> Iterator[tuple[Region, Region]]:
    """Disjoint regions with the same union, each beside a given region that contains it."""
    active: list[Region] = []
    for region in sorted(regions):
        # Regions come by their first row, so one that has ended can't meet a later one.
        active = [kept for kept in active if kept.start[0] + kept.size[0] > region.start[0]]
        parts = [region]
        for kept in active:
            parts = [rest for part in parts for rest in part.without(kept)]
        active += parts
        yield from ((part, region) for part in parts)
