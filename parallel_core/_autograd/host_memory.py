"""Moves the memory of saved tensors to pinned pages and back.

Every copy runs on one side stream. So its order alone keeps a page from being written while it is still read, and
the host never has to ask whether a copy has ended.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from parallel_core import _devices, _torch
from parallel_core._autograd.recompute import pack_plainly

# A power of two, since torch rounds pinned memory up to one. It takes the link about a millisecond.
PAGE_BYTES = 2**25


class _Page:
    """Goes back to its pool with the last storage that lies in it."""

    def __init__(self, memory: Any, free: list[Any]) -> None:
        self.memory, self._free, self.used = memory, free, 0

    def __del__(self) -> None:
        self._free.append(self.memory)


class PagePool:
    """Pages of one size, which storages fill end to end, so that new shapes need no new buffers.

    Attributes:
        pinned_bytes: The size of all its pages, which is the most that were ever in use at once.
        stored_bytes: All that it has been given so far.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self.pinned_bytes, self.stored_bytes = device, 0, 0
        self._free: list[Any] = []
        self._open: weakref.ref[_Page] | None = None

    def take(self, size: int) -> Iterator[tuple[_Page, slice]]:
        self.stored_bytes += size
        while size:
            page = None if self._open is None else self._open()
            if page is None or page.used == PAGE_BYTES:
                page = _Page(self._free.pop() if self._free else self._allocate(), self._free)
                self._open = weakref.ref(page)
            part = min(size, PAGE_BYTES - page.used)
            page.used, size = page.used + part, size - part
            yield page, slice(page.used - part, page.used)

    def _allocate(self) -> Tensor | None:
        self.pinned_bytes += PAGE_BYTES
        return None if self._device.type == "meta" else _devices.pinned_bytes(PAGE_BYTES, self._device)


class SavedStorage:
    """One storage, and each view of it that autograd has saved.

    Attributes:
        views: Each with its version, as `pack_plainly` gives them. Empty while the values are on the host alone.
        places: Where on the host they are, once they have been sent.
        tries: How often it could not leave, because something else held it.
    """

    def __init__(self, size: int, stream: _devices.CopyStream) -> None:
        self._size, self._stream, self.tries = size, stream, 0
        self.views: list[tuple[Tensor, int]] = []
        self.places: list[tuple[_Page, slice]] = []
        self._layouts: list[tuple[Any, ...]] = []
        self._copying: Any = None

    def add(self, x: Tensor) -> int:
        self.views.append(pack_plainly(x))
        self._layouts.append((x.dtype, x.shape, x.stride(), x.storage_offset()))
        return len(self.views) - 1

    def can_leave(self) -> bool:
        """Only if nothing else holds it does a copy free memory. Then nothing can write to it meanwhile, either."""
        unchanged = all(x._version == version for x, version in self.views)
        return unchanged and not _torch.storage_is_shared(self.views[0][0], len(self.views))

    def send(self, pool: PagePool) -> None:
        x = self.views[0][0]
        whole = x.as_strided((self._size // x.element_size(),), (1,), 0).view(torch.uint8)
        self.places = list(pool.take(self._size))
        self._copying = self._stream.copy([(host, here) for here, host in self._pieces(whole)])

    def allocate(self) -> Tensor:
        whole = torch.empty(self._size, dtype=torch.uint8, device=self._stream.device)
        # Through `data`, the views do not take the copy into them for a change in place.
        data = whole.data
        self.views = [pack_plainly(data.view(dtype).as_strided(*rest)) for dtype, *rest in self._layouts]
        return whole

    def fetch(self, whole: Tensor) -> None:
        self._copying = self._stream.copy(self._pieces(whole))

    def settle(self) -> None:
        """Have the main stream wait for the copy, as it must before the memory is read or freed."""
        copying, self._copying = self._copying, None
        if copying is not None:
            self._stream.join(copying)

    __del__ = settle

    def free_device(self) -> None:
        self.settle()
        self.views = []

    def _pieces(self, whole: Tensor) -> Sequence[tuple[Tensor, Tensor]]:
        if whole.is_meta:
            return []
        parts = whole.split([span.stop - span.start for _, span in self.places])
        return [(part, page.memory[span]) for part, (page, span) in zip(parts, self.places, strict=True)]
