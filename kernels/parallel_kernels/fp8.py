"""The casts that feed an FP8 matmul, alone or as the last step of the norm or activation before it.

A scale is shared by a `"tensor"`, a `"row"`, a `"block"` of 128 neighbours in a row, or a `"square"` of 128 by 128.
A block's scale is known within one tile, so its cast is one pass. The others first find their maxima.
"""

import math
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from parallel_kernels.backend import forced_backend
from parallel_kernels.dispatch import Kernel
from parallel_kernels.errors import InputError
from parallel_kernels.rows import new_row_statistic

Scaling: TypeAlias = Literal["tensor", "row", "block", "square"]

BLOCK = 128
# The widest row whose weight and column maxima fit in registers beside it.
WIDEST_NORM = 8192
_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


class Source(NamedTuple):
    """A matrix, which the cast's kernels compute tile by tile and never write.

    Attributes:
        x: `[rows, width]`.
        dtype: The type to which the matrix is rounded first, as it would be in memory.
        function: `""` for `x` itself; `"norm"`, or `"one_plus_norm"` with a gain of `1 + weight`; or a gated
            activation, of an `x` that holds the gate and then the up.
        grad: With an activation, its result's gradient. The matrix is then the gradient of `x`.
        mean: With `rstd`, `weight` and `bias`, what a norm needs.
    """

    x: Tensor
    dtype: torch.dtype
    function: str = ""
    grad: Tensor | None = None
    mean: Tensor | None = None
    rstd: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None


class Cast(NamedTuple):
    """A matrix in FP8, for products that sum along its rows and, transposed, for those that sum down its columns.

    The scales of `[outer, inner]` values are a scalar, `[1, outer]` or `[inner / 128, outer]`. Those of squares are
    `[outer / 128, inner / 128]` if `has_compact_scales(inner)`, and otherwise repeated as those of blocks.
    """

    values: Tensor | None
    scales: Tensor | None
    columns: Tensor | None
    column_scales: Tensor | None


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
        source = Source(x.detach(), x.dtype)
        maxima = find_maxima(source, "tensor")
        values, scale, columns, column_scale = scaled_cast(
            forced_backend(), *source, maxima, dtype, "tensor", plain or not transposed, transposed
        )
    return values if plain else None, columns, column_scale if scale is None else scale


def find_maxima(source: Source, scaling: Scaling) -> Tensor | None:
    """What `cast` has to know of the whole matrix. It serves both layouts, whenever each is made."""
    if scaling in ("block", "square"):
        return None
    return cast_maxima(forced_backend(), source.x, source.dtype, source.function, source.grad, scaling)


def cast(
    source: Source, maxima: Tensor | None, dtype: torch.dtype, scaling: Scaling, plain: bool, transposed: bool
) -> Cast:
    """Either layout or both, from one read. For blocks and squares, the width must be a multiple of 128."""
    return Cast(*scaled_cast(forced_backend(), *source, maxima, dtype, scaling, plain, transposed))


def top_exponent(dtype: torch.dtype) -> int:
    """Scaled values stay below 2 to this power, the largest that the type holds, so none needs clamping."""
    return int(math.log2(torch.finfo(dtype).max))


def has_compact_scales(inner: int) -> bool:
    """cuBLAS reads the scales of squares in fours. `torch._scaled_mm` takes no padding, and would be silently wrong."""
    return inner % (4 * BLOCK) == 0


def width_of(x: Tensor, function: str, grad: Tensor | None) -> int:
    """The width of a `Source`'s matrix."""
    return x.shape[1] if function in ("", "norm", "one_plus_norm") or grad is not None else x.shape[1] // 2


def _new_maxima(x: Tensor, width: int, scaling: str) -> Tensor:
    """The bits of fp32 magnitudes: a tensor's, or those of the rows and then of the columns."""
    return x.new_empty(1 if scaling == "tensor" else math.prod(x.shape[:-1]) + width, dtype=torch.int32)


def _new_layout(x: Tensor, outer: int, inner: int, dtype: torch.dtype, scaling: str) -> tuple[Tensor, Tensor]:
    shape: tuple[int, ...] = () if scaling == "tensor" else (1 if scaling == "row" else inner // BLOCK, outer)
    if scaling == "square" and has_compact_scales(inner):
        shape = (outer // BLOCK, inner // BLOCK)
    return x.new_empty(outer, inner, dtype=dtype), x.new_empty(shape, dtype=torch.float32)


@Kernel
def cast_maxima(x: Tensor, rounded: torch.dtype, function: str, grad: Tensor | None, scaling: str) -> Tensor:
    """The maxima of any source but a norm."""
    return _new_maxima(x, width_of(x, function, grad), scaling)


@Kernel
def norm_maxima(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    center: bool,
    one_plus: bool,
    rounded: torch.dtype,
    scaling: str,
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor]:
    """A norm's forward, with the maxima of the normed rows in their place. `residual` has the type of `x`."""
    return (
        None if scaling == "block" else _new_maxima(x, x.shape[-1], scaling),
        None if residual is None else x.new_empty(x.shape),
        new_row_statistic(x) if center else None,
        new_row_statistic(x),
    )


@Kernel
def scaled_cast(
    x: Tensor,
    rounded: torch.dtype,
    function: str,
    grad: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    maxima: Tensor | None,
    dtype: torch.dtype,
    scaling: str,
    plain: bool,
    transposed: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """The fields of a `Cast`, with zeros after the rows where the matmul needs a round number of them."""
    rows, width = x.shape[0], width_of(x, function, grad)
    outer, inner = (1, 16) if scaling in ("tensor", "row") else (16, BLOCK)
    outer, inner = (rows + outer - 1) // outer * outer, (rows + inner - 1) // inner * inner
    return (
        *(_new_layout(x, outer, width, dtype, scaling) if plain else (None, None)),
        *(_new_layout(x, width, inner, dtype, scaling) if transposed else (None, None)),
    )
