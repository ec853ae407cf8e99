"""Which of one rank's queries meet which of another's keys, as blocks for the attention core."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate, product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from parallel_core._devices import host_list, to_device
from parallel_core.attention.blocks import CAUSAL, FULL, Band, Block
from parallel_core.attention.call import Call
from parallel_core.attention.mask import Mask, first_real_keys, read_padding
from parallel_core.context_parallel.split import Split


class _Piece(NamedTuple):
    """Consecutive positions of a sequence, which a rank holds from `row` on, counted within the sequence's rows."""

    positions: range
    row: int

    def between(self, start: int, stop: int) -> _Piece:
        start = max(start, self.positions.start)
        return _Piece(range(start, min(stop, self.positions.stop)), self.row + start - self.positions.start)


class _Pair(NamedTuple):
    """Queries, the keys that they see, and whether those are the same tokens."""

    queries: _Piece
    keys: _Piece
    band: Band = FULL
    square: bool = False


_Chunks = tuple[range, range]


class RingBlocks:
    """The blocks of this rank's queries against each rank's keys.

    Every rank has the masks of all tokens, so they never travel. Lengths, prefixes and where chunks begin are read
    on the host.

    Attributes:
        limited: A window or chunks limit the keys that a rank needs. Its blocks then count only the keys that
            `wanted` names.
    """

    def __init__(self, split: Split, mask: Mask, call: Call, device: torch.device) -> None:
        self.split, self._causal = split, mask.causal
        longest = max(split.lengths, default=0)
        self._reach = None if mask.window is None or mask.window >= longest else mask.window - 1
        padding = read_padding(mask, split.total, narrow=False)
        # For each sequence, where its prefix ends or its first chunk begins.
        self._marks = None if padding.prefix_lengths is None else host_list(padding.prefix_lengths)
        self._chunk = None if mask.chunk is None or mask.chunk >= longest else mask.chunk
        self.limited, self._device = self._reach is not None or self._chunk is not None, device
        if self._chunk is not None:
            starts = accumulate(split.lengths, initial=0)
            self._marks = [
                at - start for at, start in zip(host_list(first_real_keys(padding)), starts, strict=False)
            ]
        self._key_masks = None
        if padding.key_mask is not None:
            rows = torch.zeros(split.group.size * split.tokens, dtype=torch.bool, device=device)
            rows.index_copy_(0, split._index(device)[0], to_device(padding.key_mask, device))
            self._key_masks = rows.view(split.group.size, split.tokens)
        # Dropout needs each key's position, and the same blocks in both directions.
        self._whole_ranks = not self.limited and self._marks is None and call.dropout is None
        self._blocks: dict[tuple[int, bool], list[Block]] = {}
        self._wanted: dict[tuple[int, int], np.ndarray] = {}
        self._on_device: dict[tuple[int, int], Tensor] = {}

    def against(self, source: int) -> list[Block]:
        """All the work on the keys of `source`: one block, unless there is a window, a chunk, a prefix or dropout."""
        return self._derive(source, self._whole_ranks)

    def own_halves(self) -> tuple[list[Block], list[Block]]:
        """The work on this rank's own keys in two like parts, each of which can hide a transfer."""
        blocks = self._derive(self.split.group.rank, False)
        return [block for block in blocks if block.square], [block for block in blocks if not block.square]

    def wanted(self, rank: int, source: int) -> Tensor:
        """If `limited`: which rows of another rank's keys the queries of `rank` see. Both can work that out."""
        if (rank, source) not in self._on_device:
            rows = torch.from_numpy(self._rows(rank, source))
            self._on_device[rank, source] = to_device(rows, self._device) if len(rows) else rows
        return self._on_device[rank, source]

    def _rows(self, rank: int, source: int) -> np.ndarray:
        if (rank, source) not in self._wanted:
            seen = np.zeros(self.split.tokens, dtype=bool)
            for table in self._tables(rank, source, False).values():
                for *_, start, stop, _ in table:
                    seen[start:stop] = True
            self._wanted[rank, source] = np.flatnonzero(seen)
        return self._wanted[rank, source]

    def _derive(self, source: int, whole_ranks: bool) -> list[Block]:
        if (source, whole_ranks) not in self._blocks:
            self._blocks[source, whole_ranks] = list(self._collect(source, whole_ranks))
        return self._blocks[source, whole_ranks]

    def _collect(self, source: int, whole_ranks: bool) -> Iterator[Block]:
        rank = self.split.group.rank
        key_mask, compact = (
            None if self._key_masks is None else self._key_masks[source],
            self.limited and source != rank,
        )
        for (band, square, index), table in self._tables(rank, source, whole_ranks).items():
            longest = max(row[1] - row[0] for row in table), max(row[4] - row[3] for row in table)
            ranges, shown = np.array(table), key_mask
            if compact:
                ranges[:, 3:5] = np.searchsorted(self._rows(rank, source), ranges[:, 3:5])
                shown = None if key_mask is None else key_mask[self.wanted(rank, source)]
            name = f"{rank}/{source}/{band}/{square}/{index}"
            yield Block(torch.from_numpy(ranges), band, square, longest, key_mask=shown, name=name)

    def _tables(
        self, rank: int, source: int, whole_ranks: bool
    ) -> dict[tuple[Band, bool, int], list[list[int]]]:
        """The ranges of each block. It takes one pair of each sequence: the nth of those with a certain band."""
        split, pairs = self.split, self._ranks_pair if whole_ranks else self._chunk_pairs
        tables: dict[tuple[Band, bool, int], list[list[int]]] = defaultdict(list)
        marks = (mark for mark, n in zip(self._marks or (), split.lengths, strict=False) if n)
        for span in split._spans:
            for row in range(span.local.start, span.local.stop, span.width):
                seen: Counter[tuple[Band, bool]] = Counter()
                for queries, keys, band, square in pairs(
                    span.chunks[rank], span.chunks[source], next(marks, 0)
                ):
                    if queries.positions and keys.positions:
                        tables[band, square, seen[band, square]].append(
                            [*_range(queries, row), *_range(keys, row)]
                        )
                        # The squares of chunked attention are many, and never overlap, so one block takes them all.
                        seen[band, square] += self._chunk is None or not square
        return tables

    def _ranks_pair(self, mine: _Chunks, theirs: _Chunks, _: int) -> Iterator[_Pair]:
        """Both chunks of a rank as one piece. Its positions are only right in number."""
        (early, late), (their_early, their_late) = map(len, mine), map(len, theirs)
        queries, keys = _Piece(range(early + late), 0), _Piece(range(their_early + their_late), 0)
        if not self._causal:
            yield _Pair(queries, keys)
        elif mine == theirs:
            yield _Pair(queries, keys, CAUSAL, True)
        elif theirs[0].start < mine[0].start:  # Their late chunk lies after all of ours.
            yield _Pair(queries, _Piece(range(their_early), 0))
        else:  # Our early chunk lies before all of theirs.
            yield _Pair(_Piece(range(late), early), keys)

    def _chunk_pairs(self, mine: _Chunks, theirs: _Chunks, mark: int) -> Iterator[_Pair]:
        if self._chunk is not None:
            yield from _within_chunks(mine, theirs, mark, self._chunk)
            return
        reach, prefix = self._reach, mark
        for queries, keys in product(_pieces(mine, prefix), _pieces(theirs, prefix)):
            looks_ahead = not self._causal or keys.positions.start < prefix
            if queries.positions == keys.positions:
                yield _Pair(queries, keys, Band(reach, reach if looks_ahead else 0), True)
            elif keys.positions.start < queries.positions.start:
                yield from [_Pair(queries, keys)] if reach is None else _looking_back(queries, keys, reach)
            elif looks_ahead:
                yield from [_Pair(queries, keys)] if reach is None else _looking_ahead(queries, keys, reach)


def _within_chunks(mine: _Chunks, theirs: _Chunks, origin: int, size: int) -> Iterator[_Pair]:
    """Chunked attention, in runs of `size` positions from `origin` on."""
    for queries, keys in product(_pieces(mine, 0), _pieces(theirs, 0)):
        start = max(queries.positions.start, origin)
        first = start - (start - origin) % size
        if queries.positions == keys.positions:
            for at in range(first, queries.positions.stop, size):
                yield _Pair(queries.between(at, at + size), keys.between(at, at + size), CAUSAL, True)
        elif keys.positions.start < queries.positions.start:
            yield _Pair(queries.between(first, first + size), keys.between(first, first + size))


def _pieces(chunks: _Chunks, prefix: int) -> list[_Piece]:
    """A rank's two chunks, cut where the prefix ends."""
    whole = _Piece(chunks[0], 0), _Piece(chunks[1], len(chunks[0]))
    cut = [
        part
        for piece in whole
        for part in (piece.between(0, prefix), piece.between(prefix, piece.positions.stop))
    ]
    return [piece for piece in cut if piece.positions]


def _looking_back(queries: _Piece, keys: _Piece, reach: int) -> list[_Pair]:
    """A window's edge runs through earlier keys: some are seen by all the queries, and those before by a triangle.

    Cut so, the bands are the same for sequences of any length, which then share their blocks.
    """
    queries = queries.between(0, keys.positions.stop + reach)
    edge = queries.positions.stop - reach
    triangle = _Pair(queries, keys.between(queries.positions.start - reach, edge), Band(0, None))
    return [triangle, _Pair(queries, keys.between(edge, keys.positions.stop))]


def _looking_ahead(queries: _Piece, keys: _Piece, reach: int) -> list[_Pair]:
    """The same for later keys: the last queries see them all, and those before see a triangle."""
    keys = keys.between(0, queries.positions.stop + reach)
    edge = keys.positions.stop - reach
    triangle = _Pair(queries.between(keys.positions.start - reach, edge), keys, CAUSAL)
    return [triangle, _Pair(queries.between(edge, queries.positions.stop), keys)]


def _range(piece: _Piece, first_row: int) -> tuple[int, int, int]:
    start = first_row + piece.row
    return start, start + len(piece.positions), piece.positions.start
