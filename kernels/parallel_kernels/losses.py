"""Cross entropy over a whole vocabulary or one rank's share of it.

A kernel reduces each row to three numbers: its log-sum-exp, its target's logit and the sum of its logits.
Those of all shards give the loss, and the whole log-sum-exp is all that the gradient needs from the others.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from parallel_kernels.backend import forced_backend
from parallel_kernels.checks import check_choice, check_floats, check_fraction, check_ids, check_operand
from parallel_kernels.dispatch import Kernel
from parallel_kernels.errors import ConfigError, InputError
from parallel_kernels.rows import wide_dtype


@dataclass(frozen=True)
class VocabShard:
    """The part of a vocabulary that this rank holds, and its way to reach the other ranks.

    Attributes:
        start: The first class of this rank. The width of the logits, which may be 0, gives their number.
        total: The number of classes on all ranks together.
        gather: Takes this rank's `[rows, 3]` statistics and returns every rank's, as `[ranks, rows, 3]`.
            It is called in forward only, and equally often on every rank.
    """

    start: int
    total: int
    gather: Callable[[Tensor], Tensor]


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    shard: VocabShard | None = None,
) -> Tensor:
    """`F.cross_entropy` over the last dimension, in at least fp32, with no fp32 copy of the logits.

    Args:
        logits: `[..., classes]`; with a shard, this rank's classes.
        target: `[...]`, the class of each row in the whole vocabulary.
        ignore_index: The target of the rows that add nothing, and don't count in the mean.
        label_smoothing: The share of the target that is spread over all classes.
        z_loss: The weight of `logsumexp(logits) ** 2`, added to each row's loss (as in PaLM).
        logit_scale: A factor on the logits.
        softcap: With a cap `c`, the scaled logits `z` count as `c * tanh(z / c)` (as in Gemma 2).
        reduction: `"mean"`, `"sum"` or `"none"`. The mean of no targets is 0.
        shard: Where the logits lie in a vocabulary split across ranks. Every rank gets the whole loss.
    """
    check_floats(logits, what="logits")
    objective = checked_objective(
        logits,
        target,
        logits.shape[-1],
        ignore_index,
        label_smoothing,
        z_loss,
        logit_scale,
        softcap,
        reduction,
        shard,
    )
    return CrossEntropy.apply(logits, target, objective, shard)


class Objective(NamedTuple):
    """The options of a loss, and the arithmetic on whole rows that both losses share. A `softcap` of 0 is none."""

    start: int
    total: int
    ignore_index: int
    smoothing: float
    z_loss: float
    logit_scale: float
    softcap: float
    reduction: str

    def row_losses(self, statistics: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The loss and the log-sum-exp of each row, from the statistics of the whole vocabulary."""
        lse, picked, logit_sum = statistics.unbind(-1)
        losses = lse - picked
        if self.smoothing:
            losses = losses + self.smoothing * (picked - logit_sum / self.total)
        if self.z_loss:
            losses = losses + self.z_loss * lse.square()
        return losses.masked_fill(target == self.ignore_index, 0), lse.contiguous()

    def reduce(self, losses: Tensor, target: Tensor) -> Tensor:
        """The result of the call, from the losses of the rows."""
        if self.reduction == "none":
            # A view of a tensor made inside a Function could not be changed in place by the caller.
            return losses.view(target.shape).clone()
        return losses.sum() if self.reduction == "sum" else losses.sum() / self._count(target)

    def row_scales(self, grad: Tensor, target: Tensor) -> Tensor:
        """The gradient of each row's loss, from that of the result."""
        if self.reduction == "mean":
            grad = grad / self._count(target)
        return torch.where(target == self.ignore_index, 0, grad).reshape(-1)

    def statistics_options(self) -> tuple[int, int, bool, float, float]:
        """The last arguments of `logits_statistics`."""
        return self.start, self.ignore_index, self.smoothing > 0, self.logit_scale, self.softcap

    def gradient_options(self) -> tuple[int, int, float, float, float, float]:
        """The last arguments of `logits_gradient`."""
        return self.start, self.total, self.smoothing, self.z_loss, self.logit_scale, self.softcap

    def _count(self, target: Tensor) -> Tensor:
        return (target != self.ignore_index).sum().clamp(min=1)


def merge_shards(statistics: Tensor, shard: VocabShard | None) -> Tensor:
    """The statistics of the whole vocabulary, from this rank's."""
    if shard is None:
        return statistics
    gathered = shard.gather(statistics)
    if gathered.shape[1:] != statistics.shape:
        raise InputError(
            f"gather returned shape {list(gathered.shape)} for statistics of shape "
            f"{list(statistics.shape)}. It must stack those of all ranks on a new first dimension."
        )
    return torch.cat([gathered[..., :1].logsumexp(0), gathered[..., 1:].sum(0)], -1)


def checked_objective(
    x: Tensor,
    target: Tensor,
    classes: int,
    ignore_index: int,
    label_smoothing: float,
    z_loss: float,
    logit_scale: float,
    softcap: float | None,
    reduction: str,
    shard: VocabShard | None,
) -> Objective:
    """Check the options and the targets of a loss over the rows of `x`, with `classes` on this rank."""
    check_choice(reduction, ("mean", "sum", "none"), what="reduction")
    check_fraction(label_smoothing, what="label_smoothing")
    if not z_loss >= 0:
        raise ConfigError(f"z_loss is {z_loss}. Use a weight that is not negative, such as 1e-4.")
    if not (0 < logit_scale < math.inf and (softcap is None or 0 < softcap < math.inf)):
        raise ConfigError(
            f"logit_scale is {logit_scale} and softcap {softcap}. Use positive numbers, or None for no cap."
        )
    start, total = (0, classes) if shard is None else (shard.start, shard.total)
    if start < 0 or start + classes > total:
        raise InputError(
            f"This rank's {classes} classes, starting at {start}, do not fit in a vocabulary of {total}. "
            "Pass this rank's classes only, without padding."
        )
    check_operand(target, x.shape[:-1], x, what="target", dtypes=(torch.int64, torch.int32))
    check_ids(target, total, what="target", ignore_index=ignore_index)
    numbers = float(label_smoothing), float(z_loss), float(logit_scale), float(softcap or 0)
    return Objective(start, max(total, 1), ignore_index, *numbers, reduction)


@Kernel
def logits_statistics(
    logits: Tensor,
    target: Tensor,
    start: int,
    ignore_index: int,
    with_sum: bool,
    logit_scale: float,
    softcap: float,
) -> Tensor:
    """For each row: its log-sum-exp, its target's logit (0 if elsewhere) and its sum (0 if not wanted).

    All three are of the scaled and capped logits. `target` is flat. The statistics of an ignored row mean nothing.
    """
    return logits.new_empty(target.shape[0], 3, dtype=wide_dtype(logits))


@Kernel
def logits_gradient(
    logits: Tensor,
    target: Tensor,
    lse: Tensor,
    scales: Tensor,
    start: int,
    total: int,
    smoothing: float,
    z_loss: float,
    logit_scale: float,
    softcap: float,
) -> Tensor:
    """The gradient of the logits. `fill` may be given the logits themselves to write it into."""
    return logits.new_empty(logits.shape)


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, objective: Objective, shard: VocabShard | None
    ) -> Tensor:
        ctx.backend, ctx.objective = forced_backend(), objective
        flat = target.reshape(-1)
        statistics = logits_statistics(ctx.backend, logits, flat, *objective.statistics_options())
        losses, lse = objective.row_losses(merge_shards(statistics, shard), flat)
        ctx.save_for_backward(logits, target, lse)
        return objective.reduce(losses, target)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        logits, target, lse = ctx.saved_tensors
        scales, options = ctx.objective.row_scales(grad, target), ctx.objective.gradient_options()
        return (
            logits_gradient(ctx.backend, logits, target.reshape(-1), lse, scales, *options),
            None,
            None,
            None,
        )
