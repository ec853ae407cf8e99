"""The tables that describe one Hugging Face architecture, for reading and for writing."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from parallel_core.errors import ConfigError, require_choice
from parallel_core.models.config import DecoderConfig
from parallel_core.models.families._settings import Settings

_ACTIVATIONS = {
    **{"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh"},
    **{"silu": "silu", "swish": "silu", "relu": "relu"},
}


@dataclass(frozen=True)
class ConfigKey:
    """A config field that is one key of `config.json`.

    Attributes:
        key: The key.
        default: As for `Settings.get`, or a function of the `Settings`. With none, it is as for `Settings.need`.
        choices: The field's value for each supported value of the key. The first that fits is written.
    """

    key: str
    default: Any = ...
    _: KW_ONLY
    choices: Mapping[Any, Any] | None = None

    @staticmethod
    def activation(key: str, default: Any) -> ConfigKey:
        """A key that names an activation function as `transformers` does."""
        return ConfigKey(key, default, choices=_ACTIVATIONS)

    def _read(self, settings: Settings) -> Any:
        default = self.default(settings) if callable(self.default) else self.default
        value = settings.need(self.key) if default is ... else settings.get(self.key, default)
        return value if self.choices is None else settings.pick(self.key, value, self.choices)

    def _write(self, value: Any) -> dict[str, Any]:
        spellings = (theirs for theirs, ours in (self.choices or {}).items() if ours == value)
        return {self.key: next(spellings, value)}


@dataclass(frozen=True)
class Converter:
    """A config field that has its own pair of functions.

    Attributes:
        read: Gives the field's value.
        write: Gives keys of `config.json`, from the whole config. It may raise `ConfigError` to refuse it.
    """

    read: Callable[[Settings], Any]
    write: Callable[[Any], Mapping[str, Any]]


@dataclass(frozen=True)
class Stored:
    """Where and how the files hold a logical tensor.

    Attributes:
        key: The name in the files, with `{}` for each index of the logical name.
        part: Tensors that share a key are blocks of its rows, of any sizes, in the order of their `part`.
        groups: The rows form this many groups, such as one for each head, and each group has an equal share of
            every part. A number, or a function of the config.
        transposed: The files hold a matrix as `[in, out]`, so that its parts are blocks of columns.
        stacked: The name's last index, such as an expert's, is not in the key: it indexes a new dimension 0.
    """

    key: str
    _: KW_ONLY
    part: int = 0
    groups: int | Callable[[Any], int] = 1
    transposed: bool = False
    stacked: bool = False


@dataclass(frozen=True)
class Family:
    """One Hugging Face architecture, as two tables that serve both loading and saving.

    A saved config is read back first, so whatever `fields` can't express is refused.

    Attributes:
        model_type: As in `config.json`.
        architecture: The name of the `transformers` class, or a function from the config to it.
        fields: For fields of our config: a `ConfigKey`, a `Converter`, or the one value that the family has.
            The others keep their defaults. If two entries write one key, the first wins.
        tensors: The key or `Stored` of each logical tensor or persistent buffer, with `{}` for an index, as in
            `"layers.{}.attention.q.weight"`. An entry for a module covers the tensors directly in it.
        alternatives: Entries like those of `tensors`, which are loaded in their place from files that have the
            key. They are never written.
        config: The class of our config.
        multimodal: The `model_type` of folders that hold this model as their `text_config`, beside a vision
            tower. Their text model is loaded.
        defaults: Values for absent keys of `config.json`, token ids too. They override the defaults in `fields`.
        synonyms: Other spellings of keys of `config.json`, and the key that each overrides.
        fixed: Keys of `config.json` for which only this value is supported.
        ignored_keys: Keys of `config.json` that change no result. Other unread keys cause a warning.
        prefix: What the tensors' keys begin with, except in files of a model that has no output layer.
        body: Stored keys that begin so must all be used; others are heads, which may be left. By default `prefix`.
        ignored_tensors: Patterns of stored keys that may be left unread, such as causal masks. With a group
            `(?P<module>...)`, so may every key that begins with what the group matched.
        renames: Patterns of older stored keys, and what replaces them.
        aliases: Stored keys that repeat another, and stand in for it where they are present.
        fields_from_keys: From the config and the stored keys, the fields that only those keys reveal.
        tensors_from_config: From the config, entries that add to or replace those of `tensors`.
    """

    model_type: str
    architecture: str | Callable[[Any], str]
    _: KW_ONLY
    fields: Mapping[str, Any]
    tensors: Mapping[str, str | Stored]
    alternatives: Mapping[str, str | Stored] = field(default_factory=dict)
    config: type = DecoderConfig
    multimodal: str | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)
    synonyms: Mapping[str, str] = field(default_factory=dict)
    fixed: Mapping[str, Any] = field(default_factory=dict)
    ignored_keys: tuple[str, ...] = ()
    prefix: str = ""
    body: tuple[str, ...] = ()
    ignored_tensors: tuple[str, ...] = ()
    renames: Mapping[str, str] = field(default_factory=dict)
    aliases: Mapping[str, str] = field(default_factory=dict)
    fields_from_keys: Callable[[Any, Collection[str]], Mapping[str, Any]] | None = None
    tensors_from_config: Callable[[Any], Mapping[str, str | Stored]] | None = None

    def __post_init__(self) -> None:
        known = tuple(entry.name for entry in dataclasses.fields(self.config) if entry.name != "family")
        for name in self.fields:
            require_choice(f"A field of {self.model_type}", name, known)
        for name, entry in (*self.tensors.items(), *self.alternatives.items()):
            stored = Stored(entry) if isinstance(entry, str) else entry
            if name.count("{}") != stored.key.count("{}") + stored.stacked:
                raise ConfigError(
                    f"{stored.key} needs a {{}} for each one in {name}, but for a stacked index."
                )

    def derive(self, model_type: str, architecture: str | Callable[[Any], str], **changes: Any) -> Family:
        """A family like this one. A mapping in `changes` updates this family's; any other value replaces it.

        `multimodal` is not inherited.
        """
        changes.setdefault("multimodal", None)
        for name, change in changes.items():
            if isinstance(change, Mapping):
                changes[name] = {**getattr(self, name), **change}
        return dataclasses.replace(self, model_type=model_type, architecture=architecture, **changes)
