"""Keeps optimizers and savers from taking, for a fully sharded model's weights, tensors that are not those."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from parallel_core import _torch
from parallel_core._weights.logical import held_tensors
from parallel_core.data_parallel.torch_update import needs_matrices_by_name
from parallel_core.errors import CheckpointError, ConfigError

_alive: weakref.WeakSet[ShardGuards] = weakref.WeakSet()


class ShardGuards:
    """Make it before FSDP2 replaces the parameters. It acts for as long as it lives.

    Args:
        root: The outermost unit.
        in_pass: Whether a pass is running, which needs the gathered copies.
    """

    def __init__(self, root: nn.Module, in_pass: Callable[[], bool]) -> None:
        self._root, self._in_pass, self._replaced = root, in_pass, WeakIdKeyDictionary()
        self._finders: list[dict[str, Callable[[Any], Any]]] = []
        self._split: dict[str, tuple[nn.Module, str]] = {}
        self._checked: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        for held in (each for each in held_tensors(root) if isinstance(each.tensor, nn.Parameter)):
            self._replaced[held.tensor] = held.name
            if any(group.size > 1 for group in held.declared.split_over):
                self._split[held.name] = held.places[0]
                held.places[0][0].register_state_dict_pre_hook(partial(_refuse_state_dict, held.name))
        _watch_optimizers()
        _alive.add(self)

    def show_shards(self) -> None:
        """After FSDP2 has replaced the parameters: have every module list a gathered copy's shard in its place.

        A forward with no backward leaves such copies, which `zero_grad` or a new optimizer must not get.
        """
        for owner, finders in _torch.fsdp_shard_finders(self._root).items():
            vars(owner)["_parameters"] = _ListingShards(owner._parameters, self, len(self._finders))
            self._finders.append(finders)

    def check(self, optimizer: Optimizer) -> None:
        if self._checked.get(optimizer) == len(optimizer.param_groups):
            return
        shards = _torch.fsdp_shards_of_gathered(self._root)
        names = {shards.get(each, each): name for name, each in self._root.named_parameters()}
        split = {getattr(*place): name for name, place in self._split.items()}
        split = {shards.get(parameter, parameter): name for parameter, name in split.items()}
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            if parameter in self._replaced:
                raise ConfigError(
                    f"The optimizer has {self._replaced[parameter]} as it was before fully_shard, so the model "
                    "would never be trained. Make the optimizer, and its parameter groups, after fully_shard."
                )
            if parameter in shards:
                raise ConfigError(
                    f"The optimizer has a gathered copy of {names[shards[parameter]]}, which a forward with no "
                    "backward left in its module, so that weight would never be trained. Make the optimizer first."
                )
            if parameter in split and needs_matrices_by_name(type(optimizer)):
                raise ConfigError(
                    f"{type(optimizer).__name__} needs whole matrices, but {split[parameter]} is split over tp or "
                    "ep. Use an element-wise optimizer, or DistributedOptimizer with data_parallel.Muon."
                )
        self._checked[optimizer] = len(optimizer.param_groups)


class _ListingShards(dict[str, Any]):
    """A module's `_parameters`. Attributes give the gathered copies, but `named_parameters` reads `items`."""

    def __init__(self, parameters: dict[str, Any], guards: ShardGuards, index: int) -> None:
        super().__init__(parameters)
        self._guards, self._index = weakref.ref(guards), index

    def items(self) -> Any:
        if torch.compiler.is_compiling() or (guards := self._guards()) is None or guards._in_pass():
            return super().items()
        finders = guards._finders[self._index]
        return {name: finders[name](x) if name in finders else x for name, x in super().items()}.items()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (list(super().items()),)


@cache
def _watch_optimizers() -> None:
    """No module knows its optimizer, so this takes torch's hook for all of them.

    It stays, since a collected model could otherwise remove it while torch iterates over the hooks.
    """
    register_optimizer_step_pre_hook(_before_step)


@_torch.disable_dynamo
def _before_step(optimizer: Optimizer, *_: object) -> None:
    for guards in list(_alive):
        guards.check(optimizer)


def _refuse_state_dict(name: str, *_: object) -> None:
    raise CheckpointError(
        f"{name} is split over tp or ep, which its DTensor does not show. So full_tensor() and "
        "torch.distributed.checkpoint would take one rank's part of state_dict() for the whole, and lose the others. "
        "Use dist_checkpointing.save or to_torch, or for whole weights pc.full_state_dict(model)."
    )
