"""Which rank sends which bytes to which, and in which round, to take tensors from one layout to another.

All that one set of ranks holds and another needs is one stream of bytes, in an order that both ends know. The
streams that a set of copies owes are laid end to end, and each copy sends an equal stretch. Every stretch goes in
the same number of messages, so all links are busy in each round and no rank's round is larger than it must be.
A rank works out only its own part.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from parallel_core._geometry.regions import Region, regions_of_span

_ALIGNMENT = 16  # Streams put wide types first, so a cut at a multiple of this never splits an element.


class Pattern(NamedTuple):
    """Tensors that are divided alike, as one weight of every layer is.

    Attributes:
        tensors: Their numbers.
        itemsize: The bytes of an element as it travels.
        sources: Regions that tile one of them, each with the index of the set of ranks that hold it.
        targets: Regions that are needed, each with the index of the set of ranks that need it.
    """

    tensors: Sequence[int]
    itemsize: int
    sources: Sequence[tuple[Region, int]]
    targets: Sequence[tuple[Region, int]]


class Piece(NamedTuple):
    """The `part` of a tensor, which lies in the region `source` at one end and in `target` at the other."""

    tensor: int
    source: Region
    target: Region
    part: Region


class Link(NamedTuple):
    """The bytes `first` to `stop` of a stream, for or from `peer`. Each row of a stream is an overlap of regions."""

    peer: int
    stream: Sequence[tuple[Pattern, Region, Region]]
    first: int
    stop: int

    def message_bytes(self, rounds: int) -> int:
        """The size of every message but the last."""
        return -((self.first - self.stop) // (rounds * _ALIGNMENT)) * _ALIGNMENT

    def messages(self, size: int) -> Iterator[list[Piece]]:
        """The pieces that fill each message of `size` bytes, in order. They are made as they are asked for."""
        message: list[Piece] = []
        at, end = 0, min(self.first + size, self.stop)
        for pattern, source, target in self.stream:
            common = source.overlap(target)
            assert common is not None
            nbytes = common.numel * pattern.itemsize
            for tensor in pattern.tensors:
                start, at = at, at + nbytes
                done = max(start, self.first)
                while done < min(at, self.stop):
                    upto = min(at, end)
                    span = (done - start) // pattern.itemsize, (upto - start) // pattern.itemsize
                    parts = [common] if upto - done == nbytes else _span(common, *span)
                    message += [Piece(tensor, source, target, part) for part in parts]
                    if (done := upto) == end:
                        yield message
                        message, end = [], min(end + size, self.stop)


def _span(region: Region, first: int, stop: int) -> list[Region]:
    return [
        Region(tuple([base + at for base, at in zip(region.start, start, strict=True)]), size)
        for start, size in regions_of_span(region.size, first, stop)
    ]


class Routes(NamedTuple):
    """One rank's part. Two ranks list the links between them in the same order."""

    rounds: int
    local: list[Link]
    sends: list[Link]
    receives: list[Link]


def route(
    patterns: Sequence[Pattern], sets: Sequence[Sequence[int]], rank: int, ranks: int, *, limit: int
) -> Routes:
    """The routes of one of `ranks` ranks. None sends and receives more than about `limit` bytes in a round."""
    member = np.zeros((len(sets), ranks), dtype=bool)
    for index, members in enumerate(sets):
        member[index, members] = True
    lengths, streams = _streams(patterns, member[:, rank])
    load = np.zeros(ranks, dtype=np.int64)
    routes = Routes(0, [], [], [])
    for holders in np.flatnonzero(lengths.any(1)).tolist():
        copies, groups = list(sets[holders]), np.flatnonzero(lengths[holders])
        lacking, sizes = member[groups] & ~member[holders], lengths[holders, groups]
        owed = sizes * lacking.sum(1)
        share = -(-int(owed.sum()) // len(copies))
        load += np.einsum("g,gr->r", sizes, lacking)
        load[copies] += share
        offsets = owed.cumsum() - owed
        for row in np.flatnonzero(member[groups, rank] | member[holders, rank]):
            group, length, offset = int(groups[row]), int(sizes[row]), int(offsets[row])
            stream, takers = streams[holders, group], np.flatnonzero(lacking[row]).tolist()
            if member[holders, rank]:
                if member[group, rank]:
                    routes.local.append(Link(rank, stream, 0, length))
                mine = copies.index(rank) * share - offset
                for turn, taker in enumerate(takers):
                    routes.sends.extend(_stretch(taker, stream, length, mine - turn * length, share))
            else:
                offset += takers.index(rank) * length
                for turn in range(offset // share, (offset + length - 1) // share + 1):
                    routes.receives.extend(
                        _stretch(copies[turn], stream, length, turn * share - offset, share)
                    )
    return routes._replace(rounds=-(-int(load.max()) // limit))


def _stretch(
    peer: int, stream: Sequence[tuple[Pattern, Region, Region]], length: int, start: int, share: int
) -> list[Link]:
    """What a stream has of a sender's share, which begins at its byte `start`: one link, or none."""
    first, stop = (length if at >= length else max(at - at % _ALIGNMENT, 0) for at in (start, start + share))
    return [Link(peer, stream, first, stop)] if stop > first else []


def _streams(
    patterns: Sequence[Pattern], mine: np.ndarray
) -> tuple[np.ndarray, dict[tuple[int, int], list[tuple[Pattern, Region, Region]]]]:
    """The length of each stream by its two sets, and the rows of those with an end in a set that `mine` marks."""
    lengths = np.zeros((len(mine), len(mine)), dtype=np.int64)
    streams = defaultdict(list)
    for pattern in sorted(patterns, key=lambda pattern: -pattern.itemsize):
        (low, high, holders), (their_low, their_high, takers) = (
            _bounds(pattern.sources),
            _bounds(pattern.targets),
        )
        common = np.ones((len(holders), len(takers)), dtype=np.int64)
        for dim in range(low.shape[1]):
            ends = np.minimum.outer(high[:, dim], their_high[:, dim])
            common *= (ends - np.maximum.outer(low[:, dim], their_low[:, dim])).clip(0)
        rows, columns = common.nonzero()
        nbytes = common[rows, columns] * pattern.itemsize * len(pattern.tensors)
        np.add.at(lengths, (holders[rows], takers[columns]), nbytes)
        ours = mine[holders[rows]] | mine[takers[columns]]
        for row, column in zip(rows[ours].tolist(), columns[ours].tolist(), strict=True):
            (source, first), (target, second) = pattern.sources[row], pattern.targets[column]
            streams[first, second].append((pattern, source, target))
    return lengths, streams


def _bounds(regions: Sequence[tuple[Region, int]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    low = np.array([region.start for region, _ in regions], dtype=np.int64)
    sizes = np.array([region.size for region, _ in regions], dtype=np.int64)
    return low, low + sizes, np.array([index for _, index in regions])
