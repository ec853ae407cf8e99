"""The state of an optimizer, stored by logical tensor, so that sharded and plain ones read each other's."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parallel_core.dist_checkpointing.contents import Contents, canonical, rows_of
from parallel_core.dist_checkpointing.document import Restoration
from parallel_core.dist_checkpointing.regions import Region, regions_of_span
from parallel_core.dist_checkpointing.values import Encoder
from parallel_core.dtensors import local_part
from parallel_core.errors import CheckpointError
from parallel_core.logical import Held
from parallel_core.optimizer_state import ShardedOptimizer
from parallel_core.sharding import Box

# These say how a step is computed on this machine, and not what it computes. The loading optimizer keeps its own.
_NOT_SETTINGS = {"params", "param_names", "fused", "foreach", "capturable", "differentiable"}
_MASTER = "master"


class Owned(NamedTuple):
    """A parameter of the module under `key`."""

    key: str
    held: Held

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(f"{self.key}/{box.name}" for box in self.held.declared.boxes))

    @property
    def is_whole(self) -> bool:
        boxes = self.held.sharding.boxes
        return len(boxes) == 1 and boxes[0].shape == boxes[0].size == self.held.tensor.shape


class _Part(NamedTuple):
    """A region of a logical tensor, and the way to it from a tensor of state."""

    box: Box
    region: Region
    block: Region | None = (
        None  # For flat state: the contiguous region of the parameter that contains the part,
    )
    offset: int = 0  # where that begins in the flat state,
    index: tuple[slice, ...] = ()  # and where the part lies in it.

    def view(self, state: Tensor) -> Tensor:
        if self.block is None:
            return self.box.view(local_part(state))
        block = state.detach()[self.offset : self.offset + self.block.numel].view(self.block.size)
        return block[self.index].view(self.region.size)


def _parts(held: Held, span: range | None) -> list[_Part]:
    """The parts of a tensor shaped as the parameter or, given a span, of that span of it flattened."""
    if span is None:
        return [_Part(box, Region(box.start, box.size)) for box in held.sharding.boxes]
    parts, offset = [], 0
    for block in regions_of_span(tuple(held.tensor.shape), span.start, span.stop):
        for box in held.sharding.boxes:
            origin = box.local_start or (0,) * len(box.size)
            stacked = len(origin) - len(box.size)
            if common := block.overlap(Region(origin, (1,) * stacked + box.size)):
                shifts = [at - base for at, base in zip(common.start, origin, strict=True)][stacked:]
                start = tuple(at + shift for at, shift in zip(box.start, shifts, strict=True))
                parts.append(
                    _Part(box, Region(start, common.size[stacked:]), block, offset, common.within(block))
                )
        offset += block.numel
    return parts


def _owner(key: str, parameter: Tensor, owners: Mapping[int, Owned]) -> Owned:
    if id(parameter) not in owners:
        raise CheckpointError(
            f"{key} has a parameter of shape {list(parameter.shape)} that belongs to no module of the state. Its "
            "state goes by the parameters' names, so put the module into the state beside it."
        )
    return owners[id(parameter)]


def _algorithm(optimizer: Any) -> str:
    return getattr(optimizer, "optimizer_class", type(optimizer)).__name__


def describe_optimizer(contents: Contents, key: str, optimizer: Any, owners: Mapping[int, Owned]) -> None:
    encoder, sharded = Encoder(contents, key), isinstance(optimizer, ShardedOptimizer)
    contents.entries[key] = {"kind": "optimizer", "algorithm": _algorithm(optimizer)}
    if sharded:
        contents.entries[key]["extra"] = encoder.encode(optimizer.extra_state(), f"{key}/extra")
    elif any(not isinstance(parameter, Tensor) for parameter in optimizer.state):
        raise CheckpointError(f"{key} keeps state that belongs to no parameter, which can't be resharded.")
    states = optimizer.parameter_states() if sharded else optimizer.state
    for group in optimizer.param_groups:
        settings = {name: _number(value) for name, value in group.items() if name not in _NOT_SETTINGS}
        members = [_owner(key, parameter, owners) for parameter in group["params"]]
        names = [name for owned in members for name in owned.names]
        contents.note(key, "groups", names, encoder.encode(settings, f"{key}/settings"))
        for owned in members:
            if state := states.get(owned.held.tensor):
                _describe_parameter(contents, encoder, key, owned, state, sharded)


def _number(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_number, value))
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value


def _describe_parameter(
    contents: Contents, encoder: Encoder, key: str, owned: Owned, state: Any, sharded: bool
) -> None:
    parameter = owned.held.tensor
    if sharded:
        spread, rest = dict(state.moments), dict(state.scalars)
        fields: dict[str, Any] = dict.fromkeys(spread, "elements")
        if state.master is not None:
            spread[_MASTER], fields[_MASTER] = state.master, "master"
    else:
        spread = {
            f: v
            for f, v in state.items()
            if isinstance(v, Tensor) and v.shape == parameter.shape and f != "step"
        }
        rest = {field: value for field, value in state.items() if field not in spread}
        fields = {
            f: "elements" if v.dtype == parameter.dtype else "typed_elements" for f, v in spread.items()
        }
    if not all(isinstance(field, str) for field in (*spread, *rest)):
        raise CheckpointError(f"The state of {key} for {owned.held.name} has keys that are not strings.")
    for part in _parts(owned.held, state.span if sharded else None):
        for field, values in spread.items():
            name = f"{key}/{owned.key}/{part.box.name}/{field}"
            contents.add(name, part.box.shape, part.region.start, part.view(values), may_overlap=sharded)
    for field, value in rest.items():
        if not isinstance(value, Tensor):
            fields[field] = {"value": encoder.encode(value, f"{key}/{owned.key}/{owned.held.name}/{field}")}
            continue
        if value.ndim and not owned.is_whole:
            raise CheckpointError(
                f"{key} keeps {field} of shape {list(value.shape)} for {owned.held.name}, which is split or fused. "
                "Only state with one value for each element, or one in all, can be resharded."
            )
        fields[field] = "whole"
        for name in owned.names:
            contents.add_whole(f"{key}/{name}/{field}", local_part(value))
    contents.note(key, "fields", owned.names, fields)


class OptimizerLoad:
    """Plans the load of one optimizer.

    Attributes:
        choices: For each of its groups, which stored settings it takes. A group that has no named parameter on
            this rank has `None`, and the caller fills in another rank's choice.
    """

    def __init__(self, plan: Restoration, key: str, stored_key: str, optimizer: Any) -> None:
        self._plan, self._key, self._stored_key, self._optimizer = plan, key, stored_key, optimizer
        self._stored = plan.entries[stored_key]
        self._sharded = isinstance(optimizer, ShardedOptimizer)
        self._shares = optimizer.parameter_states() if self._sharded else {}
        self._live = cache(optimizer.parameter_states) if self._sharded else lambda: optimizer.state
        self._fields = dict(rows_of(self._stored, "fields"))
        self._settings = [dict(plan.decode(node)) for node, _ in self._stored.get("groups", ())]
        self._stepped: dict[Tensor, dict[str, torch.dtype | None]] = {}
        self._mastered: set[Tensor] = set()
        self.choices: list[int | None] = []

    def arrange(self, owners: Mapping[int, Owned], stored_names: Mapping[str, str]) -> None:
        plan, optimizer = self._plan, self._optimizer
        if self._stored["algorithm"] != _algorithm(optimizer):
            plan.problems.append(
                f"{self._stored_key} is the state of {self._stored['algorithm']}, not of {_algorithm(optimizer)} "
                "(leave it out of the state to start it afresh)"
            )
            return
        plan.offered += [f"{self._stored_key}/{name}" for name in self._fields]
        group_of = {name: i for i, (_, names) in enumerate(self._stored.get("groups", ())) for name in names}
        for group in optimizer.param_groups:
            chosen: dict[int, str] = {}
            for parameter in group["params"]:
                owned = _owner(self._key, parameter, owners)
                names = {name: stored_names.get(name, "") for name in owned.names}
                if absent := [name for name, stored in names.items() if stored not in group_of]:
                    plan.missing += [f"{self._key}/{name}" for name in absent if parameter.requires_grad]
                    continue
                chosen |= {group_of[stored]: name for name, stored in names.items()}
                if any(stored in self._fields for stored in names.values()):
                    self._parameter(owned, names, group)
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
                plan.finish.append(partial(optimizer.load_extra_state, plan.decode(self._stored["extra"])))

    def _parameter(self, owned: Owned, names: dict[str, str], group: Mapping[str, Any]) -> None:
        plan, parameter = self._plan, owned.held.tensor
        if self._sharded and parameter not in self._shares:
            return
        plan.used.update(f"{self._stored_key}/{stored}" for stored in names.values())
        fields, *others = (self._fields.get(stored, {}) for stored in names.values())
        if any(other != fields and canonical(other) != canonical(fields) for other in others):
            plan.problems.append(f"{', '.join(names)} are one parameter, but were saved with different state")
            return
        share = self._shares.get(parameter)
        parts, types = _parts(owned.held, share.span if share else None), {}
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
        if fields.keys() - {_MASTER} or not self._sharded:
            self._stepped[parameter] = types
        if _MASTER in types:
            self._mastered.add(parameter)

    def _allocate(self) -> None:
        for group, choice in zip(self._optimizer.param_groups, self.choices, strict=True):
            for name, value in () if choice is None else self._settings[choice].items():
                group[name] = _assign(group.get(name), value)
        if not self._sharded:
            self._optimizer.state.clear()
            for parameter, types in self._stepped.items():
                state = {field: torch.zeros_like(parameter, dtype=dtype) for field, dtype in types.items()}
                self._optimizer.state[parameter] = state
            return
        self._optimizer.allocate_state(self._stepped)
        for parameter, types in self._stepped.items():
            if odd := (types.keys() - {_MASTER}) ^ self._live()[parameter].moments.keys():
                raise CheckpointError(
                    f"Only one of {self._key} and the checkpoint has {', '.join(sorted(odd))}."
                )

    def _target(self, parameter: Tensor, field: str, part: _Part) -> Tensor:
        state = self._live()[parameter]
        if not self._sharded:
            return part.view(state[field])
        return part.view(state.master if field == _MASTER else state.moments[field])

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


def _assign(old: Any, new: Any) -> Any:
    """A setting that is a tensor stays one, as compiled steps and CUDA graphs need."""
    if isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
        return tuple(map(_assign, old, new))
    return old.fill_(new) if isinstance(old, Tensor) and isinstance(new, int | float) else new


def schedulers_in(scheduler: Any) -> Iterator[Any]:
    if isinstance(scheduler, torch.optim.lr_scheduler.LRScheduler):
        yield scheduler
        for inner in getattr(scheduler, "_schedulers", ()):
            yield from schedulers_in(inner)


def realign(scheduler: Any) -> None:
    """torch's schedulers keep rates by the position of the group, and the groups may now be in another order."""
    for part in schedulers_in(scheduler):
        groups = part.optimizer.param_groups
        for attribute, setting in (("base_lrs", "initial_lr"), ("_last_lr", "lr")):
            if hasattr(part, attribute) and all(setting in group for group in groups):
                kept, now = list(map(float, getattr(part, attribute))), [float(g[setting]) for g in groups]
                if kept != now and set(kept) == set(now):
                    setattr(part, attribute, now)
