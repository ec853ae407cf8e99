"""Rotary positions in the spellings of `config.json`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from parallel_core.errors import ConfigError
from parallel_core.models.families._settings import Settings
from parallel_core.transformer import Rotary

_SCALINGS = {"default": "none", **{name: name for name in ("linear", "llama3", "yarn", "longrope")}}
_LENGTH, _FRACTION = "original_max_position_embeddings", "partial_rotary_factor"


def read_rotary(
    settings: Settings,
    layer_type: str | None = None,
    *,
    partial: bool = False,
    interleaved: bool = False,
    synonyms: Mapping[str, str] | None = None,
) -> Rotary:
    """A config's RoPE. Older files have `rope_theta` and `rope_scaling`; newer ones put both in `rope_parameters`.

    Args:
        settings: The config.
        layer_type: The entry to read, such as `"full_attention"`, where each type of layer has its own.
        partial: Obey `partial_rotary_factor`. Otherwise any value but 1 is refused.
        interleaved: As for `transformer.Rotary`.
        synonyms: Values of `rope_type` that mean another in this family.
    """
    newer = settings.get("rope_parameters", {})
    rope = Settings(settings.get("rope_scaling") or newer, "The config's RoPE scaling")
    if nested := [key for key, value in rope.values.items() if isinstance(value, Mapping)]:
        if layer_type is None:
            raise ConfigError(
                f"The config gives {nested[0]} layers their own RoPE, which this family does not take."
            )
        rope = Settings(rope.need(layer_type), f"The config's RoPE of {layer_type} layers")
        rope.fixed(truncate=True)  # transformers overlooks it here.
    if not partial:
        settings.fixed(partial_rotary_factor=1.0)
        rope.fixed(partial_rotary_factor=1.0)
    kinds = _SCALINGS | {name: _SCALINGS[meant] for name, meant in (synonyms or {}).items()}
    scaling = rope.pick("rope_type", rope.get("type", "default"), kinds)
    options: dict[str, Any] = {"fraction": rope.get(_FRACTION, settings.get(_FRACTION, 1.0))}
    if scaling in ("llama3", "yarn", "longrope"):
        longest = settings.get("max_position_embeddings", 2048)
        length = rope.get(_LENGTH, longest)
        options["original_length"] = length = length if nested else settings.get(_LENGTH, length)
    if scaling == "longrope":
        options |= {"short_factors": rope.need("short_factor"), "long_factors": rope.need("long_factor")}
        options |= {
            "factor": rope.get("factor", longest / max(length, 1)),
            "magnitude": rope.get("attention_factor"),
        }
    elif scaling != "none":
        options["factor"] = rope.need("factor")
    if scaling == "llama3":
        options |= {"slow_turns": rope.need("low_freq_factor"), "fast_turns": rope.need("high_freq_factor")}
    if scaling == "yarn":
        magnitude, top, bottom = rope.get("attention_factor"), rope.get("mscale"), rope.get("mscale_all_dim")
        if magnitude is None and top and bottom:
            stretch = 0.1 * math.log(max(options["factor"], 1))
            magnitude = (1 + top * stretch) / (1 + bottom * stretch)
        options |= {"slow_turns": rope.get("beta_slow", 1.0), "fast_turns": rope.get("beta_fast", 32.0)}
        options |= {"magnitude": magnitude, "truncate": rope.get("truncate", True)}
    if any(part.values.get("rope_theta", 1) is None for part in (settings, rope)):
        raise ConfigError(
            "The config has rope_theta=null. Give it the model's value, or remove it for 10,000."
        )
    theta = rope.get("rope_theta", settings.get("rope_theta", 10_000.0))
    rotary = Rotary(theta, scaling=scaling, interleaved=interleaved, **options)
    if (stated := Settings(newer, "The config's rope_parameters").get("rope_theta", theta)) != theta:
        raise ConfigError(
            f"The config has rope_theta={stated} in rope_parameters, but with rope_scaling beside it transformers "
            f"would use {theta}. Move the keys of rope_scaling into rope_parameters."
        )
    return rotary


def rope_parameters(rotary: Rotary | None) -> dict[str, Any]:
    """The value of `rope_parameters`, or its entry for one type of layer."""
    rotary = rotary or Rotary()
    values: dict[str, Any] = {"rope_type": "default", "rope_theta": float(rotary.theta)}
    if rotary.fraction != 1:
        values[_FRACTION] = rotary.fraction
    if rotary.scaling != "none":
        values |= {"rope_type": rotary.scaling, "factor": float(rotary.factor)}
    if rotary.scaling in ("llama3", "yarn", "longrope"):
        values[_LENGTH] = rotary.original_length
    if rotary.scaling == "llama3":
        values |= {"low_freq_factor": float(rotary.slow_turns), "high_freq_factor": float(rotary._fast_turns)}
    if rotary.scaling == "yarn":
        values |= {"beta_slow": float(rotary.slow_turns), "beta_fast": float(rotary._fast_turns)}
        values |= {} if rotary.truncate else {"truncate": False}
    if rotary.scaling == "longrope":
        values |= {"short_factor": rotary.short_factors, "long_factor": rotary.long_factors}
    if rotary.scaling in ("yarn", "longrope") and rotary.magnitude is not None:
        values["attention_factor"] = rotary.magnitude
    return values


def write_rotary(rotary: Rotary | None, *, partial: bool = False) -> dict[str, Any]:
    """Keys of `config.json` in the older spelling, which transformers 5 and inference engines both read.

    With `partial`, a `partial_rotary_factor` of 1 is written too, for a family whose default is another.
    """
    scaling = rope_parameters(rotary)
    theta, fraction = scaling.pop("rope_theta"), scaling.pop(_FRACTION, 1.0)
    values = {"rope_theta": theta, "rope_scaling": None if scaling["rope_type"] == "default" else scaling}
    return values | ({_FRACTION: fraction} if partial or fraction != 1 else {})
