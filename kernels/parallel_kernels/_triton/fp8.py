"""The Triton kernels of `parallel_kernels.fp8`: one read for the scale, and one for both layouts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from parallel_kernels._triton.launch import Tiling, strided_rows
from parallel_kernels._triton.tiles import locate, read, rows_of
from parallel_kernels.fp8 import top_exponent


@triton.jit(do_not_specialize=["rows"])
def _largest_bits(
    LARGEST: tl.tensor,
    X: tl.tensor,
    x_stride: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    tile, _, col = locate(width, COLS)
    row = rows_of(tile, ROWS)
    x = read(X + row * x_stride + col, (row < rows) & (col < width))
    # As integers, magnitudes keep their order and a NaN is the largest. A maximum is the same in any order.
    tl.atomic_max(LARGEST, tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF), sem="relaxed")


@triton.jit(do_not_specialize=["rows"])
def _scaled_cast(
    SCALE: tl.tensor,
    VALUES: tl.tensor,
    COLUMNS: tl.tensor,
    padded_rows: tl.tensor,
    LARGEST: tl.tensor,
    X: tl.tensor,
    x_stride: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    TOP: tl.constexpr,
) -> None:
    tile, _, col = locate(width, COLS)
    row = rows_of(tile, ROWS)
    inside = (row < rows) & (col < width)
    exponent = tl.load(LARGEST) >> 23
    power = tl.maximum(exponent + (1 - TOP), 1)
    scaled = read(X + row * x_stride + col, inside) * ((254 - power) << 23).to(tl.float32, bitcast=True)
    if VALUES is not None:
        tl.store(VALUES + row * width + col, scaled.to(VALUES.dtype.element_ty), mask=inside)
    if COLUMNS is not None:
        at = col.to(tl.int64) * padded_rows + row
        tl.store(COLUMNS + at, scaled.to(COLUMNS.dtype.element_ty), mask=(row < padded_rows) & (col < width))
    if tl.program_id(0) == 0:
        tl.store(SCALE, tl.where(exponent == 0xFF, 0x7FC00000, power << 23).to(tl.float32, bitcast=True))


def scaled_cast(
    scale: Tensor,
    values: Tensor | None,
    columns: Tensor | None,
    x: Tensor,
    dtype: torch.dtype,
    plain: bool,
    transposed: bool,
) -> None:
    largest, source = x.new_zeros(1, dtype=torch.int32), strided_rows(x)
    # Large tiles, so that few programs meet at the atomic, and both layouts are written in whole sectors.
    tiling = Tiling(x.device, x.shape[0], x.shape[1], 128, 128)
    tiling.launch(_largest_bits, largest, *source)
    padded_rows = 0 if columns is None else columns.shape[1]
    tiling.launch(
        _scaled_cast, scale, values, columns, padded_rows, largest, *source, TOP=top_exponent(dtype)
    )
