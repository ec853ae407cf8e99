"""The state of a module: its logical tensors, its dropout streams, its extra state and its config.

A module records a config through two optional methods:

- `checkpoint_config() -> dict`: plain values that the weights depend on, and that are equal at every layout.
- `config_changes(stored) -> dict`: the stored and the present value of each field that a load must refuse. By
  default those are all the fields that both have and that differ.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from parallel_core._weights.ancestry import set_ancestry
from parallel_core._weights.boxes import Box
from parallel_core._weights.dropout import Dropout
from parallel_core._weights.dtensors import is_dtensor
from parallel_core._weights.fingerprints import may_drift
from parallel_core._weights.full_sharding import model_dtype
from parallel_core._weights.hooks import config_changes, has_config, has_extra_state
from parallel_core._weights.initialization import materialize
from parallel_core._weights.logical import ShardedTensorInfo, logical_modules, without_wrappers
from parallel_core.backends.native import HasBackend
from parallel_core.dist_checkpointing.contents import Contents, rows_of
from parallel_core.dist_checkpointing.document import LoadPlan
from parallel_core.dist_checkpointing.frozen import differing, fingerprints
from parallel_core.dist_checkpointing.values import Encoder
from parallel_core.errors import CheckpointError, ConfigError, require_bool


def _named(key: str, module: nn.Module) -> dict[nn.Module, str]:
    """Each submodule once, under its first name."""
    named: dict[nn.Module, str] = {}
    for name, part in logical_modules(module):
        named.setdefault(part, f"{key}/{name}")
    return named


def _parts(named: Mapping[nn.Module, str], wanted: Callable[[nn.Module], bool]) -> Iterator[tuple[str, Any]]:
    return ((name, part) for part, name in named.items() if wanted(part))


def own_forward(part: nn.Module) -> str | None:
    """The name of a module's `forward`, unless that is torch's or ours."""
    forward = type(part).forward
    ours = str(getattr(forward, "__module__", "")).partition(".")[0] in ("torch", "parallel_core")
    return None if ours else getattr(forward, "__qualname__", type(part).__name__)


def _is_stream(part: nn.Module) -> bool:
    return isinstance(part, Dropout)


def _is_scaled(part: nn.Module) -> bool:
    return isinstance(part, HasBackend) and part._backend.has_history


def _owners(held: list[ShardedTensorInfo]) -> list[nn.Module]:
    return [owner for entry in held if entry.persistent for owner, _ in entry.places]


def describe_module(
    contents: Contents, key: str, module: nn.Module, held: list[ShardedTensorInfo], *, trainable_only: bool
) -> None:
    contents.entries[key] = {"kind": "module"}
    contents.owners += _owners(held)
    contents.copies_differ |= any(map(may_drift, _owners(held)))
    named, left_out = _named(key, module), []
    for entry in held:
        if not entry.persistent:
            continue
        for alias, name in entry.aliases.items():
            if alias != name:
                contents.note(key, "aliases", [f"{key}/{alias}"], f"{key}/{name}")
        if trainable_only and isinstance(entry.tensor, nn.Parameter) and not entry.tensor.requires_grad:
            contents.note(key, "frozen", [f"{key}/{box.name}" for box in entry.declared.boxes], None)
            left_out += [(f"{key}/{box.name}", entry, box) for box in entry.sharding.boxes]
            continue
        local = entry.local
        names = contents.parameters if isinstance(entry.tensor, nn.Parameter) else contents.buffers
        if (dtype := model_dtype(entry)) != local.dtype:
            contents.note(key, "masters", [f"{key}/{box.name}" for box in entry.declared.boxes], str(dtype))
        # FSDP2 cuts tp ranks' copies of a key/value head in different places, if their shares of heads differ.
        uneven = is_dtensor(entry.tensor)
        for box in entry.sharding.boxes:
            contents.add(f"{key}/{box.name}", box.shape, box.start, box.view(local), may_overlap=uneven)
            names.add(f"{key}/{box.name}")
    contents.frozen |= fingerprints([part for part in left_out if not part[1].tensor.is_meta], reuse=True)
    for name, part in dict(_parts(named, has_config)).items():
        config = Encoder(contents, key).encode(part.checkpoint_config(), f"{name}/extra/config")
        contents.note(key, "configs", [name], config)
    # Of a wrapper and what it wraps, which share a name, the inner one counts.
    for name, part in {name: part for part, name in named.items()}.items():
        if forward := own_forward(part):
            contents.note(key, "forwards", [name], forward)
    for name, site in _parts(named, _is_stream):
        contents.note(key, "streams", [name], {"key": site.key, "calls": site._calls})
    for name, part in _parts(named, _is_scaled):
        contents.note(key, "magnitudes", [name], part._backend.magnitudes())
    for name, part in _parts(named, has_extra_state):
        contents.note(
            key, "extras", [name], Encoder(contents, key).encode(part.get_extra_state(), f"{name}/extra")
        )


@dataclass(frozen=True)
class LoadOptions:
    """The options of `load` that concern modules."""

    rename: Callable[[str], str]
    device: torch.device
    modules_only: bool
    convert_dtype: bool
    keep_hyperparameters: bool = False
    allow_changes: Collection[str] = ()

    def __post_init__(self) -> None:
        require_bool(modules_only=self.modules_only, convert_dtype=self.convert_dtype)
        require_bool(keep_hyperparameters=self.keep_hyperparameters)
        names = self.allow_changes
        if not isinstance(names, list | tuple | set | frozenset) or not all(type(n) is str for n in names):
            raise ConfigError(
                f"allow_changes must be a list of names, such as ['heads'], but is {names!r:.80}."
            )

    def renamed(self, names: Iterable[str]) -> dict[str, str]:
        """The stored name for each name of today."""
        found: dict[str, str] = {}
        for name in names:
            new = self.rename(name)
            if found.setdefault(new, name) != name:
                raise CheckpointError(f"rename gives {found[new]} and {name} the same name, {new}.")
        return found


def restore_module(
    plan: LoadPlan,
    key: str,
    stored_key: str,
    module: nn.Module,
    held: list[ShardedTensorInfo],
    options: LoadOptions,
) -> dict[str, str]:
    """Plan the load of a module. Returns the stored name of each of its logical tensors that has one."""
    rename, unwrapped = options.rename, without_wrappers(module, f"{key}/")
    options = replace(options, rename=lambda name: unwrapped(rename(name)))
    stored, prefix = plan.entries[stored_key], f"{stored_key}/"
    extras = tuple(f"{name}/extra" for name, _ in rows_of(stored, "extras"))
    tensors = [
        name for name in plan.source.tensors if name.startswith(prefix) and not name.startswith(extras)
    ]
    plan.offered += tensors
    frozen = dict(rows_of(stored, "frozen"))
    aliases, masters = dict(rows_of(stored, "aliases")), dict(rows_of(stored, "masters"))
    known = options.renamed([*tensors, *frozen, *aliases])
    named, found, left_out = _named(key, module), {}, []
    for entry in held:
        filled = entry.persistent
        for box in entry.declared.boxes if entry.persistent else ():
            names = [box.name, *(alias for alias, first in entry.aliases.items() if first == box.name)]
            name = next((known[f"{key}/{n}"] for n in names if f"{key}/{n}" in known), "")
            name = aliases.get(name, name)
            if name:
                found[f"{key}/{box.name}"] = name  # A frozen one too: it may have state from before.
            if name and name not in frozen:
                plan.used.add(name)
                # The fp32 shards of a fully sharded 16-bit model are no change of type, in either direction.
                same = str(model_dtype(entry)) == masters.get(name)
                plan.fits(
                    name, box.shape, None if options.convert_dtype or same else _expected(plan, name, entry)
                )
                continue
            filled = False
            if not name:
                plan.missing.append(f"{key}/{box.name}")
        if entry.tensor.is_meta and not filled and entry.tensor.numel():
            plan.problems.append(
                f"{key}/{entry.name} is on the meta device and is not stored, so it would have no values "
                "(call pc.initialize before loading)"
            )
        for box in entry.sharding.boxes:
            if (name := found.get(f"{key}/{box.name}", "")) and name not in frozen:
                plan.request(name, box._region, partial(_view, entry, box))
            elif frozen.get(name) is not None and not entry.tensor.is_meta:
                left_out.append((name, entry, box))
    if "frozen" not in options.allow_changes:
        parts = fingerprints(left_out, reuse=False)
        plan.problems += map(other_base, differing(frozen, parts))
        plan.frozen |= parts
    _check_configs(plan, stored, dict(_parts(named, has_config)).items(), options)
    # Weights that are partly loaded descend from nothing, and the weights alone begin a new run.
    plan.prepare += [partial(materialize, held, options.device), partial(set_ancestry, _owners(held), {})]
    if not options.modules_only:
        plan.finish.append(partial(set_ancestry, _owners(held), plan.source.ancestry))
    for _, part, node in _match(plan, stored, "extras", _parts(named, has_extra_state), options):
        plan.finish.append(partial(part.set_extra_state, plan.decode(node)))
    for name, part, node in _match(plan, stored, "magnitudes", _parts(named, _is_scaled), options):
        plan.finish.append(partial(part._backend.restore_magnitudes, _magnitudes(name, node)))
    if not options.modules_only:
        for name, site, node in _match(plan, stored, "streams", _parts(named, _is_stream), options):
            plan.finish.append(
                partial(site._reseed, _int64(name, node["key"]), calls=_int64(name, node["calls"]))
            )
    return found


def _expected(plan: LoadPlan, name: str, entry: ShardedTensorInfo) -> torch.dtype:
    stored = plan.source.tensors.get(name)
    return stored.dtype if stored and stored.dtype == model_dtype(entry) else entry.tensor.dtype


def other_base(name: str) -> str:
    return (
        f"{name} is not the frozen weight that the rest was trained with (load that base model first, or pass "
        "allow_changes=['frozen'])"
    )


def _check_configs(
    plan: LoadPlan, stored: Mapping[str, Any], parts: Iterable[tuple[str, Any]], options: LoadOptions
) -> None:
    reported = set(options.allow_changes)
    for name, part, node in _match(plan, stored, "configs", parts, options):
        for path, (old, new) in config_changes(part, plan.decode(node)).items():
            if reported.isdisjoint(steps := path.split(".")):
                reported.add(steps[-1])
                plan.problems.append(
                    f"{name.rstrip('/')} was saved with {path}={old!r}, not {new!r} (if that is meant, pass "
                    f"allow_changes=[{steps[-1]!r}])"
                )


def _magnitudes(name: str, values: Any) -> list[float]:
    if len(values) != 3 or not all(type(value) is float and 0 <= value < 3.5e38 for value in values):
        raise ValueError(f"the magnitudes of {name} are not three numbers that fp32 holds")
    return values


def _int64(name: str, value: Any) -> int:
    if type(value) is not int or not -(1 << 63) <= value < 1 << 63:
        raise ValueError(f"the stream of {name} is not made of 64-bit integers")
    return value


def _view(entry: ShardedTensorInfo, box: Box) -> Tensor:
    return box.view(entry.local)


def _match(
    plan: LoadPlan,
    stored: Mapping[str, Any],
    table: str,
    parts: Iterable[tuple[str, Any]],
    options: LoadOptions,
) -> Iterator[tuple[str, Any, Any]]:
    """Each part that has a row in the table. A row that has no part does no harm, and is passed over."""
    rows = dict(rows_of(stored, table))
    known = options.renamed(rows)
    for name, part in parts:
        if name in known:
            yield name, part, rows[known[name]]
        elif table == "extras":
            plan.missing.append(f"{name}/extra")
        elif table == "streams" and part.p > 0:
            plan.missing.append(f"{name} (a dropout stream)")
