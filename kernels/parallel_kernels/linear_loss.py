"""The output projection and its cross entropy, a chunk of rows at a time.

There are two ways to the gradients, and they call `VocabShard.gather` alike:

- *early*: a sum or a mean is linear in its gradient, so forward turns each chunk's logits into gradients
  while it has them, and backward only scales those. That is three matmuls, as for a plain linear.
- *late*: backward computes the logits again. That is four, and nothing weight-sized waits for backward.
"""

import math
import weakref
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor

from parallel_kernels.backend import exporting, forced_backend
from parallel_kernels.checks import check_floats, check_operand
from parallel_kernels.dispatch import Operator
from parallel_kernels.errors import ConfigError, InputError
from parallel_kernels.losses import (
    CrossEntropy,
    Objective,
    VocabShard,
    checked_objective,
    logits_gradient,
    logits_statistics,
)
from parallel_kernels.projection import Projection, scaled
from parallel_kernels.rows import as_rows, wide_dtype

_MAX_CHUNK_LOGITS = 2**28
_TILE_ROWS = 128
_CHUNKS = 4

# Stands for `parallel_core.accumulate`. It calls its argument with a total to add the weight's gradient to, or with
# `None` to get that gradient, and returns what autograd should receive.
_Accumulate = Callable[[Callable[[Tensor | None], Any]], Tensor | None]

# The early gradients that await their backward, by weight. An entry goes when its graph does.
_waiting: weakref.WeakValueDictionary[tuple[int, int], Projection] = weakref.WeakValueDictionary()


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    reduction: Literal["mean", "sum", "none"] = "mean",
    shard: VocabShard | None = None,
    chunk_size: int | None = None,
    _accumulate: _Accumulate | None = None,
) -> Tensor:
    """`cross_entropy(F.linear(hidden, weight, bias), target, ...)`, with one chunk of logits at a time.

    However many calls await their backward, at most one of them holds a gradient of the weight.
    With a shard, the gradient of `hidden` is this rank's part of a sum over the ranks.

    Args:
        hidden: `[..., features]`.
        weight: `[classes, features]`; with a shard, this rank's classes.
        target: `[...]`.
        bias: `[classes]`.
        ignore_index: As in `cross_entropy`.
        label_smoothing: As in `cross_entropy`.
        z_loss: As in `cross_entropy`.
        reduction: As in `cross_entropy`.
        shard: As in `cross_entropy`. Its `gather` is called once for each chunk.
        chunk_size: The rows in a chunk. By default a quarter of them in whole multiples of 128, and no
            more than have 2**28 logits over the whole vocabulary.
    """
    check_floats(hidden, what="hidden")
    check_floats(weight, what="weight", dims=2)
    check_operand(weight, (weight.shape[0], hidden.shape[-1]), hidden, what="weight")
    check_operand(bias, weight.shape[:1], hidden, what="bias")
    if chunk_size is not None and chunk_size < 1:
        raise ConfigError(f"chunk_size is {chunk_size}. Use a positive number of rows, or None.")
    objective = checked_objective(
        hidden, target, weight.shape[0], ignore_index, label_smoothing, z_loss, reduction, shard
    )
    dtype = _matmul_dtype(hidden, weight)
    if not torch.compiler.is_dynamo_compiling() and exporting():
        # A loop over chunks would fix the number of rows in the exported graph.
        logits = torch.nn.functional.linear(hidden, weight, bias)
        return CrossEntropy.apply(logits, target, objective, shard)
    chunk_size = chunk_size or _default_chunk_size(math.prod(target.shape), objective.total)
    # fp16 gradients underflow without the loss scale, which only backward knows. A compiled
    # graph can't tell whether an earlier call is still waiting.
    early = (
        torch.is_grad_enabled()
        and reduction != "none"
        and dtype != torch.float16
        and not torch.compiler.is_compiling()
    )
    return _LinearCrossEntropy.apply(
        hidden, weight, bias, target, objective, shard, chunk_size, dtype, early, _accumulate
    )


def _matmul_dtype(hidden: Tensor, weight: Tensor) -> torch.dtype:
    device = hidden.device.type
    exact = torch.float64 in (hidden.dtype, weight.dtype)
    if not exact and device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    if hidden.dtype != weight.dtype:
        raise InputError(
            f"hidden has dtype {hidden.dtype} and weight has {weight.dtype}. Convert one, or use autocast."
        )
    return hidden.dtype


def _default_chunk_size(rows: int, total: int) -> int:
    tiles = min((rows - 1) // (_CHUNKS * _TILE_ROWS) + 1, _MAX_CHUNK_LOGITS // (total * _TILE_ROWS))
    return max(1, tiles) * _TILE_ROWS


def _chunks(rows: int, size: int) -> list[slice]:
    """No rows still make one chunk, so that they take the normal path."""
    return [slice(i * size, (i + 1) * size) for i in range(max(1, (rows + size - 1) // size))]


def chunk_statistics(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    start: int,
    ignore_index: int,
    with_sum: bool,
) -> Tensor:
    """The `logits_statistics` of one chunk. Its logits never leave the operator."""
    return hidden.new_empty(hidden.shape[0], 3, dtype=wide_dtype(weight))


def _run_chunk_statistics(
    backend: str, hidden: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any
) -> Tensor:
    statistics = chunk_statistics(hidden, weight, bias, *rest)
    logits = Projection(hidden, weight, bias, weight.dtype).logits(slice(None))
    logits_statistics.fill(backend, (statistics,), logits, *rest)
    return statistics


def late_gradients(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    lse: Tensor,
    scales: Tensor,
    dtype: torch.dtype,
    chunk_size: int,
    for_hidden: bool,
    for_weight: bool,
    for_bias: bool,
    start: int,
    total: int,
    smoothing: float,
    z_loss: float,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of `hidden`, `weight` and `bias`, from logits that are computed again."""
    return (
        hidden.new_empty(hidden.shape) if for_hidden else None,
        weight.new_empty(weight.shape, dtype=wide_dtype(weight)) if for_weight else None,
        bias.new_empty(bias.shape) if for_bias and bias is not None else None,
    )


def _run_late_gradients(
    backend: str,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    lse: Tensor,
    scales: Tensor,
    dtype: torch.dtype,
    chunk_size: int,
    for_hidden: bool,
    for_weight: bool,
    for_bias: bool,
    *options: float,
) -> tuple[Tensor | None, ...]:
    projection = Projection(hidden, weight, bias, dtype, wanted=(for_hidden, for_weight, for_bias))
    for rows in _chunks(target.shape[0], chunk_size):
        logits = projection.logits(rows)
        logits_gradient.fill(backend, (logits,), logits, target[rows], lse[rows], scales[rows], *options)
        projection.backward(rows, logits)
    del logits
    projection.release_inputs()
    return projection.take_gradients()


_chunk_statistics = Operator(chunk_statistics, _run_chunk_statistics)
_late_gradients = Operator(late_gradients, _run_late_gradients)


def _late_forward(
    backend: str,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    objective: Objective,
    shard: VocabShard | None,
    chunk_size: int,
) -> list[tuple[Tensor, Tensor]]:
    hidden, results = as_rows(hidden), []
    for rows in _chunks(target.shape[0], chunk_size):
        statistics = _chunk_statistics(
            backend, hidden[rows], weight, bias, target[rows], *objective.statistics_options()
        )
        results.append(objective.row_losses(statistics, target[rows], shard))
    return results


def _early_forward(
    backend: str,
    projection: Projection,
    target: Tensor,
    objective: Objective,
    shard: VocabShard | None,
    chunk_size: int,
) -> list[tuple[Tensor, Tensor]]:
    scales = objective.row_scales(target.new_ones((), dtype=projection.sum_dtype), target)
    options, results = objective.gradient_options(), []
    for rows in _chunks(target.shape[0], chunk_size):
        logits = projection.logits(rows)
        statistics = logits_statistics(backend, logits, target[rows], *objective.statistics_options())
        losses, lse = objective.row_losses(statistics, target[rows], shard)
        logits_gradient.fill(backend, (logits,), logits, target[rows], lse, scales[rows], *options)
        projection.backward(rows, logits)
        results.append((losses, lse))
    projection.release_inputs()
    return results


def _start_early(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, wanted: tuple[bool, ...]
) -> Projection | None:
    """A projection to collect the early gradients in, unless this weight has one waiting already."""
    # The storage names a weight across fresh views of it, and across FSDP2's freeing of its memory.
    name = (weight.untyped_storage()._cdata, int(weight.storage_offset()))
    if not any(wanted) or (wanted[1] and name in _waiting):
        return None
    projection = Projection(hidden, weight, bias, dtype, wanted=wanted)
    if wanted[1]:
        _waiting[name] = projection
    return projection


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        objective: Objective,
        shard: VocabShard | None,
        chunk_size: int,
        dtype: torch.dtype,
        early: bool,
        accumulate: _Accumulate | None,
    ) -> Tensor:
        backend, flat = forced_backend(), target.reshape(-1)
        projection = _start_early(hidden, weight, bias, dtype, ctx.needs_input_grad[:3]) if early else None
        if projection is None:
            results = _late_forward(
                backend, hidden, weight.to(dtype), bias, flat, objective, shard, chunk_size
            )
        else:
            with torch._C._DisableAutocast():
                results = _early_forward(backend, projection, flat, objective, shard, chunk_size)
        ctx.backend, ctx.objective, ctx.chunk_size, ctx.dtype = backend, objective, chunk_size, dtype
        # Both ways save the same tensors: a checkpoint's second run may not go the way of its first.
        ctx.early, ctx.accumulate = projection, accumulate
        ctx.save_for_backward(hidden, weight, bias, target, torch.cat([lse for _, lse in results]))
        return objective.reduce(torch.cat([losses for losses, _ in results]), target)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        hidden, weight, bias, target, lse = ctx.saved_tensors
        if ctx.early is not None and not torch.is_grad_enabled():
            # The early gradients are scaled in place and handed over, so a second backward goes the late way.
            projection, ctx.early, scale = ctx.early, None, grad
            grads = projection.take_gradients(scale=scale)
        else:
            scales, options = ctx.objective.row_scales(grad, target), ctx.objective.gradient_options()
            tensors = (hidden, weight, bias, target.reshape(-1), lse, scales)
            wanted, scale = ctx.needs_input_grad[:3], None
            grads = _late_gradients(ctx.backend, *tensors, ctx.dtype, ctx.chunk_size, *wanted, *options)

        def weight_grad(total: Tensor | None) -> Tensor | None:
            if total is None:
                return scaled(grads[1], scale, weight.dtype)
            return total.add_(grads[1]) if scale is None else total.addcmul_(grads[1], scale)

        grad_weight = weight_grad(None) if ctx.accumulate is None else ctx.accumulate(weight_grad)
        return grads[0], grad_weight, grads[2], None, None, None, None, None, None, None
