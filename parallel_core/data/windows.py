"""Cuts a corpus into samples by arithmetic on its index, so that nothing is built or cached.

Each document gets a coordinate that rises with its start and its number. A sample's documents are then found
by bisection, and the samples of an epoch tile the corpus.
"""

from __future__ import annotations

from bisect import bisect_right

import numpy as np

from parallel_core.data.token_file import TokenFile

Piece = tuple[int, int, int]  # Its first token, its end, and the end of its document.


class Windows:
    """The pieces of documents that make up each sample.

    A sample's tokens, plus `overhead` for each of its pieces, never exceed `room`.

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
        self._file, self._packed, self._overhead = file, packed, overhead
        self._margin, self._word_starts = margin, word_starts
        self._size = room - overhead - margin
        self._documents = range(file.num_documents)
        end = self._coordinate(file.num_documents)
        self.count = -((overhead - end) // self._size) if packed else end

    def pieces(self, index: int) -> list[Piece]:
        """At least one piece, and none of them empty."""
        cuts = self._several(index) if self._packed else [self._one(index)]
        moved = [(self._moved(a), b if b == end else self._moved(b), end) for a, b, end in cuts if a < b]
        # Only where documents are empty or tiny is there nothing here. Such a sample repeats the next text.
        return [piece for piece in moved if piece[0] < piece[1]] or [self._following(cuts[0][0])]

    def _coordinate(self, document: int) -> int:
        start = self._file._document_start(document)
        # Packed, it counts tokens and overheads. Otherwise it counts samples: one for each document, and one
        # more for each multiple of the size that falls inside it.
        return (
            start + self._overhead * document if self._packed else max(start - 1, 0) // self._size + document
        )

    def _bounds(self, document: int) -> tuple[int, int]:
        start, end = self._file._document_start(document), self._file._document_start(document + 1)
        if not 0 <= start <= end <= self._file.num_tokens:
            raise self._file._damaged(f"document {document}")
        return start, end

    def _one(self, index: int) -> Piece:
        document = bisect_right(self._documents, index, key=self._coordinate) - 1
        (start, end), first = self._bounds(document), self._coordinate(document)
        parts, part = self._coordinate(document + 1) - first, index - first
        return start + (end - start) * part // parts, start + (end - start) * (part + 1) // parts, end

    def _several(self, index: int) -> list[Piece]:
        low, high = index * self._size, (index + 1) * self._size
        pieces = []
        for document in self._documents[bisect_right(self._documents, low, key=self._coordinate) - 1 :]:
            (start, end), shift = self._bounds(document), self._overhead * document
            if start + shift >= high:
                break
            pieces.append((min(max(start, low - shift), end), min(end, high - shift), end))
        return pieces

    def _following(self, position: int) -> Piece:
        position %= self._file.num_tokens
        _, end = self._bounds(bisect_right(self._documents, position, key=self._file._document_start) - 1)
        return position, min(end, position + self._size), end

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
