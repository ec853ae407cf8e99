"""The autograd Functions behind every linear: a local matmul with its collectives around it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_core import _torch
from parallel_core._autograd.grad_owners import owner_of
from parallel_core._autograd.weight_grads import (
    WeightGradSink,
    accumulate,
    compiled_token,
    enqueue_weight_grad,
)
from parallel_core.backends.fp8 import Fp8Call
from parallel_core.backends.matmul import PLAIN, Gemm, compute_dtype
from parallel_core.backends.native import NATIVE, Backend
from parallel_core.backends.weight_casts import parameter_of
from parallel_core.comm import ring
from parallel_core.comm.collectives import all_gather, all_reduce, reduce_scatter, rows_per_rank
from parallel_core.comm.group import Group
from parallel_core.comm.pending import Pending, done
from parallel_core.errors import ConfigError, InputError
from parallel_kernels.dispatch import apply


class Overlap(NamedTuple):
    """Whether the all-gathers, and whether the reduce-scatters, run as rings with one matmul for each chunk."""

    gather: bool = False
    scatter: bool = False


WHOLE = Overlap()


class Settings(NamedTuple):
    """How a linear communicates, and who does its matmuls."""

    group: Group
    sequence_parallel: bool = False
    overlap: Overlap = WHOLE
    backend: Backend = NATIVE


def native_settings(group: Group, sequence_parallel: bool = False) -> Settings:
    """In torch 2.11, `torch.compile` can't follow a named tuple's default if that is an object such as a back end."""
    return Settings(group, sequence_parallel, WHOLE, NATIVE)


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, which takes the host ten times as long when it has nothing to do."""
    return x if x.dtype == dtype else x.to(dtype)


def _save(
    ctx: Any, x: Tensor, weight: Tensor, token: Tensor | None, settings: Settings, whole: bool
) -> tuple[Gemm, Tensor]:
    """The matmuls, and the input to give them. `whole` says that it is neither gathered nor cut into chunks.

    Each operand is kept only for the other's gradient, so a frozen linear keeps no input.
    """
    needs, gemm = ctx.needs_input_grad, settings.backend.gemm(x)
    ctx.settings, ctx.gemm, ctx.sink = settings, gemm, WeightGradSink(weight)
    casts: Sequence[Tensor | None] = ()
    if type(gemm) is Fp8Call:
        resident = owner_of(parameter_of(weight)) is not None
        x, casts = gemm.begin(x, for_input=needs[0], for_weight=needs[1], whole=whole, resident=resident)
    kept = x if needs[1] and not casts else None
    ctx.save_for_backward(kept, weight if needs[0] or token is not None else None, token, *casts)
    return gemm, x


def _quantize_grad(ctx: Any, grad: Tensor, for_input: bool, for_weight: bool) -> tuple[Any, Any]:
    """The output's gradient for each of its two products, from one cast. A deferred product casts it later."""
    now = for_weight and for_input and not ctx.sink.deferred
    shared = ctx.gemm.quantize(grad, "grad", rows=True, columns=now) if for_input else None
    return shared, shared if now else None


def _differentiable_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """For `create_graph=True`. Neither the collectives nor the other GEMMs have second derivatives."""
    if ctx.settings.group.size > 1 or ctx.gemm is not PLAIN:
        raise ConfigError("create_graph=True needs linears on one rank, with the native back end.")
    (x, weight, _), (for_input, _, for_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
    grad_x = grad @ weight.to(grad.dtype) if for_input else None
    return grad_x, None if x is None else grad.t() @ x, grad.sum(0) if for_bias else None, None, None


class ColumnLinear(torch.autograd.Function):
    """All tokens times this rank's output features. On one rank it is `F.linear`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, token: Tensor | None, settings: Settings
    ) -> Tensor:
        group, sequence_parallel, overlap, _ = settings
        gemm, x = _save(ctx, x, weight, token, settings, not sequence_parallel or group.size == 1)
        whole = all_gather(x, group) if sequence_parallel and not overlap.gather else done(x)
        matrix = gemm.quantize_weight(weight, x.dtype)
        bias = None if bias is None else _cast(bias, x.dtype)
        if not overlap.gather:
            return gemm.output(gemm.quantize(whole.wait(), "input", rows=True), matrix, bias)
        out = x.new_empty(group.size * x.shape[0], weight.shape[0])
        for place, chunk in ring.gathering(x, group):
            gemm.output(gemm.quantize(chunk, "input", rows=True), matrix, bias, out[place])
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            return _differentiable_backward(ctx, grad)
        x, weight, token, *casts = ctx.saved_tensors
        (group, sequence_parallel, overlap, _), gemm = ctx.settings, ctx.gemm
        x = gemm.restore(casts) if casts else x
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
            matrix = gemm.quantize_weight(weight, grad.dtype, columns=True)
            if overlap.scatter:

                def product(place: slice, _: bool) -> Tensor:
                    return gemm.input_grad(gemm.quantize(grad[place], "grad", rows=True), matrix)

                grad_x = done(ring.scattered_sum(product, grad.shape[0], group))
            else:
                reduce = reduce_scatter if sequence_parallel else all_reduce
                grad_x = reduce(gemm.input_grad(left, matrix), group)

        def weight_grad(into: Tensor | None, overwrite: bool = False) -> Tensor:
            if not in_ring:
                return gemm.weight_grad(grad, (inputs or gather()).wait(), into, right, overwrite=overwrite)
            for place, chunk in ring.gathering(x, group):
                into = total = gemm.weight_grad(grad[place], chunk, into, overwrite=overwrite)
                overwrite = False
            return total

        if token is not None:
            grad_token = enqueue_weight_grad(
                token, weight, grad, x, gemm, group if sequence_parallel else None
            )
        elif x is not None:
            grad_weight = accumulate(
                ctx.sink, weight_grad, reads=(grad, x), write=partial(weight_grad, overwrite=True)
            )
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        return None if grad_x is None else grad_x.wait(), grad_weight, grad_bias, grad_token, None


class RowLinear(torch.autograd.Function):
    """The sum over ranks of their input features' products."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, token: Tensor | None, settings: Settings
    ) -> Tensor:
        group, sequence_parallel, overlap, _ = settings
        gemm, x = _save(ctx, x, weight, token, settings, not overlap.scatter)
        matrix = gemm.quantize_weight(weight, x.dtype)

        def product(rows: Tensor, biased: bool) -> Tensor:
            # One rank adds the bias inside its matmul, which costs no pass over the output.
            added = _cast(bias, x.dtype) if bias is not None and biased else None
            return gemm.output(gemm.quantize(rows, "input", rows=True), matrix, added)

        if overlap.scatter:
            return ring.scattered_sum(lambda place, mine: product(x[place], mine), x.shape[0], group)
        reduce = reduce_scatter if sequence_parallel else all_reduce
        return reduce(product(x, group.rank == 0), group).wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            return _differentiable_backward(ctx, grad)
        x, weight, token, *casts = ctx.saved_tensors
        (group, sequence_parallel, overlap, _), gemm = ctx.settings, ctx.gemm
        x = gemm.restore(casts) if casts else x
        for_input = ctx.needs_input_grad[0]
        in_ring = overlap.gather and for_input
        whole = all_gather(grad, group) if sequence_parallel and not in_ring else done(grad)
        matrix = gemm.quantize_weight(weight, grad.dtype, columns=True) if for_input else None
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
            compute = partial(gemm.weight_grad, grad, x, quantized_grad=right)
            grad_weight = accumulate(
                ctx.sink, compute, reads=(grad, x), write=partial(compute, overwrite=True)
            )
        # Every rank has all the tokens here, so the bias gradient is complete with no reduction.
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        return grad_x, grad_weight, grad_bias, grad_token, None


def apply_linear(
    kind: Literal["column", "row"], x: Tensor, weight: Tensor, bias: Tensor | None, settings: Settings
) -> Tensor:
    """Call `ColumnLinear` or `RowLinear` on an input with any leading dimensions."""
    group, sequence_parallel, _, backend = settings
    compiling, dtype = torch.compiler.is_compiling(), compute_dtype(x)
    if compiling and not backend.traceable:
        return _apply_eagerly(kind, x, weight, bias, settings)
    if sequence_parallel and x.ndim < 2:
        raise InputError(
            f"Sequence parallelism needs tokens on dimension 0, but the shape is {tuple(x.shape)}."
        )
    if not dtype.is_floating_point or dtype != compute_dtype(weight):
        raise InputError(
            f"The input is {x.dtype} and the weight is {weight.dtype}. Cast one, or use autocast."
        )
    if group.size == 1 and backend is NATIVE and not compiling and not torch.is_grad_enabled():
        return F.linear(x, weight, bias if bias is None else _cast(bias, dtype))
    # A compiled graph has the whole collectives, which the compiler schedules by itself.
    if settings.overlap != WHOLE and (compiling or not sequence_parallel or group.size == 1):
        settings = Settings(group, sequence_parallel, WHOLE, backend)
    function, token = (
        ColumnLinear if kind == "column" else RowLinear,
        compiled_token(weight) if compiling else None,
    )
    if sequence_parallel and kind == "row":
        rows_per_rank(x.shape[0], group)
    if x.ndim == 2:
        return apply(function, _cast(x, dtype), weight, bias, token, settings)
    *leading, width = x.shape
    out = apply(function, _cast(x, dtype).reshape(math.prod(leading), width), weight, bias, token, settings)
    if sequence_parallel:
        leading = [leading[0] * group.size if kind == "column" else leading[0] // group.size, *leading[1:]]
    return out.view(*leading, weight.shape[0])


_apply_eagerly = _torch.disable_dynamo(apply_linear)
