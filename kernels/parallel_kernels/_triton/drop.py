"""The Triton kernels of `parallel_kernels.drop`, which defines the mask."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from parallel_kernels import hashing
from parallel_kernels._triton.launch import Tiling, strided_rows, vector
from parallel_kernels._triton.tiles import SUMMING_COLS, ColumnSums, locate, read, rows_of, write_partial
from parallel_kernels.drop import cutoff, kept_scale

_INCREMENT = tl.constexpr(hashing.INCREMENT % 2**64)
_FIRST_MULTIPLIER = tl.constexpr(hashing.FIRST_MULTIPLIER % 2**64)
_SECOND_MULTIPLIER = tl.constexpr(hashing.SECOND_MULTIPLIER % 2**64)
# With their types fixed and no specialisation, no value of these compiles a kernel again.
_UNSPECIALIZED = ["key", "first_word", "largest_dropped", "rows"]


@triton.jit
def _mix64(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 30)) * _FIRST_MULTIPLIER
    x = (x ^ (x >> 27)) * _SECOND_MULTIPLIER
    return x ^ (x >> 31)


@triton.jit
def _factors(
    ROW_KEYS: tl.tensor,
    key: tl.tensor,
    first_word: tl.tensor,
    largest_dropped: tl.tensor,
    scale: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    col: tl.tensor,
    PHASE: tl.constexpr,
) -> tl.tensor:
    """`scale` where an element is kept, and 0 where it is dropped."""
    row_key = tl.load(ROW_KEYS + row, mask=row < rows, other=0).to(tl.uint64)
    seed = _mix64(_mix64(row_key + _INCREMENT) ^ key.to(tl.uint64))
    # At a phase of 0 Triton sees that four neighbours share a word, and hashes it once.
    feature = col + PHASE
    word = _mix64(seed + ((feature // 4).to(tl.uint64) + first_word.to(tl.uint64) + 1) * _INCREMENT)
    bits = (word >> ((feature & 3) * 16).to(tl.uint64)).to(tl.int16)
    return tl.where(bits.to(tl.int32) > largest_dropped, scale, 0.0)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _dropout_forward(
    OUT: tl.tensor,
    X: tl.tensor,
    x_stride: tl.tensor,
    BIAS: tl.tensor,
    RESIDUAL: tl.tensor,
    residual_stride: tl.tensor,
    ROW_KEYS: tl.tensor,
    key: tl.int64,
    first_word: tl.int64,
    largest_dropped: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    PHASE: tl.constexpr,
) -> None:
    tile, _, col = locate(width, COLS)
    row = rows_of(tile, ROWS)
    inside = (row < rows) & (col < width)
    x = read(X + row * x_stride + col, inside)
    if BIAS is not None:
        x += read(BIAS + col, col < width)
    if ROW_KEYS is not None:
        x *= _factors(ROW_KEYS, key, first_word, largest_dropped, scale, row, rows, col, PHASE)
    if RESIDUAL is not None:
        x += read(RESIDUAL + row * residual_stride + col, inside)
    tl.store(OUT + row * width + col, x, mask=inside)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def _dropout_backward(
    X_GRAD: tl.tensor,
    BIAS_PARTIAL: tl.tensor,
    GRAD: tl.tensor,
    grad_stride: tl.tensor,
    ROW_KEYS: tl.tensor,
    key: tl.int64,
    first_word: tl.int64,
    largest_dropped: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    PHASE: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    group, groups, col = locate(width, COLS)
    bias_sums = tl.zeros((ROWS, COLS), tl.float32)
    for tile in tl.range(group, tl.cdiv(rows, ROWS), groups, num_stages=STAGES):
        row = rows_of(tile, ROWS)
        inside = (row < rows) & (col < width)
        grad = read(GRAD + row * grad_stride + col, inside)
        if ROW_KEYS is not None:
            grad *= _factors(ROW_KEYS, key, first_word, largest_dropped, scale, row, rows, col, PHASE)
        bias_sums += grad
        tl.store(X_GRAD + row * width + col, grad, mask=inside)
    if BIAS_PARTIAL is not None:
        write_partial(BIAS_PARTIAL, bias_sums, group, col, width)


def _mask_arguments(x: Tensor, row_keys: Tensor, p: float, key: int, offset: int) -> tuple[object, ...]:
    keys = row_keys.expand(x.shape[:-1]).contiguous() if p else None
    return keys, key, offset // 4, cutoff(p), kept_scale(p)


def dropout_forward(
    result: Tensor,
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    row_keys: Tensor,
    p: float,
    key: int,
    offset: int,
) -> None:
    inputs = (*strided_rows(x), vector(bias), *strided_rows(residual))
    mask = _mask_arguments(x, row_keys, p, key, offset)
    Tiling.of_elements(x).launch(_dropout_forward, result, *inputs, *mask, PHASE=offset % 4)


def dropout_backward(
    x_grad: Tensor,
    bias_grad: Tensor | None,
    grad: Tensor,
    row_keys: Tensor,
    p: float,
    key: int,
    offset: int,
    *_dtypes: torch.dtype | None,
) -> None:
    tiling = (
        Tiling.of_elements(grad) if bias_grad is None else Tiling.of_elements(grad, max_cols=SUMMING_COLS)
    )
    sums = ColumnSums(tiling, bias_grad)
    arguments = (
        x_grad,
        *sums.partials,
        *strided_rows(grad),
        *_mask_arguments(grad, row_keys, p, key, offset),
    )
    tiling.launch(
        _dropout_backward, *arguments, programs=sums.programs, PHASE=offset % 4, STAGES=sums.stages(grad)
    )
    sums.finish()
