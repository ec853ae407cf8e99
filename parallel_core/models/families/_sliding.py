"""Families in which some layers have a sliding window, and may have a RoPE of their own."""

from __future__ import annotations

import dataclasses
from typing import Any

from parallel_core.errors import ConfigError, require_choice
from parallel_core.models.config import DecoderConfig, LayerSpec
from parallel_core.models.families._layers import layer_options, layer_pattern, read_layer_types
from parallel_core.models.families._rotary import read_rotary
from parallel_core.models.families._settings import Settings
from parallel_core.transformer import Rotary

_FULL, _SLIDING = "full_attention", "sliding_attention"


def read_sliding_layers(
    settings: Settings, full: LayerSpec, every: int, rotary: Rotary | None = None
) -> tuple[LayerSpec, ...]:
    """`layer_specs` from `layer_types` and `sliding_window`.

    Args:
        settings: The config.
        full: The spec of a layer with full attention. The others add the window to it.
        every: With no `layer_types`, the last of every so many layers has full attention.
        rotary: The RoPE of the layers with a window, if it is not the config's.
    """
    kinds = read_layer_types(settings, lambda index: _SLIDING if (index + 1) % every else _FULL)
    read = settings.need if _SLIDING in kinds else settings.get
    options = {**full.mixer_options, "window": read("sliding_window")}
    if rotary is not None:
        usual, own = dataclasses.asdict(Rotary()), dataclasses.asdict(rotary)
        options["rotary"] = {
            name: value for name, value in own.items() if name == "theta" or value != usual[name]
        }
    sliding = dataclasses.replace(full, mixer_options=options)
    return layer_pattern(sliding if kind == _SLIDING else full for kind in kinds)


def write_sliding_layers(config: DecoderConfig) -> dict[str, Any]:
    """`layer_types` and `sliding_window`. transformers needs a window even where no layer has one."""
    windows = layer_options(config, "window")
    return {
        "layer_types": [_SLIDING if window else _FULL for window in windows],
        "sliding_window": next(filter(None, windows), config.max_positions),
    }


def sliding_rotary(config: DecoderConfig) -> Rotary | None:
    """The RoPE of the layers that have a window."""
    own = next(filter(None, layer_options(config, "rotary")), None)
    return config.rotary if own is None else Rotary(**own)


def read_layer_rotary(settings: Settings, layer_type: str, theta: float) -> Rotary:
    """One type of layer's RoPE, where `rope_scaling` is for full attention alone. `theta` is the default."""
    nested = Settings(settings.get("rope_parameters", {}), "The config's rope_parameters")
    for key in nested.values:
        require_choice("A key of rope_parameters", key, (_FULL, _SLIDING))
    rope = {"rope_theta": theta, **Settings(nested.get(layer_type, {"rope_type": "default"})).values}
    if layer_type == _FULL:
        scaling = Settings(settings.get("rope_scaling", {}), "The config's rope_scaling").values
        if "type" in scaling and "rope_type" not in scaling:
            raise ConfigError(
                "transformers overlooks the key 'type' in this rope_scaling. Call it 'rope_type'."
            )
        rope |= scaling
    shared = {key: settings.get(key) for key in ("max_position_embeddings", "partial_rotary_factor")}
    return read_rotary(Settings({**shared, "rope_parameters": {layer_type: rope}}), layer_type)
