"""What each rank holds of the two models of a hand-off, and whether those make one model in two layouts."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from parallel_core._autograd.adapters import FACTORS
from parallel_core._geometry.regions import Region, tiling_fault
from parallel_core._weights.boxes import Box
from parallel_core._weights.fingerprints import may_drift
from parallel_core._weights.gathering import require_values
from parallel_core._weights.hooks import config_changes, has_config, refuse_extra_tensors
from parallel_core._weights.logical import held_tensors, logical_modules, spread_groups
from parallel_core._weights.state import summarize
from parallel_core.comm.mesh import Mesh
from parallel_core.comm.pending import dtype_named
from parallel_core.errors import ConfigError, LayoutError

# Merging on the way would round the small updates of a step off a 16-bit base.
_ADAPTER_ADVICE = (
    "Call lora.apply on both with the same arguments; trainable_only=True then sends just the adapters. For a "
    "target with no adapter, call lora.merge on the source first."
)


class Inventory:
    """This rank's part of one model. Making one waits for weights that an optimizer is still gathering.

    Attributes:
        boxes: By logical name and region, each box that is not empty, with the local tensor in which it lies.
        tensors: The parameters and persistent buffers.
        configured: The modules that record a config, by logical name.
        partners: The global ranks that hold the rest of the model, as far as this rank knows.
        mesh_ranks: Those of the model's mesh, if it has one from `init_mesh`.
        record: All that `match` needs, as plain values. It is equal on ranks that hold the same.
    """

    def __init__(self, role: str, module: nn.Module | None) -> None:
        if not isinstance(module, nn.Module | None):
            raise ConfigError(
                f"{role} is a {type(module).__name__}. Pass a module, or None on a rank that has no part of it."
            )
        module = nn.Module() if module is None else module
        held = [entry for entry in held_tensors(module) if entry.persistent]
        require_values(held)
        self.tensors = [entry.tensor for entry in held]
        self.boxes: dict[tuple[str, Region], tuple[Box, Tensor]] = {}
        forms, aliases = defaultdict(list), dict[str, str]()
        for entry in held:
            local = entry.local
            trains = entry.tensor.requires_grad if isinstance(entry.tensor, nn.Parameter) else None
            for box in entry.sharding.boxes:
                forms[box.shape, str(local.dtype), trains, box.start, box.size].append(box.name)
                if all(box.size):
                    self.boxes[box.name, box._region] = box, local
            aliases |= entry.aliases

        parts = list(logical_modules(module))
        self.configured: dict[str, Any] = {name: part for name, part in parts if has_config(part)}
        configs = defaultdict(list)
        for name, part in self.configured.items():
            configs[_as_json(part.checkpoint_config())].append(name)
        for name, part in parts:
            refuse_extra_tensors(
                f"{role}.{name}".rstrip("."), part, by="copy_weights", advice="Make them buffers."
            )
        # A pipeline's stage runs a model that is not its child.
        meshes = (getattr(vars(part).get("model", part), "__dict__", {}).get("mesh") for _, part in parts)
        world = next((mesh.world for mesh in meshes if isinstance(mesh, Mesh)), None)
        self.mesh_ranks = set(world.ranks if world and world.process_group else ())
        groups = {*spread_groups(module), *(group for entry in held for group in entry.sharding.split_over)}
        self.partners = self.mesh_ranks.union(*(group.ranks for group in groups))
        drifts = any(may_drift(part) for _, part in parts)
        self.record = {"forms": list(forms.items()), "aliases": aliases, "configs": configs, "drifts": drifts}

    def config_changes(self, configs: dict[str, list[str]]) -> Iterator[str]:
        """How this target differs from the source's `configs`, by the rules of a checkpoint's load or stricter."""
        for text, names in configs.items():
            theirs = json.loads(text)
            for name, part in ((name, self.configured[name]) for name in names if name in self.configured):
                if hasattr(type(part), "_handoff_changes"):
                    changes = part._handoff_changes(theirs)
                else:
                    changes = config_changes(part, theirs, lambda ours: json.loads(_as_json(ours)))
                for field, (old, new) in changes.items():
                    yield f"{name}.{field} is {old!r} in the source and {new!r} in the target".lstrip(".")


def _as_json(config: Any) -> str:
    return json.dumps(config, default=str)


def refuse_differences(problems: list[str], advice: str = "Build both from one config.") -> None:
    if problems:
        raise ConfigError(f"The two models differ, so nothing was copied: {summarize(problems)}. {advice}")


class _Model:
    """One model, put together from the distinct records of the ranks.

    Attributes:
        forms: Each tensor's shape and type.
        places: For each tensor, indices into `_places`. Tensors with equal lists are divided alike.
        kept: What `trainable_only` copies: the buffers, and the parameters that train.
    """

    def __init__(self, role: str, records: Iterable[tuple[dict[str, Any], list[int]]]) -> None:
        self.forms: dict[str, tuple[tuple[int, ...], str]] = {}
        self.places: dict[str, list[int]] = defaultdict(list)
        self.aliases: dict[str, str] = {}
        self.configs: dict[str, set[str]] = defaultdict(set)
        self.kept: set[str] = set()
        self.trains = self.drifts = False
        self._places: list[tuple[Region, list[int]]] = []
        for record, ranks in records:
            self.aliases |= record["aliases"]
            self.drifts |= record["drifts"]
            for text, names in record["configs"].items():
                self.configs[text].update(names)
            for (shape, dtype, trains, start, size), names in record["forms"]:
                form, place = (tuple(shape), dtype), len(self._places)
                self._places.append((Region(tuple(start), tuple(size)), ranks))
                self.kept.update(() if trains is False else names)
                self.trains |= bool(trains)
                for name in names:
                    if self.forms.setdefault(name, form) != form:
                        raise LayoutError(
                            f"{name} of the {role} is {self.forms[name]} on one rank and {form} on another. Pass "
                            "one model, and declare how it is split in shardings()."
                        )
                    self.places[name].append(place)

    def holders(self, places: Iterable[int]) -> dict[Region, list[int]]:
        found: dict[Region, list[int]] = defaultdict(list)
        for region, ranks in map(self._places.__getitem__, places):
            if region.numel:
                found[region] += ranks
        return {region: sorted(ranks) for region, ranks in found.items()}


def match(reports: Iterable[tuple[str, str]], *, trainable_only: bool) -> dict[str, Any]:
    """From each rank's two records as JSON, the plan that all ranks get. Layers that are divided alike share a row."""
    distinct: tuple[dict[str, list[int]], ...] = defaultdict(list), defaultdict(list)
    for rank, texts in enumerate(reports):
        for records, text in zip(distinct, texts, strict=True):
            records[text].append(rank)
    source, target = (
        _Model(role, ((json.loads(text), ranks) for text, ranks in records.items()))
        for role, records in zip(("source", "target"), distinct, strict=True)
    )
    origins = _origins(source, target)
    if trainable_only and not source.trains:
        raise ConfigError(
            "trainable_only=True would copy no parameter: all the source's are frozen, as they are after lora.merge. "
            "Leave it out."
        )
    alike = defaultdict(list)
    for name, origin in origins.items():
        if origin in source.kept or not trainable_only:
            types = source.forms[origin][1], target.forms[name][1]
            alike[tuple(source.places[origin]), tuple(target.places[name]), types].append((origin, name))

    sets: dict[tuple[int, ...], int] = {}

    def rows(holders: dict[Region, list[int]], most: int | None = None) -> list[Any]:
        return [
            [*region, sets.setdefault(tuple(ranks[:most]), len(sets))] for region, ranks in holders.items()
        ]

    patterns = []
    for (sources, targets, types), names in alike.items():
        held, needed, first = source.holders(sources), target.holders(targets), names[0][0]
        if fault := tiling_fault(source.forms[first][0], list(held)):
            raise LayoutError(
                f"The ranks do not hold each element of the source's {first} exactly once: {fault}. Pass the "
                "source on every rank that has a part of it, and check its Sharding."
            )
        if needed:
            # Copies that may differ all count as the first, as in a checkpoint.
            patterns.append([names, types, rows(held, 1 if source.drifts else None), rows(needed)])
    configs = {text: sorted(names) for text, names in source.configs.items()}
    return {"patterns": patterns, "sets": list(sets), "configs": configs}


def _origins(source: _Model, target: _Model) -> dict[str, str]:
    """The source's name for each tensor of the target. A tied source can fill a target that is not."""
    origins = {name: name if name in source.forms else source.aliases.get(name, "") for name in target.forms}
    used = set(origins.values())
    problems = [f"{name} is not in the source" for name, origin in origins.items() if not origin]
    problems += [
        f"{name} is tied in the target only" if name in target.aliases else f"{name} is not in the target"
        for name in source.forms
        if name not in used
    ]
    for name, origin in origins.items():
        (shape, dtype), (needed, into) = source.forms.get(origin, target.forms[name]), target.forms[name]
        if shape != needed:
            problems.append(f"{name} has shape {list(shape)} in the source and {list(needed)} in the target")
        elif dtype != into and not all(_converts(dtype_named(each)) for each in (dtype, into)):
            problems.append(f"{name} is {dtype} in the source and {into} in the target")
    if any(name.endswith(FACTORS) for name in {*source.forms} ^ {*target.forms}):
        refuse_differences(problems, _ADAPTER_ADVICE)
    refuse_differences(problems)
    return origins


def _converts(dtype: torch.dtype) -> bool:
    """Integers and 8-bit floats mean something only with their scales."""
    return dtype.is_floating_point and dtype.itemsize > 1
