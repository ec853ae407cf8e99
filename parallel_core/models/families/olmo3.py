"""OLMo 3: an OLMo 2 with a window on three layers in four, whose RoPE is not scaled."""

from typing import Any

from parallel_core.errors import ConfigError
from parallel_core.models.config import DecoderConfig, LayerSpec
from parallel_core.models.families import (
    Converter,
    Settings,
    get_family,
    read_layer_rotary,
    read_windows,
    register_family,
    write_layer_rotary,
    write_rotary,
    write_windows,
)
from parallel_core.transformer import Rotary

_THETA = 500_000.0


def _read_rotary(settings: Settings) -> Rotary:
    return read_layer_rotary(settings, "full_attention", settings.need("rope_theta"))


def _write_rotary(config: DecoderConfig) -> dict[str, Any]:
    """The older spelling where it can say so, since more programs read it."""
    values = write_layer_rotary(config)
    full, sliding = (values["rope_parameters"][kind] for kind in ("full_attention", "sliding_attention"))
    if full["rope_theta"] == _THETA and sliding == {"rope_type": "default", "rope_theta": _THETA}:
        return write_rotary(config.rotary)
    return values


def _read_layers(settings: Settings) -> tuple[LayerSpec, ...]:
    theta = settings.need("rope_theta")
    rotary = read_layer_rotary(settings, "sliding_attention", theta)
    if rotary != read_layer_rotary(settings, "sliding_attention", _THETA):
        raise ConfigError(
            f"The config has rope_theta={theta}, but transformers would give layers with a window {_THETA}. "
            "State each type of layer's in rope_parameters."
        )
    own = None if rotary == _read_rotary(settings) else rotary
    return read_windows(
        settings, lambda index: index % 4 != 3, spec=LayerSpec(norm_order="output"), rotary=own
    )


OLMO3 = get_family("olmo2").derive(
    "olmo3",
    "Olmo3ForCausalLM",
    fields={
        "rotary": Converter(_read_rotary, _write_rotary),
        "layer_specs": Converter(_read_layers, write_windows),
    },
    defaults={"rope_theta": _THETA, "sliding_window": 4096},
)
register_family(OLMO3, priority=-2)
