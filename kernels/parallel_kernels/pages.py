"""Asks Linux to back large CPU results with huge pages, as NumPy does for its arrays.

glibc maps a large block afresh for each allocation, and faulting it in 4 KiB at a time takes longer than
filling it. Where transparent huge pages are always on, or off, this changes nothing.
"""

import ctypes
import functools
import mmap
from typing import Any

import torch
from torch import Tensor

_LEAST_BYTES = 8 << 20
_ADVICE = getattr(mmap, "MADV_HUGEPAGE", None)


@functools.cache
def _madvise() -> Any:
    function = ctypes.CDLL(None).madvise
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return function


def on_huge_pages(fresh: Tensor) -> Tensor:
    """Returns its argument, a contiguous tensor that has not been written yet."""
    if type(fresh) is not Tensor or not fresh.is_cpu or _ADVICE is None or torch.compiler.is_compiling():
        return fresh
    if fresh.nbytes >= _LEAST_BYTES:
        skipped = -fresh.data_ptr() % mmap.PAGESIZE
        _madvise()(fresh.data_ptr() + skipped, fresh.nbytes - skipped - mmap.PAGESIZE, _ADVICE)
    return fresh
