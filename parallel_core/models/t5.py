"""T5 (Raffel et al. 2020), in its 1.0 and its 1.1 and Flan forms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from parallel_core import tensor_parallel as tp
from parallel_core._weights.dropout import Dropout
from parallel_core._weights.randomness import Normal
from parallel_core.backends.matmul import compute_dtype
from parallel_core.errors import InputError
from parallel_core.models.config import T5Config
from parallel_core.models.output import ModelOutput, predict
from parallel_core.models.parts import BuildOptions, dropped
from parallel_core.models.staged import StagedModel, StageState, Unit
from parallel_core.models.tokens import Decoding, Tokens
from parallel_core.transformer import MLP, Attention, Block, Memory, RelativeBias
from parallel_core.transformer.block import linear_dtype

# Pretrained MLPs give outputs past fp16's largest number, 65,504. This makes room for two million.
_HEADROOM = 32


@dataclass
class _Call:
    """One stage's view of a call. Each stage derives the position biases from its own copy of their tables."""

    source: Tokens
    target: Tokens
    cross_bias: Tensor | None = None


class T5(StagedModel):
    """An encoder-decoder. Make one with `build` or `from_pretrained`.

    A pipeline may cut between any two layers. The encoder's output travels on with the decoder's hidden
    states, and stages that share the embedding or a position bias hold tied copies.

    Attributes:
        config: Its architecture.
        encoder: This rank's encoder blocks, keyed by their index in the whole encoder as a string.
        decoder: The same for the decoder.
    """

    def __init__(self, config: T5Config, parts: BuildOptions, **stages: Any) -> None:
        parts.check(config.layers + config.decoder_layers, unused_axes=("cp", "ep", "expert_tp"))
        super().__init__(_units(config), mesh=parts.mesh, **stages)
        self.config, self._layout = config, parts
        hidden = config.hidden

        def bias(bidirectional: bool) -> Callable[[], nn.Module]:
            options = {"buckets": config.buckets, "max_distance": config.max_distance, **parts.placed}
            return lambda: RelativeBias(
                config.heads,
                group=parts.mesh.tp,
                bidirectional=bidirectional,
                init=Normal(hidden**-0.5),
                **options,
            )

        norm, dropout = (
            partial(parts.norm, "rms", hidden, config.norm_eps),
            partial(parts.dropout, config.hidden_dropout),
        )
        block = partial(_block, config, parts)
        self._build_held(
            embedding=lambda: tp.VocabParallelEmbedding(config.vocab_size, hidden, **parts.weights(1.0)),
            encoder_input_dropout=dropout,
            encoder_bias=bias(True),
            **{f"encoder.{i}": partial(block, i) for i in range(config.layers)},
            encoder_norm=norm,
            encoder_dropout=dropout,
            decoder_input_dropout=dropout,
            decoder_bias=bias(False),
            cross_bias=bias(True),
            **{f"decoder.{i}": partial(block, config.layers + i) for i in range(config.decoder_layers)},
            decoder_norm=norm,
            decoder_dropout=dropout,
            head=lambda: parts.head(hidden, config.vocab_size, 1.0 if config.scale_output else hidden**-0.5),
        )

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        *,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        targets: Tensor | None = None,
        cu_seqlens: Tensor | Sequence[int] | None = None,
        decoder_cu_seqlens: Tensor | Sequence[int] | None = None,
        sample_ids: Tensor | None = None,
        log_probs: bool = False,
        _decoding: Decoding | None = None,
    ) -> ModelOutput:
        """Give the decoder's logits or, with targets, the loss.

        Args:
            input_ids: `[batch, source]`, for the encoder.
            attention_mask: `[batch, source]`, 1 at real tokens.
            decoder_input_ids: `[batch, seq]`: the start token, and then the output so far. It is required.
            decoder_attention_mask: `[batch, seq]`. Padding on the right needs none.
            targets: `[batch, seq]`, lined up with `decoder_input_ids`; -100 is ignored.
            cu_seqlens: For packed rows, as for `Decoder`.
            decoder_cu_seqlens: The same for the decoder. Its nth document reads the encoder's nth.
            sample_ids: As for `Decoder`.
            log_probs: As for `Decoder`.
        """
        return self._run_whole(
            input_ids=input_ids,
            attention_mask=attention_mask,
            decoder_input_ids=decoder_input_ids,
            decoder_attention_mask=decoder_attention_mask,
            targets=targets,
            cu_seqlens=cu_seqlens,
            decoder_cu_seqlens=decoder_cu_seqlens,
            sample_ids=sample_ids,
            log_probs=log_probs,
            _decoding=_decoding,
        )

    def _prepare(self, input_ids: Tensor, attention_mask: Tensor | None = None, **arguments: Any) -> _Call:  # type: ignore[override]
        if arguments.get("decoder_input_ids") is None:
            raise InputError(
                "T5 needs decoder_input_ids: the start token, and then the targets but for the last."
            )
        if attention_mask is not None and attention_mask.ndim != 2:
            raise InputError(
                f"Cross attention reads attention_mask too, so it must be [batch, seq]: {attention_mask.shape}."
            )
        shared = {
            "shards": self._layout.shards,
            "device": self._device(),
            "sample_ids": arguments.pop("sample_ids", None),
        }
        source = Tokens(input_ids, attention_mask, cu_seqlens=arguments.pop("cu_seqlens", None), **shared)
        target = Tokens(
            **{name.removeprefix("decoder_"): value for name, value in arguments.items()}, **shared
        )
        if source.shape[0] != target.shape[0]:
            raise InputError(
                f"input_ids has {source.shape[0]} rows, but decoder_input_ids has {target.shape[0]}."
            )
        return _Call(source, target)

    def _run_unit(self, index: int, carried: StageState, call: _Call) -> StageState | ModelOutput:
        config, cache = self.config, call.target.sequences._cache
        if cache is not None and cache.length and index <= config.layers:
            return {"memory": call.source.ids[:0]}  # Each layer has cached what it reads of the encoder.
        if index == 0:
            return {"memory": self._embed(call.source, self.encoder_input_dropout)}
        if index <= config.layers:
            return {"memory": self._encode(index - 1, carried["memory"], call.source)}
        if index <= config.layers + config.decoder_layers:
            return self._decode(index - 1 - config.layers, carried, call)
        hidden = _leave(carried["hidden"], self.decoder_norm, self.decoder_dropout, call.target)
        hidden = hidden * config.hidden**-0.5 if config.scale_output else hidden
        head = self.embedding if config.tie_embeddings else self.head
        return predict(hidden, head, call.target, vocab_size=config.vocab_size, **self._layout.split)

    def _embed(self, tokens: Tokens, dropout: Dropout) -> Tensor:
        hidden = dropped(self.embedding(tokens.ids), dropout, tokens)
        return hidden.float() if hidden.dtype == torch.float16 else hidden  # The residuals outgrow fp16.

    def _encode(self, layer: int, hidden: Tensor, source: Tokens) -> Tensor:
        if source.sequences.position_bias is None:
            longest = source.packing.longest()
            source.sequences.position_bias = self.encoder_bias(longest, longest)
        hidden = self.encoder[str(layer)](hidden, source.sequences)
        if layer < self.config.layers - 1:
            return hidden
        return _leave(hidden, self.encoder_norm, self.encoder_dropout, source)

    def _decode(self, layer: int, carried: StageState, call: _Call) -> StageState:
        target, sequences = call.target, call.target.sequences
        if sequences.position_bias is None:
            past = 0 if sequences._cache is None else sequences._cache.length
            longest = target.packing.longest()
            sequences.position_bias = self.decoder_bias(longest, past + longest, first_query=past)
            if self.config.cross_attention_bias:
                call.cross_bias = self.cross_bias(longest, call.source.packing.longest(), first_query=past)
        hidden = carried["hidden"] if layer else self._embed(target, self.decoder_input_dropout)
        memory = Memory(carried["memory"], call.source.sequences, call.cross_bias)
        hidden = self.decoder[str(layer)](hidden, sequences, memory=memory)
        return {"hidden": hidden} if layer == self.config.decoder_layers - 1 else carried | {"hidden": hidden}


def _leave(hidden: Tensor, norm: nn.Module, dropout: Dropout, tokens: Tokens) -> Tensor:
    """The end of a stack, in the type of the weights."""
    normed = norm(hidden)
    autocast = compute_dtype(normed) != normed.dtype
    return dropped(normed if autocast else normed.to(linear_dtype(norm, normed)), dropout, tokens)


def _units(config: T5Config) -> list[Unit]:
    """Costs are multiplications for each token, as if inputs and targets had one length."""
    attention = 4 * config.hidden * config.heads * config.head_dim
    layer = attention + (2 + config.gated) * config.hidden * config.ffn_hidden
    table = config.vocab_size * config.hidden
    encoder = [Unit(layer, (f"encoder.{index}", "encoder_bias")) for index in range(config.layers)]
    biases = ("decoder_bias", *["cross_bias"] * config.cross_attention_bias)
    decoder = [
        Unit(layer + attention, (f"decoder.{index}", *biases)) for index in range(config.decoder_layers)
    ]
    encoder[-1] = Unit(layer, (*encoder[-1].parts, "encoder_norm", "encoder_dropout"))
    decoder[0] = Unit(decoder[0].cost + table / 10, (*decoder[0].parts, "embedding", "decoder_input_dropout"))
    output = ("decoder_norm", "decoder_dropout", "embedding" if config.tie_embeddings else "head")
    return [Unit(table / 10, ("embedding", "encoder_input_dropout")), *encoder, *decoder, Unit(table, output)]


def _block(config: T5Config, parts: BuildOptions, index: int) -> Block:
    """Layers are counted through the encoder and on into the decoder."""

    def attention(**kind: bool) -> Attention:
        # T5 does not scale its scores, so queries and keys start small enough to keep them near 1.
        options: dict[str, Any] = parts.weights(config.hidden**-0.5 * config.head_dim**-0.25) | kind
        options |= {
            "qkv_bias": False,
            "out_bias": False,
            "dropout": config.attention_dropout,
            "scores": parts.scores,
        }
        return Attention(config.hidden, config.heads, head_dim=config.head_dim, scale=1.0, **options)

    decoding = index >= config.layers
    weights = parts.weights((config.hidden * config.ffn_hidden) ** -0.25)
    options = {
        "activation": config.activation,
        "gated": config.gated,
        "dropout": config.hidden_dropout,
        **weights,
    }
    mlp = MLP(config.hidden, config.ffn_hidden, bias=False, **options)
    mlp._headroom = _HEADROOM
    return Block(
        attention(causal=decoding),
        mlp,
        cross_attention=attention(cross=True) if decoding else None,
        norm="rms",
        norm_eps=config.norm_eps,
        dropout=config.hidden_dropout,
        recompute=parts.mode(index),
    )
