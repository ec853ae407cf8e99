"""OLMo 3: an OLMo 2 with a window on three layers in four, whose RoPE is not scaled."""

from typing import Any

from parallel_core.errors import ConfigError
from parallel_core.models.config import DecoderConfig, LayerSpec
from parallel_core.models.families import (
    Converter,
    Settings,
    get_family,
    read_layer_rotary,
    read_sliding_layers,
    register_family,
    rope_parameters,
    sliding_rotary,
    write_rotary,
    write_sliding_layers,
)
from parallel_core.transformer import Rotary

_THETA = 500_000.0


def _read_rotary(settings: Settings) -> Rotary:
    return read_layer_rotary(settings, "full_attention", settings.need("rope_theta"))


def _write_rotary(config: DecoderConfig) -> dict[str, Any]:
    """The older spelling where it can say so, since more programs read it."""
    full, sliding = rope_parameters(config.rotary), sliding_rotary(config)
    if full["rope_theta"] == _THETA and sliding == Rotary(_THETA):
        return write_rotary(config.rotary)
    return {"rope_parameters": {"full_attention": full, "sliding_attention": rope_parameters(sliding)}}


def _read_layers(settings: Settings) -> tuple[LayerSpec, ...]:
    theta = settings.need("rope_theta")
    rotary = read_layer_rotary(settings, "sliding_attention", theta)
    if rotary != read_layer_rotary(settings, "sliding_attention", _THETA):
        raise ConfigError(
            f"The config has rope_theta={theta}, but transformers would give layers with a window {_THETA}. "
            "State each type of layer's in rope_parameters."
        )
    full = LayerSpec(norm_order="output")
    return read_sliding_layers(settings, full, 4, None if rotary == _read_rotary(settings) else rotary)


OLMO3 = get_family("olmo2").derive(
    "olmo3",
    "Olmo3ForCausalLM",
    fields={
        "rotary": Converter(_read_rotary, _write_rotary),
        "layer_specs": Converter(_read_layers, write_sliding_layers),
    },
    defaults={"rope_theta": _THETA, "sliding_window": 4096},
)
register_family(OLMO3, priority=-2)
