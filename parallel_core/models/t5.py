"""T5 (Raffel et al. 2020), in its 1.0 and its 1.1 and Flan forms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from parallel_core import _torch
from parallel_core import tensor_parallel as tp
from parallel_core._weights.dropout import Dropout
from parallel_core._weights.randomness import Normal
from parallel_core.backends.matmul import compute_dtype
from parallel_core.errors import InputError
from parallel_core.models.build_options import BuildOptions
from parallel_core.models.config import T5Config
from parallel_core.models.loss_options import LossOptions
from parallel_core.models.output import ModelOutput, apply_output_layer
from parallel_core.models.replaced import run_in_region
from parallel_core.models.small_layers import dropped
from parallel_core.models.staged import StagedModel
from parallel_core.models.stages import Stage
from parallel_core.models.tokens import Decoding, Tokens
from parallel_core.transformer import MLP, Attention, Block, Memory, RelativeBias
from parallel_core.transformer.block import chained
from parallel_core.transformer.residual import linear_dtype

# Pretrained MLPs give outputs past fp16's largest number, 65,504. This makes room for two million.
_HEADROOM = 32


class T5(StagedModel):
    """An encoder-decoder. Make one with `build` or `from_pretrained`.

    A pipeline may cut between any two layers. The encoder's output travels on with the decoder's hidden
    states, and stages that share the embedding or a position bias hold tied copies.

    Attributes:
        config: Its architecture.
        encoder: This rank's encoder blocks, keyed by their index in the whole encoder as a string.
        decoder: The same for the decoder.
    """

    config: T5Config

    def __init__(self, config: T5Config, options: BuildOptions) -> None:
        options.check(config.layers + config.decoder_layers, unused_axes=("cp", "ep", "expert_tp"))
        super().__init__(config, options, _units(config))
        hidden = config.hidden

        def bias(bidirectional: bool) -> Callable[[], nn.Module]:
            keywords = {"buckets": config.buckets, "max_distance": config.max_distance, **options.placed}
            return lambda: RelativeBias(
                config.heads,
                group=options.mesh.tp,
                bidirectional=bidirectional,
                init=Normal(hidden**-0.5),
                **keywords,
            )

        norm, dropout = (
            partial(options.norm, "rms", hidden, config.norm_eps),
            partial(options.dropout, config.hidden_dropout),
        )
        block = partial(_block, config, options)
        self._build_held(
            embedding=lambda: tp.VocabParallelEmbedding(config.vocab_size, hidden, **options.weights(1.0)),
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
            head=lambda: options.head(
                hidden, config.vocab_size, 1.0 if config.scale_output else hidden**-0.5
            ),
        )

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        decoder_input_ids: Tensor | None = None,
        decoder_attention_mask: Tensor | None = None,
        targets: Tensor | None = None,
        cu_seqlens: Tensor | Sequence[int] | None = None,
        decoder_cu_seqlens: Tensor | Sequence[int] | None = None,
        sample_ids: Tensor | None = None,
        log_probs: bool = False,
        entropy: bool = False,
        temperature: float = 1.0,
        z_loss: float = 0.0,
        label_smoothing: float = 0.0,
        hidden_states: bool = False,
        _decoding: Decoding | None = None,
        _stage: Stage | None = None,
    ) -> ModelOutput:
        """Give the decoder's logits or, with targets, the loss.

        Args:
            input_ids: `[batch, source]`, for the encoder.
            attention_mask: `[batch, source]`, 1 at real tokens.
            inputs_embeds: For the encoder, as for `Decoder`.
            decoder_input_ids: `[batch, seq]`: the start token, and then the output so far. It is required.
            decoder_attention_mask: `[batch, seq]`. Padding on the right needs none.
            targets: `[batch, seq]`, lined up with `decoder_input_ids`; -100 is ignored.
            cu_seqlens: For packed rows, as for `Decoder`.
            decoder_cu_seqlens: The same for the decoder. Its nth document reads the encoder's nth.
            sample_ids: As for `Decoder`.
            log_probs: As for `Decoder`.
            entropy: As for `Decoder`.
            temperature: As for `Decoder`.
            z_loss: As for `Decoder`.
            label_smoothing: As for `Decoder`.
            hidden_states: Return the decoder's last hidden states, as for `Decoder`.
        """
        if decoder_input_ids is None:
            raise InputError(
                "T5 needs decoder_input_ids: the start token, and then the targets but for the last."
            )
        if attention_mask is not None and attention_mask.ndim != 2:
            raise InputError(
                f"Cross attention reads attention_mask too, so it must be [batch, seq]: {attention_mask.shape}."
            )
        stage = _stage or self._whole()
        shared: dict[str, Any] = {
            "shards": self._options.shards,
            "device": self._weights_device(),
            "sample_ids": sample_ids,
        }
        embeds: dict[str, Any] = {"inputs_embeds": inputs_embeds, "hidden": self.config.hidden}
        source = Tokens(input_ids, attention_mask, cu_seqlens=cu_seqlens, **embeds, **shared)
        shared |= {
            "targets": targets,
            "loss": LossOptions(log_probs, entropy, temperature, z_loss, label_smoothing),
            "_decoding": _decoding,
        }
        target = Tokens(decoder_input_ids, decoder_attention_mask, cu_seqlens=decoder_cu_seqlens, **shared)
        if source.shape[0] != target.shape[0]:
            raise InputError(
                f"input_ids has {source.shape[0]} rows, but decoder_input_ids has {target.shape[0]}."
            )
        run = partial(self._run, stage, source, target, hidden_states)
        return run_in_region(self, stage, run) if self._region.has_undeclared(self) else run()

    def _run(self, stage: Stage, source: Tokens, target: Tokens, hidden_states: bool) -> ModelOutput:
        config = self.config
        if (cache := target.sequences.cache) is not None and cache.length:
            memory: Any = source.ids[:0]  # Each layer has cached what it reads of the encoder.
        else:
            memory = (
                self._embed(source, self.encoder_input_dropout) if stage.first else stage.inputs.get("memory")
            )
            memory = self._encode([i for i in stage.layers if i < config.layers], memory, source)
        layers = [i - config.layers for i in stage.layers if i >= config.layers]
        hidden = (
            self._embed(target, self.decoder_input_dropout) if 0 in layers else stage.inputs.get("hidden")
        )
        hidden = self._decode(layers, hidden, memory, source, target)
        if not stage.last:
            needed = stage.layers.stop < config.layers + config.decoder_layers
            state = {"memory": memory if needed else None, "hidden": hidden}
            return {name: x for name, x in state.items() if x is not None}  # type: ignore[return-value]
        hidden = _leave(hidden, self.decoder_norm, self.decoder_dropout, target)
        whole = (
            target.unflatten(tp.gather_tokens(hidden, self._options.token_group)) if hidden_states else None
        )
        if hidden_states and target.targets is None:
            return ModelOutput(hidden_states=whole)
        hidden = hidden * config.hidden**-0.5 if config.scale_output else hidden
        output = apply_output_layer(self._output_layer(hidden.shape[-1]), hidden, target)
        return _torch.replaced(output, hidden_states=whole)

    def _embed(self, tokens: Tokens, dropout: Dropout) -> Tensor:
        hidden = dropped(self._input_embeddings(tokens), dropout, tokens)
        return hidden.float() if hidden.dtype == torch.float16 else hidden  # The residuals outgrow fp16.

    def _encode(self, layers: list[int], hidden: Any, source: Tokens) -> Any:
        """Each stage derives the position biases from its own copy of their tables."""
        if not layers:
            return hidden
        longest = source.packing.longest()
        sequences = source.sequences._with_position_bias(self.encoder_bias(longest, longest))
        for layer in chained([self.encoder[str(index)] for index in layers]):
            hidden = layer(hidden, sequences)
        ended = layers[-1] == self.config.layers - 1
        return _leave(hidden, self.encoder_norm, self.encoder_dropout, source) if ended else hidden

    def _decode(self, layers: list[int], hidden: Any, encoded: Any, source: Tokens, target: Tokens) -> Any:
        if not layers:
            return hidden
        cache, longest, cross_bias = target.sequences.cache, target.packing.longest(), None
        past = 0 if cache is None else cache.length
        sequences = target.sequences._with_position_bias(
            self.decoder_bias(longest, past + longest, first_query=past)
        )
        if self.config.cross_attention_bias:
            cross_bias = self.cross_bias(longest, source.packing.longest(), first_query=past)
        for layer in chained([self.decoder[str(index)] for index in layers]):
            hidden = layer(hidden, sequences, memory=Memory(encoded, source.sequences, cross_bias))
        return hidden

    def _make_layer(self, options: BuildOptions, index: int) -> Block:
        return _block(self.config, options, index)

    def _forward_flops(self, layers: Sequence[Block], length: float, decoder_length: float) -> float:
        config = self.config
        encoder = sum(layer.flops(length) for layer in layers[: config.layers])
        decoder = sum(layer.flops(decoder_length, length) for layer in layers[config.layers :])
        return encoder + decoder + 2 * decoder_length * config.hidden * config.vocab_size

    def _costs(self, layers: Sequence[Block]) -> list[float]:
        """As if inputs and targets had one length. The first decoder layer also looks the targets up."""
        head = 2 * self.config.hidden * self.config.vocab_size
        costs = [head / 10, *(layer.flops(1, 1) for layer in layers), head]
        costs[1 + self.config.layers] += head / 10
        return costs


def _leave(hidden: Tensor, norm: nn.Module, dropout: Dropout, tokens: Tokens) -> Tensor:
    """The end of a stack, in the type of the weights."""
    normed = norm(hidden)
    autocast = compute_dtype(normed) != normed.dtype
    return dropped(normed if autocast else normed.to(linear_dtype(norm, normed)), dropout, tokens)


def _units(config: T5Config) -> list[tuple[str, ...]]:
    biases = ("decoder_bias", *["cross_bias"] * config.cross_attention_bias)
    encoder: list[tuple[str, ...]] = [(f"encoder.{index}", "encoder_bias") for index in range(config.layers)]
    decoder = [(f"decoder.{index}", *biases) for index in range(config.decoder_layers)]
    encoder[-1] += ("encoder_norm", "encoder_dropout")
    decoder[0] += ("embedding", "decoder_input_dropout")
    output = ("decoder_norm", "decoder_dropout", "embedding" if config.tie_embeddings else "head")
    return [("embedding", "encoder_input_dropout"), *encoder, *decoder, output]


def _block(config: T5Config, options: BuildOptions, index: int) -> Block:
    """Layers are counted through the encoder and on into the decoder."""

    def attention(**kind: bool) -> Attention:
        # T5 does not scale its scores, so queries and keys start small enough to keep them near 1.
        keywords: dict[str, Any] = options.weights(config.hidden**-0.5 * config.head_dim**-0.25) | kind
        keywords |= {
            "qkv_bias": False,
            "out_bias": False,
            "dropout": config.attention_dropout,
            "scores": options.attention_scores,
        }
        return Attention(config.hidden, config.heads, head_dim=config.head_dim, scale=1.0, **keywords)

    decoding = index >= config.layers
    weights = options.weights((config.hidden * config.ffn_hidden) ** -0.25)
    keywords = {
        "activation": config.activation,
        "gated": config.gated,
        "dropout": config.hidden_dropout,
        **weights,
    }
    mlp = MLP(config.hidden, config.ffn_hidden, bias=False, **keywords)
    mlp._headroom = _HEADROOM
    return Block(
        attention(causal=decoding),
        mlp,
        cross_attention=attention(cross=True) if decoding else None,
        norm="rms",
        norm_eps=config.norm_eps,
        dropout=config.hidden_dropout,
        recompute=options.mode(index),
    )
