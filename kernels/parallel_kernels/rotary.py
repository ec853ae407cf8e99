"""Rotary position embedding (Su et al., 2021) on the three parts of a fused QKV tensor."""

from typing import Any

import torch
from torch import Tensor

from parallel_kernels.backend import forced_backend
from parallel_kernels.checks import check_floats, check_operand
from parallel_kernels.dispatch import Kernel, distinct
from parallel_kernels.errors import InputError


def rope(q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Rotate `q` and `k` as Llama does, pairing feature `i` with `i + R / 2`, and copy `v`.

    The results are views of one new `[..., Hq + 2 * Hkv, D]` buffer, and so are the three gradients.
    Backward keeps only `cos` and `sin`, so the buffer that the inputs came from can be freed.

    Args:
        q: `[..., Hq, D]`, with any leading dimensions, such as `[s, b]`, `[b, s]` or `[t]`.
        k: `[..., Hkv, D]`.
        v: `[..., Hkv, D]`.
        cos: `[..., R / 2]`, broadcast over the leading dimensions. Features from `R <= D` on are copied.
        sin: The shape of `cos`. Neither table gets a gradient.
    """
    check_floats(q, what="q", dims=2)
    check_floats(k, what="k", dims=2)
    check_floats(cos, what="cos")
    leading, head_dim, pairs = q.shape[:-2], q.shape[-1], cos.shape[-1]
    check_operand(k, (*leading, k.shape[-2], head_dim), q, what="k", dtypes=(q.dtype,))
    check_operand(v, k.shape, q, what="v", dtypes=(q.dtype,))
    check_operand(cos, (*leading, pairs), q, what="cos", broadcast=True)
    check_operand(sin, cos.shape, q, what="sin")
    if 2 * pairs > head_dim:
        raise InputError(
            f"cos has {pairs} angles, but a head of {head_dim} features has room for {head_dim // 2}. "
            "Pass one angle for each pair of features, without repeating the table."
        )
    if torch.is_grad_enabled() and (cos.requires_grad or sin.requires_grad):
        raise InputError("cos or sin requires a gradient, and rope gives them none. Detach them.")
    return _Rope.apply(q, distinct(k, q), distinct(v, q, k), cos, distinct(sin, cos))


@Kernel
def rotate(q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, inverse: bool) -> Tensor:
    """The rotated `q` and `k` and the unchanged `v`, side by side."""
    return q.new_empty(*q.shape[:-2], q.shape[-2] + 2 * k.shape[-2], q.shape[-1])


def _rotated_views(
    backend: str, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, inverse: bool
) -> tuple[Tensor, ...]:
    fused = rotate(backend, q, k, v, cos, sin, inverse)
    return tuple(fused.split([q.shape[-2], k.shape[-2], v.shape[-2]], dim=-2))


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        ctx.backend = forced_backend()
        ctx.save_for_backward(cos, sin)
        return _rotated_views(ctx.backend, q, k, v, cos, sin, False)

    @staticmethod
    def backward(ctx: Any, q_grad: Tensor, k_grad: Tensor, v_grad: Tensor) -> Any:
        cos, sin = ctx.saved_tensors
        return *_rotated_views(ctx.backend, q_grad, k_grad, v_grad, cos, sin, True), None, None
