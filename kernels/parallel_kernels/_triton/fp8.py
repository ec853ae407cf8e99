"""The Triton kernels of `parallel_kernels.fp8`: at most one read for the maxima, and one for both layouts.

Maxima are taken of the bits of magnitudes. As integers those keep their order, and a NaN is the largest. A maximum
is the same in any order, so atomics leave runs equal.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from parallel_kernels._triton.activations import _activate
from parallel_kernels._triton.launch import Tiling, power_of_two, strided_rows, vector
from parallel_kernels._triton.norms import _affine, _gain, _input, _normalize_rows
from parallel_kernels._triton.tiles import locate, read, rows_of
from parallel_kernels.fp8 import BLOCK, WIDEST_NORM, has_compact_scales, top_exponent, width_of

_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


@triton.jit
def _rounded(x: tl.tensor, ROUNDED: tl.constexpr) -> tl.tensor:
    if ROUNDED == "bf16":
        x = x.to(tl.bfloat16)
    elif ROUNDED == "fp16":
        x = x.to(tl.float16)
    return x


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _tiles(
    X: tl.tensor,
    x_stride: tl.tensor,
    GRAD: tl.tensor,
    grad_stride: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    inside: tl.tensor,
    width: tl.tensor,
    FUNCTION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """A tile of the matrix. A gated gradient has a second, `width` columns further on."""
    first = read(X + row * x_stride + col, inside)
    second = first
    if FUNCTION != "" and FUNCTION != "norm":
        activated, derivative = _activate(first, FUNCTION)
        up = read(X + row * x_stride + width + col, inside)
        if GRAD is None:
            first = activated * up
        else:
            grad = read(GRAD + row * grad_stride + col, inside)
            first, second = grad * up * derivative, grad * activated
    return first, second


@triton.jit(do_not_specialize=["rows"])
def _cast_maxima(
    MAXIMA: tl.tensor,
    X: tl.tensor,
    x_stride: tl.tensor,
    GRAD: tl.tensor,
    grad_stride: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    ROUNDED: tl.constexpr,
    FUNCTION: tl.constexpr,
    SCALING: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    group, groups, col = locate(width, COLS)
    largest = tl.zeros((ROWS, COLS), tl.int32)
    second_largest = tl.zeros((ROWS, COLS), tl.int32)
    for tile in tl.range(group, tl.cdiv(rows, ROWS), groups, num_stages=STAGES):
        row = rows_of(tile, ROWS)
        inside = (row < rows) & (col < width)
        first, second = _tiles(X, x_stride, GRAD, grad_stride, row, col, inside, width, FUNCTION)
        bits = _bits(_rounded(first, ROUNDED))
        largest = tl.maximum(largest, bits)
        if GRAD is not None:
            second_bits = _bits(_rounded(second, ROUNDED))
            second_largest = tl.maximum(second_largest, second_bits)
            bits = tl.maximum(bits, second_bits)
        if SCALING == "row":
            tl.atomic_max(MAXIMA + row, tl.max(bits, 1)[:, None], mask=row < rows, sem="relaxed")
    if SCALING == "row":
        tl.atomic_max(MAXIMA + rows + col, tl.max(largest, 0)[None, :], mask=col < width, sem="relaxed")
        if GRAD is not None:
            down = tl.max(second_largest, 0)[None, :]
            tl.atomic_max(MAXIMA + rows + width + col, down, mask=col < width, sem="relaxed")
    else:
        tl.atomic_max(MAXIMA, tl.max(tl.maximum(largest, second_largest)), sem="relaxed")


@triton.jit(do_not_specialize=["rows"])
def _norm_maxima(
    RSTD: tl.tensor,
    MEAN: tl.tensor,
    SUMMED: tl.tensor,
    MAXIMA: tl.tensor,
    X: tl.tensor,
    x_stride: tl.tensor,
    RESIDUAL: tl.tensor,
    residual_stride: tl.tensor,
    WEIGHT: tl.tensor,
    BIAS: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    width: tl.constexpr,  # A constant frees the registers of the column masks.
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    ROUNDED: tl.constexpr,
    SCALING: tl.constexpr,
    STAGES: tl.constexpr,
    ONE_PLUS: tl.constexpr,
) -> None:
    group, groups, col = locate(width, COLS)
    weight = _gain(read(WEIGHT + col, col < width), ONE_PLUS)
    if BIAS is not None:
        bias = read(BIAS + col, col < width)
    largest = tl.zeros((ROWS, COLS), tl.int32)
    for tile in tl.range(group, tl.cdiv(rows, ROWS), groups, num_stages=STAGES):
        row = rows_of(tile, ROWS)
        inside = (row < rows) & (col < width)
        x = _input(X + row * x_stride, RESIDUAL, row * residual_stride, col, inside, X.dtype.element_ty)
        if SUMMED is not None:
            tl.store(SUMMED + row * width + col, x, mask=inside)
        x = _normalize_rows(x, MEAN, RSTD, row, rows, inside, width, eps)
        if MAXIMA is not None:
            x *= weight
            if BIAS is not None:
                x += bias
            bits = tl.where(inside, _bits(_rounded(x, ROUNDED)), 0)
            largest = tl.maximum(largest, bits)
            if SCALING == "row":
                tl.store(MAXIMA + row, tl.max(bits, 1)[:, None], mask=row < rows)
    if SCALING == "row":
        tl.atomic_max(MAXIMA + rows + col, tl.max(largest, 0)[None, :], mask=col < width, sem="relaxed")
    elif SCALING == "tensor":
        tl.atomic_max(MAXIMA, tl.max(largest), sem="relaxed")


@triton.jit
def _of_rows(STATISTIC: tl.tensor, tile: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """A number for each row, as `[ROWS, 1]`. Loaded in that shape, it would be read again for each column."""
    row = tile * ROWS + tl.arange(0, ROWS)
    return tl.load(STATISTIC + row, mask=row < rows, other=0)[:, None]


@triton.jit
def _write_layout(
    VALUES: tl.tensor,
    SCALES: tl.tensor,
    x: tl.tensor,
    largest: tl.tensor,
    outer: tl.tensor,
    outers: tl.tensor,
    inner: tl.tensor,
    inners: tl.tensor,
    inside: tl.tensor,
    inner_tile: tl.tensor,
    TOP: tl.constexpr,
    SCALING: tl.constexpr,
    COMPACT: tl.constexpr,
) -> None:
    """Scale a tile and write it into `[outers, inners]` values. `largest` is a scalar, or is shaped as `outer`."""
    exponent = largest >> 23
    power = tl.maximum(exponent + (1 - TOP), 1)
    scaled = x.to(tl.float32) * ((254 - power) << 23).to(tl.float32, bitcast=True)
    tl.store(VALUES + outer.to(tl.int64) * inners + inner, scaled.to(VALUES.dtype.element_ty), mask=inside)
    scale = tl.where(exponent == 0xFF, 0x7FC00000, power << 23).to(tl.float32, bitcast=True)
    if SCALING == "tensor":
        tl.store(SCALES, scale, mask=tl.program_id(0) == 0)
    elif SCALING == "row":
        tl.store(SCALES + outer, scale, mask=(outer < outers) & (inner_tile == 0))
    elif COMPACT:
        tl.store(SCALES + outer // 128 * (inners // 128) + inner_tile, scale, mask=outer % 128 == 0)
    else:
        tl.store(SCALES + inner_tile * outers + outer, scale, mask=outer < outers)


@triton.jit(do_not_specialize=["rows", "value_rows"])
def _scaled_cast(
    X: tl.tensor,
    x_stride: tl.tensor,
    GRAD: tl.tensor,
    grad_stride: tl.tensor,
    MEAN: tl.tensor,
    RSTD: tl.tensor,
    WEIGHT: tl.tensor,
    BIAS: tl.tensor,
    MAXIMA: tl.tensor,
    VALUES: tl.tensor,
    SCALES: tl.tensor,
    value_rows: tl.tensor,
    COLUMNS: tl.tensor,
    COLUMN_SCALES: tl.tensor,
    column_rows: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    ROUNDED: tl.constexpr,
    FUNCTION: tl.constexpr,
    SCALING: tl.constexpr,
    TOP: tl.constexpr,
    COMPACT: tl.constexpr,
    COMPACT_COLUMNS: tl.constexpr,
    ONE_PLUS: tl.constexpr,
) -> None:
    tile, _, col = locate(width, COLS)
    row = rows_of(tile, ROWS)
    inside = (row < rows) & (col < width)
    first, second = _tiles(X, x_stride, GRAD, grad_stride, row, col, inside, width, FUNCTION)
    if FUNCTION == "norm":
        if MEAN is not None:
            first -= _of_rows(MEAN, tile, rows, ROWS)
        first = tl.where(
            inside, _affine(first * _of_rows(RSTD, tile, rows, ROWS), WEIGHT, BIAS, col, width, ONE_PLUS), 0.0
        )
    first, second = _rounded(first, ROUNDED), _rounded(second, ROUNDED)
    PARTS: tl.constexpr = 1 if GRAD is None else 2
    for part in tl.static_range(PARTS):
        if (
            part == 1 and SCALING == "block"
        ):  # Registers can't hold two tiles so large. These loads hit the cache.
            _first, second = _tiles(X, x_stride, GRAD, grad_stride, row, col, inside, width, FUNCTION)
            second = _rounded(second, ROUNDED)
        x, at = first if part == 0 else second, col + part * width
        if SCALING == "tensor":
            along = tl.load(MAXIMA)
            down = along
        elif SCALING == "row":
            along = _of_rows(MAXIMA, tile, rows, ROWS)
            down = tl.load(MAXIMA + rows + at, mask=col < width, other=0)
        elif SCALING == "block":
            along, down = tl.max(_bits(x), 1)[:, None], tl.max(_bits(x), 0)[None, :]
        else:
            along = tl.max(_bits(x))
            down = along
        if VALUES is not None:
            stored = (row < value_rows) & (col < width)
            col_tile = tl.program_id(0) % tl.cdiv(width, COLS) + part * tl.cdiv(width, COLS)
            _write_layout(
                VALUES, SCALES, x, along, row, value_rows, at, PARTS * width, stored, col_tile,
                TOP, SCALING, COMPACT,
            )  # fmt: skip
        if COLUMNS is not None:
            stored = (row < column_rows) & (col < width)
            # A row scale past the gate's last column is the up's, and another program's to write.
            outers = (part + 1 if SCALING == "row" else PARTS) * width
            _write_layout(
                COLUMNS, COLUMN_SCALES, x, down, at, outers, row, column_rows, stored, tile,
                TOP, SCALING, COMPACT_COLUMNS,
            )  # fmt: skip


def _part_width(x: Tensor, function: str) -> int:
    """The width of the gate, or else of the whole matrix."""
    return width_of(x, function, None)


def _looping_programs(tiling: Tiling) -> int:
    return tiling.resident_groups() * tiling.col_tiles


def cast_maxima(
    maxima: Tensor, x: Tensor, rounded: torch.dtype, function: str, grad: Tensor | None, scaling: str
) -> None:
    width = _part_width(x, function)
    cols = min(power_of_two(width), 256)
    tiling = Tiling(x.device, x.shape[0], width, 4096 // cols, cols)
    tiling.launch(
        _cast_maxima,
        maxima.zero_(),
        *strided_rows(x),
        *strided_rows(grad),
        programs=_looping_programs(tiling),
        ROUNDED=_NAMES[rounded],
        FUNCTION=function,
        SCALING=scaling,
        STAGES=tiling.stages(x, x if function else None, grad),
    )


def norm_maxima(
    maxima: Tensor | None,
    summed: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    _center: bool,
    one_plus: bool,
    rounded: torch.dtype,
    scaling: str,
) -> None:
    tiling = Tiling.of_rows(x, max_cols=WIDEST_NORM, elements=4096)
    tiling.launch(
        _norm_maxima,
        *(rstd, mean, summed, None if maxima is None else maxima.zero_()),
        *(*strided_rows(x), *strided_rows(residual), vector(weight), vector(bias), eps),
        programs=_looping_programs(tiling),
        ROUNDED=_NAMES[rounded],
        SCALING=scaling,
        STAGES=tiling.stages(x, residual),
        ONE_PLUS=one_plus,
    )


def scaled_cast(
    values: Tensor | None,
    scales: Tensor | None,
    columns: Tensor | None,
    column_scales: Tensor | None,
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
    *_layouts: bool,
) -> None:
    one_plus = function == "one_plus_norm"
    function = "norm" if one_plus else function
    # Tiles are large, so that both layouts are written in whole sectors.
    tiling = Tiling(x.device, x.shape[0], _part_width(x, function), BLOCK if maxima is None else 64, BLOCK)
    tiling.launch(
        _scaled_cast,
        *(*strided_rows(x), *strided_rows(grad), vector(mean), vector(rstd), vector(weight), vector(bias)),
        *(maxima, values, scales, 0 if values is None else values.shape[0]),
        *(columns, column_scales, 0 if columns is None else columns.shape[1]),
        ROUNDED=_NAMES[rounded],
        FUNCTION=function,
        SCALING=scaling,
        TOP=top_exponent(dtype),
        COMPACT=scaling == "square" and has_compact_scales(tiling.width),
        COMPACT_COLUMNS=scaling == "square" and has_compact_scales(tiling.rows),
        ONE_PLUS=one_plus,
        num_warps=tiling.warps // 2,
    )
