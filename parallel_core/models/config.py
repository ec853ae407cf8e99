"""What each family of models computes. Nothing here depends on the layout."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Integral
from typing import Any, Literal, TypeAlias, get_args

from parallel_core.backends.activation import Activation
from parallel_core.errors import ConfigError, require_bool, require_choice, require_positive
from parallel_core.models.moe_config import MoEConfig as MoEConfig
from parallel_core.tensor_parallel.norms import Gain
from parallel_core.transformer.block import NormOrder
from parallel_core.transformer.rotary import Rotary
from parallel_kernels.checks import check_number

_FACTORS = ("embedding_scale", "residual_scale", "logit_scale")


def _check_fields(config: Config) -> None:
    """Integers are sizes, floats are not negative, and dropouts are probabilities."""
    require_choice("activation", config.activation, get_args(Activation))
    for entry in fields(config):
        name, value = entry.name, getattr(config, entry.name)
        if name == "pad_id" and value is not None:
            if not isinstance(value, Integral) or not 0 <= int(value) < config.vocab_size:
                raise ConfigError(f"pad_id is {value!r}, but the ids are 0 to {config.vocab_size - 1}.")
        elif name in ("mtp_layers", "value_outputs"):
            if type(value) is not int or value < 0:
                raise ConfigError(f"{name} must be an integer from 0 up, but is {value!r}.")
        elif entry.type == "int" or (
            entry.type == "int | None" and value is not None and not name.endswith("_id")
        ):
            require_positive(**{name: value})
        elif entry.type == "bool":
            require_bool(**{name: value})
        elif name in _FACTORS or (name == "logit_softcap" and value is not None):
            check_number(value, what=name)
        elif entry.type == "float":
            most = 1 if name.endswith("dropout") else math.inf
            if not isinstance(value, int | float) or not 0 <= value <= most or value == math.inf:
                raise ConfigError(f"{name} must be a number from 0 to {most}, but is {value!r}.")


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """How a decoder's layer differs from what its config says. A field that is `None` follows the config.

    Attributes:
        mixer: `"attention"`, `"latent_attention"`, `"gated_delta_net"`, or a name given to `register_mixer`.
        mixer_options: More keyword arguments for it, as JSON can hold them. `"attention"` takes those of
            `transformer.Attention`, such as `window`, with `rotary` as a dict of `Rotary`'s fields or `None`.
        ffn_hidden: The inner width of the MLP. Experts, and the layers that have them, are set in `MoEConfig`.
        activation: That of the MLP or the experts.
        norm: `"rms"` or `"layer"`.
        norm_order: `"pre"`, `"post"`, `"sandwich"` or `"output"`, as for `transformer.Block`.
    """

    mixer: str = "attention"
    mixer_options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    ffn_hidden: int | None = None
    activation: Activation | None = None
    norm: Literal["rms", "layer"] | None = None
    norm_order: NormOrder = "pre"

    def __post_init__(self) -> None:
        require_positive(ffn_hidden=1 if self.ffn_hidden is None else self.ffn_hidden)
        require_choice("activation", self.activation, (None, *get_args(Activation)))
        require_choice("norm", self.norm, (None, "rms", "layer"))
        require_choice("norm_order", self.norm_order, get_args(NormOrder))
        if not isinstance(self.mixer, str):
            raise ConfigError(
                f"mixer is {self.mixer!r}. Give it a name with register_mixer, and pass that name."
            )
        try:
            object.__setattr__(self, "mixer_options", json.loads(json.dumps(dict(self.mixer_options))))
        except (TypeError, ValueError) as error:
            raise ConfigError(f"mixer_options must be a dict that JSON can hold: {error}.") from error


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """The architecture of a decoder. The defaults are Llama's.

    Attributes:
        vocab_size: The number of tokens.
        hidden: The width between layers.
        layers: The number of blocks.
        heads: The number of query heads.
        ffn_hidden: The MLP's inner width.
        kv_heads: The number of key/value heads; by default `heads`.
        head_dim: The width of a head; by default `hidden / heads`.
        max_positions: The length that the model is meant for. Learned positions can't go past it.
        rotary: Rotary positions, or `None` for a learned table.
        norm: `"rms"` or `"layer"`.
        norm_eps: The epsilon of every norm.
        norm_gain: That of every RMSNorm: `"weight"`, or `"one_plus_weight"` with weights that start at 0.
        qk_norm: An RMSNorm on the queries and keys.
        qk_norm_over: Whether that norm spans a `"head"` or `"all_heads"`.
        activation: As for `transformer.MLP`.
        gated: As for `transformer.MLP`.
        qkv_bias: Whether the query, key and value projections have a bias.
        out_bias: Whether attention's output projection has one.
        mlp_bias: Whether the MLP's linears have one.
        moe: Experts in place of the MLP, on all or some layers.
        layer_specs: A pattern of `LayerSpec`s that repeats through the layers. By default all are alike.
        lm_head: Whether there is an output layer over the vocabulary. A reward model or a critic needs none.
        value_outputs: The width of `value_head`, which gives `values` and `scores`; with 0 there is none.
        tie_embeddings: The output layer uses the embedding's weight.
        embedding_scale: A factor on the token embeddings, rounded to their dtype.
        residual_scale: A factor on both branches of each block.
        logit_scale: A factor on the logits.
        logit_softcap: With a cap `c`, the scaled logits `z` become `c * tanh(z / c)`.
        mtp_layers: The depths of multi-token prediction, each with a block like the last layer. They run only in
            calls with targets.
        mtp_loss: The weight in `aux_loss_sum` of the mean of their losses.
        pad_id: A token whose embedding gets no gradient from being looked up, and which `scores` passes over.
        train_pad_embedding: It gets that gradient after all, as in GPT-2's classifier.
        embedding_dropout: Dropout on the embeddings.
        hidden_dropout: Dropout on both branches of each block.
        attention_dropout: Dropout on attention weights.
        init_std: The spread of initial weights. Biases start at 0.
        depth_scaled_init: Divide that by the root of `2 * layers` for the output projections of mixers, MLPs and
            experts, as GPT-2 and Megatron do.
        family: The Hugging Face `model_type` that this came from, if any. It changes no computation.
    """

    vocab_size: int
    hidden: int
    layers: int
    heads: int
    ffn_hidden: int
    kv_heads: int | None = None
    head_dim: int | None = None
    max_positions: int = 2048
    rotary: Rotary | None = field(default_factory=Rotary)
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: float = 1e-6
    norm_gain: Gain = "weight"
    qk_norm: bool = False
    qk_norm_over: Literal["head", "all_heads"] = "head"
    activation: Activation = "silu"
    gated: bool = True
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    moe: MoEConfig | None = None
    layer_specs: tuple[LayerSpec, ...] = ()
    lm_head: bool = True
    value_outputs: int = 0
    tie_embeddings: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    mtp_layers: int = 0
    mtp_loss: float = 0.3
    pad_id: int | None = None
    train_pad_embedding: bool = False
    embedding_dropout: float = 0.0
    hidden_dropout: float = 0.0
    attention_dropout: float = 0.0
    init_std: float = 0.02
    depth_scaled_init: bool = False
    family: str | None = None

    def __post_init__(self) -> None:
        _check_fields(self)
        require_choice("norm", self.norm, ("rms", "layer"))
        require_choice("norm_gain", self.norm_gain, get_args(Gain))
        require_choice("qk_norm_over", self.qk_norm_over, ("head", "all_heads"))
        if not self.lm_head and (self.mtp_layers or not self.value_outputs):
            raise ConfigError("With lm_head=False, set value_outputs to 1 or more, and mtp_layers to 0.")
        if not isinstance(self.moe, MoEConfig | None):
            raise ConfigError(f"moe must be a models.MoEConfig or None, but is {self.moe!r}.")
        if self.moe is not None and self.moe.layer_ids and self.moe.layer_ids[-1] >= self.layers:
            raise ConfigError(
                f"moe.layer_ids is {self.moe.layer_ids}, but the model's layers are 0 to {self.layers - 1}."
            )
        specs = self.layer_specs
        listed = isinstance(specs, tuple | list) and all(isinstance(spec, LayerSpec) for spec in specs)
        if not listed or len(specs) > self.layers:
            raise ConfigError(
                f"layer_specs must be a list of at most {self.layers} models.LayerSpec, but is {specs!r}."
            )
        object.__setattr__(self, "layer_specs", tuple(specs) if set(specs) != {LayerSpec()} else ())
        if not isinstance(self.rotary, Rotary | None):
            raise ConfigError(f"rotary must be a transformer.Rotary or None, but is {self.rotary!r}.")

    def layer(self, index: int) -> LayerSpec:
        """The spec of a layer."""
        return self.layer_specs[index % len(self.layer_specs)] if self.layer_specs else LayerSpec()

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> DecoderConfig:
        """The inverse of `dataclasses.asdict`, also after a trip through JSON."""
        try:
            nested = {
                name: kind(**values[name]) for name, kind in _NESTED.items() if values.get(name) is not None
            }
            specs = tuple(LayerSpec(**spec) for spec in values.get("layer_specs", ()))
            return cls(**{**values, **nested, "layer_specs": specs})
        except TypeError as error:
            raise ConfigError(f"These are not the fields of a DecoderConfig: {error}.") from error


_NESTED = {"rotary": Rotary, "moe": MoEConfig}


@dataclass(frozen=True, kw_only=True)
class BertConfig:
    """The architecture of a BERT. Fields that are not listed mean what they do in `DecoderConfig`.

    Attributes:
        token_types: The number of segment types.
        post_norm: The original order, with a norm on the embeddings. Otherwise blocks are pre-norm and a norm
            follows the last, as in Megatron's BERT.
        pooler: A linear and a tanh on each sequence's first token.
        mlm_head: The masked-LM head.
        pair_head: Two classes from the pooler, for next-sentence or sentence-order prediction.
        hidden_dropout: Dropout on the embeddings and on both branches of each block.
    """

    vocab_size: int
    hidden: int
    layers: int
    heads: int
    ffn_hidden: int
    max_positions: int = 512
    token_types: int = 2
    post_norm: bool = True
    pooler: bool = True
    mlm_head: bool = True
    pair_head: bool = True
    pad_id: int | None = None
    norm_eps: float = 1e-12
    activation: Activation = "gelu"
    tie_embeddings: bool = True
    hidden_dropout: float = 0.0
    attention_dropout: float = 0.0
    init_std: float = 0.02
    depth_scaled_init: bool = False
    family: str | None = None

    def __post_init__(self) -> None:
        _check_fields(self)
        if self.pair_head and not self.pooler:
            raise ConfigError("The pair head reads the pooler. Set pooler=True, or pair_head=False.")


@dataclass(frozen=True, kw_only=True)
class T5Config:
    """The architecture of a T5. Fields that are not listed mean what they do in `DecoderConfig`.

    The defaults are those of T5 1.0. For 1.1 and Flan, set `activation="gelu_tanh"`, `gated=True`,
    `tie_embeddings=False` and `scale_output=False`.

    Attributes:
        layers: The number of encoder blocks.
        decoder_layers: The number of decoder blocks.
        buckets: As for `transformer.RelativeBias`.
        max_distance: As for `transformer.RelativeBias`.
        cross_attention_bias: Cross attention has a relative position bias too.
        scale_output: Divide by the root of `hidden` before the output layer.
        hidden_dropout: Dropout on each stack's input and output, on every branch, and inside the MLP.
    """

    vocab_size: int
    hidden: int
    layers: int
    decoder_layers: int
    heads: int
    ffn_hidden: int
    head_dim: int = 64
    buckets: int = 32
    max_distance: int = 128
    cross_attention_bias: bool = False
    norm_eps: float = 1e-6
    activation: Activation = "relu"
    gated: bool = False
    tie_embeddings: bool = True
    scale_output: bool = True
    hidden_dropout: float = 0.0
    attention_dropout: float = 0.0
    family: str | None = None

    def __post_init__(self) -> None:
        _check_fields(self)


Config: TypeAlias = DecoderConfig | BertConfig | T5Config
