"""Losses over classes that are split across a group."""

from __future__ import annotations

from typing import Any, Literal

from torch import Tensor

import parallel_kernels as kernels
from parallel_core._autograd.tables import accumulate_at_once
from parallel_core._geometry.partition import split_ranges
from parallel_core.comm.collectives import all_gather
from parallel_core.comm.differentiable import gather_tokens, sum_grads
from parallel_core.comm.group import Group, GroupLike
from parallel_core.errors import InputError, require_positive


def vocab_shard(held: int, what: str, vocab_size: int, group: Group) -> kernels.VocabShard | None:
    require_positive(vocab_size=vocab_size)
    mine = split_ranges(vocab_size, group.size)[group.rank]
    if held != len(mine):
        raise InputError(
            f"Rank {group.rank} of {group.size} holds {len(mine)} of the {vocab_size} classes, but {what} "
            f"{held}. Pass this rank's share, with no padding, and the whole vocabulary's size as vocab_size."
        )
    if group.size == 1:
        return None
    return kernels.VocabShard(mine.start, vocab_size, lambda stats: all_gather(stats[None], group).wait())


def _all_tokens(hidden: Tensor, group: Group, sequence_parallel: bool) -> Tensor:
    """Each rank's classes give a part of their gradient."""
    return gather_tokens(hidden, group, partial_grad=True) if sequence_parallel else sum_grads(hidden, group)


def cross_entropy(
    local_logits: Tensor,
    target: Tensor,
    *,
    vocab_size: int,
    group: GroupLike,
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
) -> Any:
    """`F.cross_entropy` of logits whose last dimension is split, as a `ColumnParallelLinear` gives them.

    Forward all-gathers a few numbers for each token, and backward sends nothing. The result is at least fp32
    and the same on every rank. The mean of no targets is 0.

    Args:
        local_logits: `[..., vocab_size / n]`.
        target: `[...]`, whole on every rank.
        vocab_size: The number of classes over all ranks.
        group: The ranks that share the classes.
        ignore_index: Targets with this value add nothing, and do not count in the mean.
        label_smoothing: As in `F.cross_entropy`.
        z_loss: Adds this weight times the squared log of the softmax's denominator.
        logit_scale: A factor on the logits.
        softcap: With a cap `c`, the scaled logits `z` count as `c * tanh(z / c)`.
        temperature: Divides the logits after the cap, for every result.
        reduction: As in `F.cross_entropy`.
        log_probs: Also return each target's log-probability.
        entropy: Also return each token's entropy.
        return_z_loss: Also return the z-loss by itself, for logs.

    Returns:
        The loss, or a `parallel_kernels.LossOutput` if more is asked for.
    """
    held = local_logits.shape[-1] if local_logits.ndim else 0
    return kernels.cross_entropy(
        local_logits,
        target,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        logit_scale=logit_scale,
        softcap=softcap,
        temperature=temperature,
        reduction=reduction,
        log_probs=log_probs,
        entropy=entropy,
        return_z_loss=return_z_loss,
        shard=vocab_shard(held, "the logits have", vocab_size, Group.of(group)),
    )


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    vocab_size: int,
    group: GroupLike,
    bias: Tensor | None = None,
    sequence_parallel: bool = False,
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
    chunk_size: int | None = None,
) -> Any:
    """An output layer and `cross_entropy` in one, in memory that does not grow with tokens × classes.

    Args:
        hidden: `[T, ..., width]`, or `[T / n, ..., width]` under sequence parallelism.
        weight: `[vocab_size / n, width]`: that of a `ColumnParallelLinear` or a `VocabParallelEmbedding`.
        target: `[T, ...]`, whole on every rank.
        vocab_size: The number of classes over all ranks.
        group: The ranks that share the classes.
        bias: `[vocab_size / n]`.
        sequence_parallel: `hidden` holds only this rank's tokens.
        ignore_index: As in `cross_entropy`.
        label_smoothing: As in `cross_entropy`.
        z_loss: As in `cross_entropy`.
        logit_scale: As in `cross_entropy`.
        softcap: As in `cross_entropy`.
        temperature: As in `cross_entropy`.
        reduction: As in `cross_entropy`.
        log_probs: As in `cross_entropy`.
        entropy: As in `cross_entropy`.
        return_z_loss: As in `cross_entropy`.
        chunk_size: The most tokens whose logits exist at a time, the same on every rank. By default it follows
            from the sizes.
    """
    group = Group.of(group)
    shard = vocab_shard(weight.shape[0], "the weight has rows for", vocab_size, group)
    return kernels.linear_cross_entropy(
        _all_tokens(hidden, group, sequence_parallel),
        weight,
        target,
        bias=bias,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        logit_scale=logit_scale,
        softcap=softcap,
        temperature=temperature,
        reduction=reduction,
        log_probs=log_probs,
        entropy=entropy,
        return_z_loss=return_z_loss,
        chunk_size=chunk_size,
        shard=shard,
        _accumulate=accumulate_at_once(weight),
    )


def linear_kl_divergence(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    vocab_size: int,
    group: GroupLike,
    temperature: float = 1.0,
    reduction: Literal["mean", "sum", "none"] = "mean",
    mask: Tensor | None = None,
    sequence_parallel: bool = False,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_bias: Tensor | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    chunk_size: int | None = None,
) -> Tensor:
    """KL(teacher || student) of two output layers, in memory that does not grow with tokens × classes.

    Beside the traffic of `hidden`, forward all-gathers three numbers for each token. The result is at least fp32 and
    the same on every rank. It is not multiplied by the square of the temperature. The teacher gets no gradient.

    Args:
        hidden: `[T, ..., width]`, or `[T / n, ..., width]` under sequence parallelism.
        weight: `[vocab_size / n, width]`: that of a `ColumnParallelLinear` or a `VocabParallelEmbedding`.
        teacher_hidden: `[T, ..., teacher's width]`. Under sequence parallelism it may be split as `hidden` is.
        teacher_weight: `[vocab_size / n, teacher's width]`, for the same classes.
        vocab_size: The number of classes over all ranks.
        group: The ranks that share the classes.
        temperature: Divides both logits, after their caps.
        reduction: `"mean"` over the tokens that count, `"sum"` or `"none"`. The mean of no tokens is 0.
        mask: Boolean `[T, ...]`, whole on every rank, and true at the tokens that count.
        sequence_parallel: `hidden` holds only this rank's tokens.
        bias: `[vocab_size / n]`.
        logit_scale: As in `cross_entropy`.
        softcap: As in `cross_entropy`.
        teacher_bias: The teacher's `bias`.
        teacher_logit_scale: The teacher's `logit_scale`.
        teacher_softcap: The teacher's `softcap`.
        chunk_size: As in `linear_cross_entropy`.
    """
    group = Group.of(group)
    shard = vocab_shard(weight.shape[0], "the weight has rows for", vocab_size, group)
    vocab_shard(teacher_weight.shape[0], "the teacher's weight has rows for", vocab_size, group)
    if sequence_parallel and teacher_hidden.shape[:1] == hidden.shape[:1]:
        teacher_hidden = gather_tokens(teacher_hidden.detach(), group)
    return kernels.linear_kl_divergence(
        _all_tokens(hidden, group, sequence_parallel),
        weight,
        teacher_hidden,
        teacher_weight,
        temperature=temperature,
        reduction=reduction,
        mask=mask,
        bias=bias,
        logit_scale=logit_scale,
        softcap=softcap,
        teacher_bias=teacher_bias,
        teacher_logit_scale=teacher_logit_scale,
        teacher_softcap=teacher_softcap,
        chunk_size=chunk_size,
        shard=shard,
        _accumulate=accumulate_at_once(weight),
    )
