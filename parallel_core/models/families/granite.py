"""Granite: a Llama with factors on its embeddings, attention scores, branches and logits."""

from typing import Any

from parallel_core.errors import ConfigError
from parallel_core.models.config import DecoderConfig, LayerSpec
from parallel_core.models.families import (
    ConfigKey,
    Converter,
    Settings,
    get_family,
    layer_options,
    register_family,
)


def _read_layers(settings: Settings) -> tuple[LayerSpec, ...]:
    scale = settings.get("attention_multiplier", 1.0)
    head_dim = settings.get("head_dim") or settings.need("hidden_size") // max(
        settings.need("num_attention_heads"), 1
    )
    return () if head_dim > 0 and scale == head_dim**-0.5 else (LayerSpec(mixer_options={"scale": scale}),)


def _write_layers(config: DecoderConfig) -> dict[str, Any]:
    return {"attention_multiplier": layer_options(config, "scale")[0] or (config.head_dim or 1) ** -0.5}


def _read_logit_scale(settings: Settings) -> float:
    if not (divisor := settings.get("logits_scaling", 1.0)) > 0:
        raise ConfigError(f"The config has logits_scaling={divisor}. It must be a positive number.")
    return 1 / divisor


GRANITE = get_family("llama").derive(
    "granite",
    "GraniteForCausalLM",
    fields={
        "layer_specs": Converter(_read_layers, _write_layers),
        "embedding_scale": ConfigKey("embedding_multiplier", 1.0),
        "residual_scale": ConfigKey("residual_multiplier", 1.0),
        "logit_scale": Converter(
            _read_logit_scale, lambda config: {"logits_scaling": 1 / config.logit_scale}
        ),
    },
)
register_family(GRANITE, priority=-2)
