"""Which rank orthogonalises each matrix, and in which round. It is arithmetic, which every rank does alike."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from parallel_core._geometry.regions import Shape

ROUND_ELEMENTS = 1 << 26  # What one rank takes on at a time, unless a single matrix is larger.


class Holder(NamedTuple):
    """A box of a matrix, in a bucket that some data ranks share.

    Attributes:
        ranks: Those ranks, by their place in the mesh.
        start: Where the box begins in the matrix.
        size: Its rows and columns.
        offset: Where it begins in the bucket.
        stride: From one of its rows to the next, there.
        share: How many elements of the bucket each rank has.
        source: It is the first copy of this box, from which the owner reads. All copies get the result.
    """

    ranks: tuple[int, ...]
    start: Shape
    size: Shape
    offset: int
    stride: int
    share: int
    source: bool

    def span(self, index: int) -> range:
        """The elements of the flattened box that lie in the share of `ranks[index]`."""
        rows, columns = self.size

        def before(position: int) -> int:
            row, column = divmod(max(position - self.offset, 0), self.stride)
            return min(row * columns + min(column, columns), rows * columns)

        return range(before(index * self.share), before((index + 1) * self.share))

    def spans(self) -> Iterator[tuple[int, range]]:
        """Each rank that has some of the box, with its span."""
        return ((rank, span) for index, rank in enumerate(self.ranks) if (span := self.span(index)))


class Matrix(NamedTuple):
    """A logical matrix. `double` says that it is float64."""

    name: str
    shape: Shape
    double: bool
    holders: list[Holder]


def multiplications(shape: Shape) -> int:
    """Those of one Newton-Schulz iteration."""
    short, long = sorted(shape)
    return short * short * (2 * long + short)


def choose_owners(matrices: Sequence[Matrix], ranks: int) -> list[int]:
    """Give each matrix, costliest first as they must be listed, to the rank with the least work so far.

    A rank that holds part of it comes first, while it stays within an even share: that saves sending.
    """
    work, owners = np.zeros(ranks), []
    even = sum(multiplications(matrix.shape) for matrix in matrices) / ranks
    for matrix in matrices:
        cost, near = multiplications(matrix.shape), np.concatenate([each.ranks for each in matrix.holders])
        owner = near[work[near].argmin()]
        if work[owner] + cost > even and work[owner] > work.min():
            owner = work.argmin()
        work[owner] += cost
        owners.append(int(owner))
    return owners


def plan_rounds(matrices: Sequence[Matrix], ranks: int) -> list[list[tuple[Matrix, int]]]:
    """The matrices of each round, with their owners. A round has one dtype, and equal shapes are neighbours."""
    matrices = sorted(matrices, key=lambda each: (-multiplications(each.shape), each.shape))
    rounds: dict[tuple[bool, int], list[tuple[Matrix, int]]] = {}
    filling: dict[tuple[bool, int], tuple[int, int]] = {}
    for matrix, owner in zip(matrices, choose_owners(matrices, ranks), strict=True):
        # The copies that the owner sends back count too.
        elements = sum(each.size[0] * each.size[1] for each in matrix.holders)
        index, taken = filling.get((matrix.double, owner), (0, 0))
        if taken and taken + elements > ROUND_ELEMENTS:
            index, taken = index + 1, 0
        filling[matrix.double, owner] = index, taken + elements
        rounds.setdefault((matrix.double, index), []).append((matrix, owner))
    return [rounds[key] for key in sorted(rounds)]
