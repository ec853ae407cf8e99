"""Cross entropy, log-probabilities and entropy, over a whole vocabulary or one rank's share of it."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from parallel_kernels.checks import check_floats, check_fraction, check_ids, check_operand
from parallel_kernels.dispatch import Kernel
from parallel_kernels.errors import ConfigError, require_choice
from parallel_kernels.objective import (
    LogitsLoss,
    VocabShard,
    checked_span,
    checked_transform,
    mixture,
    per_target,
    reduced,
    row_scales,
)
from parallel_kernels.rows import wide_dtype


class LossOutput(NamedTuple):
    """What a cross entropy returns when it is asked for more than the loss. A field not asked for is `None`.

    Attributes:
        loss: As it would be returned alone.
        log_probs: Each target's log-probability, and 0 where it is ignored. Smoothing and z-loss don't change it.
        entropy: That of each row's distribution, in nats, and 0 where the target is ignored.
        z_loss: The part of `loss` that the z-loss makes, reduced alike. It is for logs, and has no gradient.
    """

    loss: Tensor
    log_probs: Tensor | None = None
    entropy: Tensor | None = None
    z_loss: Tensor | None = None


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    reduction: Literal["mean", "sum", "none"] = "mean",
    log_probs: bool = False,
    entropy: bool = False,
    return_z_loss: bool = False,
    shard: VocabShard | None = None,
) -> Any:
    """`F.cross_entropy` over the last dimension, in at least fp32, with no fp32 copy of the logits.

    Args:
        logits: `[..., classes]`; with a shard, this rank's classes.
        target: `[...]`, the class of each row in the whole vocabulary.
        ignore_index: The target of the rows that add nothing, and don't count in the mean.
        label_smoothing: The share of the target that is spread over all classes.
        z_loss: The weight of `logsumexp(logits) ** 2`, added to each row's loss (as in PaLM).
        logit_scale: A factor on the logits.
        softcap: With a cap `c`, the scaled logits `z` count as `c * tanh(z / c)` (as in Gemma 2).
        temperature: Divides the logits after the cap, for every result.
        reduction: `"mean"`, `"sum"` or `"none"`. The mean of no targets is 0.
        log_probs: Also return each target's log-probability.
        entropy: Also return each row's entropy.
        return_z_loss: Also return the z-loss by itself.
        shard: Where the logits lie in a vocabulary split across ranks. Every rank gets the whole loss.

    Returns:
        The loss, or a `LossOutput` if more is asked for.
    """
    check_floats(logits, what="logits")
    terms, asked = (ignore_index, label_smoothing, z_loss), (log_probs, entropy, return_z_loss)
    transform = checked_transform(logit_scale, softcap, temperature)
    objective = checked_cross_entropy(
        logits, target, logits.shape[-1], shard, terms, transform, reduction, asked
    )
    return objective.output(LogitsLoss.apply(logits, None, target, objective, shard))


class CrossEntropy(NamedTuple):
    """The `Objective` of both cross entropies. Its statistics are those of `logits_statistics`."""

    start: int
    total: int
    ignore_index: int
    smoothing: float
    z_loss: float
    logit_scale: float
    softcap: float
    reduction: str
    log_probs: bool
    entropy: bool
    return_z_loss: bool

    def columns(self) -> int:
        return 4 if self.entropy else 3

    def is_scalar(self) -> bool:
        return not (self.reduction == "none" or self.log_probs or self.entropy)

    def statistics(self, backend: str, logits: Sequence[Tensor], target: Tensor) -> Tensor:
        options = self.start, self.ignore_index, self.smoothing > 0, self.entropy
        return logits_statistics(backend, logits[0], target, *options, self.logit_scale, self.softcap)

    def merge(self, gathered: Tensor) -> Tensor:
        lse = gathered[..., :1].logsumexp(0)
        columns = [lse, gathered[..., 1:3].sum(0)]
        if self.entropy:  # That of the choice of a shard, and then of a class in it.
            log_shares = gathered[..., :1] - lse
            columns.append(mixture(log_shares, gathered[..., 3:] - log_shares))
        return torch.cat(columns, -1)

    def results(self, statistics: Tensor, target: Tensor) -> tuple[Tensor, ...]:
        lse, picked, logit_sum = statistics[:, :3].unbind(-1)
        losses, others = lse - picked, []
        if self.smoothing:
            losses = losses + self.smoothing * (picked - logit_sum / self.total)
        if self.z_loss:
            losses = losses + self.z_loss * lse.square()
        if self.log_probs:
            others.append(per_target(self, picked - lse, target))
        if self.entropy:
            others.append(per_target(self, statistics[:, 3], target))
        if self.return_z_loss:
            others.append(reduced(self, self.z_loss * lse.square(), target))
        return reduced(self, losses, target), *others

    def output(self, results: Sequence[Tensor]) -> Tensor | LossOutput:
        """What the caller gets."""
        if len(results) == 1:
            return results[0]
        return LossOutput(
            results[0],
            results[1] if self.log_probs else None,
            results[1 + self.log_probs] if self.entropy else None,
            results[-1].detach() if self.return_z_loss else None,
        )

    def saved(self, statistics: Tensor) -> Tensor:
        """The log-sum-exp, and the entropy if there is one."""
        return (statistics[:, ::3] if self.entropy else statistics[:, :1]).contiguous()

    def upstream(self, grads: Sequence[Tensor], saved: Tensor, target: Tensor) -> Tensor:
        if not (self.log_probs or self.entropy):
            return grads[0].reshape(-1)
        scales = row_scales(self, grads[0].reshape(-1), target)
        on_prob = scales * (1 + 2 * self.z_loss * saved[:, 0]) if self.z_loss else scales
        on_log, on_target = torch.zeros_like(scales), scales * (1 - self.smoothing)
        if self.log_probs:
            on_prob, on_target = on_prob - grads[1].reshape(-1), on_target - grads[1].reshape(-1)
        if self.entropy:  # Its derivative is -p * (log p + entropy).
            on_log = -grads[1 + self.log_probs].reshape(-1)
            on_prob = on_prob + on_log * saved[:, 1]
        terms = torch.stack([on_prob, on_log, on_target, scales * (self.smoothing / self.total)], 1)
        return terms.masked_fill((target == self.ignore_index)[:, None], 0)

    def gradient(
        self, logits: Sequence[Tensor], target: Tensor, saved: Tensor, scales: Tensor
    ) -> tuple[Kernel, tuple[Any, ...]]:
        options = self.start, self.total, self.smoothing, self.z_loss, self.logit_scale, self.softcap
        return logits_gradient, (logits[0], target, saved[:, 0], scales, *options)


def check_penalties(label_smoothing: float, z_loss: float) -> None:
    check_fraction(label_smoothing, what="label_smoothing")
    if not 0 <= z_loss < float("inf"):
        raise ConfigError(f"z_loss is {z_loss}. Use a weight that is not negative, such as 1e-4.")


def checked_cross_entropy(
    x: Tensor,
    target: Tensor,
    classes: int,
    shard: VocabShard | None,
    terms: tuple[int, float, float],
    transform: tuple[float, float],
    reduction: str,
    asked: tuple[bool, bool, bool],
) -> CrossEntropy:
    """Check the options and the targets of a loss over the rows of `x`, with `classes` on this rank."""
    ignore_index, label_smoothing, z_loss = terms
    require_choice("reduction", reduction, ("mean", "sum", "none"))
    check_penalties(label_smoothing, z_loss)
    start, total = checked_span(classes, shard)
    check_operand(target, x.shape[:-1], x, what="target", dtypes=(torch.int64, torch.int32))
    check_ids(target, total, what="target", ignore_index=ignore_index)
    numbers, flags = (float(label_smoothing), float(z_loss), *transform), [bool(flag) for flag in asked]
    return CrossEntropy(start, max(total, 1), ignore_index, *numbers, reduction, *flags)


@Kernel
def logits_statistics(
    logits: Tensor,
    target: Tensor,
    start: int,
    ignore_index: int,
    with_sum: bool,
    with_entropy: bool,
    logit_scale: float,
    softcap: float,
) -> Tensor:
    """For each row: its log-sum-exp, its target's logit (0 if elsewhere), its sum (0 if not wanted) and, only if
    wanted, the entropy of its softmax.

    All are of the scaled and capped logits. `target` is flat. The statistics of an ignored row mean nothing.
    """
    return logits.new_empty(target.shape[0], 4 if with_entropy else 3, dtype=wide_dtype(logits))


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
    """The gradient of the logits. `fill` may be given the logits themselves to write it into.

    `scales` is the gradient of each row's loss. Or it is `[rows, 4]`, in place of `smoothing` and `z_loss` too: with
    `a, b, c, d` in a row, the capped logits get `p * (a + b * log p) - c * is_target - d`.
    """
    return logits.new_empty(logits.shape)
