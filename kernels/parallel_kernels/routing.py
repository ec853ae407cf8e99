"""Chooses each token's experts from its logits, and sorts the choices by expert. Neither uses atomics or syncs."""

from typing import Any

import torch
from torch import Tensor

from parallel_kernels.backend import forced_backend
from parallel_kernels.dispatch import Kernel, apply
from parallel_kernels.rows import new_like, wide_dtype


def route(
    logits: Tensor,
    top_k: int,
    *,
    sigmoid: bool = False,
    renormalize: bool = True,
    scale: float = 1.0,
    groups: int = 1,
    top_groups: int = 1,
    bias: Tensor | None = None,
    padding_mask: Tensor | None = None,
    forced: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The weights, in at least fp32, and the int64 experts, both `[T, top_k]`, for logits `[T, experts]`.

    The options are those of `parallel_core.moe.Router`, which checks them. Of experts or groups that tie, the first
    wins, and NaN ranks as infinity.
    """
    options = top_k, sigmoid, renormalize, float(scale), groups, top_groups
    return apply(_Route, logits, bias, padding_mask, forced, options)


def sort_choices(ids: Tensor, bins: int) -> tuple[Tensor, Tensor]:
    """A stable counting sort of int64 `[T, k]`, which leaves out ids outside `range(bins)`.

    Returns:
        Each choice's place in the order, or -1, as int32; and the int64 count of each bin.
    """
    with torch.no_grad():
        return counting_sort(forced_backend(), ids, bins)


@Kernel
def choose_experts(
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
) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], top_k
    return logits.new_empty(shape, dtype=wide_dtype(logits)), logits.new_empty(shape, dtype=torch.int64)


@Kernel
def choose_experts_backward(
    logits: Tensor, grad: Tensor, weights: Tensor, ids: Tensor, sigmoid: bool, renormalize: bool, scale: float
) -> Tensor:
    return new_like(logits)


@Kernel
def counting_sort(ids: Tensor, bins: int) -> tuple[Tensor, Tensor]:
    return new_like(ids, torch.int32), ids.new_empty(bins)


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        bias: Tensor | None,
        mask: Tensor | None,
        forced: Tensor | None,
        options: tuple[Any, ...],
    ) -> tuple[Tensor, Tensor]:
        ctx.backend, ctx.options = forced_backend(), options[1:4]
        weights, ids = choose_experts(ctx.backend, logits, bias, mask, forced, *options)
        ctx.save_for_backward(logits, weights, ids)
        ctx.mark_non_differentiable(ids)
        return weights, ids

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> Any:
        logits, weights, ids = ctx.saved_tensors
        grad = choose_experts_backward(ctx.backend, logits, grad, weights, ids, *ctx.options)
        return grad, None, None, None, None
