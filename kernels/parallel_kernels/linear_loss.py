"""The output projection and its cross entropy, under autograd and under `torch.compile`.

`loss_passes.py` has the arithmetic, and chooses what forward leaves for backward.
"""

import weakref
from typing import Any, Literal

import torch
from torch import Tensor

from parallel_kernels.backend import exporting, forced_backend
from parallel_kernels.checks import check_floats, check_operand
from parallel_kernels.errors import ConfigError, InputError
from parallel_kernels.loss_passes import Held, LossPasses, Settings, merge_chunks
from parallel_kernels.losses import CrossEntropy, Objective, VocabShard, checked_objective
from parallel_kernels.products import Accumulate
from parallel_kernels.rows import wide_dtype


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    shard: VocabShard | None = None,
    chunk_size: int | None = None,
    _accumulate: Accumulate | None = None,
) -> Tensor:
    """`cross_entropy(F.linear(hidden, weight, bias), target, ...)`, in memory that the weight's size bounds.

    However many calls on one weight await their backward, together they hold at most twice the bytes of
    its gradient in fp32, beside tensors of the size of `hidden`.
    With a shard, the gradient of `hidden` is this rank's part of a sum over the ranks.

    Args:
        hidden: `[..., features]`.
        weight: `[classes, features]`; with a shard, this rank's classes.
        target: `[...]`.
        bias: `[classes]`.
        ignore_index: As in `cross_entropy`.
        label_smoothing: As in `cross_entropy`.
        z_loss: As in `cross_entropy`.
        logit_scale: As in `cross_entropy`.
        softcap: As in `cross_entropy`.
        reduction: As in `cross_entropy`.
        shard: As in `cross_entropy`. Its `gather` is called once for each chunk.
        chunk_size: The most rows whose logits exist at a time. By default all of them, if they fit in that
            bound and the weight is trained. Otherwise a quarter of them in whole multiples of 128, and no
            more than have 2**28 logits over the whole vocabulary.
    """
    check_floats(hidden, what="hidden")
    check_floats(weight, what="weight", dims=2)
    check_operand(weight, (weight.shape[0], hidden.shape[-1]), hidden, what="weight")
    check_operand(bias, weight.shape[:1], hidden, what="bias")
    if chunk_size is not None and chunk_size < 1:
        raise ConfigError(f"chunk_size is {chunk_size}. Use a positive number of rows, or None.")
    objective = checked_objective(
        hidden,
        target,
        weight.shape[0],
        ignore_index,
        label_smoothing,
        z_loss,
        logit_scale,
        softcap,
        reduction,
        shard,
    )
    dtype = _matmul_dtype(hidden, weight)
    if not torch.compiler.is_dynamo_compiling() and exporting():
        # A loop over chunks would fix the number of rows in the exported graph.
        logits = torch.nn.functional.linear(hidden, weight, bias)
        return CrossEntropy.apply(logits, target, objective, shard)
    wanted = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in (hidden, weight, bias)]
    settings = Settings(forced_backend(), dtype, chunk_size, wanted)
    return _LinearCrossEntropy.apply(hidden, weight, bias, target, objective, settings, shard, _accumulate)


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


def _is_traced(hidden: Tensor) -> bool:
    return torch.compiler.is_compiling() or type(hidden) not in (Tensor, torch.nn.Parameter)


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        objective: Objective,
        settings: Settings,
        shard: VocabShard | None,
        accumulate: Accumulate | None,
    ) -> Tensor:
        inputs = hidden, weight, bias, target.reshape(-1)
        if _is_traced(hidden):
            local = _forward(*inputs, shard is not None, *objective, *settings)
            statistics, ctx.held = merge_chunks(local, shard, settings.chunk_size), None
        else:
            statistics, ctx.held = LossPasses(*inputs, objective, settings).forward(shard)
            local = None
        losses, lse = objective.row_losses(statistics, inputs[3])
        ctx.objective, ctx.settings, ctx.accumulate = objective, settings, accumulate
        # All ways save the same tensors: a checkpoint's second run may not go the way of its first.
        ctx.save_for_backward(hidden, weight, bias, target, lse, local)
        return objective.reduce(losses, target)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise ConfigError(
                "linear_cross_entropy has no second derivative, and create_graph=True needs one. "
                "Use torch.nn.functional where you take second derivatives."
            )
        hidden, weight, bias, target, lse, local = ctx.saved_tensors
        inputs, grad = (hidden, weight, bias, target.reshape(-1)), grad.reshape(-1)
        if local is not None:
            found = _backward(*inputs, local, lse, grad, *ctx.objective, *ctx.settings)
            wanted = ctx.settings.wanted
            grads = [found[sum(wanted[:index])] if wanted[index] else None for index in range(3)]
        else:
            # What is held is overwritten and handed over, so a second backward goes the late way.
            held, ctx.held = ctx.held, None
            grads = LossPasses(*inputs, ctx.objective, ctx.settings).backward(held, lse, grad, ctx.accumulate)
        return *grads, None, None, None, None, None


# A graph is built once, but how much a call may hold depends on the calls that await their backward when it runs.
# So what it holds stays outside the graph, for as long as the statistics that the graph saves. Nothing here is an
# input's memory, which the compiler may reuse, and a backward that finds no entry goes the late way.
_held_for: weakref.WeakKeyDictionary[torch.UntypedStorage, Held] = weakref.WeakKeyDictionary()
# The compiler's CUDA graphs refuse an operator that keeps memory which they don't know of.
_TAGS = (torch.Tag.cudagraph_unsafe,)
_INPUTS = "Tensor hidden, Tensor weight, Tensor? bias, Tensor target"
_OPTIONS = (
    "SymInt start, SymInt total, SymInt ignore_index, float smoothing, float z_loss, float logit_scale, "
    "float softcap, str reduction, str backend, ScalarType dtype, SymInt? chunk_size, bool[] wanted"
)


def _unpack(options: tuple[Any, ...]) -> tuple[Objective, Settings]:
    count = len(Objective._fields)
    return Objective(*options[:count]), Settings(*options[count:])


@torch.library.custom_op(
    "parallel_kernels::linear_loss_statistics",
    mutates_args=(),
    schema=f"({_INPUTS}, bool sharded, {_OPTIONS}) -> Tensor",
    tags=_TAGS,
)
def _forward(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, sharded: bool, *options: Any
) -> Tensor:
    """This rank's statistics. Early gradients would need the other ranks', which an operator can't reach."""
    passes = LossPasses(hidden, weight, bias, target, *_unpack(options))
    statistics, held = passes.forward(None, allow_early=not sharded)
    if held is not None:
        _held_for[statistics.untyped_storage()] = held
    return statistics


@_forward.register_fake
def _(hidden: Tensor, _weight: Tensor, _bias: Tensor | None, target: Tensor, *_: Any) -> Tensor:
    return hidden.new_empty(target.shape[0], 3, dtype=wide_dtype(hidden))


@torch.library.custom_op(
    "parallel_kernels::linear_loss_gradients",
    mutates_args=(),
    schema=f"({_INPUTS}, Tensor statistics, Tensor lse, Tensor grad, {_OPTIONS}) -> Tensor[]",
    tags=_TAGS,
)
def _backward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    statistics: Tensor,
    lse: Tensor,
    grad: Tensor,
    *options: Any,
) -> list[Tensor]:
    """The gradients that are wanted."""
    held = _held_for.pop(statistics.untyped_storage(), None)
    grads = LossPasses(hidden, weight, bias, target, *_unpack(options)).backward(held, lse, grad, None)
    return [x for x in grads if x is not None]


@_backward.register_fake
def _(*args: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, wanted in zip(args[:3], args[-1], strict=True) if wanted]
