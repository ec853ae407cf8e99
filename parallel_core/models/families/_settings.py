"""Reads a `config.json` key by key, so that what nobody read can be reported."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from parallel_core.errors import ConfigError

# Bookkeeping, and settings of other heads or of generation: none changes what the model computes.
_INERT_NAMES = {
    *("architectures", "model_type", "dtype", "torch_dtype", "use_cache", "return_dict", "id2label"),
    *("label2id", "problem_type", "task_specific_params", "chunk_size_feed_forward", "n_ctx", "n_special"),
    *("gradient_checkpointing", "pretraining_tp", "reorder_and_upcast_attn", "is_llama_config", "is_decoder"),
    *("num_labels", "tokenizer_class", "finetuning_task", "torchscript", "use_bfloat16"),
    "predict_special_tokens",
}
_INERT_PREFIXES = ("_", "summary_", "output_", "transformers")


def is_inert(key: str) -> bool:
    return key in _INERT_NAMES or key.startswith(_INERT_PREFIXES) or key.endswith("_token_id")


class Settings:
    """One JSON object of a `config.json`, as a `Converter` reads it. Bad values raise `ConfigError`.

    Attributes:
        values: The object itself. Reading from it does not mark a key as read.
    """

    def __init__(self, values: object, where: str = "The config") -> None:
        if not isinstance(values, Mapping):
            is_path = isinstance(values, str | os.PathLike) and where == "The config"
            advice = " Pass what json.load reads from the model's config.json." if is_path else ""
            raise ConfigError(f"{where} must be a mapping, but is {values!r}.{advice}")
        self.values, self._where = values, where
        self._defaults: Mapping[str, Any] = {}
        self._read: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        """The value. An absent key has the family's default, or else `default`.

        As in `transformers`, `null` turns a flag off, and stays `None` where `default` is. Otherwise it counts
        as absent.
        """
        self._read.add(key)
        usual = self._defaults.get(key, default)
        value = self.values.get(key, usual)
        if isinstance(value, str) and isinstance(usual, int | float):
            raise ConfigError(f"{self._where} has the text {value!r} for {key}. Write it with no quotes.")
        if value is None and default is not None:
            return False if isinstance(usual, bool) else usual
        return value

    def need(self, key: str) -> Any:
        """The value of a key that must be present, or have a default in the family."""
        if (value := self.get(key)) is None:
            raise ConfigError(f"{self._where} has no {key!r}, which the model needs.")
        return value

    def pick(self, key: str, default: Any, choices: Mapping[Any, Any]) -> Any:
        """What `choices` gives for the key's value. Any other value is refused."""
        value = self.get(key, default)
        if isinstance(value, list | dict) or value not in choices:
            supported = ", ".join(map(repr, choices))
            raise ConfigError(
                f"{self._where} has {key}={value!r}, which is not supported. Supported: {supported}."
            )
        return choices[value]

    def fixed(self, **only: Any) -> None:
        """Refuse any other value for these keys, or in a list under them. An empty mapping counts as `None`."""
        for key, value in only.items():
            found = self.get(key)
            if found != {} and not (isinstance(found, list) and all(item == value for item in found)):
                self.pick(key, value, {value: None})

    def _unread(self) -> list[str]:
        """The keys that no method has been asked for."""
        return [key for key in self.values if key not in self._read]
