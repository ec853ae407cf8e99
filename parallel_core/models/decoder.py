"""One causal language model that covers GPT-2, Llama, Mixtral and the Qwens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from parallel_core import _torch
from parallel_core import tensor_parallel as tp
from parallel_core.models import mixture
from parallel_core.models.config import DecoderConfig
from parallel_core.models.output import ModelOutput, predict
from parallel_core.models.parts import BuildOptions, dropped, learned_positions
from parallel_core.models.split_tokens import SplitTokens, check_context
from parallel_core.models.staged import StagedModel, StageState, Unit
from parallel_core.models.tokens import Decoding, Tokens
from parallel_core.transformer import Attention, Block
from parallel_core.transformer.block import local_share


class Decoder(StagedModel):
    """A causal language model. Make one with `build` or `from_pretrained`.

    Attributes:
        config: Its architecture.
        mesh: Its layout.
        layers: This rank's blocks, keyed by their index in the whole model as a string.
    """

    def __init__(self, config: DecoderConfig, parts: BuildOptions, **stages: Any) -> None:
        parts.check(config.layers, unused_axes=() if config.moe else ("ep", "expert_tp"))
        check_context(config, parts)
        super().__init__(_units(config), mesh=parts.mesh, **stages)
        self.config, self._layout = config, parts
        hidden, std = config.hidden, config.init_std
        # A tied model has no second parameter, so no cast, copy or move can untie it. Its last stage holds
        # the embedding too.
        self._build_held(
            embedding=lambda: tp.VocabParallelEmbedding(config.vocab_size, hidden, **parts.weights(std)),
            positions=lambda: parts.table(config.max_positions, hidden, std),
            dropout=lambda: parts.dropout(config.embedding_dropout),
            **{f"layers.{i}": lambda i=i: _block(config, parts, i) for i in range(config.layers)},
            norm=lambda: parts.norm(config.norm, hidden, config.norm_eps),
            head=lambda: parts.head(hidden, config.vocab_size, std),
        )

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        targets: Tensor | None = None,
        position_ids: Tensor | None = None,
        cu_seqlens: Tensor | Sequence[int] | None = None,
        prefix_lengths: Tensor | None = None,
        sample_ids: Tensor | None = None,
        log_probs: bool = False,
        _decoding: Decoding | None = None,
    ) -> ModelOutput:
        """Give the logits or, with targets, the loss. All tp and cp ranks pass the same whole inputs, of any size.

        Args:
            input_ids: `[batch, seq]`.
            attention_mask: `[batch, seq]`, 1 at real tokens; or a dense mask, as for `Sequences`, of three or
                four dimensions. Causality applies as well.
            targets: `[batch, seq]`: the token that each position should predict, or -100. Nothing shifts them.
                With targets the whole logits are never made.
            position_ids: `[batch, seq]`. By default each row, or each packed document, counts from 0.
            cu_seqlens: For packed rows: 0, and where each document ends, counting through the rows in turn.
            prefix_lengths: For each row or document, how many tokens at its start all see each other.
            sample_ids: int64 `[batch]`, never repeated in a run; they fix the dropout masks.
            log_probs: Also return each target's log-probability.
        """
        return self._run_whole(
            input_ids=input_ids,
            attention_mask=attention_mask,
            targets=targets,
            position_ids=position_ids,
            cu_seqlens=cu_seqlens,
            prefix_lengths=prefix_lengths,
            sample_ids=sample_ids,
            log_probs=log_probs,
            _decoding=_decoding,
        )

    def _prepare(self, **arguments: Any) -> Tokens:
        if self.mesh.cp.size > 1:
            return SplitTokens(self.config, self._layout, **arguments, device=self._device())
        return Tokens(**arguments, shards=self._layout.shards, device=self._device())

    def _run_unit(self, index: int, carried: StageState, call: Tokens) -> StageState | ModelOutput:
        if index == 0:
            return {"hidden": self._embed(call)}
        if index > self.config.layers:
            return _torch.replaced(self._predict(carried["hidden"], call), **mixture.statistics(carried))
        return mixture.carry(carried, self.layers[str(index - 1)](carried["hidden"], call.sequences))

    def _embed(self, tokens: Tokens) -> Tensor:
        hidden = self.embedding(tokens.ids)
        if self.positions is not None:
            positions = learned_positions(tokens, self.config.max_positions)
            hidden = hidden + self.positions(local_share(positions, self.dropout))
        return dropped(hidden, self.dropout, tokens)

    def _predict(self, hidden: Tensor, tokens: Tokens) -> ModelOutput:
        head = self.embedding if self.head is None else self.head
        return predict(
            self.norm(hidden), head, tokens, vocab_size=self.config.vocab_size, **self._layout.split
        )


def _units(config: DecoderConfig) -> list[Unit]:
    """The embedding, the layers and the output, costed in multiplications for each token."""
    width = config.head_dim or config.hidden // config.heads
    projections = 2 * config.hidden * width * (config.heads + (config.kv_heads or config.heads))
    scores = config.heads * width * min(config.max_positions, 2048)
    mlps = [
        (2 + config.gated) * config.hidden * mixture.active_width(config, i) for i in range(config.layers)
    ]
    table = config.vocab_size * config.hidden
    return [
        # A lookup multiplies nothing, but its backward writes a whole table for each microbatch.
        Unit(table / 10, ("embedding", *(() if config.rotary else ("positions",)), "dropout")),
        *(Unit(projections + scores + mlp, (f"layers.{index}",)) for index, mlp in enumerate(mlps)),
        Unit(table, ("norm", "embedding" if config.tie_embeddings else "head")),
    ]


def _block(config: DecoderConfig, parts: BuildOptions, index: int) -> Block:
    weights = parts.weights(config.init_std)
    attention = Attention(
        config.hidden,
        config.heads,
        kv_heads=config.kv_heads,
        head_dim=config.head_dim,
        rotary=config.rotary,
        qk_norm=config.qk_norm,
        qk_norm_eps=config.norm_eps,
        qkv_bias=config.qkv_bias,
        out_bias=config.out_bias,
        dropout=config.attention_dropout,
        scores=parts.scores,
        **weights,
    )
    return Block(
        attention,
        mixture.feed_forward(config, parts, index),
        norm=config.norm,
        norm_eps=config.norm_eps,
        dropout=config.hidden_dropout,
        recompute=parts.mode(index),
    )
