"""The Triton kernel of `parallel_kernels.rotary`: one program for each token, which reads its angles once."""

import triton
import triton.language as tl
from torch import Tensor

from parallel_kernels._triton.launch import launch, power_of_two, strided_grid, warps_for
from parallel_kernels._triton.tiles import read, rows_of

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
def _rotate_heads(
    OUT: tl.tensor,
    X: tl.tensor,
    head_stride: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    col = tl.arange(0, COLS // 2)[None, :]
    for tile in range((HEADS + ROWS - 1) // ROWS):
        head = rows_of(tile, ROWS)
        inside = (head < HEADS) & (col < PAIRS)
        first = read(X + head * head_stride + col, inside)
        second = read(X + head * head_stride + PAIRS + col, inside)
        tl.store(OUT + head * DIM + col, first * cos - second * sin, mask=inside)
        tl.store(OUT + head * DIM + PAIRS + col, second * cos + first * sin, mask=inside)
    if DIM > 2 * PAIRS:
        _copy_heads(OUT, X, head_stride, HEADS, 2 * PAIRS, DIM, ROWS, COLS)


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
    sign: tl.tensor,
    inner_tokens: tl.tensor,
    Q_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    PAIRS: tl.constexpr,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    token = tl.program_id(0)
    outer, inner = (token // inner_tokens).to(tl.int64), (token % inner_tokens).to(tl.int64)
    pair = tl.arange(0, COLS // 2)[None, :]
    cos = read(COS + outer * cos_strides[0] + inner * cos_strides[1] + pair, pair < PAIRS)
    sin = read(SIN + outer * sin_strides[0] + inner * sin_strides[1] + pair, pair < PAIRS) * sign
    q = Q + outer * q_strides[0] + inner * q_strides[1]
    k = K + outer * k_strides[0] + inner * k_strides[1]
    v = V + outer * v_strides[0] + inner * v_strides[1]
    out = FUSED + token.to(tl.int64) * ((Q_HEADS + 2 * KV_HEADS) * DIM)
    _rotate_heads(out, q, q_strides[2], cos, sin, Q_HEADS, PAIRS, DIM, ROWS, COLS)
    _rotate_heads(out + Q_HEADS * DIM, k, k_strides[2], cos, sin, KV_HEADS, PAIRS, DIM, ROWS, COLS)
    _copy_heads(out + (Q_HEADS + KV_HEADS) * DIM, v, v_strides[2], KV_HEADS, 0, DIM, ROWS, COLS)


def rotate(fused: Tensor, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, inverse: bool) -> None:
    *leading, q_heads, dim = q.shape
    pairs, cols = cos.shape[-1], max(2, power_of_two(dim))
    rows = max(1, min(power_of_two(q_heads), _TILE_ELEMENTS // cols))
    inputs = [part for x in (q, k, v) for part in strided_grid(x, x.shape)]
    inputs += [part for x in (cos, sin) for part in strided_grid(x.unsqueeze(-2), (*leading, 1, pairs))]
    tokens, inner_tokens = q.numel() // (q_heads * dim), leading[-1] if leading else 1
    sizes = (inner_tokens, q_heads, k.shape[-2], pairs, dim, rows, cols)
    sign = -1.0 if inverse else 1.0
    launch(_rotate, tokens, fused, *inputs, sign, *sizes, num_warps=warps_for(q.device, rows * cols))
