"""Norms and gated activations that hand a linear its FP8 operand, and never write their own result.

Autograd still needs a tensor between the two Functions, so a `placeholder` goes there. The caller must know
that nothing but the linear will see it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from parallel_core.backends.fp8 import SCALED, Recipe
from parallel_core.backends.placeholders import Precast, placeholder
from parallel_kernels import fp8
from parallel_kernels.activations import gated_backward
from parallel_kernels.backend import forced_backend
from parallel_kernels.norms import norm_backward
from parallel_kernels.rows import as_rows


class NormToFp8(torch.autograd.Function):
    """A placeholder for `norm(x + residual)`, and with a residual also the sum."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        center: bool,
        one_plus: bool,
        dtype: torch.dtype,
        recipe: Recipe,
        columns: bool,
    ) -> Any:
        ctx.backend, ctx.bias_dtype = forced_backend(), None if bias is None else bias.dtype
        ctx.one_plus, function = one_plus, "one_plus_norm" if one_plus else "norm"
        maxima, summed, mean, rstd = fp8.norm_maxima(
            ctx.backend, x, residual, weight, bias, eps, center, one_plus, dtype, recipe
        )
        total = x if summed is None else summed
        ctx.save_for_backward(total, weight, mean, rstd)
        source = fp8.Source(as_rows(total.detach()), dtype, function, None, mean, rstd, weight, bias)
        cast = SCALED[recipe].cast(source, maxima, "input", True, columns)
        normed = placeholder(x.shape, x.device, Precast(cast, source, maxima))
        return normed if summed is None else (normed, summed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, summed_grad: Tensor | None = None) -> Any:
        (x, weight, mean, rstd), needs = ctx.saved_tensors, ctx.needs_input_grad
        dtypes = weight.dtype if needs[2] else None, ctx.bias_dtype if needs[3] else None
        x_grad, *others = norm_backward(
            ctx.backend, x, grad, summed_grad, weight, mean, rstd, ctx.one_plus, *dtypes
        )
        return x_grad if needs[0] else None, x_grad if needs[1] else None, *others, *[None] * 6


class GatedToFp8(torch.autograd.Function):
    """A placeholder for the gated activation of `x`, which holds the gate and then the up projection.

    With `grad_layouts`, the gradient of `x` is a placeholder too, cast for sums along its rows or its columns.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        activation: str,
        recipe: Recipe,
        columns: bool,
        grad_layouts: tuple[bool, bool] | None,
    ) -> Tensor:
        ctx.backend, ctx.activation, ctx.recipe, ctx.layouts = (
            forced_backend(),
            activation,
            recipe,
            grad_layouts,
        )
        ctx.save_for_backward(x)
        source = fp8.Source(as_rows(x.detach()), x.dtype, activation)
        maxima = fp8.find_maxima(source, recipe)
        cast = SCALED[recipe].cast(source, maxima, "input", True, columns)
        return placeholder((*x.shape[:-1], x.shape[-1] // 2), x.device, Precast(cast, source, maxima))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x,) = ctx.saved_tensors
        if ctx.layouts is None or torch.is_anomaly_enabled():  # Anomaly mode reads every gradient.
            x_grad = gated_backward(ctx.backend, *x.tensor_split(2, -1), grad, ctx.activation, 1.0, 0.0, 0.0)
        else:
            source = fp8.Source(as_rows(x), x.dtype, ctx.activation, as_rows(grad))
            cast = SCALED[ctx.recipe].cast(source, fp8.find_maxima(source, ctx.recipe), "grad", *ctx.layouts)
            x_grad = placeholder(x.shape, x.device, Precast(cast))
        return x_grad, None, None, None, None
