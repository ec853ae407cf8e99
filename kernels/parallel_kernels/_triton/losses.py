"""The Triton kernels of `parallel_kernels.losses`. Each reads the logits once, and skips ignored rows."""

from typing import Any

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
TAIL = tl.constexpr(16)
# Its exponential is 0. Unlike -inf, it gives 0 when it is multiplied by that.
_LEAST_LOG = tl.constexpr(-1000.0)


@triton.jit
def transformed(logits: tl.tensor, logit_scale: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    """Either option may be `None`. 0 stays 0, so what a masked load gave still adds nothing to a sum."""
    if logit_scale is not None:
        logits *= logit_scale
    if softcap is not None:
        x = logits * (1 / softcap)
        # Near 0 the difference would cancel, and the cap would magnify what is lost.
        series = x * (1 + x * x * (x * x * (2 / 15) - 1 / 3))
        logits = softcap * tl.where(tl.abs(x) < 0.1, series, 2 * tl.sigmoid(2 * x) - 1)
    return logits


@triton.jit
def _moment(step: tl.tensor, total: tl.tensor, moment: tl.tensor) -> tl.tensor:
    """The sum of `exp(x) * x` when each `x` has moved by `step`. `total` is the sum of `exp(x)` before."""
    return tl.exp(step) * (moment + tl.maximum(step, _LEAST_LOG) * total)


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
    WITH_ENTROPY: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits_row = LOGITS + row * logits_stride
    target = tl.load(TARGET + row)
    # Each run keeps its own maximum, so threads need not meet until the row ends.
    peaks = tl.full((RUNS,), -float("inf"), tl.float32)
    totals = tl.zeros((RUNS,), tl.float32)
    sums = tl.zeros((RUNS,), tl.float32)
    # The sums of exp(x) * x, for x below the run's maximum. Whole logits would cancel in the entropy.
    moments = tl.zeros((RUNS,), tl.float32)
    for first in range(0, tl.where(target == ignore_index, 0, body), RUNS * RUN):
        col = first + tl.arange(0, RUNS)[:, None] * RUN + tl.arange(0, RUN)[None, :]
        logits = transformed(read(logits_row + col, col < body), logit_scale, softcap)
        if WITH_SUM:
            sums += tl.sum(logits, 1)
        logits = tl.where(col < body, logits, -float("inf"))
        higher = tl.maximum(peaks, tl.max(logits, 1))
        shifts = finite_peak(higher)
        if WITH_ENTROPY:
            moments = _moment(peaks - shifts, totals, moments)
            moments += tl.sum(_moment(logits - shifts[:, None], 1.0, 0.0), 1)
        totals = totals * tl.exp(peaks - shifts) + tl.sum(tl.exp(logits - shifts[:, None]), 1)
        peaks = higher
    last = body + tl.arange(0, TAIL)
    in_tail = (last < width) & (target != ignore_index)
    tail = transformed(read(logits_row + last, in_tail), logit_scale, softcap)
    logit_sum = tl.sum(sums, 0)
    if WITH_SUM:
        logit_sum += tl.sum(tail, 0)
    tail = tl.where(in_tail, tail, -float("inf"))
    peak = tl.maximum(tl.max(peaks, 0), tl.max(tail, 0))
    shift = finite_peak(peak)
    total = tl.sum(totals * tl.exp(peaks - shift), 0) + tl.sum(tl.exp(tail - shift), 0)
    total = tl.where(total == 0, 1.0, total)
    column, out = target - start, STATISTICS + (4 if WITH_ENTROPY else 3) * row
    tl.store(out, peak + tl.log(total))
    picked = read(logits_row + column, (column >= 0) & (column < width))
    tl.store(out + 1, transformed(picked, logit_scale, softcap))
    tl.store(out + 2, logit_sum)
    if WITH_ENTROPY:
        moment = tl.sum(_moment(peaks - shift, totals, moments), 0) + tl.sum(
            _moment(tail - shift, 1.0, 0.0), 0
        )
        tl.store(out + 3, tl.log(total) - moment / total)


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
    target_share: tl.tensor,
    each_share: tl.tensor,
    z_loss: tl.tensor,
    logit_scale: tl.tensor,
    softcap: tl.tensor,
    body: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    HAS_TAIL: tl.constexpr,
    FOUR_TERMS: tl.constexpr,
) -> None:
    tile, _, col = locate(width, COLS)
    row = rows_of(tile, ROWS)
    if FOUR_TERMS:
        on_prob, on_log = read(SCALES + 4 * row, row < rows), read(SCALES + 4 * row + 1, row < rows)
        on_target, on_each = read(SCALES + 4 * row + 2, row < rows), read(SCALES + 4 * row + 3, row < rows)
        used = (on_prob != 0) | (on_log != 0) | (on_target != 0) | (on_each != 0)
        lse = read(LSE + row, used)
    else:
        scale = read(SCALES + row, row < rows)
        used = scale != 0
        lse = read(LSE + row, used)
        on_prob, on_log = scale * (1 + 2 * z_loss * lse), 0.0
        on_target, on_each = scale * target_share, scale * each_share
    column = (tl.load(TARGET + row, mask=row < rows, other=0) - start).to(tl.int32)
    places = (LOGITS_GRAD + row * grad_stride, LOGITS + row * logits_stride)
    terms = (used, lse, column, on_prob, on_log, on_target, on_each)
    _write_gradient(places, col, (row < rows) & (col < body), terms, logit_scale, softcap, FOUR_TERMS)
    if HAS_TAIL:
        last = body + tl.arange(0, TAIL)[None, :]
        inside = (row < rows) & (last < width) & (tl.program_id(0) % tl.cdiv(width, COLS) == 0)
        _write_gradient(places, last, inside, terms, logit_scale, softcap, FOUR_TERMS)


@triton.jit
def _write_gradient(
    places: tl.tuple,
    col: tl.tensor,
    inside: tl.tensor,
    terms: tl.tuple,
    logit_scale: tl.tensor,
    softcap: tl.tensor,
    FOUR_TERMS: tl.constexpr,
) -> None:
    grad_row, logits_row = places
    used, lse, column, on_prob, on_log, on_target, on_each = terms
    logits = transformed(read(logits_row + col, inside & used), logit_scale, softcap)
    factor = on_prob + on_log * tl.maximum(logits - lse, _LEAST_LOG) if FOUR_TERMS else on_prob
    grad = tl.exp(logits - lse) * factor - tl.where(col == column, on_target + on_each, on_each)
    tl.store(grad_row + col, before_transform(grad, logits, logit_scale, softcap), mask=inside)


@triton.jit
def before_transform(
    grad: tl.tensor, logits: tl.tensor, logit_scale: tl.tensor, softcap: tl.tensor
) -> tl.tensor:
    """The gradient of the raw logits, from that of the transformed `logits`."""
    if softcap is not None:
        grad *= 1 - logits * logits * (1 / (softcap * softcap))
    if logit_scale is not None:
        grad *= logit_scale
    return grad


def runs_of(logits: Tensor) -> dict[str, int]:
    """The launch settings of a kernel with one program for each row."""
    cols = min(max(power_of_two(logits.shape[-1]), _RUN), _MAX_COLS)
    return {"RUNS": cols // _RUN, "RUN": _RUN, "num_warps": warps_for(logits.device, cols)}


def body_of(width: int) -> int:
    return width - width % TAIL.value


def transform_of(logit_scale: float, softcap: float) -> tuple[float | None, float | None]:
    """A kernel is compiled without the code of an option that is `None`."""
    return None if logit_scale == 1 else logit_scale, softcap or None


def logits_statistics(
    statistics: Tensor,
    logits: Tensor,
    target: Tensor,
    start: int,
    ignore_index: int,
    with_sum: bool,
    with_entropy: bool,
    logit_scale: float,
    softcap: float,
) -> None:
    width = logits.shape[-1]
    options = (start, ignore_index, *transform_of(logit_scale, softcap))
    arguments = (statistics, *strided_rows(logits), vector(target), *options, body_of(width), width)
    constants = {"WITH_SUM": with_sum, "WITH_ENTROPY": with_entropy, **runs_of(logits)}
    launch(_logits_statistics, len(target), *arguments, **constants)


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
        *transform_of(logit_scale, softcap),
        body_of(logits.shape[-1]),
    )
    # Wide tiles, even where they don't divide the row: each of them reads the row's three numbers again.
    tiling, out = Tiling.of_rows(logits, max_cols=2048), strided_rows(logits_grad)
    constants: dict[str, Any] = {
        "HAS_TAIL": body_of(tiling.width) < tiling.width,
        "FOUR_TERMS": scales.ndim == 2,
    }
    tiling.launch(_logits_gradient, *out, *inputs, *options, **constants)
