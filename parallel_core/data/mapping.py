"""Maps a file into memory without keeping it open. Before Python 3.13, `mmap.mmap` holds a descriptor for each."""

from __future__ import annotations

import ctypes
import mmap
import os
import weakref
from functools import cache
from pathlib import Path


def map_file(path: Path) -> memoryview:
    """The file's bytes, read-only. They stay mapped for as long as any view of them lives."""
    with path.open("rb") as file:
        if not (size := os.fstat(file.fileno()).st_size):
            return memoryview(b"")
        # torch's own mappings are writable, so the system may refuse one that is larger than its memory.
        address = _libc().mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), 0)
    if address == ctypes.c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    pages = (ctypes.c_ubyte * size).from_address(address)
    # Threads may read until the very end.
    weakref.finalize(pages, _libc().munmap, address, size).atexit = False
    return memoryview(pages).cast("B").toreadonly()


@cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc
