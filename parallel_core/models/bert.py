"""BERT (Devlin et al. 2019), post-norm or pre-norm, with its pooler and its two pretraining heads."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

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
from parallel_core.data.objective import IGNORED
from parallel_core.errors import InputError
from parallel_core.models.build_options import BuildOptions
from parallel_core.models.config import BertConfig
from parallel_core.models.depth_scaling import depth_scaled
from parallel_core.models.loss_options import LossOptions
from parallel_core.models.output import ModelOutput, apply_output_layer
from parallel_core.models.replaced import run_in_region
from parallel_core.models.small_layers import Dense, dropped, learned_positions
from parallel_core.models.staged import StagedModel
from parallel_core.models.stages import Stage
from parallel_core.models.tokens import Tokens
from parallel_core.transformer import MLP, Attention, Block
from parallel_core.transformer.residual import local_share
from parallel_kernels import cross_entropy
from parallel_kernels.checks import check_ids, check_values


class Bert(StagedModel):
    """A bidirectional encoder. Make one with `build` or `from_pretrained`.

    Attributes:
        config: Its architecture.
        layers: This rank's blocks, keyed by their index in the whole model as a string.
    """

    config: BertConfig

    def __init__(self, config: BertConfig, options: BuildOptions) -> None:
        options.check(config.layers, unused_axes=("cp", "ep", "expert_tp"))
        super().__init__(config, options, _units(config))
        hidden, std = config.hidden, config.init_std
        dense = {"std": std, **options.placed}
        bias = Sharding.split((config.vocab_size,), 0, options.mesh.tp, init=Constant(0))
        self._build_held(
            embedding=lambda: tp.VocabParallelEmbedding(
                config.vocab_size, hidden, padding_idx=config.pad_id, **options.weights(std)
            ),
            positions=lambda: options.table(config.max_positions, hidden, std),
            token_types=lambda: options.table(config.token_types, hidden, std),
            embedding_norm=lambda: options.norm("layer", hidden, config.norm_eps),
            dropout=lambda: options.dropout(config.hidden_dropout),
            **{f"layers.{i}": lambda i=i: self._make_layer(options, i) for i in range(config.layers)},
            norm=lambda: options.norm("layer", hidden, config.norm_eps),
            pooler=lambda: Dense(hidden, hidden, group=None, **dense),
            pair_head=lambda: Dense(hidden, 2, group=None, **dense),
            transform=lambda: Dense(hidden, hidden, group=options.token_group, **dense),
            transform_norm=lambda: options.norm("layer", hidden, config.norm_eps),
            head=lambda: options.head(hidden, config.vocab_size, std),
            logits=lambda: _OutputBias({"bias": bias}, **options.placed),
        )

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        targets: Tensor | None = None,
        pair_targets: Tensor | None = None,
        position_ids: Tensor | None = None,
        cu_seqlens: Tensor | Sequence[int] | None = None,
        sample_ids: Tensor | None = None,
        log_probs: bool = False,
        entropy: bool = False,
        temperature: float = 1.0,
        z_loss: float = 0.0,
        label_smoothing: float = 0.0,
        hidden_states: bool = False,
        _stage: Stage | None = None,
    ) -> ModelOutput:
        """Give what the model's heads give: `logits` or the loss, `pooled` and `pair_logits`.

        The arguments are those of `Decoder`, and these:

        Args:
            input_ids: `[batch, seq]`.
            attention_mask: `[batch, seq]`, 1 at real tokens.
            token_type_ids: `[batch, seq]`; by default 0.
            inputs_embeds: As for `Decoder`.
            targets: `[batch, seq]`: the original token at masked positions, and -100 elsewhere.
            pair_targets: 0, 1 or -100 for each row, or each document of `cu_seqlens`. `aux_loss_sum` is then
                the sum of each one's loss times its number of `targets` (or 1, with no `targets`), so that one
                division by the global count gives the mean of both losses.
            position_ids: As for `Decoder`.
            cu_seqlens: As for `Decoder`.
            sample_ids: As for `Decoder`.
            log_probs: As for `Decoder`.
            entropy: As for `Decoder`.
            temperature: As for `Decoder`.
            z_loss: As for `Decoder`.
            label_smoothing: As for `Decoder`.
            hidden_states: Also return the last hidden states. A model with no masked-LM head always does.
        """
        stage, config = _stage or self._whole(), self.config
        tokens = Tokens(
            input_ids,
            attention_mask,
            inputs_embeds=inputs_embeds,
            hidden=config.hidden,
            targets=targets,
            position_ids=position_ids,
            cu_seqlens=cu_seqlens,
            sample_ids=sample_ids,
            loss=LossOptions(log_probs, entropy, temperature, z_loss, label_smoothing),
            shards=self._options.shards,
            device=self._weights_device(),
        )
        if targets is not None and not config.mlm_head:
            raise InputError("targets needs a masked-LM head. Make the model with mlm_head=True.")
        if pair_targets is not None and not config.pair_head:
            raise InputError("pair_targets needs a pair head. Make the model with pair_head=True.")
        if config.pooler:
            _require_first_tokens(tokens)
        run = partial(self._run, stage, tokens, token_type_ids, pair_targets, hidden_states)
        return run_in_region(self, stage, run) if self._region.has_undeclared(self) else run()

    def _run(
        self,
        stage: Stage,
        tokens: Tokens,
        token_type_ids: Tensor | None,
        pair_targets: Tensor | None,
        hidden_states: bool,
    ) -> ModelOutput:
        config = self.config
        hidden = self._embed(tokens, token_type_ids) if stage.first else stage.inputs["hidden"]
        for index in stage.layers:
            hidden = self.layers[str(index)](hidden, tokens.sequences)
        if not stage.last:
            return {"hidden": hidden}  # type: ignore[return-value]
        hidden = hidden if config.post_norm else self.norm(hidden)
        return self._heads(hidden, tokens, pair_targets, hidden_states or not config.mlm_head)

    def _embed(self, tokens: Tokens, token_type_ids: Tensor | None) -> Tensor:
        types = torch.zeros_like(tokens.ids)
        if token_type_ids is not None:
            types = tokens.sequences._per_token("token_type_ids", token_type_ids, types.shape, types.device)
            check_ids(types, self.config.token_types, what="token_type_ids")
        positions = learned_positions(tokens, self.config.max_positions)
        hidden = self._input_embeddings(tokens)
        hidden = hidden + self.token_types(local_share(types, self.dropout))
        hidden = hidden + self.positions(local_share(positions, self.dropout))
        return dropped(self.embedding_norm(hidden) if self.config.post_norm else hidden, self.dropout, tokens)

    def _heads(
        self, hidden: Tensor, tokens: Tokens, pair_targets: Tensor | None, hidden_states: bool
    ) -> ModelOutput:
        config, output = self.config, ModelOutput()
        if config.mlm_head:
            features = self.transform_norm(activate(config.activation, False, self.transform(hidden)))
            output = apply_output_layer(
                self._output_layer(features.shape[-1], self.logits()), features, tokens
            )
        if hidden_states:
            whole = tp.gather_tokens(hidden, self._options.token_group)
            output = _torch.replaced(output, hidden_states=tokens.unflatten(whole))
        if config.pooler:
            output = _torch.replaced(output, pooled=self.pooler(self._first_tokens(hidden, tokens)).tanh())
        if config.pair_head:
            output = _torch.replaced(output, pair_logits=self.pair_head(output.pooled))
        if pair_targets is None or output.pair_logits is None:
            return output
        loss = cross_entropy(output.pair_logits, to_device(pair_targets, hidden.device), reduction="none")
        if tokens.targets is None:
            return _torch.replaced(output, loss_sum=loss.new_zeros(()), aux_loss_sum=loss.sum())
        wanted = F.pad(tokens.targets.flatten() != IGNORED, (0, tokens.padding))
        counts = tokens.samples._count(wanted, wanted.shape)
        return _torch.replaced(output, aux_loss_sum=(loss * counts).sum())

    def _first_tokens(self, hidden: Tensor, tokens: Tokens) -> Tensor:
        """`[sequences, hidden]` on every rank. Only those rows are sent."""
        first = tokens.samples._bounds(tokens.ids.shape, hidden.device)[:-1]
        group = self._options.token_group
        if group is None:
            return hidden[first]
        local = first - group.rank * len(hidden)
        foreign = (local < 0) | (local >= len(hidden))
        return tp.sum_partials(hidden[local.masked_fill(foreign, 0)].masked_fill(foreign[:, None], 0), group)

    def _make_layer(self, options: BuildOptions, index: int) -> Block:
        config = self.config
        weights = options.weights(config.init_std)
        block = Block(
            Attention(
                config.hidden,
                config.heads,
                causal=False,
                dropout=config.attention_dropout,
                scores=options.attention_scores,
                **weights,
            ),
            MLP(config.hidden, config.ffn_hidden, activation=config.activation, **weights),
            post_norm=config.post_norm,
            norm_eps=config.norm_eps,
            dropout=config.hidden_dropout,
            recompute=options.mode(index),
        )
        return depth_scaled(block, config)

    def _forward_flops(self, layers: Sequence[Block], length: float, decoder_length: float) -> float:
        config = self.config
        columns = config.mlm_head * length * (config.hidden + config.vocab_size)
        columns += config.pooler * config.hidden + 2 * config.pair_head
        return sum(layer.flops(length) for layer in layers) + 2 * config.hidden * columns

    def _costs(self, layers: Sequence[Block]) -> list[float]:
        length, head = self.config.max_positions, 2 * self.config.hidden * self.config.vocab_size
        return [head / 10, *(layer.flops(length) / length for layer in layers), head * self.config.mlm_head]


def _require_first_tokens(tokens: Tokens) -> None:
    message = "The pooler reads each sequence's first token, but a sequence is empty."
    bounds, rows, length, _ = tokens.packing
    if bounds is not None and not on_host(bounds):
        check_values((bounds.diff() > 0).all(), message)
    elif (rows and not length) or (bounds is not None and 0 in host_list(bounds.diff())):
        raise InputError(message)


class _OutputBias(DeclaredModule):
    """The masked-LM head's bias, which stays its own when the weight is the embedding's."""

    bias: nn.Parameter

    def forward(self) -> Tensor:
        # The loss reads it after this call, when FSDP2 may have freed the parameter.
        return self.bias.clone()


def _units(config: BertConfig) -> list[tuple[str, ...]]:
    mlm = ("transform", "transform_norm", "embedding" if config.tie_embeddings else "head", "logits")
    first = ("embedding", "positions", "token_types", *["embedding_norm"] * config.post_norm, "dropout")
    last = (
        *["norm"] * (not config.post_norm),
        *["pooler"] * config.pooler,
        *["pair_head"] * config.pair_head,
        *mlm * config.mlm_head,
    )
    return [first, *((f"layers.{index}",) for index in range(config.layers)), last]
