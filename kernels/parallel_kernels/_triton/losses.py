"""The Triton kernels of `parallel_kernels.losses`. Each reads the logits once, and skips ignored rows."""

import triton
import triton.language as tl
from torch import Tensor

from parallel_kernels._triton.launch import Tiling, launch, power_of_two, strided_rows, vector, warps_for
from parallel_kernels._triton.softmax import finite_peak
from parallel_kernels._triton.tiles import locate, read, rows_of

_MAX_COLS = 4096
# A run is the 16-bit logits of one 128-bit load.
_RUN = 8


@triton.jit(do_not_specialize=["start", "ignore_index"])
def _logits_statistics(
    STATISTICS: tl.tensor,
    LOGITS: tl.tensor,
    logits_stride: tl.tensor,
    TARGET: tl.tensor,
    start: tl.tensor,
    ignore_index: tl.tensor,
    width: tl.tensor,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
    WITH_SUM: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits_row = LOGITS + row * logits_stride
    target = tl.load(TARGET + row)
    # Each run keeps its own maximum, so threads need not meet until the row ends.
    peaks = tl.full((RUNS,), -float("inf"), tl.float32)
    totals = tl.zeros((RUNS,), tl.float32)
    sums = tl.zeros((RUNS,), tl.float32)
    for first in range(0, tl.where(target == ignore_index, 0, width), RUNS * RUN):
        col = first + tl.arange(0, RUNS)[:, None] * RUN + tl.arange(0, RUN)[None, :]
        logits = read(logits_row + col, col < width)
        if WITH_SUM:
            sums += tl.sum(logits, 1)
        logits = tl.where(col < width, logits, -float("inf"))
        higher = tl.maximum(peaks, tl.max(logits, 1))
        shifts = finite_peak(higher)
        totals = totals * tl.exp(peaks - shifts) + tl.sum(tl.exp(logits - shifts[:, None]), 1)
        peaks = higher
    peak = tl.max(peaks, 0)
    total = tl.sum(totals * tl.exp(peaks - finite_peak(peak)), 0)
    column = target - start
    tl.store(STATISTICS + 3 * row, peak + tl.log(tl.where(total == 0, 1.0, total)))
    tl.store(STATISTICS + 3 * row + 1, read(logits_row + column, (column >= 0) & (column < width)))
    tl.store(STATISTICS + 3 * row + 2, tl.sum(sums, 0))


@triton.jit(do_not_specialize=["start", "rows"])
def _logits_gradient(
    LOGITS_GRAD: tl.tensor,
    LOGITS: tl.tensor,
    logits_stride: tl.tensor,
    TARGET: tl.tensor,
    LSE: tl.tensor,
    SCALES: tl.tensor,
    start: tl.tensor,
    on_target: tl.tensor,
    on_each: tl.tensor,
    z_loss: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    tile, _, col = locate(width, COLS)
    row = rows_of(tile, ROWS)
    scale = read(SCALES + row, row < rows)
    used = scale != 0
    lse = read(LSE + row, used)
    column = (tl.load(TARGET + row, mask=row < rows, other=0) - start).to(tl.int32)
    probs = tl.exp(read(LOGITS + row * logits_stride + col, used & (col < width)) - lse)
    grad = probs * (1 + 2 * z_loss * lse) - tl.where(col == column, on_target + on_each, on_each)
    tl.store(LOGITS_GRAD + row * width + col, grad * scale, mask=(row < rows) & (col < width))


def logits_statistics(
    statistics: Tensor, logits: Tensor, target: Tensor, start: int, ignore_index: int, with_sum: bool
) -> None:
    width = logits.shape[-1]
    cols = min(max(power_of_two(width), _RUN), _MAX_COLS)
    arguments = (statistics, *strided_rows(logits), vector(target), start, ignore_index, width)
    constants = (cols // _RUN, _RUN, with_sum)
    launch(_logits_statistics, len(target), *arguments, *constants, num_warps=warps_for(logits.device, cols))


def logits_gradient(
    logits_grad: Tensor,
    logits: Tensor,
    target: Tensor,
    lse: Tensor,
    scales: Tensor,
    start: int,
    total: int,
    smoothing: float,
    z_loss: float,
) -> None:
    inputs = (*strided_rows(logits), vector(target), vector(lse), vector(scales))
    options = (start, 1 - smoothing, smoothing / total, z_loss)
    # Wide tiles, even where they don't divide the row: each of them reads the row's three numbers again.
    Tiling.of_rows(logits, max_cols=2048).launch(_logits_gradient, logits_grad, *inputs, *options)
