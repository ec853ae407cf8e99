"""The multiplications of one sequence's forward pass, counted from a config."""

from __future__ import annotations

from parallel_core.errors import ConfigError
from parallel_core.models.config import BertConfig, DecoderConfig, T5Config
from parallel_core.models.mixture import active_width


def multiplications(
    config: DecoderConfig | BertConfig | T5Config, length: float, decoder_length: float | None
) -> float:
    """Those of the matrix products, with attention as a full square."""
    if isinstance(config, T5Config) != (decoder_length is not None):
        raise ConfigError(
            f"decoder_length is {decoder_length!r}. An encoder-decoder needs it, and other models take none."
        )
    if isinstance(config, T5Config):
        return _t5(config, length, decoder_length or 0)
    return _bert(config, length) if isinstance(config, BertConfig) else _decoder(config, length)


def _attention(hidden: int, width: int, kv_width: int, queries: float, keys: float) -> float:
    return 2 * (hidden * (queries * width + keys * kv_width) + queries * keys * width)


def _decoder(config: DecoderConfig, length: float) -> float:
    head = config.head_dim or config.hidden // config.heads
    widths = config.heads * head, (config.kv_heads or config.heads) * head
    inner = sum(active_width(config, layer) for layer in range(config.layers))
    routed = len(config.moe.layer_ids or range(config.layers)) * config.moe.num_experts if config.moe else 0
    linears = config.hidden * ((2 + config.gated) * inner + routed + config.vocab_size)
    return length * linears + config.layers * _attention(config.hidden, *widths, length, length)


def _bert(config: BertConfig, length: float) -> float:
    hidden = config.hidden
    layer = _attention(hidden, hidden, hidden, length, length) + 2 * length * hidden * config.ffn_hidden
    heads = (
        config.mlm_head * length * (hidden + config.vocab_size)
        + config.pooler * hidden
        + 2 * config.pair_head
    )
    return config.layers * layer + hidden * heads


def _t5(config: T5Config, source: float, target: float) -> float:
    sizes = config.hidden, config.heads * config.head_dim, config.heads * config.head_dim
    mlp = (2 + config.gated) * config.hidden * config.ffn_hidden
    encoder = _attention(*sizes, source, source) + source * mlp
    decoder = _attention(*sizes, target, target) + _attention(*sizes, target, source) + target * mlp
    return (
        config.layers * encoder + config.decoder_layers * decoder + target * config.hidden * config.vocab_size
    )
