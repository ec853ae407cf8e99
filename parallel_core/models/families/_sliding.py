"""Families in which some layers have a sliding window, and may have a RoPE of their own."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from parallel_core.errors import ConfigError, require_choice
from parallel_core.models.config import DecoderConfig, LayerSpec
from parallel_core.models.families._layers import layer_options, layer_pattern, read_layer_types
from parallel_core.models.families._rotary import read_rotary, rope_parameters
from parallel_core.models.families._settings import Settings
from parallel_core.transformer import Rotary

_FULL, _SLIDING = "full_attention", "sliding_attention"


def read_windows(
    settings: Settings,
    slides: Callable[[int], bool] | None = None,
    *,
    switch: str | None = None,
    spec: LayerSpec | None = None,
    rotary: Rotary | None = None,
) -> tuple[LayerSpec, ...]:
    """`layer_specs` from `sliding_window` and `layer_types`.

    Args:
        settings: The config.
        slides: With no `layer_types`, whether the layer of this index has the window. Leave it out for a family
            whose window holds for every layer.
        switch: The key, such as `"use_sliding_window"`, that must be true for any layer to have a window.
        spec: The spec of a layer with full attention. The others add the window to it.
        rotary: The RoPE of the layers with a window, if it is not the config's.
    """
    full, window = spec or LayerSpec(), settings.get("sliding_window")
    wanted = switch is None or settings.get(switch, False)
    # Where the layers' types alone decide, a null does not turn the window off.
    if not wanted or (window is None and (switch or slides is None)):
        settings.fixed(layer_types=_FULL)
        return (full,)
    known = (_FULL, _SLIDING) if slides else (_SLIDING,)
    kinds = read_layer_types(
        settings, lambda index: _FULL if slides and not slides(index) else _SLIDING, known
    )
    options = {**full.mixer_options, "window": settings.need("sliding_window") if _SLIDING in kinds else None}
    if rotary is not None:
        usual, own = dataclasses.asdict(Rotary()), dataclasses.asdict(rotary)
        options["rotary"] = {
            name: value for name, value in own.items() if name == "theta" or value != usual[name]
        }
    sliding = dataclasses.replace(full, mixer_options=options)
    return layer_pattern(sliding if kind == _SLIDING else full for kind in kinds)


def write_windows(config: DecoderConfig, *, switch: str | None = None) -> dict[str, Any]:
    """`sliding_window`, `layer_types` and the key `switch`, for a family that reads them with `slides`."""
    windows = layer_options(config, "window")
    if switch and not any(windows):
        return {}
    return {
        "layer_types": [_SLIDING if window else _FULL for window in windows],
        # With no switch, transformers needs a window even where no layer has one.
        "sliding_window": next(filter(None, windows), config.max_positions),
        **({switch: True} if switch else {}),
    }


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


def write_layer_rotary(config: DecoderConfig) -> dict[str, Any]:
    """The key `rope_parameters`, with an entry for `"full_attention"` and one for `"sliding_attention"`."""
    own = next(filter(None, layer_options(config, "rotary")), None)
    sliding = config.rotary if own is None else Rotary(**own)
    return {"rope_parameters": {_FULL: rope_parameters(config.rotary), _SLIDING: rope_parameters(sliding)}}
