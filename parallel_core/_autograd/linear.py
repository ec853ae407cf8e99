"""The autograd Functions behind every linear: a local matmul with its collectives around it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from parallel_core import _torch
from parallel_core._autograd.weight_grads import (
    WeightGradSink,
    accumulate,
    compiled_token,
    enqueue_weight_grad,
)
from parallel_core.backends.matmul import Gemm
from parallel_core.backends.native import Backend
from parallel_core.comm import ring
from parallel_core.comm.collectives import all_gather, all_reduce, reduce_scatter
from parallel_core.comm.group import Group
from parallel_core.comm.pending import Pending, done


class Overlap(NamedTuple):
    """Whether the all-gathers, and whether the reduce-scatters, run as rings with one matmul for each chunk."""

    gather: bool = False
    scatter: bool = False


WHOLE = Overlap()


def _save(ctx: Any, x: Tensor, weight: Tensor, token: Tensor | None, *settings: Any) -> None:
    """Each operand is kept only for the other's gradient, so a frozen linear keeps no input."""
    keep_weight = ctx.needs_input_grad[0] or token is not None
    ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight if keep_weight else None, token)
    ctx.group, ctx.sequence_parallel, ctx.overlap, ctx.gemm = settings
    ctx.sink = WeightGradSink(weight)


def _quantize_grad(ctx: Any, grad: Tensor, for_input: bool, for_weight: bool) -> tuple[Any, Any]:
    """The output's gradient for each of its two products, from one cast. A deferred product casts it later."""
    now = for_weight and for_input and not ctx.sink.deferred
    shared = ctx.gemm.quantize(grad, "grad", rows=True, columns=now) if for_input else None
    return shared, shared if now else None


class ColumnLinear(torch.autograd.Function):
    """All tokens times this rank's output features. On one rank it is `F.linear`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        token: Tensor | None,
        group: Group,
        sequence_parallel: bool,
        overlap: Overlap,
        gemm: Gemm,
    ) -> Tensor:
        _save(ctx, x, weight, token, group, sequence_parallel, overlap, gemm)
        whole = all_gather(x, group) if sequence_parallel and not overlap.gather else done(x)
        matrix = gemm.quantize(weight.to(x.dtype), "weight", rows=True)
        bias = None if bias is None else bias.to(x.dtype)
        if not overlap.gather:
            return gemm.output(gemm.quantize(whole.wait(), "input", rows=True), matrix, bias)
        out = x.new_empty(group.size * x.shape[0], weight.shape[0])
        for place, chunk in ring.gathering(x, group):
            gemm.output(gemm.quantize(chunk, "input", rows=True), matrix, bias, out[place])
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, token = ctx.saved_tensors
        group, sequence_parallel, overlap, gemm = ctx.group, ctx.sequence_parallel, ctx.overlap, ctx.gemm
        for_input, for_weight = ctx.needs_input_grad[0], x is not None and token is None
        at_once = for_weight and not ctx.sink.deferred
        # A whole input gradient hides a whole all-gather, and leaves the next matmul to hide its reduce-scatter.
        in_ring = overlap.gather and (overlap.scatter or not at_once or not for_input)

        def gather() -> Pending[Tensor]:
            return all_gather(x, group) if sequence_parallel else done(x)

        # Each collective is posted before a matmul that does not need it, and waited for after. A deferred
        # gradient gathers later too, so that only the local input is held until then.
        inputs = gather() if at_once and not in_ring else None
        left, right = _quantize_grad(ctx, grad, for_input and not overlap.scatter, for_weight)
        grad_x = grad_weight = grad_token = None
        if for_input:
            matrix = gemm.quantize(weight.to(grad.dtype), "weight", columns=True)
            if overlap.scatter:

                def product(place: slice, _: bool) -> Tensor:
                    return gemm.input_grad(gemm.quantize(grad[place], "grad", rows=True), matrix)

                grad_x = done(ring.scattered_sum(product, grad.shape[0], group))
            else:
                reduce = reduce_scatter if sequence_parallel else all_reduce
                grad_x = reduce(gemm.input_grad(left, matrix), group)

        def weight_grad(into: Tensor | None) -> Tensor:
            if not in_ring:
                return gemm.weight_grad(grad, (inputs or gather()).wait(), into, right)
            for place, chunk in ring.gathering(x, group):
                into = total = gemm.weight_grad(grad[place], chunk, into)
            return total

        if token is not None:
            grad_token = enqueue_weight_grad(
                token, weight, grad, x, gemm, gather=group if sequence_parallel else None
            )
        elif x is not None:
            grad_weight = accumulate(ctx.sink, weight_grad, reads=(grad, x))
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        grads = None if grad_x is None else grad_x.wait(), grad_weight, grad_bias, grad_token
        return *grads, None, None, None, None


class RowLinear(torch.autograd.Function):
    """The sum over ranks of their input features' gemm."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        token: Tensor | None,
        group: Group,
        sequence_parallel: bool,
        overlap: Overlap,
        gemm: Gemm,
    ) -> Tensor:
        _save(ctx, x, weight, token, group, sequence_parallel, overlap, gemm)
        matrix = gemm.quantize(weight.to(x.dtype), "weight", rows=True)

        def product(rows: Tensor, biased: bool) -> Tensor:
            # One rank adds the bias inside its matmul, which costs no pass over the output.
            added = bias.to(x.dtype) if bias is not None and biased else None
            return gemm.output(gemm.quantize(rows, "input", rows=True), matrix, added)

        if overlap.scatter:
            return ring.scattered_sum(lambda place, mine: product(x[place], mine), x.shape[0], group)
        return (reduce_scatter if sequence_parallel else all_reduce)(
            product(x, group.rank == 0), group
        ).wait()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, token = ctx.saved_tensors
        group, gemm, for_input = ctx.group, ctx.gemm, ctx.needs_input_grad[0]
        in_ring = ctx.overlap.gather and for_input
        whole = all_gather(grad, group) if ctx.sequence_parallel and not in_ring else done(grad)
        matrix = gemm.quantize(weight.to(grad.dtype), "weight", columns=True) if for_input else None
        grad_x = grad_weight = grad_token = right = None
        if in_ring:
            local, grad = grad, grad.new_empty(group.size * grad.shape[0], grad.shape[1])
            grad_x = grad.new_empty(grad.shape[0], weight.shape[1])
            for place, chunk in ring.gathering(local, group, grad):
                gemm.input_grad(gemm.quantize(chunk, "grad", rows=True), matrix, grad_x[place])
        else:
            grad = whole.wait()
            left, right = _quantize_grad(ctx, grad, for_input, x is not None and token is None)
            grad_x = gemm.input_grad(left, matrix) if for_input else None
        if token is not None:
            grad_token = enqueue_weight_grad(token, weight, grad, x, gemm)
        elif x is not None:
            grad_weight = accumulate(
                ctx.sink, lambda into: gemm.weight_grad(grad, x, into, right), reads=(grad, x)
            )
        # Every rank has all the tokens here, so the bias gradient is complete with no reduction.
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        return grad_x, grad_weight, grad_bias, grad_token, None, None, None, None


def apply_linear(
    function: Any,
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    group: Group,
    sequence_parallel: bool,
    overlap: Overlap,
    backend: Backend,
) -> Tensor:
    """Call `ColumnLinear` or `RowLinear` on 2-D `rows`, which have the dtype of the matmul."""
    compiling = torch.compiler.is_compiling()
    if compiling and not backend.traceable:
        return _apply_eagerly(function, rows, weight, bias, group, sequence_parallel, overlap, backend)
    # A compiled graph has the whole collectives, which the compiler schedules by itself.
    if compiling or not sequence_parallel or group.size == 1:
        overlap = WHOLE
    token, gemm = compiled_token(weight), backend.gemm(rows)
    return function.apply(rows, weight, bias, token, group, sequence_parallel, overlap, gemm)


_apply_eagerly = _torch.disable_dynamo(apply_linear)
