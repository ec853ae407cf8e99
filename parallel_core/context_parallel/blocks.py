"""Which of one rank's queries meet which of another's keys, as blocks for the attention core."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

import torch

from parallel_core._devices import HOST, host_list, to_device
from parallel_core.attention.blocks import CAUSAL, FULL, Band, Block
from parallel_core.attention.call import Call
from parallel_core.attention.mask import Mask, read_padding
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

    Every rank has the masks of all tokens, so they never travel. Lengths and prefixes are read on the host.
    """

    def __init__(self, split: Split, mask: Mask, call: Call, device: torch.device) -> None:
        self.split, self._causal = split, mask.causal
        longest = max(split.lengths, default=0)
        self._reach = None if mask.window is None or mask.window >= longest else mask.window - 1
        padding = read_padding(mask, split.total, narrow=False)
        self._prefixes = None if padding.prefix_lengths is None else host_list(padding.prefix_lengths)
        self._key_masks = None
        if padding.key_mask is not None:
            rows = torch.zeros(split.group.size * split.tokens, dtype=torch.bool, device=device)
            rows.index_copy_(0, split._index(device)[0], to_device(padding.key_mask, device))
            self._key_masks = rows.view(split.group.size, split.tokens)
        # Dropout needs each key's position, and the same blocks in both directions.
        self._whole_ranks = self._reach is None and self._prefixes is None and call.dropout is None
        self._blocks: dict[tuple[int, bool], list[Block]] = {}

    def against(self, source: int) -> list[Block]:
        """All the work on the keys of `source`: one block, unless there is a window, a prefix or dropout."""
        return self._derive(source, self._whole_ranks)

    def own_halves(self) -> tuple[list[Block], list[Block]]:
        """The work on this rank's own keys in two like parts, each of which can hide a transfer."""
        blocks = self._derive(self.split.group.rank, False)
        return [block for block in blocks if block.square], [block for block in blocks if not block.square]

    def _derive(self, source: int, whole_ranks: bool) -> list[Block]:
        if (source, whole_ranks) not in self._blocks:
            pairs = self._ranks_pair if whole_ranks else self._chunk_pairs
            self._blocks[source, whole_ranks] = list(self._collect(source, pairs))
        return self._blocks[source, whole_ranks]

    def _collect(
        self, source: int, pairs: Callable[[_Chunks, _Chunks, int], Iterator[_Pair]]
    ) -> Iterator[Block]:
        """A block takes one pair of each sequence: the nth of those with a certain band."""
        split, rank = self.split, self.split.group.rank
        tables: dict[tuple[Band, bool, int], list[list[int]]] = defaultdict(list)
        prefixes = (p for p, n in zip(self._prefixes or (), split.lengths, strict=False) if n)
        for span in split._spans:
            for row in range(span.local.start, span.local.stop, span.width):
                seen: Counter[tuple[Band, bool]] = Counter()
                for queries, keys, band, square in pairs(
                    span.chunks[rank], span.chunks[source], next(prefixes, 0)
                ):
                    if queries.positions and keys.positions:
                        tables[band, square, seen[band, square]].append(
                            [*_range(queries, row), *_range(keys, row)]
                        )
                        seen[band, square] += 1
        key_mask = None if self._key_masks is None else self._key_masks[source]
        for (band, square, index), table in tables.items():
            longest = max(row[1] - row[0] for row in table), max(row[4] - row[3] for row in table)
            ranges, name = torch.tensor(table, device=HOST), f"{rank}/{source}/{band}/{square}/{index}"
            yield Block(ranges, band, square, longest, key_mask=key_mask, name=name)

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

    def _chunk_pairs(self, mine: _Chunks, theirs: _Chunks, prefix: int) -> Iterator[_Pair]:
        reach = self._reach
        for queries, keys in product(_pieces(mine, prefix), _pieces(theirs, prefix)):
            looks_ahead = not self._causal or keys.positions.start < prefix
            if queries.positions == keys.positions:
                yield _Pair(queries, keys, Band(reach, reach if looks_ahead else 0), True)
            elif keys.positions.start < queries.positions.start:
                yield from [_Pair(queries, keys)] if reach is None else _looking_back(queries, keys, reach)
            elif looks_ahead:
                yield from [_Pair(queries, keys)] if reach is None else _looking_ahead(queries, keys, reach)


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
