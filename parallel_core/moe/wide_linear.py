"""The product of a router, a gate or a value head, whose few outputs need all the digits of fp32."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from parallel_core.backends.matmul import first_order, no_autocast
from parallel_kernels.rows import wide_dtype


class WideLinear(torch.autograd.Function):
    """A linear layer in at least fp32 that saves the tokens as they came, and not a wider copy.

    Only the tokens that a `mask` keeps enter the weight's gradient: a NaN in padding would outlast a factor of 0.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, mask: Tensor | None) -> Tensor:
        ctx.save_for_backward(
            x if ctx.needs_input_grad[1] else None, weight if ctx.needs_input_grad[0] else None, mask
        )
        dtype = torch.promote_types(wide_dtype(x), weight.dtype)
        with no_autocast(x.device):
            return x.to(dtype) @ weight.to(dtype).t()

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight, mask = ctx.saved_tensors
        if x is not None and mask is not None:
            x = x.where(mask[:, None], 0)
        with no_autocast(grad.device):
            grad_x = None if weight is None else grad @ weight.to(grad.dtype)
            return grad_x, None if x is None else grad.t() @ x.to(grad.dtype), None
