"""What describes one Hugging Face architecture: how its config maps to ours, and where it keeps each tensor."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

from parallel_core.models.config import DecoderConfig
from parallel_core.models.huggingface.settings import Settings


class Stored(NamedTuple):
    """Where a logical tensor lies in the files: as part `part` of `parts` equal blocks of rows of `key`."""

    key: str
    transposed: bool = False
    part: int = 0
    parts: int = 1


@dataclass(frozen=True)
class Family:
    """One architecture.

    Attributes:
        read: Makes our config from theirs.
        modules: Their module for each of ours, with `#` for the layer's index.
        prefix: What their keys begin with, except in files of a model that has no output layer.
        derived: Matches keys of tensors that hold no weights, such as causal masks.
        config: The class of our config.
        body: Keys that begin so must all be used; others are heads, which may be left. By default, `prefix`.
        spellings: Patterns of older keys, and what replaces them.
        twins: Keys that repeat another, and stand in for it where they are present.
        found: The config's fields that follow from which keys the files have.
    """

    read: Callable[[Settings], dict[str, Any]]
    modules: Mapping[str, Stored]
    prefix: str
    derived: str
    _: KW_ONLY
    config: type = DecoderConfig
    body: tuple[str, ...] = ()
    spellings: Mapping[str, str] = field(default_factory=dict)
    twins: Mapping[str, str] = field(default_factory=dict)
    found: Callable[[Any, Collection[str]], dict[str, Any]] = field(default=lambda config, keys: {})

    def respell(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """The tensors under today's keys."""
        head = self.locate("head.weight").key
        bare = not any(key.startswith(self.prefix) for key in tensors)
        renamed = {}
        for key, tensor in tensors.items():
            key = self.prefix + key if bare and key != head else key
            for pattern, replacement in self.spellings.items():
                key = re.sub(pattern, replacement, key)
            renamed[key] = tensor
        for twin, key in self.twins.items():
            if twin in renamed:
                renamed[key] = renamed.pop(twin)
        return renamed

    def has(self, name: str) -> bool:
        return re.sub(r"\d+", "#", name.rpartition(".")[0]) in self.modules

    def locate(self, name: str) -> Stored:
        """Where the logical tensor `name` is stored."""
        module, _, leaf = name.rpartition(".")
        stored = self.modules[re.sub(r"\d+", "#", module)]
        key = stored.key
        for index in re.findall(r"\d+", module):
            key = key.replace("#", index, 1)
        return stored._replace(key=f"{key}.{leaf}", transposed=stored.transposed and leaf == "weight")


ACTIVATIONS = {
    **{"gelu": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh"},
    **{"silu": "silu", "swish": "silu", "relu": "relu"},
}
