"""Applies a family's table of tensors: which part of which stored tensor each logical tensor is."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from parallel_core._geometry.regions import Shape
from parallel_core.errors import ConfigError
from parallel_core.models.config import Config
from parallel_core.models.families._family import Family, Stored


class Place(NamedTuple):
    """A logical tensor's place in the stored tensor `key`. `stack` is its index there, or is empty."""

    key: str
    stack: tuple[int, ...]
    part: int
    transposed: bool
    first_row: int = 0

    def select(self, stored: Any, index: tuple[slice, ...]) -> Tensor:
        """A box of the logical tensor, as a view of a whole stored tensor or read from a safetensors slice."""
        rows = [slice(span.start + self.first_row, span.stop + self.first_row) for span in index[:1]]
        if self.transposed and len(index) == 2:
            return stored[(*self.stack, index[1], *rows)].t()
        return stored[(*self.stack, *rows, *index[1:])]


class TensorTable:
    """A family's table for one config."""

    def __init__(self, family: Family, config: Config) -> None:
        self.family = family
        extra = family.tensors_from_config(config) if family.tensors_from_config else {}
        self._entries = {**family.tensors, **extra}

    def locate(self, name: str) -> Place | None:
        """The most exact entry wins: a tensor's before its module's, and a number before `{}`."""
        module, dot, leaf = name.rpartition(".")
        for path, suffix in ((name, ""), (module, dot + leaf)):
            words = path.split(".")
            for pattern in itertools.product(
                *[(word, "{}") if word.isdigit() else (word,) for word in words]
            ):
                if entry := self._entries.get(".".join(pattern)):
                    stored = Stored(entry) if isinstance(entry, str) else entry
                    indices = [int(word) for word, slot in zip(words, pattern, strict=True) if slot == "{}"]
                    stack = (indices.pop(),) if stored.stacked else ()
                    return Place(stored.key.format(*indices) + suffix, stack, stored.part, stored.transposed)
        return None

    def key(self, name: str) -> str | None:
        return place.key if (place := self.locate(name)) else None

    def lay_out(self, shapes: Mapping[str, Shape]) -> tuple[dict[str, Place], dict[str, Shape]]:
        """From the shapes of a model's logical tensors: the place of each, and the shapes of the stored ones."""
        sharing: dict[str, dict[str, Place]] = defaultdict(dict)
        for name in shapes:
            if (found := self.locate(name)) is None:
                raise ConfigError(f"The {self.family.model_type} family has no key for the tensor {name}.")
            sharing[found.key][name] = found
        places, stored_shapes = {}, {}
        for key, members in sharing.items():
            heights: dict[tuple[int, ...], int] = defaultdict(int)
            for name, place in sorted(members.items(), key=lambda member: member[1].part):
                places[name] = place._replace(first_row=heights[place.stack])
                heights[place.stack] += sum(shapes[name][:1])
            forms = {(heights[p.stack], shapes[n][1:], p.transposed) for n, p in members.items()}
            gaps = sorted(heights) not in ([()], [(index,) for index in range(len(heights))])
            if len(forms) > 1 or gaps or len(set(members.values())) < len(members):
                raise ConfigError(
                    f"{', '.join(list(members)[:4])} can't be stored together as {key}. Tensors that share a key "
                    "need the same width and a different part= each, and stacked ones the same shape."
                )
            shape = (heights[place.stack], *shapes[name][1:]) if shapes[name] else ()
            shape = shape[::-1] if place.transposed and len(shape) == 2 else shape
            stored_shapes[key] = (len(heights), *shape) if place.stack else shape
        return places, stored_shapes

    def rename(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """A folder's tensors under the keys that the table uses."""
        renamed = self._respelled(tensors)
        for alias, key in self.family.aliases.items():
            if alias in renamed:
                renamed[key] = renamed.pop(alias)
        return renamed

    def copies(self, tensors: Mapping[str, Any], key: str) -> list[Any]:
        """Those of a folder's tensors that are stored as `key` or as an alias of it."""
        found = self._respelled(tensors).items()
        return [tensor for name, tensor in found if self.family.aliases.get(name, name) == key]

    def _respelled(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        family, head, renamed = self.family, self.key("head.weight"), {}
        bare = not any(key.startswith(family.prefix) for key in tensors)
        for key, tensor in tensors.items():
            key = family.prefix + key if bare and key != head else key
            for pattern, replacement in family.renames.items():
                key = re.sub(pattern, replacement, key)
            renamed[key] = tensor
        return renamed
