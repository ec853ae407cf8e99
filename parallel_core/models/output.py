"""What a model returns, and how its last hidden states become that."""

from __future__ import annotations

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from parallel_core import tensor_parallel as tp
from parallel_core.group import Group
from parallel_core.models.tokens import IGNORED, Tokens
from parallel_core.partition import split_ranges
from parallel_core.tensor_parallel.linear import gather_features
from parallel_core.tensor_parallel.products import column_linear
from parallel_core.transformer.mlp import is_untouched


class ModelOutput(NamedTuple):
    """The result of a model call. Read it by name, since fields may be added.

    Attributes:
        logits: `[batch, seq, vocab]`, whole on every rank. Only without targets.
        loss_sum: The cross entropy, summed over targets. Only with targets.
        aux_loss_sum: Auxiliary losses, already weighted; 0 if the model has none. Only with targets.
        log_probs: `[batch, seq]`: each target's log-probability, and 0 where it is ignored. Only on request.
    """

    logits: Tensor | None = None
    loss_sum: Tensor | None = None
    aux_loss_sum: Tensor | None = None
    log_probs: Tensor | None = None


def predict(
    hidden: Tensor, head: nn.Module, tokens: Tokens, *, vocab_size: int, group: Group, sequence_parallel: bool
) -> ModelOutput:
    """Apply the output layer, which is a column-parallel linear or the embedding that it is tied to."""
    # An adapter or a hook on the output layer must see its call, at the price of holding local logits.
    fused = isinstance(head, tp.VocabParallelEmbedding) or is_untouched(head, tp.ColumnParallelLinear)
    weight: Tensor = head.weight if fused else hidden  # type: ignore[assignment]
    if tokens.targets is None:
        local = column_linear(hidden, weight, None, group, sequence_parallel) if fused else head(hidden)
        logits = gather_features(local, [split_ranges(vocab_size, group.size)], group)
        return ModelOutput(logits=tokens.unflatten(logits))
    targets = F.pad(tokens.targets.flatten(), (0, tokens.filler), value=IGNORED)
    options: dict = {
        "vocab_size": vocab_size,
        "group": group,
        "reduction": "none" if tokens.log_probs else "sum",
    }
    if fused:
        loss = tp.linear_cross_entropy(
            hidden, weight, targets, sequence_parallel=sequence_parallel, **options
        )
    else:
        loss = tp.cross_entropy(head(hidden), targets, **options)
    log_probs = tokens.unflatten(0 - loss) if tokens.log_probs else None
    return ModelOutput(loss_sum=loss.sum(), aux_loss_sum=loss.new_zeros(()), log_probs=log_probs)
