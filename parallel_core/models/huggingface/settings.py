"""Reads a `config.json` key by key, so that what nobody read can be reported."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

from parallel_core.errors import ConfigError

# Bookkeeping, and settings of other heads or of generation: none changes what the model computes.
_INERT_NAMES = {
    *(
        "architectures",
        "model_type",
        "dtype",
        "torch_dtype",
        "use_cache",
        "return_dict",
        "id2label",
        "label2id",
    ),
    *("problem_type", "task_specific_params", "chunk_size_feed_forward", "gradient_checkpointing", "n_ctx"),
    *(
        "pretraining_tp",
        "reorder_and_upcast_attn",
        "is_llama_config",
        "is_decoder",
        "num_labels",
        "n_special",
    ),
    *("tokenizer_class", "finetuning_task", "torchscript", "use_bfloat16", "predict_special_tokens"),
}
_INERT_PREFIXES = ("_", "summary_", "output_", "transformers")


def is_inert(key: str) -> bool:
    return key in _INERT_NAMES or key.startswith(_INERT_PREFIXES) or key.endswith("_token_id")


class Settings:
    """One JSON object of a config."""

    def __init__(self, values: object, where: str = "The config") -> None:
        if not isinstance(values, Mapping):
            raise ConfigError(f"{where} must be a mapping, but is {values!r}.")
        self.values, self.where = values, where
        self._read: set[str] = set()

    def get(self, key: str, default: Any = None) -> Any:
        """The value, with `null` taken as absent."""
        self._read.add(key)
        value = self.values.get(key)
        if isinstance(value, str) and isinstance(default, int | float):
            raise ConfigError(f"{self.where} has the text {value!r} for {key}. Write it with no quotes.")
        return default if value is None else value

    def need(self, key: str) -> Any:
        if self.get(key) is None:
            raise ConfigError(f"{self.where} has no {key!r}, which the model needs.")
        return self.values[key]

    def pick(self, key: str, default: Any, meanings: Mapping[Any, Any]) -> Any:
        """What the key's value means to us, if it is one of those that we support."""
        value = self.get(key, default)
        if isinstance(value, list | dict) or value not in meanings:
            supported = ", ".join(map(repr, meanings))
            raise ConfigError(
                f"{self.where} has {key}={value!r}, which is not supported. Supported: {supported}."
            )
        return meanings[value]

    def fixed(self, **only: Any) -> None:
        """Refuse any other value for these keys. An empty list or mapping counts as `None`."""
        for key, value in only.items():
            if self.get(key) not in ([], {}):
                self.pick(key, value, {value: None})

    def unread(self) -> list[str]:
        return [key for key in self.values if key not in self._read]

    def warn_of_unread(self) -> None:
        unknown = [key for key in self.unread() if not is_inert(key)]
        if unknown:
            warnings.warn(
                f"{self.where} has keys that have no effect here: {', '.join(unknown)}.", stacklevel=4
            )
