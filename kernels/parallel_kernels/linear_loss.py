"""The losses that include the output layer, and so never hold all the logits in fp32."""

from typing import Any, Literal

import torch
from torch import Tensor

from parallel_kernels.checks import check_floats, check_operand
from parallel_kernels.chunked_loss import chunked_loss
from parallel_kernels.divergence import Divergence
from parallel_kernels.errors import require_choice
from parallel_kernels.loss_passes import Operands
from parallel_kernels.losses import checked_cross_entropy
from parallel_kernels.objective import VocabShard, checked_span, checked_transform
from parallel_kernels.products import Accumulate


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
    temperature: float = 1.0,
    reduction: Literal["mean", "sum", "none"] = "mean",
    log_probs: bool = False,
    entropy: bool = False,
    return_z_loss: bool = False,
    shard: VocabShard | None = None,
    chunk_size: int | None = None,
    _accumulate: Accumulate | None = None,
) -> Any:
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
        temperature: As in `cross_entropy`.
        reduction: As in `cross_entropy`.
        log_probs: As in `cross_entropy`.
        entropy: As in `cross_entropy`.
        return_z_loss: As in `cross_entropy`.
        shard: As in `cross_entropy`. Its `gather` is called once for each chunk.
        chunk_size: The most rows whose logits exist at a time. By default all of them, if they fit in that
            bound and the weight is trained. Otherwise a quarter of them in whole multiples of 128, and no
            more than have 2**28 logits over the whole vocabulary.
    """
    _check_layer(hidden, weight, bias, "")
    terms, asked = (ignore_index, label_smoothing, z_loss), (log_probs, entropy, return_z_loss)
    transform = checked_transform(logit_scale, softcap, temperature)
    objective = checked_cross_entropy(
        hidden, target, weight.shape[0], shard, terms, transform, reduction, asked
    )
    operands = Operands(hidden, weight, bias, target)
    return objective.output(chunked_loss(operands, objective, shard, chunk_size, _accumulate))


def linear_kl_divergence(
    hidden: Tensor,
    weight: Tensor,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    *,
    temperature: float = 1.0,
    reduction: Literal["mean", "sum", "none"] = "mean",
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_bias: Tensor | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    shard: VocabShard | None = None,
    chunk_size: int | None = None,
    _accumulate: Accumulate | None = None,
) -> Tensor:
    """KL(teacher || student) of two output layers, in the memory of `linear_cross_entropy` and one more chunk.

    The teacher gets no gradient, and may have another width and dtype. The result is not multiplied by the square
    of the temperature.

    Args:
        hidden: `[..., features]`.
        weight: `[classes, features]`; with a shard, this rank's classes.
        teacher_hidden: `[..., teacher's features]`.
        teacher_weight: `[classes, teacher's features]`, for the same classes.
        temperature: Divides both logits, after their caps.
        reduction: `"mean"` over the rows that count, `"sum"` or `"none"`. The mean of no rows is 0.
        mask: Boolean `[...]`, true at the rows that count. The others give 0.
        bias: `[classes]`.
        logit_scale: As in `cross_entropy`.
        softcap: As in `cross_entropy`.
        teacher_bias: The teacher's `bias`.
        teacher_logit_scale: The teacher's `logit_scale`.
        teacher_softcap: The teacher's `softcap`.
        shard: As in `linear_cross_entropy`.
        chunk_size: As in `linear_cross_entropy`.
    """
    _check_layer(hidden, weight, bias, "")
    _check_layer(teacher_hidden, teacher_weight, teacher_bias, "teacher_")
    check_operand(
        teacher_hidden, (*hidden.shape[:-1], teacher_hidden.shape[-1]), hidden, what="teacher_hidden"
    )
    check_operand(teacher_weight, (weight.shape[0], teacher_weight.shape[1]), weight, what="teacher_weight")
    check_operand(mask, hidden.shape[:-1], hidden, what="mask", dtypes=(torch.bool,))
    require_choice("reduction", reduction, ("mean", "sum", "none"))
    objective = Divergence(
        max(checked_span(weight.shape[0], shard)[1], 1),
        *checked_transform(logit_scale, softcap, temperature),
        *checked_transform(teacher_logit_scale, teacher_softcap, temperature),
        reduction,
        0,
    )
    mask = hidden.new_ones(hidden.shape[:-1], dtype=torch.bool) if mask is None else mask
    teacher = [None if x is None else x.detach() for x in (teacher_hidden, teacher_weight, teacher_bias)]
    return chunked_loss(
        Operands(hidden, weight, bias, mask, *teacher), objective, shard, chunk_size, _accumulate
    )[0]


def _check_layer(hidden: Tensor, weight: Tensor, bias: Tensor | None, whose: str) -> None:
    check_floats(hidden, what=f"{whose}hidden")
    check_floats(weight, what=f"{whose}weight", dims=2)
    check_operand(weight, (weight.shape[0], hidden.shape[-1]), hidden, what=f"{whose}weight")
    check_operand(bias, weight.shape[:1], hidden, what=f"{whose}bias")
