"""Lets plain `nn.Linear` layers take part in the split backward."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from parallel_core._autograd.weight_grads import Route, compiled_token, put_off_compiled
from parallel_core.backends import matmul

M = TypeVar("M", bound=nn.Module)


def defer_weight_grads(module: M) -> M:
    """Let every plain `nn.Linear` in `module` put off its weight gradient when a schedule asks for that.

    The layers are changed in place, into a subclass with the same parameters and results, and `module` is
    returned. Subclasses of `nn.Linear` are left alone. The library's own linears need no such call.
    """
    for part in module.modules():
        if type(part) is nn.Linear:
            part.__class__ = DeferringLinear
    return module


class DeferringLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        dtype = matmul.compute_dtype(input)
        plain = (
            input.is_floating_point() and input.ndim and input.layout == torch.strided and not input.is_nested
        )
        if dtype != matmul.compute_dtype(self.weight) or not plain or not self.weight.requires_grad:
            return super().forward(input)
        rows = input if input.ndim == 2 else input.reshape(input.shape[:-1].numel(), input.shape[-1])
        out = _Linear.apply(rows.to(dtype), self.weight, self.bias, compiled_token(self.weight))
        return out if input.ndim == 2 else out.view(*input.shape[:-1], self.out_features)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, token: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight, token)
        ctx.route = Route(weight)
        return matmul.output(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, token = ctx.saved_tensors
        grad_x = matmul.input_grad(grad, weight.to(grad.dtype)) if ctx.needs_input_grad[0] else None
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        if token is not None:
            return grad_x, None, grad_bias, put_off_compiled(token, weight, grad, x)
        grad_weight = ctx.route.deliver(lambda into: matmul.weight_grad(grad, x, into), (grad, x))
        return grad_x, grad_weight, grad_bias, None
