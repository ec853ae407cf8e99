"""The autograd Functions behind the two linears: a local matmul with its collectives around it."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from parallel_core.backends import matmul
from parallel_core.comm.collectives import all_gather, all_reduce, reduce_scatter, rows_per_rank
from parallel_core.comm.pending import Pending, done
from parallel_core.errors import InputError
from parallel_core.group import Group
from parallel_core.weight_grads import Route, compiled_token, put_off_compiled


def _save(
    ctx: Any, x: Tensor, weight: Tensor, group: Group, sequence_parallel: bool, token: Tensor | None
) -> None:
    """Each factor is kept only for the other's gradient, so a frozen linear keeps no input."""
    keep_weight = ctx.needs_input_grad[0] or token is not None
    ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight if keep_weight else None, token)
    ctx.group, ctx.sequence_parallel, ctx.route = group, sequence_parallel, Route(weight)


def _output(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return matmul.output(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


class _Column(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        group: Group,
        sequence_parallel: bool,
        token: Tensor | None,
    ) -> Tensor:
        _save(ctx, x, weight, group, sequence_parallel, token)
        return _output(all_gather(x, group).wait() if sequence_parallel else x, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, token = ctx.saved_tensors
        group, sequence_parallel = ctx.group, ctx.sequence_parallel

        def gather() -> Pending[Tensor]:
            return all_gather(x, group) if sequence_parallel else done(x)

        # Each collective is posted before a matmul that does not need it, and waited for after. A gradient
        # that is put off gathers later too, so that only the local input is held until then.
        inputs = gather() if x is not None and ctx.route.queue is None and token is None else None
        grad_x = grad_weight = grad_token = None
        if ctx.needs_input_grad[0]:
            reduce = reduce_scatter if sequence_parallel else all_reduce
            grad_x = reduce(matmul.input_grad(grad, weight.to(grad.dtype)), group)
        if token is not None:
            grad_token = put_off_compiled(token, weight, grad, x, gather=group if sequence_parallel else None)
        elif x is not None:
            grad_weight = ctx.route.deliver(
                lambda into: matmul.weight_grad(grad, (inputs or gather()).wait(), into)
            )
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        return None if grad_x is None else grad_x.wait(), grad_weight, grad_bias, None, None, grad_token


class _Row(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        group: Group,
        sequence_parallel: bool,
        token: Tensor | None,
    ) -> Tensor:
        _save(ctx, x, weight, group, sequence_parallel, token)
        # One rank adds the bias inside its matmul, which costs no pass over the output.
        partial = _output(x, weight, bias if group.rank == 0 else None)
        return (reduce_scatter if sequence_parallel else all_reduce)(partial, group).wait()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, token = ctx.saved_tensors
        if ctx.sequence_parallel:
            grad = all_gather(grad, ctx.group).wait()
        grad_x = matmul.input_grad(grad, weight.to(grad.dtype)) if ctx.needs_input_grad[0] else None
        grad_weight = grad_token = None
        if token is not None:
            grad_token = put_off_compiled(token, weight, grad, x)
        elif x is not None:
            grad_weight = ctx.route.deliver(lambda into: matmul.weight_grad(grad, x, into))
        # Every rank has all the tokens here, so the bias gradient is complete with no reduction.
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        return grad_x, grad_weight, grad_bias, None, None, grad_token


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


def column_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, group: Group, sequence_parallel: bool
) -> Tensor:
    """All tokens times this rank's output features."""
    out = _Column.apply(
        _rows(x, weight, sequence_parallel), weight, bias, group, sequence_parallel, compiled_token(weight)
    )
    leading = (x.shape[0] * group.size, *x.shape[1:-1]) if sequence_parallel else x.shape[:-1]
    return out.view(*leading, weight.shape[0])


def row_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, group: Group, sequence_parallel: bool
) -> Tensor:
    """The sum over ranks of their input features' products."""
    rows = _rows(x, weight, sequence_parallel)
    leading = (rows_per_rank(x.shape[0], group), *x.shape[1:-1]) if sequence_parallel else x.shape[:-1]
    out = _Row.apply(rows, weight, bias, group, sequence_parallel, compiled_token(weight))
    return out.view(*leading, weight.shape[0])
