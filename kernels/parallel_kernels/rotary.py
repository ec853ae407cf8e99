"""Rotary position embedding (Su et al., 2021) on the three parts of a fused QKV tensor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from parallel_kernels.backend import forced_backend
from parallel_kernels.checks import check_floats, check_operand
from parallel_kernels.dispatch import Kernel, apply, distinct
from parallel_kernels.errors import ConfigError, InputError
from parallel_kernels.rows import wide_dtype


def rope(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Rotate `q` and `k` as Llama does, pairing feature `i` with `i + R / 2`, and copy `v`.

    The results are views of one new `[..., Hq + 2 * Hkv, D]` buffer, and so are the three gradients.
    Backward keeps only `cos` and `sin`, so the buffer that the inputs came from can be freed.

    Args:
        q: `[..., Hq, D]`, with any leading dimensions, such as `[s, b]`, `[b, s]` or `[t]`.
        k: `[..., Hkv, D]`.
        v: `[..., Hkv, D]`.
        cos: `[..., R / 2]`, broadcast over the leading dimensions. Features from `R <= D` on are copied.
        sin: The shape of `cos`. Neither table gets a gradient.
        interleaved: Pair feature `2i` with `2i + 1`, as GPT-J and Llama 4 do.
    """
    check_floats(q, what="q", dims=2)
    check_floats(k, what="k", dims=2)
    leading, head_dim = q.shape[:-2], q.shape[-1]
    check_operand(k, (*leading, k.shape[-2], head_dim), q, what="k", dtypes=(q.dtype,))
    check_operand(v, k.shape, q, what="v", dtypes=(q.dtype,))
    _check_tables(cos, sin, q, leading, head_dim)
    return apply(_Rope, q, distinct(k, q), distinct(v, q, k), cos, distinct(sin, cos), bool(interleaved))


def qkv_rope(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    heads: int,
    kv_heads: int,
    norm_weights: tuple[Tensor, Tensor] | None = None,
    eps: float = 1e-6,
    interleaved: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """`rope` on the output of a fused linear, with an optional RMSNorm of each query and key in the same pass.

    Args:
        qkv: `[..., (heads + 2 * kv_heads) * D]`: the queries, the keys and the values.
        cos: As for `rope`.
        sin: The shape of `cos`.
        heads: The number of query heads.
        kv_heads: The number of key heads, and of value heads.
        norm_weights: `[D]` each, for the queries and for the keys. With them, backward keeps `qkv`.
        eps: The norms' epsilon.
        interleaved: As for `rope`.
    """
    check_floats(qkv, what="qkv")
    *leading, width = qkv.shape
    if heads < 1 or kv_heads < 1 or width % (heads + 2 * kv_heads):
        raise InputError(f"qkv has {width} features, which are not {heads} + 2 * {kv_heads} equal heads.")
    head_dim = width // (heads + 2 * kv_heads)
    _check_tables(cos, sin, qkv, leading, head_dim)
    q_weight, k_weight = norm_weights or (None, None)
    if q_weight is not None:
        check_operand(q_weight, (head_dim,), qkv, what="The queries' norm weight")
        check_operand(k_weight, (head_dim,), qkv, what="The keys' norm weight")
        if head_dim % 2 or not eps >= 0:
            raise ConfigError(
                f"The fused norms need heads of even width and eps >= 0, but have {head_dim} and {eps}. "
                "Call rms_norm and then rope."
            )
        k_weight = distinct(k_weight, q_weight)
    shape, counts = (*leading, heads + 2 * kv_heads, head_dim), (heads, kv_heads, kv_heads)
    options = float(eps), bool(interleaved), shape, counts
    return apply(_QkvRope, qkv, cos, distinct(sin, cos), q_weight, k_weight, *options)


def _check_tables(cos: Tensor, sin: Tensor, x: Tensor, leading: Sequence[int], head_dim: int) -> None:
    check_floats(cos, what="cos")
    shape = cos.shape
    check_operand(cos, (*leading, shape[-1]), x, what="cos", broadcast=True)
    check_operand(sin, shape, x, what="sin")
    if 2 * shape[-1] > head_dim:
        raise InputError(
            f"cos has {shape[-1]} angles, but a head of {head_dim} features has room for {head_dim // 2}. "
            "Pass one angle for each pair of features, without repeating the table."
        )
    if torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad):
        raise InputError("cos or sin requires a gradient, and rope gives them none. Detach them.")


@Kernel
def rotate(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, inverse: bool, interleaved: bool
) -> Tensor:
    """The rotated `q` and `k` and the unchanged `v`, side by side."""
    return _side_by_side(q, k)


@Kernel
def norm_and_rotate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    eps: float,
    interleaved: bool,
) -> Tensor:
    """As `rotate`, after the norms."""
    return _side_by_side(q, k)


@Kernel
def norm_and_rotate_backward(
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
) -> tuple[Tensor, Tensor]:
    """The gradients of `q`, `k` and `v` side by side, and those of the two weights end to end."""
    return _side_by_side(q, k), q.new_empty((2 * q.shape[-1],), dtype=wide_dtype(q))


def _side_by_side(q: Tensor, k: Tensor) -> Tensor:
    *leading, heads, head_dim = q.shape
    return q.new_empty((*leading, heads + 2 * k.shape[-2], head_dim))


def _rotated_views(
    backend: str, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, inverse: bool, interleaved: bool
) -> tuple[Tensor, ...]:
    fused = rotate(backend, q, k, v, cos, sin, inverse, interleaved)
    return tuple(fused.split_with_sizes((q.shape[-2], k.shape[-2], v.shape[-2]), -2))


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, interleaved: bool
    ) -> tuple[Tensor, ...]:
        ctx.backend, ctx.interleaved = forced_backend(), interleaved
        ctx.save_for_backward(cos, sin)
        return _rotated_views(ctx.backend, q, k, v, cos, sin, False, interleaved)

    @staticmethod
    def backward(ctx: Any, q_grad: Tensor, k_grad: Tensor, v_grad: Tensor) -> Any:
        cos, sin = ctx.saved_tensors
        return (
            *_rotated_views(ctx.backend, q_grad, k_grad, v_grad, cos, sin, True, ctx.interleaved),
            None,
            None,
            None,
        )


class _QkvRope(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        cos: Tensor,
        sin: Tensor,
        q_weight: Tensor | None,
        k_weight: Tensor | None,
        eps: float,
        interleaved: bool,
        shape: tuple[int, ...],
        counts: tuple[int, ...],
    ) -> tuple[Tensor, ...]:
        backend, (q, k, v) = forced_backend(), qkv.reshape(shape).split_with_sizes(counts, -2)
        ctx.settings = backend, eps, interleaved, shape, counts
        if q_weight is None:
            ctx.save_for_backward(cos, sin)
            fused = rotate(backend, q, k, v, cos, sin, False, interleaved)
        else:
            ctx.save_for_backward(cos, sin, q_weight, k_weight, qkv)
            fused = norm_and_rotate(backend, q, k, v, cos, sin, q_weight, k_weight, eps, interleaved)
        return tuple(fused.split_with_sizes(counts, -2))

    @staticmethod
    def backward(ctx: Any, q_grad: Tensor, k_grad: Tensor, v_grad: Tensor) -> Any:
        (backend, eps, interleaved, shape, counts), saved = ctx.settings, ctx.saved_tensors
        weight_grads: Any = (None, None)
        if len(saved) == 2:
            grad = rotate(backend, q_grad, k_grad, v_grad, *saved, True, interleaved)
        else:
            q, k, _ = saved[4].reshape(shape).split_with_sizes(counts, -2)
            grad, both = norm_and_rotate_backward(
                backend, q_grad, k_grad, v_grad, q, k, *saved[:4], eps, interleaved
            )
            weight_grads = both.split_with_sizes((shape[-1], shape[-1]))
        return grad.flatten(-2), None, None, weight_grads[0], weight_grads[1], None, None, None, None
