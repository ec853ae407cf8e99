"""Loading, in two steps: every rank plans and checks with the state untouched, and then all read."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, TypeAlias

from torch import Tensor

from parallel_core._storage import as_location
from parallel_core._weights.state import summarize
from parallel_core.comm.coordinator import announce, to_root
from parallel_core.comm.mesh import Mesh, check_mesh
from parallel_core.comm.values import fail_together
from parallel_core.dist_checkpointing import frozen
from parallel_core.dist_checkpointing.contents import rows_of
from parallel_core.dist_checkpointing.document import LoadPlan, WorldSizeError, well_formed
from parallel_core.dist_checkpointing.entries import collect_tensors, get_state, kind_of, set_state, unwrapped
from parallel_core.dist_checkpointing.listing import newest_holding, open_checkpoint
from parallel_core.dist_checkpointing.modules import LoadOptions, other_base, restore_module
from parallel_core.dist_checkpointing.optimizer_loading import OptimizerLoad
from parallel_core.dist_checkpointing.per_rank import RandomState
from parallel_core.dist_checkpointing.progress import Progress, Report
from parallel_core.dist_checkpointing.schedulers import SchedulerLoad
from parallel_core.dist_checkpointing.shard_reader import Source
from parallel_core.dist_checkpointing.values import tensors_in
from parallel_core.errors import CheckpointError, ConfigError, require_bool

Rename: TypeAlias = Mapping[str, str] | Callable[[str], str] | None


class Loaded(dict[str, Any]):
    """The plain values of a checkpoint, as a dict, with a report that is the same on all ranks.

    Attributes:
        missing: What the state has and the checkpoint could not give. It was left as it was, except that a
            `DistributedOptimizer` starts such a parameter's moments afresh.
        unexpected: Stored tensors and optimizer state, under the keys that were loaded, that no rank has a
            place for.
    """

    missing: tuple[str, ...] = ()
    unexpected: tuple[str, ...] = ()


def load(
    path: str | os.PathLike[str],
    state: Mapping[str, Any],
    *,
    mesh: Mesh | None,
    strict: bool = True,
    modules_only: bool = False,
    convert_dtype: bool = False,
    keep_hyperparameters: bool = False,
    rename: Rename = None,
    allow_changes: Collection[str] = (),
    checksums: bool = True,
    progress: Report | None = None,
) -> Loaded:
    """Collective. Load a checkpoint from any layout into `state`, and return its plain values.

    Each rank reads only what it holds. Faults of name, shape, type, file size and version are found before
    anything changes. A failed checksum is found while reading, and leaves a partial load. If one rank fails,
    all raise.

    Args:
        path: The checkpoint's folder or URL.
        state: The modules, optimizers, objects and tensors to fill in place; stored ones that it leaves out
            are not read. A module may be on the meta device, and an optimizer need not have stepped.
        mesh: The layout, or `None` for this process alone. Meta tensors go to its device, or to the CPU.
        strict: With `False`, missing and unexpected names are reported in the result and do not raise.
        modules_only: Load only the modules' tensors and extra state: no dropout stream, other entry or value.
            That begins a new run, so `keep=` never removes this checkpoint in favour of later ones.
        convert_dtype: Accept weights that were saved in another type than the module's. With an optimizer in
            `state`, they come from the stored master weights, and become its own, so that no precision is lost.
        keep_hyperparameters: Keep the `lr`, `weight_decay` and other settings that optimizers and schedulers have
            now. Optimizers get their moments back, and schedulers are stepped to where they were.
        rename: From stored names, such as `"model/norm.weight"`, to today's. A function, or a dict whose keys
            are whole names or their beginnings up to a dot or slash. The longest key that matches is used.
        allow_changes: Fields of a model's config, such as `"activation"`, that differ from the stored ones on
            purpose; and `"frozen"`, to put a `trainable_only` checkpoint onto other frozen weights.
        checksums: Verify each block that is read.
        progress: As for `save`.
    """
    mesh = check_mesh(mesh)
    with fail_together(mesh.world):
        require_bool(checksums=checksums)
        if path is None:
            raise CheckpointError("The path is None, which latest() gives when there is no checkpoint yet.")
        source = open_checkpoint(
            as_location(path), checksums=checksums, first=mesh.world.rank, step=mesh.world.size
        )
        options = LoadOptions(
            renamer(rename), mesh.device, modules_only, convert_dtype, keep_hyperparameters, allow_changes
        )
    return restore(source, state, mesh, options, strict=strict, progress=progress)


def renamer(rename: Rename) -> Callable[[str], str]:
    if callable(rename):
        return rename
    table = {} if rename is None else rename
    if not isinstance(table, Mapping) or not all(isinstance(n, str) for pair in table.items() for n in pair):
        raise ConfigError(f"rename must be a function or a dict of strings, but is {rename!r:.80}.")
    longest_first = sorted(table, key=len, reverse=True)

    def renamed(name: str) -> str:
        for old in longest_first:
            if name.startswith(old) and (name[len(old) : len(old) + 1] in "./" or old[-1:] in "./"):
                return table[old] + name[len(old) :]
        return name

    return renamed


def restore(
    source: Source,
    state: Mapping[str, Any],
    mesh: Mesh,
    options: LoadOptions,
    *,
    strict: bool,
    progress: Report | None,
) -> Loaded:
    world = mesh.world
    with fail_together(world):
        require_bool(strict=strict)
        plan = LoadPlan(source, world.rank, world.size)
        loaded, optimizers = _plan_load(plan, state, options)
    used = sum(1 << bit for bit, name in enumerate(plan.offered) if name in plan.used)
    choices = {key: optimizer.choices for key, optimizer in optimizers.items()}
    mine = [[source.identity, sorted(state)], plan.problems[:16], plan.missing, f"{used:x}", choices]
    reports, merged = to_root(json.dumps([*mine, plan.frozen]), world), ""
    with fail_together(world):
        if world.rank == 0:
            merged = json.dumps(_merge_reports(plan, reports, strict))
    missing, unexpected, choices = json.loads(announce(merged, world))
    for key, optimizer in optimizers.items():
        if len(choices[key]) == len(optimizer.choices):
            pairs = zip(optimizer.choices, choices[key], strict=True)
            optimizer.choices = [theirs if own is None else own for own, theirs in pairs]
    with fail_together(world):
        source.check([(name, region) for name, region, _ in plan.requests])
    with fail_together(world):
        _execute(plan, progress)
    loaded.missing, loaded.unexpected = (*missing, *loaded.missing), tuple(unexpected)
    return loaded


def _plan_load(
    plan: LoadPlan, state: Mapping[str, Any], options: LoadOptions
) -> tuple[Loaded, dict[str, OptimizerLoad | SchedulerLoad]]:
    held, owners = collect_tensors(state)
    stored_keys = options.renamed(plan.entries)
    kinds = {key: kind_of(state[key]) for key in sorted(state)}
    kinds = {key: kind for key, kind in kinds.items() if kind == "module" or not options.modules_only}
    found = {}
    for key, kind in kinds.items():
        if key not in stored_keys:
            plan.missing.append(key)
            if any(entry.tensor.is_meta for entry in held.get(key, ())):
                plan.problems.append(f"{key} is on the meta device and is not stored")
        elif (stored_kind := plan.entries[stored_keys[key]]["kind"]) != kind:
            plan.problems.append(f"{key} is of the kind {kind!r}, but was saved as {stored_kind!r}")
        else:
            found[key] = kind
    loaded, names, optimizers = Loaded(), dict[str, str](), dict[str, OptimizerLoad | SchedulerLoad]()
    with well_formed(plan.source):
        for key in (key for key, kind in found.items() if kind == "module"):
            names |= restore_module(plan, key, stored_keys[key], state[key], held[key], options)
        for key in (key for key, kind in found.items() if kind == "optimizer"):
            optimizers[key] = OptimizerLoad(plan, key, stored_keys[key], state[key])
            optimizers[key].add_to_plan(owners, names, keep_hyperparameters=options.keep_hyperparameters)
    for key, stored_key in () if options.modules_only else stored_keys.items():
        entry = plan.entries[stored_key]
        try:
            if found.get(key) == "object" and SchedulerLoad.serves(entry, unwrapped(state[key])):
                optimizers[key] = SchedulerLoad(plan, key, stored_key, unwrapped(state[key]))
                with well_formed(plan.source):
                    optimizers[key].add_to_plan(
                        owners, names, keep_hyperparameters=options.keep_hyperparameters
                    )
            elif found.get(key) == "object":
                value = plan.decode(entry["value"], get_state(state[key]))
                plan.finish.append(partial(set_state, state[key], value))
            elif entry["kind"] == "value":
                loaded[key] = _value(plan, key, entry["value"], state.get(key), options)
        except WorldSizeError as error:
            if key in state and not isinstance(state[key], RandomState):
                plan.missing.append(f"{key} ({error})")
            else:
                loaded.missing += (key,)
                if plan.rank == 0:
                    warnings.warn(f"{key} is not loaded: {error}.", stacklevel=4)
    return loaded, optimizers


def _value(plan: LoadPlan, key: str, node: Any, given: Any, options: LoadOptions) -> Any:
    """A plain value. The tensors in `given`, which may be a module's `state_dict()`, are filled in place."""
    filled = set()

    def fill(name: str, tensor: Tensor) -> Tensor:
        if id(tensor) in filled:  # One placeholder in several places can't hold all their values.
            return plan.whole(name, tensor.device)
        filled.add(id(tensor))
        return plan.into(name, tensor, convert_dtype=options.convert_dtype)

    value = plan.decode(node, given, fill)
    for path, tensor in tensors_in(given, key):
        if tensor.is_meta:
            plan.problems.append(f"{path} is on the meta device, and can't be filled in place")
        elif id(tensor) not in filled:
            plan.missing.append(f"{path} (a tensor)")
    return value


def _merge_reports(plan: LoadPlan, reports: Iterator[str], strict: bool) -> list[Any]:
    """On rank 0: what is missing anywhere, what nobody wants, and a choice of settings for each group."""
    problems: dict[str, None] = {}
    missing: dict[str, None] = {}
    used, first, choices = 0, None, dict[str, list[int | None]]()
    parts: frozen.Fingerprints = {}
    for rank, report in enumerate(reports):
        subject, their_problems, their_missing, their_used, their_choices, their_parts = json.loads(report)
        frozen.merge_into(parts, their_parts)
        first = first or subject
        if subject[0] != first[0]:
            raise CheckpointError(
                f"Ranks 0 and {rank} see different checkpoints, where rank 0 has {plan.source.path}. Give every "
                "rank the same path, on a file system that they share."
            )
        if subject[1] != first[1]:
            raise CheckpointError(
                f"Rank 0 loads {first[1]} and rank {rank} {subject[1]}. Give them the same keys."
            )
        problems |= dict.fromkeys(their_problems)
        missing |= dict.fromkeys(their_missing)
        used |= int(their_used, 16)
        for key, theirs in their_choices.items():
            if len(known := choices.setdefault(key, theirs)) == len(theirs):
                choices[key] = [b if a is None else a for a, b in zip(known, theirs, strict=True)]
    unexpected = [name for bit, name in enumerate(plan.offered) if not used >> bit & 1]
    stored = {name: row for entry in plan.entries.values() for name, row in rows_of(entry, "frozen")}
    problems |= dict.fromkeys(map(other_base, frozen.differing(stored, parts)))
    faults = list(problems)
    if strict:
        faults += [f"{name} is missing" for name in missing] + [f"{name} has no place" for name in unexpected]
    if faults:
        advice = "" if problems else " Use rename=, or strict=False to load the rest."
        keys = first[1] if first else []
        if strict and missing.keys() & keys and (other := newest_holding(keys, beside=plan.source.path)):
            advice = f" The newest checkpoint with all of the state's keys is {other}."
        raise CheckpointError(
            f"{plan.source.path} does not fit the state: {summarize(faults)}. Nothing was loaded.{advice}"
        )
    return [list(missing), unexpected, choices]


def _execute(plan: LoadPlan, report: Report | None) -> None:
    total = sum(region.numel * plan.source.tensors[name].dtype.itemsize for name, region, _ in plan.requests)
    try:
        for step in plan.prepare:
            step()
        plan.source.read(plan.requests, Progress(f"Loading {plan.source.path}", total, report, plan.rank))
        for step in plan.finish:
            step()
    except Exception as error:
        cause = (
            str(error)
            if isinstance(error, CheckpointError)
            else f"Loading {plan.source.path} raised {error!r}."
        )
        raise CheckpointError(
            f"{cause} The state is now partly loaded: load another checkpoint over it."
        ) from error
