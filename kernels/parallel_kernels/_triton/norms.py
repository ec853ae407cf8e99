"""The Triton kernels of `parallel_kernels.norms`. Rows that fit in registers are read once, others twice."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from parallel_kernels._triton.launch import Tiling, strided_rows, vector
from parallel_kernels._triton.tiles import SUMMING_COLS, ColumnSums, locate, read, rows_of, write_partial

_FORWARD_COLS = 16384
# Backward also holds the weight and two running sums for each column.
_BACKWARD_COLS = 8192
_LOOP_COLS = 4096


@triton.jit
def _input(
    X_ROW: tl.tensor,
    RESIDUAL: tl.tensor,
    residual_row: tl.tensor,
    col: tl.tensor,
    inside: tl.tensor,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    x = read(X_ROW + col, inside)
    if RESIDUAL is not None:
        # Backward sees the sum as it is stored, so the statistics must be of that too.
        x = (x + read(RESIDUAL + residual_row + col, inside)).to(DTYPE).to(tl.float32)
    return x


@triton.jit
def _normalize_rows(
    x: tl.tensor,
    MEAN: tl.tensor,
    RSTD: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    inside: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
) -> tl.tensor:
    """Whole rows, normalised. It stores their statistics, and centres them only if there is a `MEAN`."""
    if MEAN is not None:
        mean = tl.sum(x, 1)[:, None] / width
        tl.store(MEAN + row, mean, mask=row < rows)
        x = tl.where(inside, x - mean, 0.0)
    rstd = tl.rsqrt(tl.sum(x * x, 1)[:, None] / width + eps)
    tl.store(RSTD + row, rstd, mask=row < rows)
    return x * rstd


@triton.jit
def _gain(weight: tl.tensor, ONE_PLUS: tl.constexpr) -> tl.tensor:
    gain = weight.to(tl.float32)
    if ONE_PLUS:
        gain += 1.0
    return gain


@triton.jit
def _affine(
    x: tl.tensor, WEIGHT: tl.tensor, BIAS: tl.tensor, col: tl.tensor, width: tl.tensor, ONE_PLUS: tl.constexpr
) -> tl.tensor:
    if WEIGHT is not None:
        x *= _gain(read(WEIGHT + col, col < width), ONE_PLUS)
    if BIAS is not None:
        x += read(BIAS + col, col < width)
    return x


@triton.jit(do_not_specialize=["rows"])
def _norm_forward(
    NORMED: tl.tensor,
    SUMMED: tl.tensor,
    MEAN: tl.tensor,
    RSTD: tl.tensor,
    X: tl.tensor,
    x_stride: tl.tensor,
    RESIDUAL: tl.tensor,
    residual_stride: tl.tensor,
    WEIGHT: tl.tensor,
    BIAS: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    ONE_PLUS: tl.constexpr,
) -> None:
    row = rows_of(tl.program_id(0), ROWS)
    col = tl.arange(0, COLS)[None, :]
    inside = (row < rows) & (col < width)
    x = _input(X + row * x_stride, RESIDUAL, row * residual_stride, col, inside, NORMED.dtype.element_ty)
    if SUMMED is not None:
        tl.store(SUMMED + row * width + col, x, mask=inside)
    x = _normalize_rows(x, MEAN, RSTD, row, rows, inside, width, eps)
    tl.store(NORMED + row * width + col, _affine(x, WEIGHT, BIAS, col, width, ONE_PLUS), mask=inside)


@triton.jit(do_not_specialize=["rows"])
def _wide_norm_forward(
    NORMED: tl.tensor,
    SUMMED: tl.tensor,
    MEAN: tl.tensor,
    RSTD: tl.tensor,
    X: tl.tensor,
    x_stride: tl.tensor,
    RESIDUAL: tl.tensor,
    residual_stride: tl.tensor,
    WEIGHT: tl.tensor,
    BIAS: tl.tensor,
    eps: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    ONE_PLUS: tl.constexpr,
) -> None:
    row = rows_of(tl.program_id(0), ROWS)
    mean = tl.zeros((ROWS, 1), tl.float32)
    squares = tl.zeros((ROWS, 1), tl.float32)
    for start in range(0, width, COLS):
        col = start + tl.arange(0, COLS)[None, :]
        inside = (row < rows) & (col < width)
        x = _input(X + row * x_stride, RESIDUAL, row * residual_stride, col, inside, NORMED.dtype.element_ty)
        if MEAN is not None:
            # Chan's merge of two sets' moments: the mean of squares less the squared mean would cancel.
            count = tl.minimum(width - start, COLS).to(tl.float32)
            tile_mean = tl.sum(x, 1)[:, None] / count
            x = tl.where(inside, x - tile_mean, 0.0)
            shift, share = tile_mean - mean, count / (start + count)
            mean += shift * share
            squares += shift * shift * start * share
        squares += tl.sum(x * x, 1)[:, None]
    rstd = tl.rsqrt(squares / width + eps)
    tl.store(RSTD + row, rstd, mask=row < rows)
    if MEAN is not None:
        tl.store(MEAN + row, mean, mask=row < rows)
    for start in range(0, width, COLS):
        col = start + tl.arange(0, COLS)[None, :]
        inside = (row < rows) & (col < width)
        x = _input(X + row * x_stride, RESIDUAL, row * residual_stride, col, inside, NORMED.dtype.element_ty)
        if SUMMED is not None:
            tl.store(SUMMED + row * width + col, x, mask=inside)
        tl.store(
            NORMED + row * width + col,
            _affine((x - mean) * rstd, WEIGHT, BIAS, col, width, ONE_PLUS),
            mask=inside,
        )


@triton.jit
def _standardized(
    X_ROW: tl.tensor,
    MEAN: tl.tensor,
    rstd: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    col: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    """Outside the row it is not 0, but it only ever multiplies a gradient, which is."""
    x = read(X_ROW + col, inside)
    if MEAN is not None:
        x -= read(MEAN + row, row < rows)
    return x * rstd


@triton.jit(do_not_specialize=["rows"])
def _wide_norm_row_sums(
    SUMS: tl.tensor,
    X: tl.tensor,
    x_stride: tl.tensor,
    GRAD: tl.tensor,
    grad_stride: tl.tensor,
    WEIGHT: tl.tensor,
    MEAN: tl.tensor,
    RSTD: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    ONE_PLUS: tl.constexpr,
) -> None:
    row = rows_of(tl.program_id(0), ROWS)
    rstd = read(RSTD + row, row < rows)
    along = tl.zeros((ROWS, COLS), tl.float32)
    total = tl.zeros((ROWS, COLS), tl.float32)
    for start in range(0, width, COLS):
        col = start + tl.arange(0, COLS)[None, :]
        inside = (row < rows) & (col < width)
        grad = _affine(read(GRAD + row * grad_stride + col, inside), WEIGHT, None, col, width, ONE_PLUS)
        along += grad * _standardized(X + row * x_stride, MEAN, rstd, row, rows, col, inside)
        total += grad
    tl.store(SUMS + 2 * row, tl.sum(along, 1)[:, None], mask=row < rows)
    tl.store(SUMS + 2 * row + 1, tl.sum(total, 1)[:, None], mask=row < rows)


@triton.jit(do_not_specialize=["rows"])
def _norm_backward(
    X_GRAD: tl.tensor,
    WEIGHT_PARTIAL: tl.tensor,
    BIAS_PARTIAL: tl.tensor,
    SUMS: tl.tensor,
    SUMMED_GRAD: tl.tensor,
    summed_stride: tl.tensor,
    X: tl.tensor,
    x_stride: tl.tensor,
    GRAD: tl.tensor,
    grad_stride: tl.tensor,
    WEIGHT: tl.tensor,
    MEAN: tl.tensor,
    RSTD: tl.tensor,
    rows: tl.tensor,
    width: tl.constexpr,  # A constant frees the registers of the column masks.
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STAGES: tl.constexpr,
    ONE_PLUS: tl.constexpr,
) -> None:
    group, groups, col = locate(width, COLS)
    if WEIGHT is not None:
        weight = tl.load(WEIGHT + col, mask=col < width, other=0.0)
    weight_sums = tl.zeros((ROWS, COLS), tl.float32)
    bias_sums = tl.zeros((ROWS, COLS), tl.float32)
    for tile in tl.range(group, tl.cdiv(rows, ROWS), groups, num_stages=STAGES):
        row = rows_of(tile, ROWS)
        inside = (row < rows) & (col < width)
        rstd = read(RSTD + row, row < rows)
        x = _standardized(X + row * x_stride, MEAN, rstd, row, rows, col, inside)
        grad = read(GRAD + row * grad_stride + col, inside)
        weight_sums += grad * x
        bias_sums += grad
        if WEIGHT is not None:
            grad *= _gain(weight, ONE_PLUS)
        if SUMS is None:
            along, total = tl.sum(grad * x, 1)[:, None], tl.sum(grad, 1)[:, None]
        else:
            along, total = read(SUMS + 2 * row, row < rows), read(SUMS + 2 * row + 1, row < rows)
        grad -= x * (along / width)
        if MEAN is not None:
            grad -= total / width
        grad *= rstd
        if SUMMED_GRAD is not None:
            # Rounded first, as when autograd adds the two: fusing the add then changes no bit of any gradient.
            grad = grad.to(X_GRAD.dtype.element_ty).to(tl.float32)
            grad += read(SUMMED_GRAD + row * summed_stride + col, inside)
        tl.store(X_GRAD + row * width + col, grad, mask=inside)
    if WEIGHT_PARTIAL is not None:
        write_partial(WEIGHT_PARTIAL, weight_sums, group, col, width)
    if BIAS_PARTIAL is not None:
        write_partial(BIAS_PARTIAL, bias_sums, group, col, width)


def norm_forward(
    normed: Tensor,
    summed: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    _center: bool,
    one_plus: bool,
) -> None:
    tiling = Tiling.of_rows(x, max_cols=_FORWARD_COLS if x.shape[-1] <= _FORWARD_COLS else _LOOP_COLS)
    inputs = (*strided_rows(x), *strided_rows(residual), vector(weight), vector(bias))
    kernel = _norm_forward if tiling.whole_rows else _wide_norm_forward
    # For the widest rows, ptxas would spill to fit two programs on a processor. Half the threads fit without.
    warps = tiling.warps // 2 if tiling.tile_cols == _FORWARD_COLS else tiling.warps
    tiling.launch(
        kernel,
        normed,
        summed,
        mean,
        rstd,
        *inputs,
        eps,
        programs=tiling.row_tiles,
        num_warps=warps,
        ONE_PLUS=one_plus,
    )


def norm_backward(
    x_grad: Tensor,
    weight_grad: Tensor | None,
    bias_grad: Tensor | None,
    x: Tensor,
    grad: Tensor,
    summed_grad: Tensor | None,
    weight: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor,
    one_plus: bool,
    *_dtypes: torch.dtype | None,
) -> None:
    inputs = (*strided_rows(x), *strided_rows(grad), vector(weight), vector(mean), vector(rstd))
    tiling, row_sums = Tiling.of_rows(x, max_cols=_BACKWARD_COLS, elements=4096), None
    if not tiling.whole_rows:
        row_sums = rstd.new_empty(tiling.rows, 2)
        tiling = Tiling.of_rows(x, max_cols=_LOOP_COLS)
        tiling.launch(_wide_norm_row_sums, row_sums, *inputs, programs=tiling.row_tiles, ONE_PLUS=one_plus)
        tiling = Tiling.of_elements(x, max_cols=SUMMING_COLS)
    sums = ColumnSums(tiling, weight_grad, bias_grad)
    arguments = (x_grad, *sums.partials, row_sums, *strided_rows(summed_grad), *inputs)
    tiling.launch(
        _norm_backward,
        *arguments,
        programs=sums.programs,
        STAGES=sums.stages(x, grad, summed_grad),
        ONE_PLUS=one_plus,
    )
    sums.finish()
