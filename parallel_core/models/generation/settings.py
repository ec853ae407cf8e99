"""How tokens are chosen: a folder's `generation_config.json` under a call's own settings, by `transformers`' names."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from parallel_core.errors import ConfigError, InputError

SAMPLING = ("temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff")
# What would change the tokens in `transformers` and is not built, with the value at which it does nothing.
UNSUPPORTED: dict[str, Any] = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "constraints": None,
    "force_words_ids": None,
    "guidance_scale": 1,
    "sequence_bias": None,
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "remove_invalid_values": False,
    "force_bos_token_to_be_generated": False,
    "watermarking_config": None,
    "assistant_ensemble_weight": None,
    "token_healing": False,
    "stop_strings": None,
    "max_time": None,
    "top_h": None,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
}
_COUNT = Integral, lambda n: n >= 0, "an integer of at least 0"
_POSITIVE = Real, lambda x: 0 < x < math.inf, "a finite number above 0"
_NUMBERS: dict[str, tuple[type, Callable[[Any], bool], str]] = {
    "temperature": _POSITIVE,
    "top_k": (Integral, lambda k: k > 0, "an integer above 0"),
    "top_p": (Real, lambda p: 0 < p <= 1, "above 0 and at most 1"),
    "min_p": (Real, lambda p: 0 <= p <= 1, "from 0 to 1"),
    "repetition_penalty": _POSITIVE,
    "no_repeat_ngram_size": _COUNT,
    "min_length": _COUNT,
    "min_new_tokens": _COUNT,
}


@dataclass(frozen=True)
class Settings:
    """Each is off at its default."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    min_length: int = 0
    min_new_tokens: int | None = None
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    forced_bos_token_id: tuple[int, ...] = ()
    forced_eos_token_id: tuple[int, ...] = ()


def read_settings(stored: Mapping[str, Any], given: Mapping[str, Any], do_sample: bool) -> Settings:
    """`given` overrides `stored`, and `None` turns a setting off."""
    off = {field.name: field.default for field in fields(Settings)} | UNSUPPORTED
    if unknown := given.keys() - off.keys():
        raise ConfigError(
            f"generate has no option {min(unknown)}. Its settings are "
            f"{', '.join(field.name for field in fields(Settings))}."
        )
    idle = ("penalty_alpha",) if do_sample else SAMPLING
    values = {name: value for name, value in stored.items() if name in off and name not in idle}
    if values.get("top_k") == 0:
        del values["top_k"]
    chosen = {}
    for name, value in {**values, **given}.items():
        if value is None or (isinstance(value, Real) and value == off[name]):
            continue
        what = f"{name}={value!r}" + ("" if name in given else " in the model's generation config")
        if name in UNSUPPORTED:
            raise ConfigError(f"{what} is not supported. Pass {name}=None to generate without it.")
        if name in idle:
            raise ConfigError(f"{what} has no effect on greedy decoding. Pass do_sample=True.")
        chosen[name] = _parsed(name, value, what)
    return Settings(**chosen)


def _parsed(name: str, value: Any, what: str) -> Any:
    if name in _NUMBERS:
        kind, fits, needed = _NUMBERS[name]
        number: Any = value.item() if getattr(value, "ndim", None) == 0 else value
        if not isinstance(number, kind) or not fits(number):
            raise ConfigError(f"{what} must be {needed}. Pass {name}=None to turn it off.")
        return number
    if name != "bad_words_ids":
        return token_ids(name, value)
    if not isinstance(value, list | tuple) or not all(isinstance(x, list | tuple) and x for x in value):
        raise ConfigError(f"{what} must be a list of words, each a list of one or more ids.")
    return tuple(token_ids(name, word) for word in value)


def token_ids(name: str, given: Any) -> tuple[int, ...]:
    values = given.tolist() if hasattr(given, "tolist") else given
    values = list(values) if isinstance(values, list | tuple | set | range) else [values]
    if not all(isinstance(value, Integral) for value in values):
        raise InputError(f"{name} must be a token's id or a list of ids, but is {given!r}.")
    return tuple(map(int, values))
