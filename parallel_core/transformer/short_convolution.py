"""A causal depthwise convolution of a few taps, and SiLU, that stop at the start of each document."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_kernels.rows import wide_dtype


def short_convolution(x: Tensor, weight: Tensor, places: Tensor | None, tail: Tensor | None = None) -> Tensor:
    """The result, shaped and typed as `x`. Sums are in at least fp32, and backward keeps only the arguments.

    Args:
        x: `[rows, length, channels]`.
        weight: `[channels, 1, taps]`, as `nn.Conv1d` has it: the last tap reads the token itself.
        places: `[rows, length, 1]`: each token's place in its document; or `None` if each row is one.
        tail: In generation, the `[rows, taps - 1, channels]` inputs before these. It is moved on in place.
    """
    taps = weight[:, 0].t().to(wide_dtype(x)).contiguous()
    if tail is None:
        return _Convolution.apply(x, taps, places)
    joined = torch.cat([tail, x], 1)
    tail.copy_(joined[:, x.shape[1] :])
    if x.shape[1] == 1:
        return F.silu((joined * taps).sum(1, keepdim=True)).to(x.dtype)
    return _Convolution.apply(joined, taps, None)[:, tail.shape[1] :]


def _within(x: Tensor, places: Tensor | None, back: int) -> Tensor:
    """`x` has a row for each token from `back` on. Zero those whose document began less than `back` tokens ago."""
    return x if places is None else torch.where(places[:, back:] >= back, x, 0)


def _sums(x: Tensor, taps: Tensor, places: Tensor | None) -> Tensor:
    total = x * taps[-1]
    for back in range(1, len(taps)):
        total[:, back:].addcmul_(_within(x[:, :-back], places, back), taps[-1 - back])
    return total


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, places: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, taps, places)
        out = F.silu(_sums(x, taps, places))
        # torch 2.11's compiler gives zero gradients if a Function returns a cast that changes nothing.
        return out if out.dtype == x.dtype else out.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, taps, places = ctx.saved_tensors
        grad = torch.ops.aten.silu_backward(grad.to(taps.dtype), _sums(x, taps, places))
        x_grad, tap_grads = grad * taps[-1], [(grad * x).sum((0, 1))]
        for back in range(1, len(taps)):
            later = _within(grad[:, back:], places, back)
            x_grad[:, :-back].addcmul_(later, taps[-1 - back])
            tap_grads.append((later * x[:, :-back]).sum((0, 1)))
        return x_grad.to(x.dtype), torch.stack(tap_grads[::-1]), None
