"""The Triton kernels of `parallel_kernels.rotary`. A program takes whole tokens, and reads their angles once."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from parallel_kernels._triton.launch import Tiling, launch, power_of_two, strided_grid, vector, warps_for
from parallel_kernels._triton.tiles import ColumnSums, read, rows_of

_TILE_ELEMENTS = 2048


@triton.jit
def _copy_heads(
    OUT: tl.tensor,
    X: tl.tensor,
    head_stride: tl.tensor,
    HEADS: tl.constexpr,
    FIRST: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    """Copy each head's features from `FIRST` on."""
    col = tl.arange(0, COLS)[None, :] + FIRST
    for tile in range((HEADS + ROWS - 1) // ROWS):
        head = rows_of(tile, ROWS)
        inside = (head < HEADS) & (col < DIM)
        tl.store(OUT + head * DIM + col, tl.load(X + head * head_stride + col, mask=inside), mask=inside)


@triton.jit
def _rstd(
    first: tl.tensor, second: tl.tensor, eps: tl.tensor, real: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """That of each head, from its two halves. With an `eps` of 0, a row past the last head would give infinity."""
    return tl.where(real, tl.rsqrt(tl.sum(first * first + second * second, 1)[:, None] / DIM + eps), 0.0)


@triton.jit
def _halves(PAIRS: tl.constexpr, ALL: tl.constexpr, COLS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The two features of each of `ALL` pairs. Those past the `PAIRS` that turn pair up among themselves."""
    pair = tl.arange(0, COLS // 2)[None, :]
    first, second = pair, pair + PAIRS
    if ALL > PAIRS:
        first, second = tl.where(pair < PAIRS, first, second), tl.where(pair < PAIRS, second, pair + ALL)
    return first, second


@triton.jit
def _read_pairs(
    X: tl.tensor,
    real: tl.tensor,
    PAIRS: tl.constexpr,
    ALL: tl.constexpr,
    COLS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """`X` is a column of pointers to heads. Interleaved features are parted after the load, which keeps it wide."""
    if INTERLEAVED:
        col = tl.arange(0, COLS)[None, :]
        both = read(X + col, real & (col < 2 * ALL))
        first, second = tl.split(tl.reshape(both, (both.shape[0], COLS // 2, 2)))
    else:
        left, right = _halves(PAIRS, ALL, COLS)
        inside = real & (tl.arange(0, COLS // 2)[None, :] < ALL)
        first, second = read(X + left, inside), read(X + right, inside)
    return first, second


@triton.jit
def _write_pairs(
    OUT: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    real: tl.tensor,
    PAIRS: tl.constexpr,
    ALL: tl.constexpr,
    COLS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    if INTERLEAVED:
        col = tl.arange(0, COLS)[None, :]
        both = tl.reshape(tl.join(first, second), (first.shape[0], COLS))
        tl.store(OUT + col, both, mask=real & (col < 2 * ALL))
    else:
        left, right = _halves(PAIRS, ALL, COLS)
        inside = real & (tl.arange(0, COLS // 2)[None, :] < ALL)
        tl.store(OUT + left, first, mask=inside)
        tl.store(OUT + right, second, mask=inside)


@triton.jit
def _read_angles(
    COS: tl.tensor, SIN: tl.tensor, PAIRS: tl.constexpr, COLS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Pairs that have no angle turn by 0."""
    pair = tl.arange(0, COLS // 2)[None, :]
    return tl.where(pair < PAIRS, read(COS + pair, pair < PAIRS), 1.0), read(SIN + pair, pair < PAIRS)


@triton.jit
def _rotate_heads(
    OUT: tl.tensor,
    X: tl.tensor,
    head_stride: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    WEIGHT: tl.tensor,
    eps: tl.tensor,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    # A norm changes the features that do not turn too.
    ALL: tl.constexpr = PAIRS if WEIGHT is None else DIM // 2
    for tile in range((HEADS + ROWS - 1) // ROWS):
        head = rows_of(tile, ROWS)
        real = head < HEADS
        first, second = _read_pairs(X + head * head_stride, real, PAIRS, ALL, COLS, INTERLEAVED)
        if WEIGHT is not None:
            rstd = _rstd(first, second, eps, real, DIM)
            # Read as a whole tile, the weight has the layout of the heads, and takes wide loads too.
            first_gain, second_gain = _read_pairs(WEIGHT + 0 * head, real, PAIRS, ALL, COLS, INTERLEAVED)
            first *= rstd * first_gain
            second *= rstd * second_gain
        first, second = first * cos - second * sin, second * cos + first * sin
        _write_pairs(OUT + head * DIM, first, second, real, PAIRS, ALL, COLS, INTERLEAVED)
    if DIM > 2 * ALL:
        _copy_heads(OUT, X, head_stride, HEADS, 2 * ALL, DIM, ROWS, COLS)


@triton.jit(do_not_specialize=["inner_tokens"])
def _rotate(
    FUSED: tl.tensor,
    Q: tl.tensor,
    q_strides: tl.tuple,
    K: tl.tensor,
    k_strides: tl.tuple,
    V: tl.tensor,
    v_strides: tl.tuple,
    COS: tl.tensor,
    cos_strides: tl.tuple,
    SIN: tl.tensor,
    sin_strides: tl.tuple,
    Q_WEIGHT: tl.tensor,
    K_WEIGHT: tl.tensor,
    eps: tl.tensor,
    sign: tl.tensor,
    inner_tokens: tl.tensor,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    outer, inner = (token // inner_tokens).to(tl.int64), (token % inner_tokens).to(tl.int64)
    cos, sin = _read_angles(
        _at(COS, cos_strides, outer, inner), _at(SIN, sin_strides, outer, inner), PAIRS, COLS
    )
    sin *= sign
    q, k, v = (
        _at(Q, q_strides, outer, inner),
        _at(K, k_strides, outer, inner),
        _at(V, v_strides, outer, inner),
    )
    out = FUSED + token.to(tl.int64) * ((Q_HEADS + 2 * KV_HEADS) * DIM)
    _rotate_heads(out, q, q_strides[2], cos, sin, Q_WEIGHT, eps, Q_HEADS, PAIRS, DIM, ROWS, COLS, INTERLEAVED)
    _rotate_heads(
        out + Q_HEADS * DIM,
        k,
        k_strides[2],
        cos,
        sin,
        K_WEIGHT,
        eps,
        KV_HEADS,
        PAIRS,
        DIM,
        ROWS,
        COLS,
        INTERLEAVED,
    )
    _copy_heads(out + (Q_HEADS + KV_HEADS) * DIM, v, v_strides[2], KV_HEADS, 0, DIM, ROWS, COLS)


@triton.jit
def _heads_backward(
    OUT: tl.tensor,
    GRAD: tl.tensor,
    grad_stride: tl.tensor,
    X: tl.tensor,
    x_stride: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    WEIGHT: tl.tensor,
    eps: tl.tensor,
    first_sums: tl.tensor,
    second_sums: tl.tensor,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Write one token's gradient. Returns the running sums for the two halves of the weight's."""
    for tile in range((HEADS + ROWS - 1) // ROWS):
        head = rows_of(tile, ROWS)
        real = head < HEADS
        first, second = _read_pairs(X + head * x_stride, real, PAIRS, DIM // 2, COLS, INTERLEAVED)
        rstd = _rstd(first, second, eps, real, DIM)
        first, second = first * rstd, second * rstd
        upper, lower = _read_pairs(GRAD + head * grad_stride, real, PAIRS, DIM // 2, COLS, INTERLEAVED)
        first_grad, second_grad = upper * cos + lower * sin, lower * cos - upper * sin
        first_sums += first_grad * first
        second_sums += second_grad * second
        first_gain, second_gain = _read_pairs(WEIGHT + 0 * head, real, PAIRS, DIM // 2, COLS, INTERLEAVED)
        first_grad *= first_gain
        second_grad *= second_gain
        along = tl.sum(first_grad * first + second_grad * second, 1)[:, None] / DIM
        first, second = (first_grad - first * along) * rstd, (second_grad - second * along) * rstd
        _write_pairs(OUT + head * DIM, first, second, real, PAIRS, DIM // 2, COLS, INTERLEAVED)
    return first_sums, second_sums


@triton.jit
def _at(X: tl.tensor, strides: tl.tuple, outer: tl.tensor, inner: tl.tensor) -> tl.tensor:
    return X + outer * strides[0] + inner * strides[1]


@triton.jit(do_not_specialize=["tokens", "inner_tokens"])
def _norm_and_rotate_backward(
    FUSED_GRAD: tl.tensor,
    PARTIAL: tl.tensor,
    Q_GRAD: tl.tensor,
    q_grad_strides: tl.tuple,
    K_GRAD: tl.tensor,
    k_grad_strides: tl.tuple,
    V_GRAD: tl.tensor,
    v_grad_strides: tl.tuple,
    Q: tl.tensor,
    q_strides: tl.tuple,
    K: tl.tensor,
    k_strides: tl.tuple,
    COS: tl.tensor,
    cos_strides: tl.tuple,
    SIN: tl.tensor,
    sin_strides: tl.tuple,
    Q_WEIGHT: tl.tensor,
    K_WEIGHT: tl.tensor,
    eps: tl.tensor,
    tokens: tl.tensor,
    inner_tokens: tl.tensor,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    q_first = tl.zeros((ROWS, COLS // 2), tl.float32)
    q_second, k_first, k_second = q_first, q_first, q_first
    for token in range(tl.program_id(0), tokens, tl.num_programs(0)):
        outer, inner = tl.cast(token // inner_tokens, tl.int64), tl.cast(token % inner_tokens, tl.int64)
        cos, sin = _read_angles(
            _at(COS, cos_strides, outer, inner), _at(SIN, sin_strides, outer, inner), PAIRS, COLS
        )
        out = FUSED_GRAD + tl.cast(token, tl.int64) * ((Q_HEADS + 2 * KV_HEADS) * DIM)
        grad, x = _at(Q_GRAD, q_grad_strides, outer, inner), _at(Q, q_strides, outer, inner)
        q_first, q_second = _heads_backward(
            out,
            grad,
            q_grad_strides[2],
            x,
            q_strides[2],
            cos,
            sin,
            Q_WEIGHT,
            eps,
            q_first,
            q_second,
            Q_HEADS,
            PAIRS,
            DIM,
            ROWS,
            COLS,
            INTERLEAVED,
        )
        out += Q_HEADS * DIM
        grad, x = _at(K_GRAD, k_grad_strides, outer, inner), _at(K, k_strides, outer, inner)
        k_first, k_second = _heads_backward(
            out,
            grad,
            k_grad_strides[2],
            x,
            k_strides[2],
            cos,
            sin,
            K_WEIGHT,
            eps,
            k_first,
            k_second,
            KV_HEADS,
            PAIRS,
            DIM,
            ROWS,
            COLS,
            INTERLEAVED,
        )
        grad = _at(V_GRAD, v_grad_strides, outer, inner)
        _copy_heads(out + KV_HEADS * DIM, grad, v_grad_strides[2], KV_HEADS, 0, DIM, ROWS, COLS)
    row = tl.zeros((1, 1), tl.int32)
    partial = PARTIAL + tl.program_id(0).to(tl.int64) * (2 * DIM) + row
    first, second = tl.sum(q_first, 0)[None, :], tl.sum(q_second, 0)[None, :]
    _write_pairs(partial, first, second, row == 0, PAIRS, DIM // 2, COLS, INTERLEAVED)
    first, second = tl.sum(k_first, 0)[None, :], tl.sum(k_second, 0)[None, :]
    _write_pairs(partial + DIM, first, second, row == 0, PAIRS, DIM // 2, COLS, INTERLEAVED)


def rotate(
    fused: Tensor, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, inverse: bool, interleaved: bool
) -> None:
    _forward(fused, q, k, v, cos, sin, interleaved, None, None, 0.0, -1.0 if inverse else 1.0)


def norm_and_rotate(
    fused: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    eps: float,
    interleaved: bool,
) -> None:
    _forward(fused, q, k, v, cos, sin, interleaved, vector(q_weight), vector(k_weight), eps, 1.0)


def _forward(
    fused: Tensor, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, *options: Any
) -> None:
    tokens, sizes, elements = _sizes(q.shape, k.shape[-2], cos.shape[-1])
    inputs = _pointers(q, k, v) + _tables(cos, sin, q)
    launch(
        _rotate,
        tokens,
        fused,
        *inputs,
        *options,
        *sizes,
        interleaved,
        num_warps=warps_for(q.device, elements),
    )


def norm_and_rotate_backward(
    fused_grad: Tensor,
    weight_grads: Tensor,
    q_grad: Tensor,
    k_grad: Tensor,
    v_grad: Tensor,
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    eps: float,
    interleaved: bool,
) -> None:
    tokens, sizes, elements = _sizes(q.shape, k.shape[-2], cos.shape[-1])
    # A row of this tiling is a token, and its columns are the two weights'. The tile's width sets only the warps.
    tiling = Tiling(q.device, tokens, len(weight_grads), 1, max(elements, len(weight_grads)))
    sums = ColumnSums(tiling, weight_grads)
    inputs = _pointers(q_grad, k_grad, v_grad, q, k) + _tables(cos, sin, q)
    arguments = (fused_grad, *sums.partials, *inputs, vector(q_weight), vector(k_weight), eps, tokens, *sizes)
    launch(_norm_and_rotate_backward, sums.programs, *arguments, interleaved, num_warps=tiling.warps)
    sums.finish()


@functools.lru_cache(1024)
def _sizes(shape: torch.Size, kv_heads: int, pairs: int) -> tuple[int, tuple[int, ...], int]:
    """The number of tokens, the kernels' last arguments, and the elements of a tile."""
    *leading, heads, dim = shape
    cols = max(2, power_of_two(dim))
    rows = max(1, min(power_of_two(heads), _TILE_ELEMENTS // cols))
    sizes = (leading[-1] if leading else 1, heads, kv_heads, pairs, dim, rows, cols)
    return shape[:-2].numel(), sizes, rows * cols


def _pointers(*tensors: Tensor) -> list[Any]:
    return [part for x in tensors for part in strided_grid(x, x.shape)]


def _tables(cos: Tensor, sin: Tensor, q: Tensor) -> list[Any]:
    """The pointers of the two tables, with their strides between tokens."""
    if q.ndim > 4:
        shape = (*q.shape[:-2], cos.shape[-1])
        cos, sin = cos.expand(shape).flatten(0, -3), sin.expand(shape).flatten(0, -3)
    (cosines, cos_strides), (sines, sin_strides) = strided_grid(cos, cos.shape), strided_grid(sin, sin.shape)
    return [cosines, cos_strides[1:], sines, sin_strides[1:]]
