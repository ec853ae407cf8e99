"""What the losses over a vocabulary share: its shards, their reductions, and the autograd of whole logits.

A kernel reduces each row of this rank's logits to a few statistics. Those of all shards give the row's loss, and one
or two of them are all that the gradient needs from the other ranks.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from parallel_kernels.backend import forced_backend
from parallel_kernels.checks import check_number
from parallel_kernels.dispatch import Kernel
from parallel_kernels.errors import InputError


@dataclass(frozen=True)
class VocabShard:
    """The part of a vocabulary that this rank holds, and its way to reach the other ranks.

    Attributes:
        start: The first class of this rank. The width of the logits, which may be 0, gives their number.
        total: The number of classes on all ranks together.
        gather: Takes this rank's `[rows, 3]` statistics and returns every rank's, as `[ranks, rows, 3]`. The entropy
            adds a fourth column. It is called in forward only, and equally often on every rank.
    """

    start: int
    total: int
    gather: Callable[[Tensor], Tensor]


class Objective(Protocol):
    """The options of a loss, as a `NamedTuple` of numbers, and its arithmetic on whole rows.

    `logits` holds the logits that get a gradient, and then a teacher's if there is one. `target` is flat.
    """

    @property
    def total(self) -> int: ...
    @property
    def ignore_index(self) -> int: ...
    @property
    def reduction(self) -> str: ...

    def __iter__(self) -> Any: ...

    def columns(self) -> int:
        """The number of statistics."""

    def is_scalar(self) -> bool:
        """Whether the only result with a gradient is one number."""

    def statistics(self, backend: str, logits: Sequence[Tensor], target: Tensor) -> Tensor:
        """`[rows, columns]`, for this rank's classes."""

    def merge(self, gathered: Tensor) -> Tensor:
        """The statistics of the whole vocabulary, from `[ranks, rows, columns]`."""

    def results(self, statistics: Tensor, target: Tensor) -> tuple[Tensor, ...]:
        """The loss, and whatever else was asked for. Here `target` has the caller's shape."""

    def saved(self, statistics: Tensor) -> Tensor:
        """The statistics that backward needs."""

    def upstream(self, grads: Sequence[Tensor], saved: Tensor, target: Tensor, /) -> Tensor:
        """The gradients of the results as one tensor, for `row_scales`."""

    def gradient(
        self, logits: Sequence[Tensor], target: Tensor, saved: Tensor, scales: Tensor, /
    ) -> tuple[Kernel, tuple[Any, ...]]:
        """The kernel that gives the gradient of the first logits, and its arguments."""


def reduced(objective: Objective, losses: Tensor, target: Tensor) -> Tensor:
    """The result of a call, from the flat losses of all its rows."""
    if objective.reduction == "none":
        return per_target(objective, losses, target)
    total = losses.masked_fill(target.reshape(-1) == objective.ignore_index, 0).sum()
    return total if objective.reduction == "sum" else total / _count(objective, target)


def per_target(objective: Objective, values: Tensor, target: Tensor) -> Tensor:
    """Flat values in the shape of `target`, and 0 where it is ignored. It is no view, so callers may change it."""
    return values.view(target.shape).masked_fill(target == objective.ignore_index, 0)


def row_scales(objective: Objective, grad: Tensor, target: Tensor) -> Tensor:
    """The gradient of each row's loss, from the flat one of the result. Several numbers a row pass unchanged."""
    if grad.ndim == 2:
        return grad
    if objective.reduction == "mean":
        grad = grad / _count(objective, target)
    return torch.where(target == objective.ignore_index, 0, grad)


def _count(objective: Objective, target: Tensor) -> Tensor:
    return (target != objective.ignore_index).sum().clamp(min=1)


def merge_shards(objective: Objective, statistics: Tensor, shard: VocabShard | None) -> Tensor:
    """The statistics of the whole vocabulary, from this rank's."""
    if shard is None:
        return statistics
    gathered = shard.gather(statistics)
    if gathered.shape[1:] != statistics.shape:
        raise InputError(
            f"gather returned shape {list(gathered.shape)} for statistics of shape "
            f"{list(statistics.shape)}. It must stack those of all ranks on a new first dimension."
        )
    return objective.merge(gathered)


def mixture(log_shares: Tensor, means: Tensor) -> Tensor:
    """The mean over all shards, from each one's own. A shard with no probability may hold anything."""
    return (log_shares.exp() * means).masked_fill(log_shares == -math.inf, 0).sum(0)


def checked_span(classes: int, shard: VocabShard | None) -> tuple[int, int]:
    """This rank's first class, and the size of the whole vocabulary."""
    start, total = (0, classes) if shard is None else (shard.start, shard.total)
    if start < 0 or start + classes > total:
        raise InputError(
            f"This rank's {classes} classes, starting at {start}, do not fit in a vocabulary of {total}. "
            "Pass this rank's classes only, without padding."
        )
    return start, total


def checked_transform(logit_scale: float, softcap: float | None, temperature: float) -> tuple[float, float]:
    """The kernels' scale and cap, of which 0 is none. Dividing both is dividing the capped logits."""
    check_number(temperature, what="temperature")
    check_number(logit_scale, what="logit_scale")
    if softcap is not None:
        check_number(softcap, what="softcap")
    return float(logit_scale / temperature), float((softcap or 0) / temperature)


class LogitsLoss(torch.autograd.Function):
    """The results of an objective, from this rank's whole logits."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        teacher_logits: Tensor | None,
        target: Tensor,
        objective: Objective,
        shard: VocabShard | None,
    ) -> tuple[Tensor, ...]:
        ctx.backend, ctx.objective = forced_backend(), objective
        both = (logits,) if teacher_logits is None else (logits, teacher_logits)
        statistics = merge_shards(
            objective, objective.statistics(ctx.backend, both, target.reshape(-1)), shard
        )
        ctx.save_for_backward(target, objective.saved(statistics), *both)
        return objective.results(statistics, target)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        target, saved, *both = ctx.saved_tensors
        objective, target = ctx.objective, target.reshape(-1)
        scales = row_scales(objective, objective.upstream(grads, saved, target), target)
        kernel, arguments = objective.gradient(both, target, saved, scales)
        return kernel(ctx.backend, *arguments), None, None, None, None
