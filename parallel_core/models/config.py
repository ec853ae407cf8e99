"""What each family of models computes. Nothing here depends on the layout."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, fields
from typing import Literal, TypeAlias, get_args

from parallel_core.backends.activation import Activation
from parallel_core.errors import ConfigError, require_choice, require_positive
from parallel_core.models.mixture import MoEConfig, check_mixture
from parallel_core.transformer.rotary import Rotary


def _check_fields(config: Config) -> None:
    """Integers are sizes, floats are not negative, and dropouts are probabilities."""
    require_choice("activation", config.activation, get_args(Activation))
    for entry in fields(config):
        name, value = entry.name, getattr(config, entry.name)
        if entry.type == "int" or (
            entry.type == "int | None" and value is not None and not name.endswith("_id")
        ):
            require_positive(**{name: value})
        elif entry.type == "bool":
            require_choice(name, value, (False, True))
        elif entry.type == "float":
            most = 1 if name.endswith("dropout") else math.inf
            if not isinstance(value, int | float) or not 0 <= value <= most or value == math.inf:
                raise ConfigError(f"{name} must be a number from 0 to {most}, but is {value!r}.")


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
        qk_norm: An RMSNorm on each head's queries and keys.
        activation: As for `transformer.MLP`.
        gated: As for `transformer.MLP`.
        qkv_bias: Whether the query, key and value projections have a bias.
        out_bias: Whether attention's output projection has one.
        mlp_bias: Whether the MLP's linears have one.
        moe: Experts in place of the MLP, on all or some layers.
        tie_embeddings: The output layer uses the embedding's weight.
        embedding_dropout: Dropout on the embeddings.
        hidden_dropout: Dropout on both branches of each block.
        attention_dropout: Dropout on attention weights.
        init_std: The spread of initial weights. Biases start at 0.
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
    qk_norm: bool = False
    activation: Activation = "silu"
    gated: bool = True
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    moe: MoEConfig | None = None
    tie_embeddings: bool = False
    embedding_dropout: float = 0.0
    hidden_dropout: float = 0.0
    attention_dropout: float = 0.0
    init_std: float = 0.02
    family: str | None = None

    def __post_init__(self) -> None:
        _check_fields(self)
        require_choice("norm", self.norm, ("rms", "layer"))
        check_mixture(self.moe, self.layers)
        if not isinstance(self.rotary, Rotary | None):
            raise ConfigError(f"rotary must be a transformer.Rotary or None, but is {self.rotary!r}.")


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
        pad_id: A token whose embedding gets no gradient from being looked up.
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
