"""Layers that differ within a model: a config's lists with an entry for each layer, and our pattern of specs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from parallel_core.errors import ConfigError, require_choice
from parallel_core.models.config import DecoderConfig, LayerSpec
from parallel_core.models.families._settings import Settings

_MAX_LAYERS = 10_000


def read_layer_types(
    settings: Settings,
    default: Callable[[int], Any],
    kinds: Sequence[Any] = ("full_attention", "sliding_attention"),
    *,
    key: str = "layer_types",
) -> list[Any]:
    """The list under `key`, which has one of `kinds` for each layer. Where it is absent, `default(index)` does."""
    layers, listed = settings.need("num_hidden_layers"), settings.get(key)
    if not 0 < layers <= _MAX_LAYERS:
        raise ConfigError(f"The config has num_hidden_layers={layers}. It must be from 1 to {_MAX_LAYERS:,}.")
    if listed is None or listed == []:
        try:
            return [default(index) for index in range(layers)]
        except ZeroDivisionError as error:
            raise ConfigError(
                f"The config has no {key}, and an interval of 0 layers in their place."
            ) from error
    if not isinstance(listed, list) or len(listed) < layers:
        raise ConfigError(f"The config has {key}={listed!r}. It needs an entry for each of {layers} layers.")
    for kind in listed[:layers]:
        require_choice(f"An entry of {key}", kind, tuple(kinds))
    return listed[:layers]


def layer_pattern(specs: Iterable[LayerSpec]) -> tuple[LayerSpec, ...]:
    """From a spec for each layer, the shortest `DecoderConfig.layer_specs` that repeats to give them."""
    every = tuple(specs)
    return next(
        (every[:period] for period in range(1, len(every)) if every[period:] == every[:-period]), every
    )


def layer_options(config: DecoderConfig, name: str, default: Any = None) -> list[Any]:
    """For each layer, the mixer option `name`, or `default` if its spec has none."""
    return [config.layer(index).mixer_options.get(name, default) for index in range(config.layers)]
