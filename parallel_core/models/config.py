"""What a decoder computes. Nothing here depends on the layout."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal, get_args

from parallel_core.errors import ConfigError, require_choice, require_positive
from parallel_core.transformer.mlp import Activation
from parallel_core.transformer.rotary import Rotary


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
    tie_embeddings: bool = False
    embedding_dropout: float = 0.0
    hidden_dropout: float = 0.0
    attention_dropout: float = 0.0
    init_std: float = 0.02
    family: str | None = None

    def __post_init__(self) -> None:
        sizes = ("vocab_size", "hidden", "layers", "heads", "ffn_hidden", "max_positions")
        given = [name for name in ("kv_heads", "head_dim") if getattr(self, name) is not None]
        require_positive(**{name: getattr(self, name) for name in (*sizes, *given)})
        require_choice("norm", self.norm, ("rms", "layer"))
        require_choice("activation", self.activation, get_args(Activation))
        for name in ("qk_norm", "gated", "qkv_bias", "out_bias", "mlp_bias", "tie_embeddings"):
            require_choice(name, getattr(self, name), (False, True))
        for name in ("embedding_dropout", "hidden_dropout", "attention_dropout", "norm_eps", "init_std"):
            value, most = getattr(self, name), 1 if name.endswith("dropout") else math.inf
            if not isinstance(value, int | float) or not 0 <= value <= most:
                raise ConfigError(f"{name} must be a number from 0 to {most}, but is {value!r}.")
        if not isinstance(self.rotary, Rotary | None):
            raise ConfigError(f"rotary must be a transformer.Rotary or None, but is {self.rotary!r}.")
