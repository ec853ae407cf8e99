"""Keeps optimizers and savers from taking, for a fully sharded model's weights, tensors that are not those."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from parallel_core import _torch
from parallel_core._weights.logical import held_tensors
from parallel_core.data_parallel.torch_update import needs_matrices_by_name
from parallel_core.errors import CheckpointError, ConfigError

_alive: weakref.WeakSet[ShardGuards] = weakref.WeakSet()


class ShardGuards:
    """Make it before FSDP2 replaces the parameters. It acts for as long as it lives."""

    def __init__(self, root: nn.Module) -> None:
        self._root, self._replaced = root, WeakIdKeyDictionary()
        self._split: dict[str, tuple[nn.Module, str]] = {}
        self._checked: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        for held in (each for each in held_tensors(root) if isinstance(each.tensor, nn.Parameter)):
            self._replaced[held.tensor] = held.name
            if any(group.size > 1 for group in held.declared.split_over):
                self._split[held.name] = held.places[0]
                held.places[0][0].register_state_dict_pre_hook(partial(_refuse_state_dict, held.name))
        _watch_optimizers()
        _alive.add(self)

    def named_shards(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
        """The root's `named_parameters`, with each gathered copy's shard in its place."""
        shards = _torch.fsdp_shards_of_gathered(self._root)
        for name, parameter in type(self._root).named_parameters(self._root, *args, **kwargs):
            yield name, shards.get(parameter, parameter)

    def check(self, optimizer: Optimizer) -> None:
        if self._checked.get(optimizer) == len(optimizer.param_groups):
            return
        shards = _torch.fsdp_shards_of_gathered(self._root)
        names = {parameter: name for name, parameter in self.named_shards()}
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


@cache
def _watch_optimizers() -> None:
    """No module knows its optimizer, so this takes torch's hook for all of them.

    The hook stays, since a collected model could otherwise remove it while torch iterates over the hooks.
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
