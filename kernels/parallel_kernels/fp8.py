"""The cast that feeds an FP8 matmul: one scale for the tensor, and the values in either layout or both."""

import math

import torch
from torch import Tensor

from parallel_kernels.backend import forced_backend
from parallel_kernels.dispatch import Kernel
from parallel_kernels.errors import InputError

_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


def to_fp8(
    x: Tensor, dtype: torch.dtype, *, plain: bool = True, transposed: bool = False
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    """Scale a matrix into the range of an FP8 type and round it, so that `x ≈ values * scale`.

    The scale is a power of two, so how an element rounds does not depend on the others unless it underflows.
    If `x` has an infinity or a NaN, the scale is NaN. No gradient flows through the results.

    Args:
        x: `[rows, width]`, of 16 or 32 bits.
        dtype: `torch.float8_e4m3fn`, `float8_e5m2`, or one of their `fnuz` forms.
        plain: Whether to make the values as `[rows, width]`.
        transposed: Whether to make them as `[width, rows]`, with zeros after the rows up to a multiple of 16.

    Returns:
        The plain values or `None`, the transposed values or `None`, and the scale as an fp32 scalar.
    """
    if x.ndim != 2 or x.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise InputError(f"x is {x.dtype} of shape {list(x.shape)}. Pass a matrix of 16- or 32-bit floats.")
    if dtype not in _TYPES:
        raise InputError(f"dtype is {dtype}. Use one of {', '.join(map(str, _TYPES))}.")
    with torch.no_grad():
        scale, values, columns = scaled_cast(forced_backend(), x.detach(), dtype, plain, transposed)
    return values, columns, scale


def top_exponent(dtype: torch.dtype) -> int:
    """Scaled values stay below 2 to this power, the largest that the type holds, so none needs clamping."""
    return int(math.log2(torch.finfo(dtype).max))


@Kernel
def scaled_cast(
    x: Tensor, dtype: torch.dtype, plain: bool, transposed: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The scale, the values and their padded transpose."""
    rows, width = x.shape
    return (
        x.new_empty((), dtype=torch.float32),
        x.new_empty(rows, width, dtype=dtype) if plain else None,
        x.new_empty(width, (rows + 15) // 16 * 16, dtype=dtype) if transposed else None,
    )
