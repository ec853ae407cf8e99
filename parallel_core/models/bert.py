"""BERT (Devlin et al. 2019), post-norm or pre-norm, with its pooler and its two pretraining heads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parallel_core import _torch
from parallel_core import tensor_parallel as tp
from parallel_core._devices import host_list, on_host, to_device
from parallel_core._weights.declared import DeclaredModule
from parallel_core._weights.randomness import Constant
from parallel_core._weights.sharding import Sharding
from parallel_core.backends.activation import activate
from parallel_core.errors import InputError
from parallel_core.models.config import BertConfig
from parallel_core.models.output import ModelOutput, predict
from parallel_core.models.parts import BuildOptions, Dense, dropped, learned_positions
from parallel_core.models.staged import StagedModel, StageState, Unit
from parallel_core.models.tokens import IGNORED, Tokens
from parallel_core.transformer import MLP, Attention, Block
from parallel_core.transformer.block import local_share
from parallel_kernels import cross_entropy
from parallel_kernels.checks import check_ids


class _Call(NamedTuple):
    tokens: Tokens
    token_type_ids: Tensor | None
    pair_targets: Tensor | None
    hidden_states: bool


class Bert(StagedModel):
    """A bidirectional encoder. Make one with `build` or `from_pretrained`.

    Attributes:
        config: Its architecture.
        layers: This rank's blocks, keyed by their index in the whole model as a string.
    """

    def __init__(self, config: BertConfig, parts: BuildOptions, **stages: Any) -> None:
        parts.check(config.layers, unused_axes=("cp", "ep", "expert_tp"))
        super().__init__(_units(config), mesh=parts.mesh, **stages)
        self.config, self._layout = config, parts
        hidden, std = config.hidden, config.init_std
        dense = {"std": std, **parts.placed}
        bias = Sharding.split((config.vocab_size,), 0, parts.mesh.tp, init=Constant(0))
        self._build_held(
            embedding=lambda: tp.VocabParallelEmbedding(
                config.vocab_size, hidden, padding_idx=config.pad_id, **parts.weights(std)
            ),
            positions=lambda: parts.table(config.max_positions, hidden, std),
            token_types=lambda: parts.table(config.token_types, hidden, std),
            embedding_norm=lambda: parts.norm("layer", hidden, config.norm_eps),
            dropout=lambda: parts.dropout(config.hidden_dropout),
            **{f"layers.{i}": lambda i=i: _block(config, parts, i) for i in range(config.layers)},
            norm=lambda: parts.norm("layer", hidden, config.norm_eps),
            pooler=lambda: Dense(hidden, hidden, group=None, **dense),
            pair_head=lambda: Dense(hidden, 2, group=None, **dense),
            transform=lambda: Dense(hidden, hidden, group=parts.token_group, **dense),
            transform_norm=lambda: parts.norm("layer", hidden, config.norm_eps),
            head=lambda: parts.head(hidden, config.vocab_size, std),
            logits=lambda: _OutputBias({"bias": bias}, **parts.placed),
        )

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        *,
        targets: Tensor | None = None,
        pair_targets: Tensor | None = None,
        position_ids: Tensor | None = None,
        cu_seqlens: Tensor | Sequence[int] | None = None,
        sample_ids: Tensor | None = None,
        log_probs: bool = False,
        hidden_states: bool = False,
    ) -> ModelOutput:
        """Give what the model's heads give: `logits` or the loss, `pooled` and `pair_logits`.

        The arguments are those of `Decoder`, and these:

        Args:
            input_ids: `[batch, seq]`.
            attention_mask: `[batch, seq]`, 1 at real tokens.
            token_type_ids: `[batch, seq]`; by default 0.
            targets: `[batch, seq]`: the original token at masked positions, and -100 elsewhere.
            pair_targets: 0, 1 or -100 for each row or packed document. `aux_loss_sum` is then the sum of each
                one's loss times its number of `targets` (or 1, with no `targets`), so that one division by
                the global count gives the mean of both losses.
            position_ids: As for `Decoder`.
            cu_seqlens: As for `Decoder`.
            sample_ids: As for `Decoder`.
            log_probs: As for `Decoder`.
            hidden_states: Also return the last hidden states. A model with no masked-LM head always does.
        """
        return self._run_whole(
            input_ids=input_ids,
            attention_mask=attention_mask,
            token_type_ids=token_type_ids,
            targets=targets,
            pair_targets=pair_targets,
            position_ids=position_ids,
            cu_seqlens=cu_seqlens,
            sample_ids=sample_ids,
            log_probs=log_probs,
            hidden_states=hidden_states,
        )

    def _prepare(self, **arguments: Any) -> _Call:
        types, pairs = arguments.pop("token_type_ids", None), arguments.pop("pair_targets", None)
        hidden_states = arguments.pop("hidden_states", False) or not self.config.mlm_head
        tokens = Tokens(**arguments, shards=self._layout.shards, device=self._device())
        if tokens.targets is not None and not self.config.mlm_head:
            raise InputError("targets needs a masked-LM head. Make the model with mlm_head=True.")
        if pairs is not None and not self.config.pair_head:
            raise InputError("pair_targets needs a pair head. Make the model with pair_head=True.")
        if self.config.pooler:
            _require_first_tokens(tokens)
        return _Call(tokens, types, pairs, hidden_states)

    def _run_unit(self, index: int, carried: StageState, call: _Call) -> StageState | ModelOutput:
        if index == 0:
            return {"hidden": self._embed(call)}
        if index > self.config.layers:
            return self._heads(carried["hidden"], call)
        return {"hidden": self.layers[str(index - 1)](carried["hidden"], call.tokens.sequences)}

    def _embed(self, call: _Call) -> Tensor:
        tokens, types = call.tokens, torch.zeros_like(call.tokens.ids)
        if call.token_type_ids is not None:
            types = tokens.sequences._per_token(
                "token_type_ids", call.token_type_ids, types.shape, types.device
            )
            check_ids(types, self.config.token_types, what="token_type_ids")
        positions = learned_positions(tokens, self.config.max_positions)
        hidden = self.embedding(tokens.ids) + self.token_types(local_share(types, self.dropout))
        hidden = hidden + self.positions(local_share(positions, self.dropout))
        return dropped(self.embedding_norm(hidden) if self.config.post_norm else hidden, self.dropout, tokens)

    def _heads(self, hidden: Tensor, call: _Call) -> ModelOutput:
        config, tokens, output = self.config, call.tokens, ModelOutput()
        hidden = hidden if config.post_norm else self.norm(hidden)
        if config.mlm_head:
            features = self.transform_norm(activate(config.activation, False, self.transform(hidden)))
            head = self.embedding if config.tie_embeddings else self.head
            options = {"bias": self.logits(), "vocab_size": config.vocab_size, **self._layout.split}
            output = predict(features, head, tokens, **options)
        if call.hidden_states:
            whole = tp.gather_tokens(hidden, self._layout.token_group)
            output = _torch.replaced(output, hidden_states=tokens.unflatten(whole))
        if config.pooler:
            output = _torch.replaced(output, pooled=self.pooler(self._first_tokens(hidden, tokens)).tanh())
        if config.pair_head:
            output = _torch.replaced(output, pair_logits=self.pair_head(output.pooled))
        if call.pair_targets is None or output.pair_logits is None:
            return output
        loss = cross_entropy(
            output.pair_logits, to_device(call.pair_targets, hidden.device), reduction="none"
        )
        if tokens.targets is None:
            return _torch.replaced(output, loss_sum=loss.new_zeros(()), aux_loss_sum=loss.sum())
        wanted = F.pad(tokens.targets.flatten() != IGNORED, (0, tokens.filler))
        counts = tokens.sequences._count(wanted, wanted.shape)
        return _torch.replaced(output, aux_loss_sum=(loss * counts).sum())

    def _first_tokens(self, hidden: Tensor, tokens: Tokens) -> Tensor:
        """`[sequences, hidden]` on every rank. Only those rows are sent."""
        first, group = (
            tokens.sequences._bounds(tokens.ids.shape, hidden.device)[:-1],
            self._layout.token_group,
        )
        if group is None:
            return hidden[first]
        local = first - group.rank * len(hidden)
        foreign = (local < 0) | (local >= len(hidden))
        return tp.sum_partials(hidden[local.masked_fill(foreign, 0)].masked_fill(foreign[:, None], 0), group)


def _require_first_tokens(tokens: Tokens) -> None:
    message = "The pooler reads each sequence's first token, but a sequence is empty."
    bounds, rows, length, _ = tokens.packing
    if bounds is not None and not on_host(bounds):
        _torch.assert_async((bounds.diff() > 0).all(), message)
    elif (rows and not length) or (bounds is not None and 0 in host_list(bounds.diff())):
        raise InputError(message)


class _OutputBias(DeclaredModule):
    """The masked-LM head's bias, which stays its own when the weight is the embedding's."""

    bias: nn.Parameter

    def forward(self) -> Tensor:
        return (
            self.bias.clone()
        )  # The loss reads it after this call, when FSDP2 may have freed the parameter.


def _units(config: BertConfig) -> list[Unit]:
    """The embeddings, the layers and the heads, costed in multiplications for each token."""
    layer = config.hidden * (4 * config.hidden + 2 * config.ffn_hidden + 2 * config.max_positions)
    table = config.vocab_size * config.hidden
    mlm = ("transform", "transform_norm", "embedding" if config.tie_embeddings else "head", "logits")
    first = ("embedding", "positions", "token_types", *["embedding_norm"] * config.post_norm, "dropout")
    last = (
        *["norm"] * (not config.post_norm),
        *["pooler"] * config.pooler,
        *["pair_head"] * config.pair_head,
        *mlm * config.mlm_head,
    )
    layers = (Unit(layer, (f"layers.{index}",)) for index in range(config.layers))
    return [Unit(table / 10, first), *layers, Unit(table * config.mlm_head, last)]


def _block(config: BertConfig, parts: BuildOptions, index: int) -> Block:
    weights = parts.weights(config.init_std)
    return Block(
        Attention(
            config.hidden,
            config.heads,
            causal=False,
            dropout=config.attention_dropout,
            scores=parts.scores,
            **weights,
        ),
        MLP(config.hidden, config.ffn_hidden, activation=config.activation, **weights),
        post_norm=config.post_norm,
        norm_eps=config.norm_eps,
        dropout=config.hidden_dropout,
        recompute=parts.mode(index),
    )
