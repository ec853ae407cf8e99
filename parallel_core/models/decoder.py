"""One causal language model that covers GPT-2, Llama, Qwen2 and Qwen3."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parallel_core import tensor_parallel as tp
from parallel_core.declared import DeclaredModule
from parallel_core.dropout import Dropout
from parallel_core.errors import ConfigError, InputError, LayoutError
from parallel_core.group import Group
from parallel_core.mesh import Mesh
from parallel_core.models.config import DecoderConfig
from parallel_core.models.output import ModelOutput, predict
from parallel_core.models.staged import Carried, StagedModel, Unit
from parallel_core.models.tokens import Tokens
from parallel_core.pipeline_parallel import Schedule
from parallel_core.randomness import Normal
from parallel_core.sharding import Sharding
from parallel_core.transformer import MLP, Attention, Block
from parallel_core.transformer.block import Recompute, local_share, make_norm
from parallel_kernels.checks import check_ids


class LearnedPositions(DeclaredModule):
    """A table of positions, whole on every rank. The ranks of `group` look up different tokens."""

    def __init__(self, count: int, hidden: int, *, group: Group | None, std: float, **placed: Any) -> None:
        record = Sharding.replicated((count, hidden), partial_over=group, init=Normal(std))
        super().__init__({"weight": record}, **placed)
        self.count = count

    def forward(self, positions: Tensor) -> Tensor:
        return F.embedding(positions.clamp(0, self.count - 1), self._completed("weight"))


class Decoder(StagedModel):
    """A causal language model. Make one with `build` or `from_pretrained`.

    Attributes:
        config: Its architecture.
        mesh: Its layout.
        layers: This rank's blocks, keyed by their index in the whole model as a string.
    """

    def __init__(
        self,
        config: DecoderConfig,
        *,
        mesh: Mesh,
        dtype: torch.dtype | None = None,
        sequence_parallel: bool = True,
        recompute: Recompute = "none",
        recompute_layers: int | None = None,
        attention_scores: Literal["auto", "fused", "explicit"] = "auto",
        schedule: str | Schedule = "1f1b",
        chunks: int | None = None,
        stage_layers: Sequence[int] | None = None,
    ) -> None:
        super().__init__(
            _units(config), mesh=mesh, schedule=schedule, chunks=chunks, stage_layers=stage_layers
        )
        for axis in ("cp", "ep", "expert_tp"):
            if getattr(mesh, axis).size > 1:
                raise LayoutError(
                    f"The mesh has {axis}={getattr(mesh, axis).size}, but this model is divided only over tp, "
                    f"pp and dp. Make the mesh with {axis}=1."
                )
        if recompute_layers is not None and (
            recompute == "none" or not 0 <= recompute_layers <= config.layers
        ):
            raise ConfigError(
                f"recompute_layers={recompute_layers} needs a recompute mode, and a count from 0 to {config.layers}."
            )
        self.config = config
        self.sequence_parallel = sequence_parallel and mesh.tp.size > 1
        placed: dict[str, Any] = {"device": "meta", "dtype": dtype}
        split = {"group": mesh.tp, "sequence_parallel": self.sequence_parallel}
        weights: dict[str, Any] = {"init": Normal(config.init_std), **split, **placed}

        # A tied model has no second parameter, so no cast, copy or move can untie it. Its last stage holds
        # the embedding too.
        if self._holds("embedding"):
            self.embedding = tp.VocabParallelEmbedding(config.vocab_size, config.hidden, **weights)
        self.positions = None
        if self._holds("positions"):
            group = mesh.tp if self.sequence_parallel else None
            self.positions = LearnedPositions(
                config.max_positions, config.hidden, group=group, std=config.init_std, **placed
            )
        if self._holds("dropout"):
            self.dropout = Dropout(
                config.embedding_dropout, group=mesh.tp, sequence_parallel=self.sequence_parallel
            )
        self.layers = nn.ModuleDict()
        for index in range(config.layers):
            if self._holds(f"layers.{index}"):
                mode = recompute if recompute_layers is None or index < recompute_layers else "none"
                self.layers[str(index)] = _block(config, mode, attention_scores, weights)
        if self._holds("norm"):
            self.norm = make_norm(
                config.norm, config.hidden, config.norm_eps, mesh.tp, self.sequence_parallel, **placed
            )
        self.head = None
        if self._holds("head"):
            self.head = tp.ColumnParallelLinear(config.hidden, config.vocab_size, bias=False, **weights)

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
    ) -> ModelOutput:
        """Give the logits or, with targets, the loss. Every tp rank passes the same whole inputs, of any size.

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
        )

    def _prepare(self, **arguments: Any) -> Tokens:
        shards = self.mesh.tp.size if self.sequence_parallel else 1
        return Tokens(**arguments, shards=shards, device=self._device())

    def _run_unit(self, index: int, carried: Carried, call: Tokens) -> Carried | ModelOutput:
        if index == 0:
            return {"hidden": self._embed(call)}
        if index > self.config.layers:
            return self._predict(carried["hidden"], call)
        return carried | {"hidden": self.layers[str(index - 1)](carried["hidden"], call.sequences)}

    def _embed(self, tokens: Tokens) -> Tensor:
        sequences, count, device = tokens.sequences, tuple(tokens.ids.shape), tokens.ids.device
        hidden = self.embedding(tokens.ids)
        if self.positions is not None:
            most = self.config.max_positions
            longest = max([run.length for run in sequences.runs(count)])
            if sequences.positions is None and longest > most:
                raise InputError(
                    f"A sequence has {longest} tokens, but the model has {most} positions. Cut it."
                )
            positions = sequences.token_positions(count, device)
            check_ids(positions, most, what="position_ids")
            hidden = hidden + self.positions(local_share(positions, self.dropout))
        if not self.dropout.active:
            return hidden
        return self.dropout(
            hidden, local_share(sequences.keys_for(self.dropout, count, device), self.dropout)
        )

    def _predict(self, hidden: Tensor, tokens: Tokens) -> ModelOutput:
        return predict(
            self.norm(hidden),
            self.embedding if self.head is None else self.head,
            tokens,
            vocab_size=self.config.vocab_size,
            group=self.mesh.tp,
            sequence_parallel=self.sequence_parallel,
        )


def _units(config: DecoderConfig) -> list[Unit]:
    """The embedding, the layers and the output, costed in multiplications for each token."""
    width = config.head_dim or config.hidden // config.heads
    projections = 2 * config.hidden * width * (config.heads + (config.kv_heads or config.heads))
    scores = config.heads * width * min(config.max_positions, 2048)
    layer = projections + scores + (2 + config.gated) * config.hidden * config.ffn_hidden
    table = config.vocab_size * config.hidden
    return [
        # A lookup multiplies nothing, but its backward writes a whole table for each microbatch.
        Unit(table / 10, ("embedding", *(() if config.rotary else ("positions",)), "dropout")),
        *(Unit(layer, (f"layers.{index}",)) for index in range(config.layers)),
        Unit(table, ("norm", "embedding" if config.tie_embeddings else "head")),
    ]


def _block(config: DecoderConfig, recompute: Recompute, scores: Any, weights: dict[str, Any]) -> Block:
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
        scores=scores,
        **weights,
    )
    mlp = MLP(
        config.hidden,
        config.ffn_hidden,
        activation=config.activation,
        gated=config.gated,
        bias=config.mlp_bias,
        **weights,
    )
    return Block(
        attention,
        mlp,
        norm=config.norm,
        eps=config.norm_eps,
        dropout=config.hidden_dropout,
        recompute=recompute,
    )
