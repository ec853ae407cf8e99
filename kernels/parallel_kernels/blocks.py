"""Blocks of rows small enough that several passes over one stay in the CPU's cache."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from parallel_kernels.backend import exporting
from parallel_kernels.hardware import capabilities
from parallel_kernels.rows import as_rows, wide_dtype

# Sized for the last-level cache: smaller blocks lose more to the cost of each call than they gain.
_ELEMENTS_PER_THREAD = 2**19
# On a GPU the blocks only bound the fp32 temporaries.
_DEVICE_ELEMENTS = 2**26


def row_blocks(x: Tensor, *others: Tensor | None, copies: int = 1) -> Iterator[tuple[Any, ...]]:
    """The same rows of every tensor, as matrices. `x` sets their number, and `None` stays `None`.

    The blocks are smaller for work that holds several fp32 `copies` of one at a time.
    """
    matrices = [other if other is None or other.ndim == 2 else as_rows(other) for other in others]
    return leading_blocks(as_rows(x), *matrices, inner=1, copies=copies)


def leading_blocks(
    x: Tensor, *others: Tensor | None, inner: int, copies: int = 1
) -> Iterator[tuple[Any, ...]]:
    """Matching views of `x` and of tensors that broadcast to it. The last `inner` dimensions stay whole."""
    elements = _ELEMENTS_PER_THREAD * torch.get_num_threads() if _in_cache(x) else _DEVICE_ELEMENTS
    elements //= copies
    if exporting() or x.numel() <= elements or x.shape[:-inner].numel() == 1:
        yield x, *others
        return
    dim = next(dim for dim in range(-x.ndim, -inner) if x.shape[dim] > 1)
    size = x.shape[dim]
    step = max(1, elements * size // x.numel())
    for start in range(0, size, step):
        length = min(step, size - start)
        parts = (_narrowed(other, dim, start, length) for other in others)
        yield from leading_blocks(x.narrow(dim, start, length), *parts, inner=inner, copies=copies)


def _in_cache(x: Tensor) -> bool:
    return not (capabilities(x.device).gpu or x.is_meta)


def _narrowed(x: Tensor | None, dim: int, start: int, length: int) -> Tensor | None:
    return x if x is None or x.ndim < -dim or x.shape[dim] == 1 else x.narrow(dim, start, length)


def widen(x: Tensor) -> Tensor:
    """`x` in at least fp32. It may be `x` itself, so it must not be changed."""
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def column_sums_for(out: Tensor | None, x: Tensor) -> Tensor | None:
    """Zeros to add up the columns of `x` in, if `out` is there to take the result."""
    return None if out is None else x.new_zeros(x.shape[-1], dtype=wide_dtype(x))


def store(out: Tensor | None, value: Tensor | None) -> None:
    """Copy a result, unless it is not wanted."""
    if out is not None and value is not None:
        out.copy_(value)
