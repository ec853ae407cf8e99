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
# Triton loads a row in wide pieces only if its mask ends at a multiple of this. So the kernels take the `body`,
# which does, and then the few logits that are left.
_TAIL = tl.constexpr(16)


@triton.jit
def _transformed(logits: tl.tensor, logit_scale: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """Either option may be `None`. 0 stays 0, so what a masked load gave still adds nothing to a sum."""
    if logit_scale is not None:
        logits *= logit_scale
    if softcap is not None:
        x = logits * (1 / softcap)
        # Near 0 the difference would cancel, and the cap would magnify what is lost.
        series = x * (1 + x * x * (x * x * (2 / 15) - 1 / 3))
        logits = softcap * tl.where(tl.abs(x) < 0.1, series, 2 * tl.sigmoid(2 * x) - 1)
    return logits


@triton.jit(do_not_specialize=["start", "ignore_index"])
def _logits_statistics(
    STATISTICS: tl.tensor,
    LOGITS: tl.tensor,
    logits_stride: tl.tensor,
    TARGET: tl.tensor,
    start: tl.tensor,
    ignore_index: tl.tensor,
    logit_scale: tl.tensor,
    softcap: tl.tensor,
    body: tl.tensor,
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
    for first in range(0, tl.where(target == ignore_index, 0, body), RUNS * RUN):
        col = first + tl.arange(0, RUNS)[:, None] * RUN + tl.arange(0, RUN)[None, :]
        logits = _transformed(read(logits_row + col, col < body), logit_scale, softcap)
        if WITH_SUM:
            sums += tl.sum(logits, 1)
        logits = tl.where(col < body, logits, -float("inf"))
        higher = tl.maximum(peaks, tl.max(logits, 1))
        shifts = finite_peak(higher)
        totals = totals * tl.exp(peaks - shifts) + tl.sum(tl.exp(logits - shifts[:, None]), 1)
        peaks = higher
    last = body + tl.arange(0, _TAIL)
    in_tail = (last < width) & (target != ignore_index)
    tail = _transformed(read(logits_row + last, in_tail), logit_scale, softcap)
    logit_sum = tl.sum(sums, 0)
    if WITH_SUM:
        logit_sum += tl.sum(tail, 0)
    tail = tl.where(in_tail, tail, -float("inf"))
    peak = tl.maximum(tl.max(peaks, 0), tl.max(tail, 0))
    shift = finite_peak(peak)
    total = tl.sum(totals * tl.exp(peaks - shift), 0) + tl.sum(tl.exp(tail - shift), 0)
    column = target - start
    tl.store(STATISTICS + 3 * row, peak + tl.log(tl.where(total == 0, 1.0, total)))
    picked = read(logits_row + column, (column >= 0) & (column < width))
    tl.store(STATISTICS + 3 * row + 1, _transformed(picked, logit_scale, softcap))
    tl.store(STATISTICS + 3 * row + 2, logit_sum)


@triton.jit(do_not_specialize=["start", "rows"])
def _logits_gradient(
    LOGITS_GRAD: tl.tensor,
    grad_stride: tl.tensor,
    LOGITS: tl.tensor,
    logits_stride: tl.tensor,
    TARGET: tl.tensor,
    LSE: tl.tensor,
    SCALES: tl.tensor,
    start: tl.tensor,
    on_target: tl.tensor,
    on_each: tl.tensor,
    z_loss: tl.tensor,
    logit_scale: tl.tensor,
    softcap: tl.tensor,
    body: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    HAS_TAIL: tl.constexpr,
) -> None:
    tile, _, col = locate(width, COLS)
    row = rows_of(tile, ROWS)
    scale = read(SCALES + row, row < rows)
    lse = read(LSE + row, scale != 0)
    column = (tl.load(TARGET + row, mask=row < rows, other=0) - start).to(tl.int32)
    logits_row, grad_row = LOGITS + row * logits_stride, LOGITS_GRAD + row * grad_stride
    if logit_scale is not None:
        scale *= logit_scale
    terms = (scale, lse, column, on_target, on_each, z_loss)
    _write_gradient(grad_row, logits_row, col, (row < rows) & (col < body), terms, logit_scale, softcap)
    if HAS_TAIL:
        last = body + tl.arange(0, _TAIL)[None, :]
        first_of_row = tl.program_id(0) % tl.cdiv(width, COLS) == 0
        _write_gradient(
            grad_row,
            logits_row,
            last,
            (row < rows) & (last < width) & first_of_row,
            terms,
            logit_scale,
            softcap,
        )


@triton.jit
def _write_gradient(
    grad_row: tl.tensor,
    logits_row: tl.tensor,
    col: tl.tensor,
    inside: tl.tensor,
    terms: tl.tuple,
    logit_scale: tl.tensor,
    softcap: tl.tensor,
) -> None:
    scale, lse, column, on_target, on_each, z_loss = terms
    logits = _transformed(read(logits_row + col, inside & (scale != 0)), logit_scale, softcap)
    probs = tl.exp(logits - lse)
    grad = probs * (1 + 2 * z_loss * lse) - tl.where(col == column, on_target + on_each, on_each)
    if softcap is not None:
        grad *= 1 - logits * logits * (1 / (softcap * softcap))
    tl.store(grad_row + col, grad * scale, mask=inside)


def _body(width: int) -> int:
    return width - width % _TAIL.value


def _transform(logit_scale: float, softcap: float) -> tuple[float | None, float | None]:
    """A kernel is compiled without the code of an option that is `None`."""
    return None if logit_scale == 1 else logit_scale, softcap or None


def logits_statistics(
    statistics: Tensor,
    logits: Tensor,
    target: Tensor,
    start: int,
    ignore_index: int,
    with_sum: bool,
    logit_scale: float,
    softcap: float,
) -> None:
    width = logits.shape[-1]
    cols = min(max(power_of_two(width), _RUN), _MAX_COLS)
    options = (start, ignore_index, *_transform(logit_scale, softcap))
    arguments = (statistics, *strided_rows(logits), vector(target), *options, _body(width), width)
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
    logit_scale: float,
    softcap: float,
) -> None:
    inputs = (*strided_rows(logits), vector(target), vector(lse), vector(scales))
    options = (
        start,
        1 - smoothing,
        smoothing / total,
        z_loss,
        *_transform(logit_scale, softcap),
        _body(logits.shape[-1]),
    )
    # Wide tiles, even where they don't divide the row: each of them reads the row's three numbers again.
    tiling, out = Tiling.of_rows(logits, max_cols=2048), strided_rows(logits_grad)
    tiling.launch(_logits_gradient, *out, *inputs, *options, HAS_TAIL=_body(tiling.width) < tiling.width)
