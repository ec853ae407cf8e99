"""An output layer with its loss, under autograd and under `torch.compile`.

`loss_passes.py` has the arithmetic, and chooses what forward leaves for backward.
"""

import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_kernels.backend import exporting, forced_backend
from parallel_kernels.divergence import Divergence
from parallel_kernels.errors import ConfigError, InputError
from parallel_kernels.loss_passes import Held, LossPasses, Operands, Settings, merge_chunks
from parallel_kernels.losses import CrossEntropy
from parallel_kernels.objective import LogitsLoss, Objective, VocabShard
from parallel_kernels.products import Accumulate
from parallel_kernels.rows import wide_dtype


def chunked_loss(
    operands: Operands,
    objective: Objective,
    shard: VocabShard | None,
    chunk_size: int | None,
    accumulate: Accumulate | None,
) -> tuple[Tensor, ...]:
    """The results of the objective."""
    hidden, weight, bias, target, teacher_hidden, teacher_weight, teacher_bias = operands
    if chunk_size is not None and chunk_size < 1:
        raise ConfigError(f"chunk_size is {chunk_size}. Use a positive number of rows, or None.")
    dtype, teacher_dtype, teacher_logits = _matmul_dtype(hidden, weight, ""), None, None
    # A loop over chunks would fix the number of rows in an exported graph.
    whole = not torch.compiler.is_dynamo_compiling() and exporting()
    if teacher_hidden is not None and teacher_weight is not None:
        teacher_dtype = _matmul_dtype(teacher_hidden, teacher_weight, "teacher_")
        teacher_logits = F.linear(teacher_hidden, teacher_weight, teacher_bias) if whole else None
    if whole:
        return LogitsLoss.apply(F.linear(hidden, weight, bias), teacher_logits, target, objective, shard)
    wanted = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in (hidden, weight, bias)]
    settings = Settings(forced_backend(), dtype, teacher_dtype, chunk_size, wanted)
    return _ChunkedLoss.apply(*operands, objective, settings, shard, accumulate)


def _matmul_dtype(hidden: Tensor, weight: Tensor, whose: str) -> torch.dtype:
    device = hidden.device.type
    exact = torch.float64 in (hidden.dtype, weight.dtype)
    if not exact and device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    if hidden.dtype != weight.dtype:
        raise InputError(
            f"{whose}hidden has dtype {hidden.dtype} and {whose}weight has {weight.dtype}. Convert one, or use "
            "autocast."
        )
    return hidden.dtype


def _is_traced(hidden: Tensor) -> bool:
    return torch.compiler.is_compiling() or type(hidden) not in (Tensor, torch.nn.Parameter)


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        teacher_hidden: Tensor | None,
        teacher_weight: Tensor | None,
        teacher_bias: Tensor | None,
        objective: Objective,
        settings: Settings,
        shard: VocabShard | None,
        accumulate: Accumulate | None,
    ) -> tuple[Tensor, ...]:
        operands = Operands(hidden, weight, bias, target, teacher_hidden, teacher_weight, teacher_bias)
        if _is_traced(hidden):
            operator = _loss_forward if teacher_hidden is None else _divergence_forward
            local = operator(*operands, shard is not None, *objective, *settings)
            statistics, ctx.held = merge_chunks(objective, local, shard, settings.chunk_size), None
        else:
            statistics, ctx.held = LossPasses(operands, objective, settings).forward(shard)
            local = None
        ctx.objective, ctx.settings, ctx.accumulate = objective, settings, accumulate
        # All ways save the same tensors: a checkpoint's second run may not go the way of its first.
        ctx.save_for_backward(*operands, objective.saved(statistics), local)
        return objective.results(statistics, target)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> Any:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise ConfigError(
                "The chunked losses have no second derivative, and create_graph=True needs one. "
                "Use torch.nn.functional where you take second derivatives."
            )
        *tensors, saved, local = ctx.saved_tensors
        operands, objective, settings = Operands(*tensors), ctx.objective, ctx.settings
        grad = objective.upstream(upstream, saved, operands.target.reshape(-1))
        if local is not None:
            operator = _loss_backward if operands.teacher_hidden is None else _divergence_backward
            found, wanted = operator(*operands, local, saved, grad, *objective, *settings), settings.wanted
            grads = [found[sum(wanted[:index])] if wanted[index] else None for index in range(3)]
        else:
            # What is held is overwritten and handed over, so a second backward goes the late way.
            held, ctx.held = ctx.held, None
            grads = LossPasses(operands, objective, settings).backward(held, saved, grad, ctx.accumulate)
        return *grads, *(None,) * 8


# A graph is built once, but how much a call may hold depends on the calls that await their backward when it runs.
# So what it holds stays outside the graph, for as long as the statistics that the graph saves. Nothing here is an
# input's memory, which the compiler may reuse, and a backward that finds no entry goes the late way.
_held_for: weakref.WeakKeyDictionary[torch.UntypedStorage, Held] = weakref.WeakKeyDictionary()
# The compiler's CUDA graphs refuse an operator that keeps memory which they don't know of.
_TAGS = (torch.Tag.cudagraph_unsafe,)
_OPERANDS = (
    "Tensor hidden, Tensor weight, Tensor? bias, Tensor target, "
    "Tensor? teacher_hidden, Tensor? teacher_weight, Tensor? teacher_bias"
)
_SETTINGS = "str backend, ScalarType dtype, ScalarType? teacher_dtype, SymInt? chunk_size, bool[] wanted"
_FIELD_TYPES = {int: "SymInt", float: "float", str: "str", bool: "bool"}


def _define_operators(name: str, kind: Any) -> tuple[Any, Any]:
    """Forward and backward for one class of objective. They take the operands, their own, and then the options."""
    fields = ", ".join(f"{_FIELD_TYPES[hint]} {field}" for field, hint in kind.__annotations__.items())
    first, count = len(Operands._fields), len(kind._fields)

    def unpack(args: tuple[Any, ...], own: int) -> tuple[Operands, Objective, Settings]:
        options = args[first + own :]
        return Operands(*args[:first]), kind(*options[:count]), Settings(*options[count:])

    def define(suffix: str, own: str, returned: str) -> Any:
        schema = f"({_OPERANDS}, {own}, {fields}, {_SETTINGS}) -> {returned}"
        return torch.library.custom_op(
            f"parallel_kernels::{name}_{suffix}", mutates_args=(), schema=schema, tags=_TAGS
        )

    @define("statistics", "bool sharded", "Tensor")
    def forward(*args: Any) -> Tensor:
        """This rank's statistics. Early gradients would need the other ranks', which an operator can't reach."""
        statistics, held = LossPasses(*unpack(args, 1)).forward(None, allow_early=not args[first])
        if held is not None:
            _held_for[statistics.untyped_storage()] = held
        return statistics

    @forward.register_fake
    def _(*args: Any) -> Tensor:
        (hidden, _, _, target, *_), objective, _ = unpack(args, 1)
        return hidden.new_empty(target.numel(), objective.columns(), dtype=wide_dtype(hidden))

    @define("gradients", "Tensor statistics, Tensor saved, Tensor grad", "Tensor[]")
    def backward(*args: Any) -> list[Tensor]:
        """The gradients that are wanted."""
        statistics, saved, grad = args[first : first + 3]
        held = _held_for.pop(statistics.untyped_storage(), None)
        return [x for x in LossPasses(*unpack(args, 3)).backward(held, saved, grad, None) if x is not None]

    @backward.register_fake
    def _(*args: Any) -> list[Tensor]:
        return [x.new_empty(x.shape) for x, wanted in zip(args[:3], args[-1], strict=True) if wanted]

    return forward, backward


_loss_forward, _loss_backward = _define_operators("linear_loss", CrossEntropy)
_divergence_forward, _divergence_backward = _define_operators("linear_divergence", Divergence)
