"""Applies a family's table of tensors: which part of which stored tensor each logical tensor is."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from parallel_core._geometry.regions import Shape
from parallel_core.errors import ConfigError
from parallel_core.models.config import Config
from parallel_core.models.families._family import Family, Stored

# The spellings of a multimodal folder's keys, and the modules in it that only images go through.
_TEXT_MODEL = {
    r"^(model\.)?language_model\.lm_head\.": "lm_head.",
    r"^(model\.)?language_model\.(model\.)?": "model.",
}
_VISION = re.compile(r"(model\.)?(visual|vision_tower|vision_model|multi_modal_projector)\.")


class Place(NamedTuple):
    """A logical tensor's place in the stored tensor `key`. `stack` is its index there, or is empty.

    The stored rows are `groups` groups of `group_rows`, and this tensor has the `rows` of each.
    """

    key: str
    stack: tuple[int, ...]
    part: int
    transposed: bool
    groups: int
    rows: range = range(0)
    group_rows: int = 0

    def read(self, stored: Any, index: tuple[slice, ...]) -> Tensor:
        """A box of the logical tensor, from a whole stored tensor or a lazy one."""
        if self.groups == 1:
            rows = [slice(span.start + self.rows.start, span.stop + self.rows.start) for span in index[:1]]
            return self._box(stored, (*rows, *index[1:]))
        start, stop, share = index[0].start, index[0].stop, len(self.rows)
        groups = range(start // share, -(-stop // share))
        skipped = groups.start * share
        return self._shares(stored, groups, index[1:]).flatten(0, 1)[start - skipped : stop - skipped]

    @contextmanager
    def writing(self, whole: Tensor, shape: Shape) -> Iterator[Tensor]:
        """A tensor of the logical `shape` to fill, whose values end in their place in the stored `whole`."""
        index = tuple(slice(0, size) for size in shape)
        if self.groups == 1:
            yield self.read(whole, index)
        else:
            yield (values := whole.new_empty(shape))
            self._shares(whole, range(self.groups), index[1:]).copy_(values.unflatten(0, (self.groups, -1)))

    def _shares(self, stored: Any, groups: range, columns: tuple[slice, ...]) -> Tensor:
        """This tensor's rows in some of the groups, as `[groups, rows, ...]`."""
        span = slice(groups.start * self.group_rows, groups.stop * self.group_rows)
        grouped = self._box(stored, (span, *columns)).unflatten(0, (len(groups), self.group_rows))
        return grouped[:, self.rows.start : self.rows.stop]

    def _box(self, stored: Any, index: tuple[slice, ...]) -> Tensor:
        if self.transposed and len(index) == 2:
            return stored[(*self.stack, index[1], index[0])].t()
        return stored[(*self.stack, *index)]


class TensorTable:
    """A family's table for one config. `present` holds the keys of the files that are being loaded."""

    def __init__(self, family: Family, config: Config, present: Collection[str] = ()) -> None:
        self.family, self._config, self._present = family, config, present
        extra = family.tensors_from_config(config) if family.tensors_from_config else {}
        self._entries = {"value_head": "score", **family.tensors, **extra}

    def locate(self, name: str) -> Place | None:
        usual = self._look_up(self._entries, name)
        if self._present and not (usual and usual.key in self._present):
            other = self._look_up(self.family.alternatives, name)
            if other and other.key in self._present:
                return other
        return usual

    def _look_up(self, entries: Mapping[str, str | Stored], name: str) -> Place | None:
        """The most exact entry wins: a tensor's before its module's, and a number before `{}`."""
        module, dot, leaf = name.rpartition(".")
        for path, suffix in ((name, ""), (module, dot + leaf)):
            words = path.split(".")
            for pattern in itertools.product(
                *[(word, "{}") if word.isdigit() else (word,) for word in words]
            ):
                if entry := entries.get(".".join(pattern)):
                    stored = Stored(entry) if isinstance(entry, str) else entry
                    indices = [int(word) for word, slot in zip(words, pattern, strict=True) if slot == "{}"]
                    stack = (indices.pop(),) if stored.stacked else ()
                    groups = stored.groups(self._config) if callable(stored.groups) else stored.groups
                    key = stored.key.format(*indices) + suffix
                    return Place(key, stack, stored.part, stored.transposed, groups)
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
                rows, first = sum(shapes[name][:1]), heights[place.stack]
                if place.groups < 1 or rows % place.groups:
                    raise ConfigError(f"The {rows} rows of {name} can't form {place.groups} groups in {key}.")
                heights[place.stack] += rows // place.groups
                places[name] = place._replace(rows=range(first, heights[place.stack]))
            places |= {n: places[n]._replace(group_rows=heights[p.stack]) for n, p in members.items()}
            forms = {(heights[p.stack], shapes[n][1:], p.transposed, p.groups) for n, p in members.items()}
            gaps = sorted(heights) not in ([()], [(index,) for index in range(len(heights))])
            if len(forms) > 1 or gaps or len(set(members.values())) < len(members):
                raise ConfigError(
                    f"{', '.join(list(members)[:4])} can't be stored together as {key}. Tensors that share a key "
                    "need the same width and groups= and a different part= each, and stacked ones the same shape."
                )
            shape = (heights[place.stack] * place.groups, *shapes[name][1:]) if shapes[name] else ()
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

    def ignored(self, keys: Collection[str]) -> set[str]:
        """Those of a folder's keys that may be left unread."""
        found = [hit for key in keys for p in self.family.ignored_tensors if (hit := re.search(p, key))]
        modules = tuple({module for hit in found if (module := hit.groupdict().get("module"))})
        return {hit.string for hit in found} | {key for key in keys if key.startswith(modules)}

    def _respelled(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        family, head, renamed = self.family, self.key("head.weight"), {}
        if family.multimodal:
            tensors = {_spell(key, _TEXT_MODEL): t for key, t in tensors.items() if not _VISION.match(key)}
        bare = not any(key.startswith(family.prefix) for key in tensors)
        for key, tensor in tensors.items():
            key = family.prefix + key if bare and key != head else key
            renamed[_spell(key, family.renames)] = tensor
        return renamed


def _spell(key: str, renames: Mapping[str, str]) -> str:
    for pattern, replacement in renames.items():
        key = re.sub(pattern, replacement, key)
    return key
