"""The Triton kernels of `parallel_kernels.divergence`. Each reads both logits once, and skips masked rows."""

import triton
import triton.language as tl
from torch import Tensor

from parallel_kernels._triton.launch import Tiling, launch, strided_rows, vector
from parallel_kernels._triton.losses import (
    TAIL,
    before_transform,
    body_of,
    runs_of,
    transform_of,
    transformed,
)
from parallel_kernels._triton.softmax import finite_peak
from parallel_kernels._triton.tiles import locate, read, rows_of


@triton.jit
def _scores(pointers: tl.tensor, inside: tl.tensor, logit_scale: tl.tensor, softcap: tl.tensor) -> tl.tensor:
    return tl.where(inside, transformed(read(pointers, inside), logit_scale, softcap), -float("inf"))


@triton.jit
def _weighted_gaps(student: tl.tensor, teacher: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """A class that the teacher rules out adds nothing, whatever the student gives it."""
    return tl.exp(teacher - shift) * tl.where(teacher == -float("inf"), 0.0, teacher - student)


@triton.jit
def _whole_row(
    peaks: tl.tensor, totals: tl.tensor, tail: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The log-sum-exp of the runs and the tail; and their sum of exponentials, with the shift that it has."""
    peak = tl.maximum(tl.max(peaks, 0), tl.max(tail, 0))
    shift = finite_peak(peak)
    total = tl.sum(totals * tl.exp(peaks - shift), 0) + tl.sum(tl.exp(tail - shift), 0)
    total = tl.where(total == 0, 1.0, total)
    return peak + tl.log(total), total, shift


@triton.jit
def _divergence_statistics(
    STATISTICS: tl.tensor,
    LOGITS: tl.tensor,
    logits_stride: tl.tensor,
    TEACHER: tl.tensor,
    teacher_stride: tl.tensor,
    MASK: tl.tensor,
    logit_scale: tl.tensor,
    softcap: tl.tensor,
    teacher_scale: tl.tensor,
    teacher_softcap: tl.tensor,
    body: tl.tensor,
    width: tl.tensor,
    RUNS: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    student_row, teacher_row = LOGITS + row * logits_stride, TEACHER + row * teacher_stride
    used = tl.load(MASK + row) != 0
    # Each run keeps its own maxima, so threads need not meet until the row ends.
    peaks = tl.full((RUNS,), -float("inf"), tl.float32)
    teacher_peaks = tl.full((RUNS,), -float("inf"), tl.float32)
    totals = tl.zeros((RUNS,), tl.float32)
    teacher_totals = tl.zeros((RUNS,), tl.float32)
    gaps = tl.zeros((RUNS,), tl.float32)
    for first in range(0, tl.where(used, body, 0), RUNS * RUN):
        col = first + tl.arange(0, RUNS)[:, None] * RUN + tl.arange(0, RUN)[None, :]
        student = _scores(student_row + col, col < body, logit_scale, softcap)
        teacher = _scores(teacher_row + col, col < body, teacher_scale, teacher_softcap)
        higher = tl.maximum(peaks, tl.max(student, 1))
        shifts = finite_peak(higher)
        totals = totals * tl.exp(peaks - shifts) + tl.sum(tl.exp(student - shifts[:, None]), 1)
        peaks = higher
        higher = tl.maximum(teacher_peaks, tl.max(teacher, 1))
        shifts = finite_peak(higher)
        decay = tl.exp(teacher_peaks - shifts)
        teacher_totals = teacher_totals * decay + tl.sum(tl.exp(teacher - shifts[:, None]), 1)
        gaps = gaps * decay + tl.sum(_weighted_gaps(student, teacher, shifts[:, None]), 1)
        teacher_peaks = higher
    last = body + tl.arange(0, TAIL)
    tail = _scores(student_row + last, (last < width) & used, logit_scale, softcap)
    teacher_tail = _scores(teacher_row + last, (last < width) & used, teacher_scale, teacher_softcap)
    lse, _, _ = _whole_row(peaks, totals, tail)
    teacher_lse, total, shift = _whole_row(teacher_peaks, teacher_totals, teacher_tail)
    gap = tl.sum(gaps * tl.exp(teacher_peaks - shift), 0) + tl.sum(
        _weighted_gaps(tail, teacher_tail, shift), 0
    )
    tl.store(STATISTICS + 3 * row, lse)
    tl.store(STATISTICS + 3 * row + 1, teacher_lse)
    tl.store(STATISTICS + 3 * row + 2, gap / total)


@triton.jit(do_not_specialize=["rows"])
def _divergence_gradient(
    LOGITS_GRAD: tl.tensor,
    grad_stride: tl.tensor,
    LOGITS: tl.tensor,
    logits_stride: tl.tensor,
    TEACHER: tl.tensor,
    teacher_stride: tl.tensor,
    LSE: tl.tensor,
    SCALES: tl.tensor,
    logit_scale: tl.tensor,
    softcap: tl.tensor,
    teacher_scale: tl.tensor,
    teacher_softcap: tl.tensor,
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
    terms = (scale, read(LSE + 2 * row, scale != 0), read(LSE + 2 * row + 1, scale != 0))
    places = (LOGITS_GRAD + row * grad_stride, LOGITS + row * logits_stride, TEACHER + row * teacher_stride)
    inside = (row < rows) & (col < body)
    _write_gradient(places, col, inside, terms, logit_scale, softcap, teacher_scale, teacher_softcap)
    if HAS_TAIL:
        last = body + tl.arange(0, TAIL)[None, :]
        in_tail = (row < rows) & (last < width) & (tl.program_id(0) % tl.cdiv(width, COLS) == 0)
        _write_gradient(places, last, in_tail, terms, logit_scale, softcap, teacher_scale, teacher_softcap)


@triton.jit
def _write_gradient(
    places: tl.tuple,
    col: tl.tensor,
    inside: tl.tensor,
    terms: tl.tuple,
    logit_scale: tl.tensor,
    softcap: tl.tensor,
    teacher_scale: tl.tensor,
    teacher_softcap: tl.tensor,
) -> None:
    grad_row, student_row, teacher_row = places
    scale, lse, teacher_lse = terms
    student = transformed(read(student_row + col, inside & (scale != 0)), logit_scale, softcap)
    teacher = transformed(read(teacher_row + col, inside & (scale != 0)), teacher_scale, teacher_softcap)
    grad = (tl.exp(student - lse) - tl.exp(teacher - teacher_lse)) * scale
    tl.store(grad_row + col, before_transform(grad, student, logit_scale, softcap), mask=inside)


def divergence_statistics(
    statistics: Tensor, logits: Tensor, teacher_logits: Tensor, mask: Tensor, *transforms: float
) -> None:
    inputs, width = (*strided_rows(logits), *strided_rows(teacher_logits), vector(mask)), logits.shape[-1]
    options = (*transform_of(*transforms[:2]), *transform_of(*transforms[2:]), body_of(width), width)
    launch(_divergence_statistics, len(mask), statistics, *inputs, *options, **runs_of(logits))


def divergence_gradient(
    logits_grad: Tensor,
    logits: Tensor,
    teacher_logits: Tensor,
    lse: Tensor,
    scales: Tensor,
    *transforms: float,
) -> None:
    inputs = (*strided_rows(logits), *strided_rows(teacher_logits), vector(lse), vector(scales))
    tiling, body = Tiling.of_rows(logits, max_cols=2048), body_of(logits.shape[-1])
    options = (*transform_of(*transforms[:2]), *transform_of(*transforms[2:]), body)
    tiling.launch(
        _divergence_gradient, *strided_rows(logits_grad), *inputs, *options, HAS_TAIL=body < tiling.width
    )
