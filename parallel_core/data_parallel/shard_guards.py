"""Keeps optimizers and savers from taking, for a fully sharded model's weights, tensors that are not those."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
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
        self._showing: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._split: dict[str, tuple[nn.Module, str]] = {}
        self._checked: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        for held in (each for each in held_tensors(root) if isinstance(each.tensor, nn.Parameter)):
            self._replaced[held.tensor] = held.name
            if any(group.size > 1 for group in held.declared.split_over):
                self._split[held.name] = held.places[0]
                held.places[0][0].register_state_dict_pre_hook(partial(_refuse_state_dict, held.name))
        _install_hooks()
        _alive.add(self)

    def show_shards(self, module: nn.Module) -> None:
        """Have the root, or a module around it, list each gathered copy's shard in the copy's place.

        A forward with no backward leaves such copies, which `zero_grad` or a new optimizer must not get.
        """
        if module not in self._showing:
            self._showing.add(module)
            vars(module)["named_parameters"] = partial(
                _named_shards, weakref.ref(self), module.named_parameters
            )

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


def _named_shards(
    reference: Callable[[], ShardGuards | None], named: Callable[..., Any], *args: Any, **kwargs: Any
) -> Iterator[tuple[str, Tensor]]:
    if (guards := reference()) is None or guards._in_pass():
        return named(*args, **kwargs)
    shards = _torch.fsdp_shards_of_gathered(guards._root)
    return ((name, shards.get(parameter, parameter)) for name, parameter in named(*args, **kwargs))


@cache
def _install_hooks() -> None:
    """No module knows its optimizer or its parent, so this takes torch's hooks for all of them.

    They stay, since a collected model could otherwise remove one while torch iterates over the hooks.
    """
    register_optimizer_step_pre_hook(_before_step)
    register_module_module_registration_hook(_on_wrapping)


def _on_wrapping(parent: nn.Module, _: str, child: nn.Module | None) -> None:
    """A parent, such as the one that `torch.compile` makes, lists parameters without asking its children."""
    for guards in () if torch.compiler.is_compiling() else list(_alive):
        if child in guards._showing:
            guards.show_shards(parent)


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
