"""The softmax of attention scores, with their scale, bias and masks. Backward keeps only the result."""

from typing import Any

import torch
from torch import Tensor

from parallel_kernels.backend import forced_backend
from parallel_kernels.checks import check_floats, check_operand
from parallel_kernels.dispatch import Kernel


def masked_softmax(
    scores: Tensor,
    mask: Tensor | None = None,
    *,
    scale: float = 1.0,
    causal: bool = False,
    bias: Tensor | None = None,
) -> Tensor:
    """`softmax(scores * scale + bias)` over the keys that each query may attend to.

    A query with no key left gets zeros, and a gradient of zero.

    Args:
        scores: `[..., queries, keys]`.
        mask: Boolean, broadcast to `scores`. True means attend, as in `F.scaled_dot_product_attention`.
        scale: The factor on the scores.
        causal: Also hide later keys. The last query lines up with the last key, as when decoding.
        bias: Broadcast to `scores`. It gets a gradient, and may hold `-inf`.
    """
    check_floats(scores, what="scores", dims=2 if causal else 1)
    check_operand(mask, scores.shape, scores, what="mask", dtypes=(torch.bool,), broadcast=True)
    check_operand(bias, scores.shape, scores, what="bias", broadcast=True)
    return _Softmax.apply(scores, bias, mask, float(scale), bool(causal))


@Kernel
def softmax_forward(
    scores: Tensor, bias: Tensor | None, mask: Tensor | None, scale: float, causal: bool
) -> Tensor:
    """The probabilities."""
    return scores.new_empty(scores.shape)


@Kernel
def softmax_backward(probs: Tensor, grad: Tensor, scale: float) -> Tensor:
    """The gradient of the scores."""
    return probs.new_empty(probs.shape)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, scores: Tensor, bias: Tensor | None, mask: Tensor | None, scale: float, causal: bool
    ) -> Tensor:
        ctx.backend, ctx.scale = forced_backend(), scale
        ctx.bias_shape = None if bias is None else bias.shape
        probs = softmax_forward(ctx.backend, scores, bias, mask, scale, causal)
        ctx.save_for_backward(probs)
        return probs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (probs,) = ctx.saved_tensors
        if not ctx.needs_input_grad[1]:
            return softmax_backward(ctx.backend, probs, grad, ctx.scale), None, None, None, None
        unscaled = softmax_backward(ctx.backend, probs, grad, 1.0)
        scores_grad = unscaled if ctx.scale == 1 else unscaled * ctx.scale
        return scores_grad, unscaled.sum_to_size(ctx.bias_shape), None, None, None
