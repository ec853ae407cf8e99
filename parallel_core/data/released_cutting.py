"""How release 0.1 cut documents into samples. A run that began under it keeps to that, or it would repeat text."""

from __future__ import annotations

import copy
from bisect import bisect_right
from typing import Any

from torch.utils.data import ConcatDataset

from parallel_core.data.blend import Blend, Mixture, with_sources
from parallel_core.data.objective import Objective
from parallel_core.data.windows import Piece, Windows, equal_piece


def with_released_cutting(dataset: Any, _outer: tuple[int, ...] = ()) -> Any:
    """A copy in which every objective cuts as the release did, or the dataset itself if it holds none.

    As in the release, an objective or a blend inside a user's dataset then gives its first epoch each time.
    """
    if isinstance(dataset, Objective):
        twin = copy.copy(dataset)
        twin._windows, twin._as_released = _ReleasedWindows(dataset._windows, packed=dataset.packed), True
        return twin
    outer = (*_outer, id(dataset))
    if isinstance(dataset, Blend):
        blend = with_sources(
            dataset, (with_released_cutting(part, outer) for part in Mixture(dataset).sources)
        )
        blend._as_released = True
        return blend
    if type(dataset) is ConcatDataset:
        return ConcatDataset([with_released_cutting(part, outer) for part in dataset.datasets])
    wrapped = {
        name: inner
        for name, value in getattr(dataset, "__dict__", {}).items()
        if hasattr(type(value), "__getitem__")
        and id(value) not in outer
        and (inner := with_released_cutting(value, outer)) is not value
    }
    if wrapped:
        dataset = copy.copy(dataset)
        vars(dataset).update(wrapped)
    return dataset


class _ReleasedWindows(Windows):
    """Unpacked, a document has one sample, and one more for each multiple of the size that falls inside it."""

    def __init__(self, windows: Windows, *, packed: bool) -> None:
        vars(self).update(vars(windows))
        self._packed = packed
        end = self._coordinate(len(self._documents))
        self.count = -((self._overhead - end) // self._size) if packed else end

    def pieces(self, index: int) -> list[Piece]:
        cuts = self._several(index) if self._packed else [self._one(index)]
        return self._moved_pieces(cuts) or [self._following(cuts[0][0])]

    def _coordinate(self, document: int) -> int:
        if self._packed:
            return super()._coordinate(document)
        return max(self._file._document_start(document) - 1, 0) // self._size + document

    def _one(self, index: int) -> Piece:
        document = bisect_right(self._documents, index, key=self._coordinate) - 1
        first = self._coordinate(document)
        return equal_piece(*self._bounds(document), index - first, self._coordinate(document + 1) - first)

    def _following(self, position: int) -> Piece:
        position %= self._file.num_tokens
        _, end = self._bounds(bisect_right(self._documents, position, key=self._file._document_start) - 1)
        return position, min(end, position + self._size), end
