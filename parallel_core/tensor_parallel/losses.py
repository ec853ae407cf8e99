"""Cross entropy over classes that are split across a group."""

from __future__ import annotations

from typing import Literal

from torch import Tensor

import parallel_kernels as kernels
from parallel_core._autograd.tables import accumulate_at_once
from parallel_core._geometry.partition import split_ranges
from parallel_core.comm.collectives import all_gather
from parallel_core.comm.differentiable import gather_tokens, sum_grads
from parallel_core.comm.group import Group, GroupLike
from parallel_core.errors import InputError, require_positive


def _shard(held: int, what: str, vocab_size: int, group: Group) -> kernels.VocabShard | None:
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
    reduction: Literal["mean", "sum", "none"] = "mean",
) -> Tensor:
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
        reduction: As in `F.cross_entropy`.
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
        reduction=reduction,
        shard=_shard(held, "the logits have", vocab_size, Group.of(group)),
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
    reduction: Literal["mean", "sum", "none"] = "mean",
    chunk_size: int | None = None,
) -> Tensor:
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
        reduction: As in `cross_entropy`.
        chunk_size: The most tokens whose logits exist at a time, the same on every rank. By default it follows
            from the sizes.
    """
    group = Group.of(group)
    shard = _shard(weight.shape[0], "the weight has rows for", vocab_size, group)
    hidden = (
        gather_tokens(hidden, group, partial_grad=True) if sequence_parallel else sum_grads(hidden, group)
    )
    return kernels.linear_cross_entropy(
        hidden,
        weight,
        target,
        bias=bias,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        logit_scale=logit_scale,
        softcap=softcap,
        reduction=reduction,
        chunk_size=chunk_size,
        shard=shard,
        _accumulate=accumulate_at_once(weight),
    )
