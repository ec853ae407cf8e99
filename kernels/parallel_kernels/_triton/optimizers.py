"""The Triton kernels of `parallel_kernels.optimizers`: each program steps one tile of one parameter."""

import triton
import triton.language as tl
from torch import Tensor

from parallel_kernels._triton.launch import launch, warps_for
from parallel_kernels.optimizers import ALIGNMENT, TILE


@triton.jit
def _find_tile(
    TABLE: tl.tensor, segments: tl.tensor, ALIGNMENT: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's elements, which of them are its parameter's, and that parameter's row of coefficients."""
    tile = tl.program_id(0)
    low = segments * 0
    high = segments
    # A table with a row for each tile would spare the search, but would not stay in the cache.
    while high - low > 1:
        middle = (low + high) // 2
        before = tl.load(TABLE + 4 * middle) <= tile
        low = tl.where(before, middle, low)
        high = tl.where(before, high, middle)
    SEGMENT = TABLE + 4 * low
    at = tl.load(SEGMENT + 1) * ALIGNMENT + (tile - tl.load(SEGMENT)) * TILE + tl.arange(0, TILE)
    # Left to itself, a thread takes 8 weights in a row but 4 masters, and trades them through shared memory.
    at = tl.max_contiguous(at, 4)
    return at, at < tl.load(SEGMENT + 2) * ALIGNMENT, tl.load(SEGMENT + 3)


@triton.jit
def _read_master(MASTERS: tl.tensor, WEIGHTS: tl.tensor, at: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """A weight that its master does not round to was edited from outside, and takes the master's place."""
    master = tl.load(MASTERS + at, mask=inside, other=0.0)
    if WEIGHTS is not None:
        weight = tl.load(WEIGHTS + at, mask=inside, other=0.0).to(tl.float32)
        master = tl.where(master.to(WEIGHTS.dtype.element_ty).to(tl.float32) == weight, master, weight)
    return master


@triton.jit
def _write_master(
    MASTERS: tl.tensor, WEIGHTS: tl.tensor, at: tl.tensor, inside: tl.tensor, master: tl.tensor
) -> None:
    tl.store(MASTERS + at, master, mask=inside)
    if WEIGHTS is not None:
        tl.store(WEIGHTS + at, master.to(WEIGHTS.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["segments"])
def _adam_step(
    MASTERS: tl.tensor,
    WEIGHTS: tl.tensor,
    MEANS: tl.tensor,
    SQUARES: tl.tensor,
    GRADS: tl.tensor,
    COEFFICIENTS: tl.tensor,
    TABLE: tl.tensor,
    segments: tl.tensor,
    ALIGNMENT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    at, inside, row = _find_tile(TABLE, segments, ALIGNMENT, TILE)
    ROW = COEFFICIENTS + 9 * row
    if tl.load(ROW) != 0:
        scale, penalty = tl.load(ROW + 1), tl.load(ROW + 2)
        mean_share, square_share, rate = tl.load(ROW + 3), tl.load(ROW + 4), tl.load(ROW + 5)
        beta2, eps, decay = tl.load(ROW + 6), tl.load(ROW + 7), tl.load(ROW + 8)
        grad = tl.load(GRADS + at, mask=inside, other=0.0)
        mean = tl.load(MEANS + at, mask=inside, other=0.0)
        square = tl.load(SQUARES + at, mask=inside, other=0.0)
        master = _read_master(MASTERS, WEIGHTS, at, inside)
        grad = grad * scale + master * penalty
        mean += (grad - mean) * mean_share
        square = square * beta2 + grad * grad * square_share
        master = master * decay - tl.div_rn(mean, tl.sqrt_rn(square) + eps) * rate
        tl.store(MEANS + at, mean, mask=inside)
        tl.store(SQUARES + at, square, mask=inside)
        _write_master(MASTERS, WEIGHTS, at, inside, master)


@triton.jit(do_not_specialize=["segments"])
def _sgd_step(
    MASTERS: tl.tensor,
    WEIGHTS: tl.tensor,
    BUFFERS: tl.tensor,
    GRADS: tl.tensor,
    COEFFICIENTS: tl.tensor,
    TABLE: tl.tensor,
    segments: tl.tensor,
    ALIGNMENT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    at, inside, row = _find_tile(TABLE, segments, ALIGNMENT, TILE)
    ROW = COEFFICIENTS + 7 * row
    if tl.load(ROW) != 0:
        scale, penalty, grad_rate = tl.load(ROW + 1), tl.load(ROW + 2), tl.load(ROW + 4)
        grad = tl.load(GRADS + at, mask=inside, other=0.0)
        master = _read_master(MASTERS, WEIGHTS, at, inside)
        grad = grad * scale + master * penalty
        change = grad * grad_rate
        if BUFFERS is not None:
            buffered, buffer_rate, momentum = tl.load(ROW + 3), tl.load(ROW + 5), tl.load(ROW + 6)
            buffer = tl.load(BUFFERS + at, mask=inside, other=0.0) * momentum + grad * buffered
            tl.store(BUFFERS + at, buffer, mask=inside)
            change += buffer * buffer_rate
        _write_master(MASTERS, WEIGHTS, at, inside, master - change)


def _launch(kernel: triton.JITFunction, tiles: int, table: Tensor, masters: Tensor, *others: object) -> None:
    # Twice the usual warps: a thread holds its elements of five buffers at once, four of them in fp32.
    warps = warps_for(masters.device, 2 * TILE)
    launch(kernel, tiles, masters, *others, table, len(table), ALIGNMENT, TILE, num_warps=warps)


def adam_step(
    masters: Tensor,
    weights: Tensor | None,
    means: Tensor,
    squares: Tensor,
    grads: Tensor,
    coefficients: Tensor,
    table: Tensor,
    host_table: Tensor,
    tiles: int,
) -> None:
    _launch(_adam_step, tiles, table, masters, weights, means, squares, grads, coefficients)


def sgd_step(
    masters: Tensor,
    weights: Tensor | None,
    buffers: Tensor | None,
    grads: Tensor,
    coefficients: Tensor,
    table: Tensor,
    host_table: Tensor,
    tiles: int,
) -> None:
    _launch(_sgd_step, tiles, table, masters, weights, buffers, grads, coefficients)
