"""Cuts a corpus into samples, so that the samples of an epoch hold each token once."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from typing import TypeVar

import numpy as np

from parallel_core.data.token_file import TokenFile

Piece = tuple[int, int, int]  # Its first token, its end, and the end of its document.
_Lengths = TypeVar("_Lengths", int, np.ndarray)
_BLOCK = 16  # The documents for each entry of an unpacked corpus's index.
_CHUNK = 256 * _BLOCK


class Windows:
    """The pieces of documents that make up each sample.

    A sample's tokens, plus `overhead` for each of its pieces, never exceed `room`.

    Packed, nothing is built: a document's coordinate counts the tokens and overheads before it, and a sample is
    a stretch of coordinates. Unpacked, a document that fits is one sample, and a longer one is cut into equal
    pieces. One pass over the documents then counts the samples before each block of them.

    Args:
        file: The corpus.
        room: See above. It must exceed `overhead + margin`.
        packed: Whether a sample may have pieces of several documents.
        overhead: What an objective adds to each piece.
        margin: A cut moves back by up to this much to start a sentence, or failing that, a word.
        word_starts: For each id, whether it starts a word.
    """

    def __init__(
        self,
        file: TokenFile,
        room: int,
        *,
        packed: bool,
        overhead: int = 0,
        margin: int = 0,
        word_starts: np.ndarray | None = None,
    ) -> None:
        self._file, self._overhead = file, overhead
        self._margin, self._word_starts = margin, word_starts
        self._size = room - overhead - margin
        self._documents = range(file.num_documents)
        # A stretch this short could fall between the texts of two documents.
        self._packed = packed and self._size > overhead + margin
        if self._packed:
            end = self._coordinate(bisect_left(self._documents, file.num_tokens, key=file._document_start))
            self.count = -((overhead - end) // self._size)
        else:
            self._samples_before = self._index()
            self.count = int(self._samples_before[-1])

    def pieces(self, index: int) -> list[Piece]:
        """At least one piece. It is empty only for a packed row that a long run of empty documents fills."""
        return self._moved_pieces(self._several(index) if self._packed else [self._one(index)]) or [(0, 0, 0)]

    def _index(self) -> np.ndarray:
        counts = np.zeros(1 + -(-len(self._documents) // _BLOCK), np.int64)
        for first in self._documents[::_CHUNK]:
            parts = self._parts(np.diff(self._file._document_starts(first, first + _CHUNK)))
            sums = np.add.reduceat(parts, np.arange(0, len(parts), _BLOCK))
            counts[1 + first // _BLOCK :][: len(sums)] = sums
        return counts.cumsum(out=counts)

    def _parts(self, length: _Lengths) -> _Lengths:
        """How many samples a document gives. One that is not cut needs no margin."""
        return (length > 0) + (length > self._size + self._margin) * ((length - 1) // self._size)

    def _one(self, index: int) -> Piece:
        block = int(self._samples_before.searchsorted(index, "right")) - 1
        document, part = block * _BLOCK, index - int(self._samples_before[block])
        start = self._file._document_start(document)
        while True:
            end = self._file._document_start(document := document + 1)
            if part < (parts := self._parts(end - start)):
                return equal_piece(start, end, part, parts)
            start, part = end, part - parts

    def _coordinate(self, document: int) -> int:
        return self._file._document_start(document) + self._overhead * document

    def _bounds(self, document: int) -> tuple[int, int]:
        start, end = self._file._document_start(document), self._file._document_start(document + 1)
        if not 0 <= start <= end <= self._file.num_tokens:
            raise self._file._damaged(f"document {document}")
        return start, end

    def _several(self, index: int) -> list[Piece]:
        low, high = index * self._size, (index + 1) * self._size
        pieces = []
        for document in self._documents[bisect_right(self._documents, low, key=self._coordinate) - 1 :]:
            (start, end), shift = self._bounds(document), self._overhead * document
            if start + shift >= high:
                break
            pieces.append((min(max(start, low - shift), end), min(end, high - shift), end))
        return pieces

    def _moved_pieces(self, cuts: list[Piece]) -> list[Piece]:
        moved = [(self._moved(a), b if b == end else self._moved(b), end) for a, b, end in cuts if a < b]
        return [piece for piece in moved if piece[0] < piece[1]]

    def _moved(self, cut: int) -> int:
        if not self._margin:
            return cut
        earliest = max(cut - self._margin, 0)
        if sentences := self._file._sentence_starts(earliest, cut):
            return sentences[-1]
        if self._word_starts is None:
            return cut
        words = self._word_starts.take(self._file.read(earliest, cut + 1), mode="clip").nonzero()[0]
        return earliest + int(words[-1]) if len(words) else cut


def equal_piece(start: int, end: int, part: int, parts: int) -> Piece:
    return start + (end - start) * part // parts, start + (end - start) * (part + 1) // parts, end
