"""Tensors seen as rows: every kernel works along the last dimension, whatever comes before it."""

import math

import torch
from torch import Tensor


def as_rows(x: Tensor) -> Tensor:
    """`x` as `[rows, width]`: a view wherever the strides allow one, and so of every contiguous output."""
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def wide_dtype(x: Tensor) -> torch.dtype:
    """The type of the arithmetic and the statistics for `x`: at least fp32."""
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def new_like(x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Contiguous room for a tensor of the shape of `x`."""
    return torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)


def new_row_statistic(x: Tensor) -> Tensor:
    """Room for one number for each row of `x`."""
    return x.new_empty((math.prod(x.shape[:-1]),), dtype=wide_dtype(x))


def new_parameter_grad(x: Tensor, dtype: torch.dtype | None) -> Tensor | None:
    """Room for the gradient of a vector that every row of `x` shares. No `dtype` means it is not wanted."""
    return None if dtype is None else x.new_empty(x.shape[-1], dtype=dtype)
