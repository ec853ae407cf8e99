"""What a model returns, and how its last hidden states become that."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parallel_core import _torch
from parallel_core import tensor_parallel as tp
from parallel_core._autograd.linear import native_settings
from parallel_core.comm.group import Group
from parallel_core.models.output_layer import OutputLayer
from parallel_core.models.tokens import IGNORED, Tokens


class ModelOutput(NamedTuple):
    """The result of a model call. Read it by name, since fields may be added.

    Attributes:
        logits: `[batch, seq, vocab]`, whole on every rank. Only without targets.
        loss_sum: The cross entropy, summed over targets; with cp > 1, over this rank's. Only with targets.
        aux_loss_sum: Auxiliary losses, already weighted; 0 if the model has none. Only with targets or experts.
        log_probs: `[batch, seq]`: each target's log-probability, and 0 where it is ignored. Only on request.
        hidden_states: `[batch, seq, hidden]`, whole on every rank: BERT's last, or on request the final norm's.
        pooled: BERT's pooler output, `[sequences, hidden]`.
        pair_logits: BERT's pair head, `[sequences, 2]`.
        tokens_per_expert: int64 `[layers with experts, experts]`: how many real tokens chose each.
        dropped: How many of those choices found their expert full.
        mtp_loss_sums: `[mtp_layers]`: each depth's cross entropy, summed as `loss_sum` is and not yet weighted.
        values: `[batch, seq, outputs]`: the value head's result for each token. Only on request.
        scores: `[sequences, outputs]`: its result at the last real token of each row or document. Likewise.
        expert_ids: int64 `[batch, seq, layers with experts, top_k]`: each token's experts. Only on request.
    """

    logits: Tensor | None = None
    loss_sum: Tensor | None = None
    aux_loss_sum: Tensor | None = None
    log_probs: Tensor | None = None
    hidden_states: Tensor | None = None
    pooled: Tensor | None = None
    pair_logits: Tensor | None = None
    tokens_per_expert: Tensor | None = None
    dropped: Tensor | None = None
    mtp_loss_sums: Tensor | None = None
    values: Tensor | None = None
    scores: Tensor | None = None
    expert_ids: Tensor | None = None


def predict(
    hidden: Tensor,
    head: nn.Module | None,
    embedding: nn.Module | None,
    tokens: Tokens,
    *,
    vocab_size: int,
    group: Group,
    sequence_parallel: bool,
    bias: Tensor | None = None,
) -> ModelOutput:
    """Apply the head or, if there is none, the embedding's table. `bias` is split by the vocabulary."""
    layer = OutputLayer(
        head, embedding, hidden.shape[-1], vocab_size, native_settings(group, sequence_parallel), bias
    )
    return apply_output_layer(layer, hidden, tokens, group if sequence_parallel else Group())


def apply_output_layer(layer: OutputLayer, hidden: Tensor, tokens: Tokens, shards: Group) -> ModelOutput:
    """The logits or the loss, whichever the call asks for. `shards` divides the tokens of `hidden`."""
    output = ModelOutput()
    if tokens.last is not None:
        rows, length = tokens.shape
        picked = tp.gather_tokens(hidden, shards)[
            torch.arange(rows, device=hidden.device) * length + tokens.last
        ]
        picked = tp.scatter_tokens(F.pad(picked, (0, 0, 0, -rows % shards.size)), shards)
        output = ModelOutput(logits=layer.logits(picked)[:rows])
    elif tokens.targets is None:
        output = ModelOutput(logits=tokens.unflatten(layer.logits(hidden)))
    if tokens.targets is None:
        return output

    targets = tokens.flatten(tokens.targets, IGNORED)
    loss = layer.loss(hidden, targets, reduction="none" if tokens.log_probs else "sum")
    log_probs = tokens.unflatten(0 - loss) if tokens.log_probs else None
    return _torch.replaced(output, loss_sum=loss.sum(), aux_loss_sum=loss.new_zeros(()), log_probs=log_probs)
