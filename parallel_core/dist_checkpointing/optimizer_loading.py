"""Puts stored state into an optimizer, plain or sharded, matching parameters and groups by name."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from parallel_core._weights.optimizer_state import BoxSlice, ShardedOptimizer, box_slices
from parallel_core._weights.wrappers import unwrap
from parallel_core.dist_checkpointing.contents import canonical, rows_of
from parallel_core.dist_checkpointing.document import LoadPlan
from parallel_core.dist_checkpointing.optimizers import (
    MASTER,
    OwnedParameter,
    algorithm_of,
    assign,
    find_owner,
)
from parallel_core.dist_checkpointing.shard_reader import read_region
from parallel_core.errors import CheckpointError


class OptimizerLoad:
    """Plans the load of one optimizer.

    Attributes:
        choices: For each of its groups, which stored settings it takes. A group that has no named parameter on
            this rank has `None`, and the caller fills in another rank's choice.
    """

    def __init__(self, plan: LoadPlan, key: str, stored_key: str, optimizer: Any) -> None:
        # Format 1 has the name of the wrapper, if one was saved.
        self._algorithms = algorithm_of(unwrap(optimizer)), type(optimizer).__name__
        optimizer = unwrap(optimizer)
        self._plan, self._key, self._stored_key, self._optimizer = plan, key, stored_key, optimizer
        self._stored = plan.entries[stored_key]
        self._sharded = isinstance(optimizer, ShardedOptimizer)
        self._shares = optimizer._parameter_states() if self._sharded else {}
        self._live = cache(optimizer._parameter_states) if self._sharded else lambda: optimizer.state
        self._fields = dict(rows_of(self._stored, "fields"))
        self._settings = [dict(plan.decode(node)) for node, _ in self._stored.get("groups", ())]
        self._stepped: dict[Tensor, dict[str, torch.dtype | None]] = {}
        self._matched: list[Tensor] = []
        self._mastered: set[Tensor] = set()
        self.choices: list[int | None] = []

    def add_to_plan(
        self,
        owners: Mapping[int, OwnedParameter],
        stored_names: Mapping[str, str],
        *,
        keep_hyperparameters: bool,
    ) -> None:
        plan, optimizer = self._plan, self._optimizer
        if self._stored["algorithm"] not in self._algorithms:
            plan.problems.append(
                f"{self._stored_key} is the state of {self._stored['algorithm']}, not of {algorithm_of(optimizer)} "
                "(leave it out of the state to start it afresh)"
            )
            return
        plan.offered += [f"{self._stored_key}/{name}" for name in self._fields]
        group_of = {name: i for i, (_, names) in enumerate(self._stored.get("groups", ())) for name in names}
        for group in optimizer.param_groups:
            chosen: dict[int, str] = {}
            for parameter in group["params"]:
                owned = find_owner(self._key, parameter, owners)
                names = {name: stored_names.get(name, "") for name in owned.names}
                if absent := [name for name, stored in names.items() if stored not in group_of]:
                    plan.missing += [f"{self._key}/{name}" for name in absent if parameter.requires_grad]
                    continue
                self._matched.append(parameter)
                if not keep_hyperparameters:
                    chosen |= {group_of[stored]: name for name, stored in names.items()}
                if any(stored in self._fields for stored in names.values()):
                    self._parameter(owned, names, group)
                self._plan_conversion(owned, names)
            if len(chosen) > 1:
                plan.problems.append(
                    f"{' and '.join(list(chosen.values())[:2])} are in one group of {self._key}, but were saved "
                    "with different settings"
                )
            self.choices.append(next(iter(chosen), None))
        plan.prepare.append(self._allocate)
        if self._sharded:
            plan.finish.append(self._refresh_masters)
            if "extra" in self._stored:
                plan.finish.append(partial(optimizer._load_extra_state, plan.decode(self._stored["extra"])))

    def _parameter(self, owned: OwnedParameter, names: dict[str, str], group: Mapping[str, Any]) -> None:
        plan, parameter = self._plan, owned.held.tensor
        if self._sharded and parameter not in self._shares:
            return
        plan.used.update(f"{self._stored_key}/{stored}" for stored in names.values())
        fields, *others = (self._fields.get(stored, {}) for stored in names.values())
        if any(other != fields and canonical(other) != canonical(fields) for other in others):
            plan.problems.append(f"{', '.join(names)} are one parameter, but were saved with different state")
            return
        share = self._shares.get(parameter)
        parts = box_slices(owned.held.sharding.boxes, parameter.shape, share.span if share else None)
        types = {}
        first = f"{self._stored_key}/{next(iter(names.values()))}"
        for field, kind in fields.items():
            if kind == "master" and (share is None or share.master is None):
                continue
            if kind in ("elements", "typed_elements", "master"):
                keeps_type = kind == "typed_elements" and not self._sharded
                types[field] = plan.source.tensors[f"{first}/{field}"].dtype if keeps_type else None
                for part in parts:
                    name = f"{self._stored_key}/{names[f'{owned.key}/{part.box.name}']}/{field}"
                    if plan.fits(name, part.box.shape):
                        plan.request(name, part.region, partial(self._target, parameter, field, part))
                continue
            value = plan.whole(f"{first}/{field}") if kind == "whole" else plan.decode(kind["value"])
            if kind == "whole" and value.ndim and not owned.is_whole:
                plan.problems.append(
                    f"{first}/{field} is for a whole parameter, but this one is split or fused"
                )
            on_host = field == "step" and not (group.get("fused") or group.get("capturable"))
            plan.finish.append(partial(self._set, parameter, field, value, on_host))
        if fields.keys() - {MASTER} or not self._sharded:
            self._stepped[parameter] = types
        if MASTER in types:
            self._mastered.add(parameter)

    def _plan_conversion(self, owned: OwnedParameter, names: dict[str, str]) -> None:
        """A weight that changes its type is made anew from the most precise values that the checkpoint has."""
        tensors, parameter = self._plan.source.tensors, owned.held.tensor
        if not all(name in tensors and tensors[name].dtype != parameter.dtype for name in names.values()):
            return
        masters = {
            stored: f"{self._stored_key}/{stored}/{MASTER}"
            for stored in names.values()
            if self._fields.get(stored, {}).get(MASTER) == "master"
        }
        for stored, master in masters.items():
            self._plan.fits(master, tensors[stored].shape)
        share = self._shares.get(parameter)
        if masters or (share is not None and share.master is not None):
            self._plan.finish.append(partial(self._convert, owned, names, masters))
            self._mastered.add(parameter)

    def _convert(self, owned: OwnedParameter, names: dict[str, str], masters: dict[str, str]) -> None:
        """Reads one parameter at a time, so that no second copy of the model is held."""
        local = owned.held.local
        precise = local.to(torch.promote_types(local.dtype, torch.float32), copy=True)
        for box in owned.held.sharding.boxes:
            stored, region = names[f"{owned.key}/{box.name}"], box._region
            values = read_region(self._plan.source, stored, region)
            if stored in masters:
                # As in a step: a master that does not round to its weight was left behind by an edit of that.
                master = read_region(self._plan.source, masters[stored], region)
                values = torch.where(master.to(values.dtype) == values, master, values)
            box.view(precise).copy_(values)
        local.copy_(precise)
        state = self._live().get(owned.held.tensor) if self._sharded else None
        if state is not None and state.master is not None:
            state.master.copy_(precise.flatten()[state.span.start : state.span.stop])

    def _allocate(self) -> None:
        for group, choice in zip(self._optimizer.param_groups, self.choices, strict=True):
            for name, value in () if choice is None else self._settings[choice].items():
                group[name] = assign(group.get(name), value)
        if not self._sharded:
            for parameter in self._matched:
                self._optimizer.state.pop(parameter, None)
            for parameter, types in self._stepped.items():
                state = {field: torch.zeros_like(parameter, dtype=dtype) for field, dtype in types.items()}
                self._optimizer.state[parameter] = state
            return
        self._optimizer._allocate_state(self._stepped)
        for parameter, types in self._stepped.items():
            if odd := (types.keys() - {MASTER}) ^ self._live()[parameter].moments.keys():
                raise CheckpointError(
                    f"Only one of {self._key} and the checkpoint has {', '.join(sorted(odd))}."
                )

    def _target(self, parameter: Tensor, field: str, part: BoxSlice) -> Tensor:
        state = self._live()[parameter]
        if not self._sharded:
            return part.view(state[field])
        return part.view(state.master if field == MASTER else state.moments[field])

    def _set(self, parameter: Tensor, field: str, value: Any, on_host: bool) -> None:
        state = self._live()[parameter].scalars if self._sharded else self._live()[parameter]
        if isinstance(value, Tensor):
            like = state.get(field)
            device = like.device if isinstance(like, Tensor) else "cpu" if on_host else parameter.device
            value = value.to(device, like.dtype if isinstance(like, Tensor) else value.dtype, copy=True)
        state[field] = value

    def _refresh_masters(self) -> None:
        """A master that was not stored starts from the loaded weight, with no trace of the earlier one."""
        for parameter, state in self._live().items():
            if state.master is not None and parameter not in self._mastered:
                state.master.copy_(parameter.detach().flatten()[state.span.start : state.span.stop])
