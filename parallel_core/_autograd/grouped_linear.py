"""The autograd Function behind a stack of linears, each of which has its own run of rows."""

from __future__ import annotations

from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from parallel_core._autograd.weight_grads import WeightGradSink, accumulate, compiled_token, enqueue_compiled
from parallel_core.backends.grouped_matmul import PLAIN_GROUPED, GroupedGemm, Segments, weight_grad
from parallel_core.backends.matmul import first_order
from parallel_kernels.backend import forced_backend
from parallel_kernels.dispatch import apply
from parallel_kernels.grouped import row_count
from parallel_kernels.permutation import sum_rows

Side: TypeAlias = Literal["input", "output", ""]


class _Options(NamedTuple):
    tokens: Side
    full: bool
    add_bias: bool
    gemm: GroupedGemm


def grouped_linear(
    x: Tensor,
    weight: Tensor,
    segments: Segments,
    *,
    tokens: Side = "",
    bias: Tensor | None = None,
    bias_factors: Tensor | None = None,
    add_bias: bool = True,
    gemm: GroupedGemm = PLAIN_GROUPED,
) -> Tensor:
    """Each run of the rows `[R, in]` times its own matrix of `[groups, out, in]`.

    Args:
        x: The rows.
        weight: The stack.
        segments: The runs.
        tokens: The side that holds tokens and not rows, if the segments have slots. Tokens of the input are gathered
            again in backward, and those of the output are the sums of their rows.
        bias: `[groups, out]`.
        bias_factors: `[R]`: what multiplies the bias in each row.
        add_bias: If false, the bias only gets its gradient. Another rank adds it.
        gemm: Who multiplies.
    """
    ends, full, slots, sources = segments
    options = _Options("" if slots is None else tokens, full, add_bias, gemm)
    slots, sources = (slots, sources) if options.tokens else (None, None)
    factors = None if bias is None else bias_factors
    return apply(
        _GroupedLinear, x, weight, bias, factors, compiled_token(weight), ends, slots, sources, options
    )


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        factors: Tensor | None,
        token: Tensor | None,
        ends: Tensor,
        slots: Tensor | None,
        sources: Tensor | None,
        options: _Options,
    ) -> Tensor:
        (for_input, for_weight), (tokens, full, add_bias, gemm) = ctx.needs_input_grad[:2], options
        # Each operand is kept only for the other's gradient.
        operands = x if for_weight else None, weight if for_input or token is not None else None
        ctx.save_for_backward(*operands, bias, factors, token, ends, slots, sources)
        ctx.backend, ctx.options, ctx.sink = forced_backend(), options, WeightGradSink(weight)
        ctx.weight_dtype = weight.dtype
        args = ends, sources if tokens == "input" else None, bias if add_bias else None, factors, full
        out = gemm.output(ctx.backend, x, weight, args, for_input=for_input)
        return sum_rows(ctx.backend, out, slots, None) if tokens == "output" else out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, factors, token, ends, slots, sources = ctx.saved_tensors
        (tokens, full, add_bias, gemm), backend, grad = ctx.options, ctx.backend, grad.contiguous()
        for_input, _, for_bias, for_factors = ctx.needs_input_grad[:4]
        grad_sources, x_sources = (sources, None) if tokens == "output" else (None, sources)
        grad_x = grad_weight = grad_bias = grad_factors = grad_token = None
        if for_input:
            grad_x = gemm.input_grad(backend, grad, weight, ends, grad_sources, full)
            grad_x = sum_rows(backend, grad_x, slots, None) if tokens == "input" else grad_x
        if token is not None:
            grad_token = _enqueue(token, weight, backend, grad, x, ends, grad_sources, x_sources)
        elif x is not None:
            compute = partial(weight_grad, backend, ctx.weight_dtype, grad, x, ends, grad_sources, x_sources)
            grad_weight = accumulate(
                ctx.sink, compute, reads=(grad, x), write=partial(compute, overwrite=True)
            )
        # A bias is the weight of one more input feature, whose value is the row's factor.
        if for_bias:
            rows = row_count(grad, grad_sources)
            feature = grad.new_ones(rows, 1) if factors is None else factors.to(grad.dtype)[:, None]
            grad_bias = weight_grad(backend, bias.dtype, grad, feature, ends, grad_sources, None)[..., 0]
        if for_factors and add_bias:
            grad_factors = PLAIN_GROUPED.input_grad(backend, grad, bias[..., None], ends, grad_sources, full)
            grad_factors = grad_factors[:, 0].to(factors.dtype)
        return grad_x, grad_weight, grad_bias, grad_factors, grad_token, None, None, None, None


@torch.library.custom_op("parallel_core::enqueue_grouped_weight_grad", mutates_args=())
def _enqueue(
    token: Tensor,
    weight: Tensor,
    backend: str,
    grad: Tensor,
    x: Tensor,
    ends: Tensor,
    grad_sources: Tensor | None,
    x_sources: Tensor | None,
) -> Tensor:
    compute = partial(weight_grad, backend, weight.dtype)
    return enqueue_compiled(token, weight, compute, (grad, x, ends, grad_sources, x_sources))


@_enqueue.register_fake
def _(token: Tensor, *_: object) -> Tensor:
    return torch.empty_like(token)
