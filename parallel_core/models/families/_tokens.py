"""What `generate` gets from a folder: the token ids and the settings of generation."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from parallel_core.errors import ConfigError
from parallel_core.models.families._registry import readers, text_config
from parallel_core.models.generation.settings import UNSUPPORTED, Settings

TOKENS = ("eos_token_id", "pad_token_id", "decoder_start_token_id")
# Folders from before `generation_config.json` hold these in `config.json`.
GENERATION_KEYS = {
    *(*TOKENS, "bos_token_id", *(field.name for field in fields(Settings)), *UNSUPPORTED),
    *("do_sample", "max_length", "max_new_tokens"),
    *("num_beam_groups", "early_stopping", "length_penalty", "diversity_penalty"),
}


def with_default_tokens(values: Mapping[str, Any]) -> dict[str, Any]:
    """The contents of a `config.json`, with its family's token ids where it names none."""
    if (family := readers().get(values.get("model_type", ""))) is None:
        return dict(values)
    usual = {key: value for key, value in family.defaults.items() if key.endswith("_token_id")}
    outermost = {key: value for key, value in values.items() if key in GENERATION_KEYS and value is not None}
    return {**usual, **text_config(values), **outermost}


def generation_settings(values: Mapping[str, Any], generation: Mapping[str, Any] | None) -> dict[str, Any]:
    """The contents of `generation_config.json`. As in `transformers`, `config.json` counts only if there is none."""
    if generation is not None:
        return dict(generation)
    named = with_default_tokens(values).items()
    return {key: value for key, value in named if key in GENERATION_KEYS and value is not None}


def source_files(values: Mapping[str, Any], generation: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """What a model keeps of the two files, for `generate` and `save_pretrained`."""
    return {"config.json": dict(values), "generation_config.json": generation_settings(values, generation)}


def special_tokens(values: Mapping[str, Any], generation: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The token ids that generation needs, from the contents of the two files."""
    settings = generation_settings(values, generation)
    if values.get("is_encoder_decoder"):
        key = "decoder_start_token_id"
        starts = (settings.get(key), settings.get("bos_token_id"), values.get(key))
        settings[key] = next((start for start in starts if start is not None), None)
    return check_tokens({name: settings[name] for name in TOKENS if settings.get(name) is not None})


def check_tokens(tokens: dict[str, Any]) -> dict[str, Any]:
    for name, value in tokens.items():
        several = name == "eos_token_id" and isinstance(value, list | tuple)
        if not all(type(token) is int for token in (value if several else [value])):
            raise ConfigError(f"{name} is {value!r}, but a token's id is a whole number, with no quotes.")
    return tokens
