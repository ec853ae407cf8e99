"""Divides a module into the units that full sharding gathers at once, each with its ranks and its type."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from parallel_core._autograd.adapters import adapted_weight
from parallel_core._autograd.grad_owners import owner_of
from parallel_core._weights.ddp import wrapped_in_ddp
from parallel_core._weights.dtensors import under_fsdp
from parallel_core._weights.logical import ShardedTensorInfo, held_tensors
from parallel_core.comm.group import Group
from parallel_core.comm.mesh import Mesh
from parallel_core.errors import ConfigError, LayoutError, require_choice, require_positive
from parallel_kernels.checks import FLOATS

_TYPES = (None, *FLOATS)


class Unit(NamedTuple):
    """A module, and those of its parameters that no unit inside it has.

    Attributes:
        group: The ranks over which their gradients are summed.
        replicas: Into how many runs of consecutive ranks the group falls. Each run has all the shards.
        gathered_dtype: The type in which they compute, or `None` for each one's own.
    """

    module: nn.Module
    parameters: list[Tensor]
    group: Group
    replicas: int
    gathered_dtype: torch.dtype | None

    @property
    def shards(self) -> int:
        return self.group.size // self.replicas

    def shard_dim(self, parameter: Tensor) -> int:
        """FSDP2 pads dimension 0, which costs much for a stack of few experts. Others must divide, and cost a copy."""
        shape = parameter.shape
        if 0 in shape:  # FSDP2 gives an empty shard no extent along this dimension.
            return shape.index(0)
        if -shape[0] % self.shards * 16 <= shape[0]:
            return 0
        return next((dim for dim, size in enumerate(shape) if size % self.shards == 0), 0)


def shard_dtype(parameter: Tensor) -> torch.dtype:
    """A trained shard is its own master weight."""
    return torch.promote_types(parameter.dtype, torch.float32) if parameter.requires_grad else parameter.dtype


class Plan(NamedTuple):
    """The units, inner ones first and the root last, and the options that concern them all."""

    units: list[Unit]
    replicas: int
    keeps: bool
    offloaded: bool


def plan_units(
    model: nn.Module,
    mesh: Mesh,
    *,
    replicas: int = 1,
    reshard_after_forward: bool | None = None,
    param_dtype: torch.dtype | None = None,
    cpu_offload: bool = False,
    units: Iterable[nn.Module] | None = None,
) -> Plan:
    """Check the options of `fully_shard`, and change nothing."""
    require_positive(replicas=replicas)
    require_choice("param_dtype", param_dtype, _TYPES)
    if not isinstance(reshard_after_forward, bool | None) or not isinstance(cpu_offload, bool):
        raise ConfigError(
            f"reshard_after_forward={reshard_after_forward!r} must be True, False or None, and "
            f"cpu_offload={cpu_offload!r} True or False."
        )
    if mesh.dp_cp.size % replicas:
        fitting = ", ".join(str(n) for n in range(1, mesh.dp_cp.size + 1) if mesh.dp_cp.size % n == 0)
        raise LayoutError(
            f"replicas={replicas} does not divide the {mesh.dp_cp.size} ranks of dp × cp. Use one of {fitting}."
        )
    root = _root_of(model)
    held = {each.tensor: each for each in held_tensors(root) if isinstance(each.tensor, nn.Parameter)}
    _check_unsharded(root, held.values())
    places = Counter(parameter for _, parameter in root.named_parameters(remove_duplicate=False))

    def can_stand_alone(part: nn.Module) -> bool:
        """FSDP2 gathers when a module is called, and lets one unit have each parameter."""
        inside = Counter(parameter for _, parameter in part.named_parameters(remove_duplicate=False))
        called = type(part).forward is not nn.Module.forward
        return called and bool(inside) and all(places[each] == count for each, count in inside.items())

    def layers(part: nn.Module, outermost: bool) -> Iterator[nn.Module]:
        """The members of the outermost lists."""
        numbered = isinstance(part, nn.ModuleDict) and all(name.isdigit() for name in part)
        is_list = (
            numbered or isinstance(part, nn.ModuleList) or (outermost and isinstance(part, nn.Sequential))
        )
        for child in part.children():
            # A pipeline's stages are looked into as its root is.
            is_stage = part is getattr(root, "stages", None) and hasattr(type(root), "spread_over")
            if is_list and not is_stage and can_stand_alone(child):
                yield child
            else:
                yield from layers(child, is_stage)

    def experts(part: nn.Module) -> Iterator[nn.Module]:
        for child in part.children():
            if all(held[each].sharding.expert for each in child.parameters()) and can_stand_alone(child):
                yield child
            else:
                yield from experts(child)

    chosen = set(layers(root, True) if units is None else _check_given(units, root, can_stand_alone))
    if mesh.expert_dp.ranks != mesh.dp_cp.ranks:
        chosen.update(experts(root))
    planned = []
    for part in _children_first(root):
        if part is root or part in chosen:
            own = [held.pop(each) for each in part.parameters() if each in held]
            group = _group_of(own, mesh)
            dtype = param_dtype or _gathered_dtype(own)
            planned.append(
                Unit(part, [each.tensor for each in own], group, math.gcd(replicas, group.size), dtype)
            )
    keeps = mesh.pp.size > 1 if reshard_after_forward is None else not reshard_after_forward
    return Plan(planned, replicas, keeps, cpu_offload)


def _root_of(model: nn.Module) -> nn.Module:
    """The module that is called: what `torch.compile` has wrapped, or the model whose parts a pipeline runs."""
    inner = model._modules.get("_orig_mod") or vars(model).get("_model")
    root = _root_of(inner) if isinstance(inner, nn.Module) else model
    if type(root).forward is nn.Module.forward:
        raise ConfigError(
            f"A {type(root).__name__} has no forward, at which its weights could be gathered. Shard each module in it."
        )
    return root


def _children_first(module: nn.Module) -> list[nn.Module]:
    return list(
        dict.fromkeys([*(part for each in module.children() for part in _children_first(each)), module])
    )


def _check_unsharded(root: nn.Module, held: Iterable[ShardedTensorInfo]) -> None:
    if under_fsdp(root) or wrapped_in_ddp(root) or any(map(wrapped_in_ddp, root.children())):
        raise ConfigError(
            "DDP or FSDP2 already reduces this model's gradients. Shard a model that has neither."
        )
    for each in held:
        if owner_of(each.tensor) is not None:
            raise ConfigError(
                f"A DistributedOptimizer has {each.name}. Close it, and use a plain optimizer after fully_shard."
            )
        if each.tensor._backward_hooks or each.tensor._post_accumulate_grad_hooks:
            raise ConfigError(
                f"{each.name} has a gradient hook, which would be lost when FSDP2 replaces the parameter. Remove it, "
                "and edit the shard's .grad after backward."
            )
        if not each.tensor.ndim or not each.tensor.is_contiguous():
            raise ConfigError(
                f"{each.name} has shape {list(each.tensor.shape)} and strides {list(each.tensor.stride())}, but FSDP2 "
                "shards only contiguous parameters of one dimension or more. Reshape it."
            )


def _check_given(
    units: object, root: nn.Module, can_stand_alone: Callable[[nn.Module], bool]
) -> list[nn.Module]:
    given: list[Any] = list(units) if isinstance(units, Iterable) else [None]
    names = {part: name for name, part in root.named_modules()}
    for part in given:
        if not isinstance(part, nn.Module) or part not in names:
            raise ConfigError(f"units must be a list of the model's submodules, but has {part!r:.80}.")
        if part is not root and next(part.parameters(), None) is not None and not can_stand_alone(part):
            raise ConfigError(
                f"{names[part]} can't be a unit, since it has no forward or shares a weight with a module outside "
                "it. Leave it out of units."
            )
    return given


def _group_of(own: list[ShardedTensorInfo], mesh: Mesh) -> Group:
    experts = [each.name for each in own if each.sharding.expert]
    if not experts or mesh.expert_dp.ranks == mesh.dp_cp.ranks:
        return mesh.dp_cp
    if dense := [each.name for each in own if not each.sharding.expert]:
        raise LayoutError(
            f"{experts[0]} is summed over mesh.expert_dp and {dense[0]} over mesh.dp_cp, so they can't be gathered "
            "together. Keep the experts' weights in a module of their own, and call that module."
        )
    return mesh.expert_dp


def _gathered_dtype(own: list[ShardedTensorInfo]) -> torch.dtype | None:
    """FSDP2 casts all of a unit or none of it, and reduces in one type."""
    trained = next((each for each in own if each.tensor.requires_grad), None)
    if trained is None:
        return None
    dtype = _computing_dtype(trained)
    narrow = dtype.itemsize < 4
    for each in own:
        if _computing_dtype(each) != dtype and (each.tensor.requires_grad or narrow):
            raise ConfigError(
                f"{trained.name} computes in {dtype} and {each.name} in {_computing_dtype(each)}, but they are "
                "gathered together. Give them one type, pass param_dtype=, or part them with units=."
            )
    return dtype if narrow else None


def _computing_dtype(held: ShardedTensorInfo) -> torch.dtype:
    """An adapter's factors are stored wide, and multiply in their weight's type."""
    weight = adapted_weight(*held.places[0])
    return (held.tensor if weight is None else weight).dtype
