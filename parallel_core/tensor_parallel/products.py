"""The autograd Functions behind the two linears: a local matmul with its collectives around it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parallel_core import _torch
from parallel_core._autograd.weight_grads import Route, compiled_token, put_off_compiled
from parallel_core.backends import matmul
from parallel_core.backends.native import NATIVE, Backend, Products
from parallel_core.comm.collectives import all_gather, all_reduce, reduce_scatter, rows_per_rank
from parallel_core.comm.group import Group
from parallel_core.comm.pending import Pending, done
from parallel_core.errors import InputError
from parallel_core.tensor_parallel import ring


class Overlap(NamedTuple):
    """Whether the all-gathers, and whether the reduce-scatters, run as rings with one matmul for each chunk."""

    gather: bool = False
    scatter: bool = False


WHOLE = Overlap()


def _save(ctx: Any, x: Tensor, weight: Tensor, token: Tensor | None, *settings: Any) -> None:
    """Each factor is kept only for the other's gradient, so a frozen linear keeps no input."""
    keep_weight = ctx.needs_input_grad[0] or token is not None
    ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight if keep_weight else None, token)
    ctx.group, ctx.sequence_parallel, ctx.overlap, ctx.products = settings
    ctx.route = Route(weight)


def _grad_factors(ctx: Any, grad: Tensor, for_input: bool, for_weight: bool) -> tuple[Any, Any]:
    """The gradient for each of its two products, from one cast. A product that is put off casts it later."""
    now = for_weight and for_input and ctx.route.queue is None
    shared = ctx.products.factor(grad, "grad", rows=True, columns=now) if for_input else None
    return shared, shared if now else None


def _weight_grad(products: Products, grad: Tensor, cast: Any, x: Tensor, into: Tensor | None) -> Tensor:
    cast = products.factor(grad, "grad", columns=True) if cast is None else cast
    return products.weight_grad(cast, products.factor(x, "input", columns=True), into)


class _Column(torch.autograd.Function):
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
        products: Products,
    ) -> Tensor:
        _save(ctx, x, weight, token, group, sequence_parallel, overlap, products)
        whole = all_gather(x, group) if sequence_parallel and not overlap.gather else done(x)
        matrix = products.factor(weight.to(x.dtype), "weight", rows=True)
        bias = None if bias is None else bias.to(x.dtype)
        if not overlap.gather:
            return products.output(products.factor(whole.wait(), "input", rows=True), matrix, bias)
        out = x.new_empty(group.size * x.shape[0], weight.shape[0])
        for place, chunk in ring.gathering(x, group):
            products.output(products.factor(chunk, "input", rows=True), matrix, bias, out[place])
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, token = ctx.saved_tensors
        group, sequence_parallel, overlap, products = (
            ctx.group,
            ctx.sequence_parallel,
            ctx.overlap,
            ctx.products,
        )
        for_input, for_weight = ctx.needs_input_grad[0], x is not None and token is None
        at_once = for_weight and ctx.route.queue is None
        # A whole input gradient hides a whole all-gather, and leaves the next matmul to hide its reduce-scatter.
        in_ring = overlap.gather and (overlap.scatter or not at_once or not for_input)

        def gather() -> Pending[Tensor]:
            return all_gather(x, group) if sequence_parallel else done(x)

        # Each collective is posted before a matmul that does not need it, and waited for after. A gradient
        # that is put off gathers later too, so that only the local input is held until then.
        inputs = gather() if at_once and not in_ring else None
        left, right = _grad_factors(ctx, grad, for_input and not overlap.scatter, for_weight)
        grad_x = grad_weight = grad_token = None
        if for_input:
            matrix = products.factor(weight.to(grad.dtype), "weight", columns=True)
            if overlap.scatter:

                def product(place: slice, _: bool) -> Tensor:
                    return products.input_grad(products.factor(grad[place], "grad", rows=True), matrix)

                grad_x = done(ring.scattered_sum(product, grad.shape[0], group))
            else:
                reduce = reduce_scatter if sequence_parallel else all_reduce
                grad_x = reduce(products.input_grad(left, matrix), group)

        def weight_grad(into: Tensor | None) -> Tensor:
            if not in_ring:
                return _weight_grad(products, grad, right, (inputs or gather()).wait(), into)
            for place, chunk in ring.gathering(x, group):
                into = total = _weight_grad(products, grad[place], None, chunk, into)
            return total

        if token is not None:
            grad_token = put_off_compiled(token, weight, grad, x, gather=group if sequence_parallel else None)
        elif x is not None:
            grad_weight = ctx.route.deliver(weight_grad, (grad, x))
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        grads = None if grad_x is None else grad_x.wait(), grad_weight, grad_bias, grad_token
        return *grads, None, None, None, None


class _Row(torch.autograd.Function):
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
        products: Products,
    ) -> Tensor:
        _save(ctx, x, weight, token, group, sequence_parallel, overlap, products)
        matrix = products.factor(weight.to(x.dtype), "weight", rows=True)

        def product(rows: Tensor, biased: bool) -> Tensor:
            # One rank adds the bias inside its matmul, which costs no pass over the output.
            added = bias.to(x.dtype) if bias is not None and biased else None
            return products.output(products.factor(rows, "input", rows=True), matrix, added)

        if overlap.scatter:
            return ring.scattered_sum(lambda place, mine: product(x[place], mine), x.shape[0], group)
        return (reduce_scatter if sequence_parallel else all_reduce)(
            product(x, group.rank == 0), group
        ).wait()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, token = ctx.saved_tensors
        group, products, for_input = ctx.group, ctx.products, ctx.needs_input_grad[0]
        in_ring = ctx.overlap.gather and for_input
        whole = all_gather(grad, group) if ctx.sequence_parallel and not in_ring else done(grad)
        matrix = products.factor(weight.to(grad.dtype), "weight", columns=True) if for_input else None
        grad_x = grad_weight = grad_token = right = None
        if in_ring:
            local, grad = grad, grad.new_empty(group.size * grad.shape[0], grad.shape[1])
            grad_x = grad.new_empty(grad.shape[0], weight.shape[1])
            for place, chunk in ring.gathering(local, group, grad):
                products.input_grad(products.factor(chunk, "grad", rows=True), matrix, grad_x[place])
        else:
            grad = whole.wait()
            left, right = _grad_factors(ctx, grad, for_input, x is not None and token is None)
            grad_x = products.input_grad(left, matrix) if for_input else None
        if token is not None:
            grad_token = put_off_compiled(token, weight, grad, x)
        elif x is not None:
            grad_weight = ctx.route.deliver(
                lambda into: _weight_grad(products, grad, right, x, into), (grad, x)
            )
        # Every rank has all the tokens here, so the bias gradient is complete with no reduction.
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        return grad_x, grad_weight, grad_bias, grad_token, None, None, None, None


def _rows(x: Tensor, weight: Tensor, sequence_parallel: bool) -> Tensor:
    if sequence_parallel and x.ndim < 2:
        raise InputError(
            f"Sequence parallelism needs tokens on dimension 0, but the shape is {tuple(x.shape)}."
        )
    dtype = matmul.compute_dtype(x)
    if not x.is_floating_point() or dtype != matmul.compute_dtype(weight):
        raise InputError(
            f"The input is {x.dtype} and the weight is {weight.dtype}. Cast one, or use autocast."
        )
    return x.to(dtype).reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _call(
    function: Any,
    rows: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    group: Group,
    sequence_parallel: bool,
    overlap: Overlap,
    backend: Backend,
) -> Tensor:
    compiling = torch.compiler.is_compiling()
    if compiling and not backend.traceable:
        return _call_eagerly(function, rows, weight, bias, group, sequence_parallel, overlap, backend)
    # A compiled graph has the whole collectives, which the compiler schedules by itself.
    if compiling or not sequence_parallel or group.size == 1:
        overlap = WHOLE
    token = compiled_token(weight)
    return function.apply(
        rows, weight, bias, token, group, sequence_parallel, overlap, backend.products(rows)
    )


_call_eagerly = _torch.disable_dynamo(_call)


def column_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    group: Group,
    sequence_parallel: bool,
    overlap: Overlap = WHOLE,
    backend: Backend = NATIVE,
) -> Tensor:
    """All tokens times this rank's output features."""
    rows = _rows(x, weight, sequence_parallel)
    out = _call(_Column, rows, weight, bias, group, sequence_parallel, overlap, backend)
    leading = (x.shape[0] * group.size, *x.shape[1:-1]) if sequence_parallel else x.shape[:-1]
    return out.view(*leading, weight.shape[0])


def row_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    group: Group,
    sequence_parallel: bool,
    overlap: Overlap = WHOLE,
    backend: Backend = NATIVE,
) -> Tensor:
    """The sum over ranks of their input features' products."""
    rows = _rows(x, weight, sequence_parallel)
    leading = (rows_per_rank(x.shape[0], group), *x.shape[1:-1]) if sequence_parallel else x.shape[:-1]
    out = _call(_Row, rows, weight, bias, group, sequence_parallel, overlap, backend)
    return out.view(*leading, weight.shape[0])
