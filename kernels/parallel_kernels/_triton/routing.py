"""The Triton kernels of `parallel_kernels.routing`. A tile of the router is some tokens' whole rows of logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from parallel_kernels._triton.launch import Tiling, launch, power_of_two, strided_rows, vector, warps_for
from parallel_kernels._triton.tiles import read, rows_of

_CHOICES = 128  # In a tile of the sort, which compares each with all the others.


@triton.jit
def _ordered(x: tl.tensor) -> tl.tensor:
    return tl.where(x == x, x, float("inf"))


@triton.jit
def _best(x: tl.tensor, allowed: tl.tensor, col: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's largest allowed value, and the first column that has it."""
    top = tl.max(tl.where(allowed, x, float("-inf")), 1)[:, None]
    return top, tl.min(tl.where(allowed & (x == top), col, 1 << 30), 1)[:, None]


@triton.jit
def _log_softmax(x: tl.tensor, inside: tl.tensor) -> tl.tensor:
    x = tl.where(inside, x, float("-inf"))
    x -= tl.max(x, 1)[:, None]
    return x - tl.log(tl.sum(tl.exp(x), 1))[:, None]


@triton.jit
def _in_best_groups(
    scores: tl.tensor,
    inside: tl.tensor,
    col: tl.tensor,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    merits = tl.zeros_like(scores)
    for group in range(GROUPS):
        members = col // SIZE == group
        merit, first = _best(scores, members, col)
        if SIZE > 1:
            merit += tl.max(tl.where(members & (col != first), scores, float("-inf")), 1)[:, None]
        merits = tl.where(members, _ordered(merit), merits)
    chosen = tl.zeros(scores.shape, tl.int1)
    for _ in range(TOP_GROUPS):
        first = _best(merits, inside & ~chosen, col)[1]
        chosen |= col // SIZE == first // SIZE
    return chosen


@triton.jit(do_not_specialize=["rows"])
def _choose_experts(
    WEIGHTS: tl.tensor,
    IDS: tl.tensor,
    LOGITS: tl.tensor,
    stride: tl.tensor,
    BIAS: tl.tensor,
    MASK: tl.tensor,
    FORCED: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    TOP_K: tl.constexpr,
    CHOICES: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
) -> None:
    token, col = rows_of(tl.program_id(0), ROWS), tl.arange(0, COLS)[None, :]
    real, inside = token < rows, col < width
    logits = read(LOGITS + token * stride + col, real & inside)
    if SIGMOID:
        log_scores = tl.minimum(logits, 0.0) - tl.log(1 + tl.exp(-tl.abs(logits)))
    else:
        log_scores = _log_softmax(logits, inside)
    scores, ranked = tl.exp(log_scores), logits
    if BIAS is not None:
        scores += read(BIAS + col, inside)
        ranked = scores
    ranked = _ordered(ranked)
    if TOP_GROUPS < GROUPS:
        allowed = _in_best_groups(_ordered(scores), inside, col, GROUPS, TOP_GROUPS, GROUP_SIZE)
        ranked = tl.where(allowed, ranked, float("-inf"))

    choice, free = tl.arange(0, CHOICES)[None, :], tl.broadcast_to(inside, (ROWS, COLS))
    ids, chosen = tl.zeros((ROWS, CHOICES), tl.int32), tl.zeros((ROWS, CHOICES), tl.float32)
    for turn in range(TOP_K):
        expert = _best(ranked, free, col)[1]
        free &= col != expert
        if FORCED is not None:
            forced = tl.load(FORCED + token * TOP_K + turn, mask=real, other=-1)
            expert = tl.where(forced < 0, expert, tl.minimum(forced, width - 1).to(tl.int32))
        ids = tl.where(choice == turn, expert, ids)
        chosen = tl.where(
            choice == turn, tl.sum(tl.where(col == expert, log_scores, 0.0), 1)[:, None], chosen
        )

    if RENORMALIZE:
        chosen = _log_softmax(chosen, choice < TOP_K)
    weights = tl.exp(chosen) * scale
    if MASK is not None:
        weights = tl.where(tl.load(MASK + token, mask=real, other=0) != 0, weights, 0.0)
    tl.store(WEIGHTS + token * TOP_K + choice, weights, mask=real & (choice < TOP_K))
    tl.store(IDS + token * TOP_K + choice, ids, mask=real & (choice < TOP_K))


@triton.jit(do_not_specialize=["rows"])
def _choose_experts_backward(
    OUT: tl.tensor,
    LOGITS: tl.tensor,
    stride: tl.tensor,
    GRAD: tl.tensor,
    WEIGHTS: tl.tensor,
    IDS: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
) -> None:
    token, col = rows_of(tl.program_id(0), ROWS), tl.arange(0, COLS)[None, :]
    real, inside = token < rows, col < width
    # The gradient of the log-scores, were the weights not renormalized; and the weights, in their experts' columns.
    grad, shares = tl.zeros((ROWS, COLS), tl.float32), tl.zeros((ROWS, COLS), tl.float32)
    for turn in range(TOP_K):
        at = token * TOP_K + turn
        here, weight = col == tl.load(IDS + at, mask=real, other=-1).to(tl.int32), read(WEIGHTS + at, real)
        grad = tl.where(here, read(GRAD + at, real) * weight, grad)
        shares = tl.where(here, weight, shares)
    total = tl.sum(grad, 1)[:, None]
    logits = read(LOGITS + token * stride + col, real & inside)
    if RENORMALIZE:
        grad -= shares * (total / scale)
    if SIGMOID:
        grad *= tl.sigmoid(-logits)
    elif not RENORMALIZE:
        grad -= tl.exp(_log_softmax(logits, inside)) * total
    tl.store(OUT + token * width + col, grad, mask=real & inside)


@triton.jit
def _keys(
    IDS: tl.tensor, size: tl.tensor, bins: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's places and ids. What is left out goes to a bin past the last."""
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    ids = tl.load(IDS + at, mask=at < size, other=-1)
    return at, tl.where((ids >= 0) & (ids < bins), ids, bins).to(tl.int32)


@triton.jit(do_not_specialize=["size", "bins"])
def _count_choices(
    TALLIES: tl.tensor,
    IDS: tl.tensor,
    size: tl.tensor,
    bins: tl.tensor,
    TILE: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    key = tl.arange(0, BINS).to(tl.int64)
    tallies = tl.histogram(_keys(IDS, size, bins, TILE)[1], BINS)
    tl.store(TALLIES + key * tl.num_programs(0) + tl.program_id(0), tallies, mask=key < bins)


@triton.jit(do_not_specialize=["size", "bins"])
def _place_choices(
    SLOTS: tl.tensor,
    COUNTS: tl.tensor,
    ENDS: tl.tensor,
    IDS: tl.tensor,
    size: tl.tensor,
    bins: tl.tensor,
    TILE: tl.constexpr,
    BINS: tl.constexpr,
) -> None:
    """`ENDS[key, tile]` is where that tile's choices of that key end in the sorted order."""
    tile, tiles, index = tl.program_id(0), tl.num_programs(0).to(tl.int64), tl.arange(0, TILE)
    at, keys = _keys(IDS, size, bins, TILE)
    to_end = tl.sum(((keys[:, None] == keys[None, :]) & (index[:, None] >= index[None, :])).to(tl.int32), 0)
    end = tl.load(ENDS + keys * tiles + tile, mask=keys < bins, other=0)
    tl.store(SLOTS + at, tl.where(keys < bins, end - to_end, -1), mask=at < size)
    if tile == 0:
        key = tl.arange(0, BINS)
        before = tl.load(ENDS + key * tiles - 1, mask=(key > 0) & (key < bins), other=0)
        after = tl.load(ENDS + (key + 1) * tiles - 1, mask=key < bins, other=0)
        tl.store(COUNTS + key, after - before, mask=key < bins)


def _tiling(logits: Tensor) -> Tiling:
    return Tiling.of_rows(logits, max_cols=power_of_two(logits.shape[1]), elements=1024)


def choose_experts(
    weights: Tensor,
    ids: Tensor,
    logits: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    forced: Tensor | None,
    top_k: int,
    sigmoid: bool,
    renormalize: bool,
    scale: float,
    groups: int,
    top_groups: int,
) -> None:
    _tiling(logits).launch(
        _choose_experts,
        *(weights, ids, *strided_rows(logits), vector(bias), vector(mask), vector(forced), scale),
        TOP_K=top_k,
        CHOICES=power_of_two(top_k),
        SIGMOID=sigmoid,
        RENORMALIZE=renormalize,
        GROUPS=groups,
        TOP_GROUPS=top_groups,
        GROUP_SIZE=logits.shape[1] // groups,
    )


def choose_experts_backward(
    out: Tensor,
    logits: Tensor,
    grad: Tensor,
    weights: Tensor,
    ids: Tensor,
    sigmoid: bool,
    renormalize: bool,
    scale: float,
) -> None:
    inputs = (*strided_rows(logits), grad.contiguous(), weights.contiguous(), ids.contiguous(), scale)
    constants = {"TOP_K": ids.shape[1], "SIGMOID": sigmoid, "RENORMALIZE": renormalize}
    _tiling(logits).launch(_choose_experts_backward, out, *inputs, **constants)


def counting_sort(slots: Tensor, counts: Tensor, ids: Tensor, bins: int) -> None:
    ids, tiles = ids.contiguous(), -(-ids.numel() // _CHOICES)
    tallies = slots.new_empty(max(1, bins) * tiles)
    # The histogram needs a bin for each thread of a warp.
    sizes = ids.numel(), bins, _CHOICES, max(64, power_of_two(bins + 1))
    launch(_count_choices, tiles, tallies, ids, *sizes, num_warps=warps_for(ids.device, 8 * _CHOICES))
    ends = tallies.cumsum(0, dtype=torch.int32)
    launch(
        _place_choices,
        tiles,
        slots,
        counts,
        ends,
        ids,
        *sizes,
        num_warps=warps_for(ids.device, 32 * _CHOICES),
    )
