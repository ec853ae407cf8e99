"""The state of an optimizer, stored by logical tensor, so that sharded and plain ones read each other's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from parallel_core._weights.dtensors import is_dtensor, local_part
from parallel_core._weights.logical import ShardedTensorInfo
from parallel_core._weights.optimizer_state import ShardedOptimizer, box_slices
from parallel_core._weights.wrappers import unwrap
from parallel_core.dist_checkpointing.contents import Contents
from parallel_core.dist_checkpointing.values import Encoder
from parallel_core.errors import CheckpointError

# These say how a step is computed on this machine, and not what it computes. The loading optimizer keeps its own.
_NOT_SETTINGS = {"params", "param_names", "fused", "foreach", "capturable", "differentiable"}
MASTER = "master"


class OwnedParameter(NamedTuple):
    """A parameter of the module under `key`."""

    key: str
    held: ShardedTensorInfo

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(f"{self.key}/{box.name}" for box in self.held.declared.boxes))

    @property
    def is_whole(self) -> bool:
        boxes = self.held.sharding.boxes
        return len(boxes) == 1 and boxes[0].shape == boxes[0].size == self.held.tensor.shape


def find_owner(key: str, parameter: Tensor, owners: Mapping[int, OwnedParameter]) -> OwnedParameter:
    if id(parameter) not in owners:
        raise CheckpointError(
            f"{key} has a parameter of shape {list(parameter.shape)} that belongs to no module of the state. Its "
            "state goes by the parameters' names, so put the module into the state beside it."
        )
    return owners[id(parameter)]


def algorithm_of(optimizer: Any) -> str:
    return getattr(optimizer, "optimizer_class", type(optimizer)).__name__


def describe_optimizer(
    contents: Contents, key: str, optimizer: Any, owners: Mapping[int, OwnedParameter]
) -> None:
    optimizer = unwrap(optimizer)
    encoder, sharded = Encoder(contents, key), isinstance(optimizer, ShardedOptimizer)
    contents.entries[key] = {"kind": "optimizer", "algorithm": algorithm_of(optimizer)}
    if sharded:
        contents.entries[key]["extra"] = encoder.encode(optimizer._extra_state(), f"{key}/extra")
    elif _has_other_state(optimizer):
        raise CheckpointError(
            f"{key}, a {type(optimizer).__name__}, keeps state that is not under its parameters in .state, so it "
            "can't be resharded. Use DistributedOptimizer, or save its state_dict() as a plain value."
        )
    states = optimizer._parameter_states() if sharded else optimizer.state
    for group in optimizer.param_groups:
        settings = {name: as_number(value) for name, value in group.items() if name not in _NOT_SETTINGS}
        members = [find_owner(key, parameter, owners) for parameter in group["params"]]
        names = [name for owned in members for name in owned.names]
        contents.note(key, "groups", names, encoder.encode(settings, f"{key}/settings"))
        for owned in members:
            if state := states.get(owned.held.tensor):
                _describe_parameter(contents, encoder, key, owned, state, sharded)


def _has_other_state(optimizer: Optimizer) -> bool:
    """Whether saving `state` and `param_groups` would lose something, as it would for a wrapper of optimizers."""
    if any(not isinstance(parameter, Tensor) for parameter in optimizer.state):
        return True
    if type(optimizer).state_dict is Optimizer.state_dict:
        return False
    try:
        own = optimizer.state_dict()
    except RuntimeError:  # As from ZeroRedundancyOptimizer, whose state lies on other ranks.
        return True
    return own.keys() != {"state", "param_groups"} or len(own["state"]) > len(optimizer.state)


def as_number(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(as_number, value))
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value


def assign(old: Any, new: Any) -> Any:
    """A setting that is a tensor stays one, as compiled steps and CUDA graphs need."""
    if isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
        return tuple(map(assign, old, new))
    return old.fill_(new) if isinstance(old, Tensor) and isinstance(new, int | float) else new


def _describe_parameter(
    contents: Contents, encoder: Encoder, key: str, owned: OwnedParameter, state: Any, sharded: bool
) -> None:
    parameter = owned.held.tensor
    if sharded:
        spread, rest = dict(state.moments), dict(state.scalars)
        fields: dict[str, Any] = dict.fromkeys(spread, "elements")
        if state.master is not None:
            spread[MASTER], fields[MASTER] = state.master, "master"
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
    uneven = sharded or is_dtensor(parameter)
    for part in box_slices(owned.held.sharding.boxes, parameter.shape, state.span if sharded else None):
        for field, values in spread.items():
            name = f"{key}/{owned.key}/{part.box.name}/{field}"
            contents.add(name, part.box.shape, part.region.start, part.view(values), may_overlap=uneven)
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
