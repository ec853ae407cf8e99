"""What a model returns, and how its last hidden states become that."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_core import _torch
from parallel_core import tensor_parallel as tp
from parallel_core._devices import to_device
from parallel_core.data.objective import IGNORED
from parallel_core.models.output_layer import OutputLayer
from parallel_core.models.tokens import Tokens

# The fields of `ModelOutput` that add up over microbatches and cp ranks. The others have a row for each sample.
SUMS = ("loss_sum", "aux_loss_sum", "mtp_loss_sums", "z_loss_sum", "kl_sum", "tokens_per_expert", "dropped")


class ModelOutput(NamedTuple):
    """The result of a model call. Read it by name, since fields may be added.

    Attributes:
        logits: `[batch, seq, vocab]`, whole on every rank. Only without targets.
        loss_sum: The cross entropy, summed over targets; with cp > 1, over this rank's. Only with targets. It
            includes what the call's `label_smoothing`, `z_loss` and `teacher` add.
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
        entropy: `[batch, seq]`: that of each prediction, in nats, and 0 where the target is ignored. Only on request.
        z_loss_sum: The part of `loss_sum` that the call's `z_loss` makes. It is for logs, and has no gradient.
        kl_sum: KL(teacher || model), summed as `loss_sum` is and not yet weighted. For logs too.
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
    entropy: Tensor | None = None
    z_loss_sum: Tensor | None = None
    kl_sum: Tensor | None = None


def apply_output_layer(layer: OutputLayer, hidden: Tensor, tokens: Tokens) -> ModelOutput:
    """The logits or the loss, whichever the call asks for."""
    output, shards = ModelOutput(), layer.shards
    if tokens.last is not None:
        rows, length = tokens.shape
        picked = tp.gather_tokens(hidden, shards)[
            torch.arange(rows, device=hidden.device) * length + tokens.last
        ]
        picked = tp.scatter_tokens(F.pad(picked, (0, 0, 0, -rows % shards.size)), shards)
        output = ModelOutput(logits=layer.logits(picked)[:rows])
    elif tokens.targets is None:
        output = ModelOutput(logits=tokens.unflatten(layer.logits(hidden, tokens.loss.temperature)))
    if tokens.targets is None:
        return output

    targets = tokens.flatten(tokens.targets, IGNORED)
    options, teacher, share = tokens.loss, tokens.loss.teacher, tokens.loss.cross_entropy_share()
    fields = _cross_entropy(layer, hidden, targets, tokens) if share or options.per_token() else {}
    if teacher is not None:
        theirs = tokens.flatten(to_device(teacher._hidden_states, hidden.device), 0)
        kl = layer.divergence(hidden, teacher._head(), theirs, targets != IGNORED, teacher._temperature)
        weighted = kl * (teacher._alpha * teacher._temperature**2)
        fields |= {"loss_sum": fields["loss_sum"] + weighted if share else weighted, "kl_sum": kl.detach()}
    return _torch.replaced(output, aux_loss_sum=fields["loss_sum"].new_zeros(()), **fields)


def _cross_entropy(layer: OutputLayer, hidden: Tensor, targets: Tensor, tokens: Tokens) -> dict[str, Tensor]:
    """Its fields of `ModelOutput`. The z-loss is in `loss_sum`, since one scalar lets forward make the gradients."""
    options, share = tokens.loss, tokens.loss.cross_entropy_share()
    asked = {"log_probs": options.log_probs, "entropy": options.entropy, "return_z_loss": options.z_loss > 0}
    # A teacher takes a share of the cross entropy's weight, and none of the z-loss's.
    terms = options.terms() | {"z_loss": options.z_loss / (share or 1)}
    result = layer.loss(hidden, targets, **terms, **asked)
    loss, log_probs, entropy, z_loss = (result, None, None, None) if isinstance(result, Tensor) else result
    sums, per_token = {"loss_sum": loss, "z_loss_sum": z_loss}, {"log_probs": log_probs, "entropy": entropy}
    return {
        **{name: x if share == 1 else x * share for name, x in sums.items() if x is not None},
        **{name: tokens.unflatten(x) for name, x in per_token.items() if x is not None},
    }
