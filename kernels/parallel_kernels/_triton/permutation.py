"""The Triton kernels of `parallel_kernels.permutation`. A tile is some tokens; each is read or written once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from parallel_kernels._triton.launch import Tiling, strided_rows
from parallel_kernels._triton.tiles import locate, read, rows_of


@triton.jit
def _slot(SLOTS: tl.tensor, at: tl.tensor, real: tl.tensor, limit: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The rows that some slots name, and whether they exist."""
    slot = tl.load(SLOTS + at, mask=real, other=-1).to(tl.int64)
    return slot, (slot >= 0) & (slot < limit)


@triton.jit(do_not_specialize=["limit", "rows"])
def _spread_rows(
    OUT: tl.tensor,
    DOTS: tl.tensor,
    TOKENS: tl.tensor,
    tokens_stride: tl.tensor,
    SLOTS: tl.tensor,
    WEIGHTS: tl.tensor,
    PARTNERS: tl.tensor,
    partners_stride: tl.tensor,
    limit: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    tile, _, col = locate(width, COLS)
    token = rows_of(tile, ROWS)
    real = token < rows
    x = read(TOKENS + token * tokens_stride + col, real & (col < width))
    for choice in tl.static_range(TOP_K):
        at = token * TOP_K + choice
        slot, used = _slot(SLOTS, at, real, limit)
        inside = used & (col < width)
        copy = x
        if WEIGHTS is not None:
            copy = x * read(WEIGHTS + at, used)
        tl.store(OUT + slot * width + col, copy, mask=inside)
        if DOTS is not None:
            dot = tl.sum(x * read(PARTNERS + slot * partners_stride + col, inside), 1)[:, None]
            col_tiles = (width + COLS - 1) // COLS
            tl.store(
                DOTS + at * col_tiles + tl.program_id(0) % col_tiles, tl.where(used, dot, 0.0), mask=real
            )


@triton.jit(do_not_specialize=["limit", "rows"])
def _sum_rows(
    OUT: tl.tensor,
    X: tl.tensor,
    x_stride: tl.tensor,
    SLOTS: tl.tensor,
    WEIGHTS: tl.tensor,
    limit: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    tile, _, col = locate(width, COLS)
    token = rows_of(tile, ROWS)
    real = token < rows
    total = tl.zeros((ROWS, COLS), tl.float32)
    for choice in tl.static_range(TOP_K):
        at = token * TOP_K + choice
        slot, used = _slot(SLOTS, at, real, limit)
        x = read(X + slot * x_stride + col, used & (col < width))
        if WEIGHTS is not None:
            x *= read(WEIGHTS + at, used)
        total += x
    tl.store(OUT + token * width + col, total, mask=real & (col < width))


def _choices(slots: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor | None]:
    return slots.contiguous(), None if weights is None else weights.float().contiguous()


def spread_rows(
    out: Tensor,
    dots: Tensor | None,
    tokens: Tensor,
    slots: Tensor,
    weights: Tensor | None,
    partners: Tensor | None,
    rows: int,
    gaps: bool,
) -> None:
    if gaps:
        out.zero_()
    tiling = Tiling.of_elements(tokens)
    # Each tile of columns writes its own part of a dot product.
    parts = None if dots is None else dots.new_empty(*dots.shape, tiling.col_tiles, dtype=torch.float32)
    inputs = (*strided_rows(tokens), *_choices(slots, weights), *strided_rows(partners))
    tiling.launch(_spread_rows, out, parts, *inputs, rows, TOP_K=slots.shape[1])
    if dots is not None and parts is not None:
        dots.copy_(parts.sum(-1))


def sum_rows(out: Tensor, rows: Tensor, slots: Tensor, weights: Tensor | None) -> None:
    if out.numel():
        inputs = (*strided_rows(rows), *_choices(slots, weights))
        Tiling.of_elements(out).launch(_sum_rows, out, *inputs, rows.shape[0], TOP_K=slots.shape[1])
