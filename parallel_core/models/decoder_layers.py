"""Builds a decoder's layer from its spec, and keeps the names of the mixers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from parallel_core.errors import ConfigError
from parallel_core.models.build_options import BuildOptions
from parallel_core.models.config import DecoderConfig
from parallel_core.models.depth_scaling import depth_scaled
from parallel_core.models.feed_forward import make_feed_forward
from parallel_core.transformer import (
    Attention,
    Block,
    GatedDeltaNet,
    LatentAttention,
    Mixer,
    MultiTokenPredictor,
    Rotary,
)

_mixers: dict[str, Callable[..., Mixer]] = {}


def register_mixer(name: str, make: Callable[..., Mixer]) -> None:
    """Let a `LayerSpec` name your own `transformer.Mixer`. Call it on every rank, before you build or load a model.

    Args:
        name: What the config will call it. Registering a name of your own again replaces it.
        make: Called as `make(config, **keywords)`, with the spec's `mixer_options`, and with `group`,
            `sequence_parallel`, `scores`, `init`, `device` and `dtype` as `transformer.Attention` takes them.
    """
    if not isinstance(name, str) or not callable(make) or (name == "attention" and name in _mixers):
        raise ConfigError(
            f"register_mixer takes a name other than 'attention', and a callable: {name!r}, {make!r}."
        )
    _mixers[name] = make


def _rotary(value: object) -> Rotary | None:
    if not isinstance(value, dict | Rotary | None):
        raise ConfigError(
            f"mixer_options has rotary={value!r}. Pass a dict of Rotary's fields, such as {{'theta': 10000}}, "
            "or None for a layer with no rotary positions."
        )
    return Rotary(**value) if isinstance(value, dict) else value


def _attention(config: DecoderConfig, **keywords: Any) -> Attention:
    shared = ("heads", "kv_heads", "head_dim", "rotary", "qk_norm", "qk_norm_over", "qkv_bias", "out_bias")
    given = {name: getattr(config, name) for name in shared}
    given |= {"qk_norm_eps": config.norm_eps, "qk_norm_gain": config.norm_gain}
    given |= {"dropout": config.attention_dropout, **keywords}
    given["rotary"] = _rotary(given["rotary"])
    return Attention(config.hidden, **given)


def _gated_delta_net(config: DecoderConfig, *, scores: str, **keywords: Any) -> GatedDeltaNet:
    return GatedDeltaNet(config.hidden, **{"heads": config.heads, "norm_eps": config.norm_eps, **keywords})


def _latent_attention(config: DecoderConfig, **keywords: Any) -> LatentAttention:
    given = {name: getattr(config, name) for name in ("heads", "rotary", "norm_eps", "out_bias")}
    given |= {"head_dim": config.head_dim or config.hidden // config.heads, "down_bias": config.qkv_bias}
    given |= {"dropout": config.attention_dropout, **keywords}
    given["rotary"] = _rotary(given["rotary"])
    return LatentAttention(config.hidden, **given)


register_mixer("attention", _attention)
register_mixer("gated_delta_net", _gated_delta_net)
register_mixer("latent_attention", _latent_attention)


def make_layer(config: DecoderConfig, options: BuildOptions, index: int) -> Block:
    spec = config.layer(index)
    if spec.mixer not in _mixers:
        raise ConfigError(
            f"Layer {index} names the mixer {spec.mixer!r}, but only {', '.join(map(repr, _mixers))} are known. "
            "Call models.register_mixer first."
        )
    keywords = options.weights(config.init_std) | {"scores": options.attention_scores}
    try:
        mixer = _mixers[spec.mixer](config, **keywords, **spec.mixer_options)
    except TypeError as error:
        raise ConfigError(
            f"The mixer {spec.mixer!r} can't be made with {spec.mixer_options}: {error}."
        ) from error
    block = Block(
        mixer,
        make_feed_forward(config, options, index),
        norm_order=spec.norm_order,
        norm=spec.norm or config.norm,
        norm_gain=config.norm_gain,
        norm_eps=config.norm_eps,
        residual_scale=config.residual_scale,
        dropout=config.hidden_dropout,
        recompute=options.mode(index),
    )
    return depth_scaled(block, config)


def make_predictor(config: DecoderConfig, options: BuildOptions) -> MultiTokenPredictor:
    return MultiTokenPredictor(
        make_layer(config, options, config.layers - 1),
        norm=config.norm,
        norm_gain=config.norm_gain,
        norm_eps=config.norm_eps,
        init=options.weights(config.init_std)["init"],
    )
