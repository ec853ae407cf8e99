"""The Triton kernels of `parallel_kernels.softmax`. Rows that fit in registers are read once, others twice."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from parallel_kernels._triton.launch import Tiling, strided_grid, strided_rows
from parallel_kernels._triton.tiles import read, rows_of

_MAX_COLS = 16384
_LOOP_COLS = 4096


@triton.jit
def finite_peak(peak: tl.tensor) -> tl.tensor:
    """What to subtract before `exp`. With nothing but `-inf`, subtracting the maximum would give NaN."""
    return tl.where(peak == -float("inf"), 0.0, peak)


@triton.jit
def _offsets(strides: tl.tuple, row: tl.tensor, heads: tl.tensor, queries: tl.tensor) -> tl.tensor:
    matrix = row // queries
    return matrix // heads * strides[0] + matrix % heads * strides[1] + row % queries * strides[2]


@triton.jit
def _logits(
    SCORES: tl.tensor,
    BIAS: tl.tensor,
    MASK: tl.tensor,
    offsets: tl.tuple,
    scale: tl.tensor,
    last_key: tl.tensor,
    col: tl.tensor,
    inside: tl.tensor,
    CAUSAL: tl.constexpr,
) -> tl.tensor:
    visible = inside
    if CAUSAL:
        visible &= col <= last_key
        # Hidden keys are not read, in runs of 16 so that the loads stay wide.
        inside &= col // 16 * 16 <= last_key
    logits = read(SCORES + offsets[0] + col, inside) * scale
    if BIAS is not None:
        logits += read(BIAS + offsets[1] + col, inside)
    if MASK is not None:
        visible &= tl.load(MASK + offsets[2] + col, mask=inside, other=0) != 0
    return tl.where(visible, logits, -float("inf"))


@triton.jit(do_not_specialize=["heads", "queries", "rows"])
def _softmax_forward(
    PROBS: tl.tensor,
    SCORES: tl.tensor,
    scores_strides: tl.tuple,
    BIAS: tl.tensor,
    bias_strides: tl.tuple,
    MASK: tl.tensor,
    mask_strides: tl.tuple,
    scale: tl.tensor,
    heads: tl.tensor,
    queries: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    CAUSAL: tl.constexpr,
    WHOLE_ROWS: tl.constexpr,
) -> None:
    row = rows_of(tl.program_id(0), ROWS)
    offsets = (
        _offsets(scores_strides, row, heads, queries),
        _offsets(bias_strides, row, heads, queries),
        _offsets(mask_strides, row, heads, queries),
    )
    last_key = (row % queries + width - queries).to(tl.int32)
    if WHOLE_ROWS:
        col = tl.arange(0, COLS)[None, :]
        inside = (row < rows) & (col < width)
        logits = _logits(SCORES, BIAS, MASK, offsets, scale, last_key, col, inside, CAUSAL)
        weights = tl.exp(logits - finite_peak(tl.max(logits, 1)[:, None]))
        total = tl.sum(weights, 1)[:, None]
        tl.store(PROBS + row * width + col, weights * (1 / tl.where(total == 0, 1.0, total)), mask=inside)
    else:
        peak = tl.full((ROWS, 1), -float("inf"), tl.float32)
        total = tl.zeros((ROWS, 1), tl.float32)
        for start in range(0, width, COLS):
            col = start + tl.arange(0, COLS)[None, :]
            inside = (row < rows) & (col < width)
            logits = _logits(SCORES, BIAS, MASK, offsets, scale, last_key, col, inside, CAUSAL)
            higher = tl.maximum(peak, tl.max(logits, 1)[:, None])
            shift = finite_peak(higher)
            total = total * tl.exp(peak - shift) + tl.sum(tl.exp(logits - shift), 1)[:, None]
            peak = higher
        factor = 1 / tl.where(total == 0, 1.0, total)
        for start in range(0, width, COLS):
            col = start + tl.arange(0, COLS)[None, :]
            inside = (row < rows) & (col < width)
            logits = _logits(SCORES, BIAS, MASK, offsets, scale, last_key, col, inside, CAUSAL)
            tl.store(PROBS + row * width + col, tl.exp(logits - finite_peak(peak)) * factor, mask=inside)


@triton.jit(do_not_specialize=["rows"])
def _softmax_backward(
    SCORES_GRAD: tl.tensor,
    PROBS: tl.tensor,
    probs_stride: tl.tensor,
    GRAD: tl.tensor,
    grad_stride: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    WHOLE_ROWS: tl.constexpr,
) -> None:
    row = rows_of(tl.program_id(0), ROWS)
    expected = tl.zeros((ROWS, 1), tl.float32)
    if not WHOLE_ROWS:
        for start in range(0, width, COLS):
            col = start + tl.arange(0, COLS)[None, :]
            inside = (row < rows) & (col < width)
            probs = read(PROBS + row * probs_stride + col, inside)
            expected += tl.sum(probs * read(GRAD + row * grad_stride + col, inside), 1)[:, None]
    for start in range(0, COLS if WHOLE_ROWS else width, COLS):
        col = start + tl.arange(0, COLS)[None, :]
        inside = (row < rows) & (col < width)
        probs = read(PROBS + row * probs_stride + col, inside)
        grad = read(GRAD + row * grad_stride + col, inside)
        if WHOLE_ROWS:
            expected = tl.sum(probs * grad, 1)[:, None]
        tl.store(SCORES_GRAD + row * width + col, probs * (grad - expected) * scale, mask=inside)


def _launch(kernel: triton.JITFunction, out: Tensor, *args: object, **constants: bool) -> None:
    tiling = Tiling.of_rows(out, max_cols=_MAX_COLS if out.shape[-1] <= _MAX_COLS else _LOOP_COLS)
    tiling.launch(kernel, out, *args, programs=tiling.row_tiles, WHOLE_ROWS=tiling.whole_rows, **constants)


def softmax_forward(
    probs: Tensor, scores: Tensor, bias: Tensor | None, mask: Tensor | None, scale: float, causal: bool
) -> None:
    mask = None if mask is None else mask.view(torch.uint8)
    inputs = [part for x in (scores, bias, mask) for part in strided_grid(x, scores.shape)]
    heads, queries = (1, 1, *scores.shape)[-3:-1]
    _launch(_softmax_forward, probs, *inputs, scale, heads, queries, CAUSAL=causal)


def softmax_backward(scores_grad: Tensor, probs: Tensor, grad: Tensor, scale: float) -> None:
    _launch(_softmax_backward, scores_grad, *strided_rows(probs), *strided_rows(grad), scale)
