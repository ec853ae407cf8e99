"""Sorts the entries of a state into modules, optimizers, other objects and plain values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from parallel_core._weights.drift import require_equal_copies
from parallel_core._weights.logical import ShardedTensorInfo, held_tensors, spread_groups
from parallel_core._weights.optimizer_state import ShardedOptimizer
from parallel_core.comm.group import Group
from parallel_core.comm.mesh import Mesh
from parallel_core.dist_checkpointing.contents import Contents
from parallel_core.dist_checkpointing.modules import describe_module
from parallel_core.dist_checkpointing.optimizers import OwnedParameter, describe_optimizer
from parallel_core.dist_checkpointing.per_rank import PerRank
from parallel_core.dist_checkpointing.schedulers import describe_scheduler, is_scheduler
from parallel_core.dist_checkpointing.values import Encoder
from parallel_core.errors import CheckpointError, ConfigError, require_bool


def unwrapped(value: Any) -> Any:
    return value.value if isinstance(value, PerRank) else value


def kind_of(value: Any) -> str:
    if isinstance(value, nn.Module):
        return "module"
    if isinstance(value, torch.optim.Optimizer | ShardedOptimizer):
        return "optimizer"
    inner = unwrapped(value)
    return "object" if hasattr(inner, "state_dict") or isinstance(inner, torch.Generator) else "value"


def get_state(value: Any) -> Any:
    value = unwrapped(value)
    return value.get_state() if isinstance(value, torch.Generator) else value.state_dict()


def set_state(value: Any, state: Any) -> None:
    value = unwrapped(value)
    (value.set_state if isinstance(value, torch.Generator) else value.load_state_dict)(state)


def collect_tensors(
    state: Mapping[str, Any],
) -> tuple[dict[str, list[ShardedTensorInfo]], dict[int, OwnedParameter]]:
    """Check the state. Returns the tensors of each module, and the owner of each tensor by its `id`."""
    if not isinstance(state, Mapping):
        raise ConfigError(f"state is a {type(state).__name__}. Pass a dict, such as {{'model': model}}.")
    for key, value in state.items():
        if not isinstance(key, str) or not key or "/" in key:
            raise ConfigError(
                f"The state has the key {key!r}. Its keys must be strings, with no slash, not empty."
            )
        inner = unwrapped(value)
        if hasattr(inner, "state_dict") and not hasattr(inner, "load_state_dict"):
            raise ConfigError(
                f"{key} has state_dict() but no load_state_dict(). Give it one, or save the dict."
            )
    held = {key: held_tensors(value) for key, value in state.items() if kind_of(value) == "module"}
    # A tensor of two modules goes by the first key in sorted order, so that the order of the dict has no effect.
    owners = {id(e.tensor): OwnedParameter(key, e) for key in sorted(held, reverse=True) for e in held[key]}
    return held, owners


def _groups_that_divide(value: Any, held: list[ShardedTensorInfo]) -> list[Group]:
    """Those whose ranks hold tensors of different names. A gap within one tensor is found by the planner."""
    if isinstance(value, nn.Module):
        experts = [group for entry in held if entry.sharding.expert for group in entry.declared.split_over]
        return [*spread_groups(value), *dict.fromkeys(experts)]
    mesh = getattr(value, "_mesh", None) if isinstance(value, ShardedOptimizer) else None
    if mesh and any(len(state.span) < p.numel() for p, state in value._parameter_states().items()):
        return [mesh.dp_cp]
    return []


def _require_all_parts(key: str, groups: list[Group], world: Group) -> None:
    for group in groups:
        if group.size > 1 and (absent := sorted(set(group.ranks) - set(world.ranks))):
            raise CheckpointError(
                f"{key} is divided over {group.name}, and ranks {absent[:8]} take no part in this save, which "
                "would lack what they hold. Call save on every rank, with the mesh that the model was built on."
            )


def require_one_model(state: Mapping[str, Any], mesh: Mesh, *, trainable_only: bool) -> None:
    """Collective, once the ranks are known to have the same keys. Each writes a part of a weight that all hold."""
    for key in sorted(state):
        if kind_of(state[key]) == "module":
            require_equal_copies(state[key], mesh, frozen=not trainable_only)


def describe(state: Mapping[str, Any], world: Group, *, trainable_only: bool = False) -> Contents:
    """What this rank has of the state. Nothing is copied, and nothing is sent."""
    require_bool(trainable_only=trainable_only)
    held, owners = collect_tensors(state)
    contents = Contents(world.rank)
    for key, value in state.items():
        kind = kind_of(value)
        _require_all_parts(key, _groups_that_divide(value, held.get(key, [])), world)
        if kind == "module":
            describe_module(contents, key, value, held[key], trainable_only=trainable_only)
        elif kind == "optimizer":
            describe_optimizer(contents, key, value, owners)
        elif is_scheduler(value):
            describe_scheduler(contents, key, value, owners)
        else:
            if kind == "object":
                value = PerRank(get_state(value)) if isinstance(value, PerRank) else get_state(value)
            contents.entries[key] = {"kind": kind, "value": Encoder(contents, key).encode(value, key)}
    return contents
