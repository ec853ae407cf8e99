"""Other libraries' wrappers and savers, known by name so that none of those libraries is imported."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

from parallel_core.comm.group import Group
from parallel_core.errors import CheckpointError

T = TypeVar("T")

# The attribute under which each keeps the optimizer or scheduler that has all the state.
_HOLDERS = {
    "AcceleratedOptimizer": "optimizer",
    "AcceleratedScheduler": "scheduler",
    "_FabricOptimizer": "optimizer",
    "LightningOptimizer": "optimizer",
}
_CHILDREN: dict[str, dict[str, str | None]] = {
    "AveragedModel": {"module": ""},
    "DataParallel": {"module": ""},
    "_FabricModule": {"_forward_module": "", "_original_module": None},
    "PeftModel": {"base_model": ""},
    "PeftMixedModel": {"base_model": ""},
    "BaseTuner": {"model": ""},
    "BaseTunerLayer": {"base_layer": ""},
    "ModulesToSaveWrapper": {"original_module": ""},
}
_RANK_ZERO_SAVERS = {
    ("accelerate.accelerator", "save_model"): "accelerator.save_model",
    ("accelerate.accelerator", "save_state"): "accelerator.save_state",
    ("lightning.fabric.strategies.strategy", "save_checkpoint"): "fabric.save",
    ("lightning_fabric.strategies.strategy", "save_checkpoint"): "fabric.save",
    ("transformers.modeling_utils", "save_pretrained"): "transformers' save_pretrained",
}
_PACKAGES = {"accelerate", "lightning", "lightning_fabric", "peft", "pytorch_lightning", "torch"}


def look_up(table: Mapping[str, T], value: object) -> T | None:
    """The row of the nearest class of `value` that the table names, if it is one of those libraries'."""
    for kind in type(value).__mro__:
        if kind.__name__ in table and kind.__module__.partition(".")[0] in _PACKAGES:
            return table[kind.__name__]
    return None


def unwrap(value: Any) -> Any:
    """The optimizer or scheduler that accelerate or Lightning has wrapped. Anything else is returned as it is."""
    while attribute := look_up(_HOLDERS, value):
        value = getattr(value, attribute)
    return value


def child_names(module: nn.Module) -> dict[str, str | None]:
    """If the module is a wrapper: `""` for the child that it wraps, and `None` for a second way to that child."""
    names = dict(look_up(_CHILDREN, module) or {})
    # PEFT stacks one wrapper for each adapted parameter of a layer, and gives all their adapters one name.
    if "base_layer" in names and look_up(_CHILDREN, module._modules.get("base_layer")) == names:
        return {}
    return names


def refuse_rank_zero_save(part: object, groups: Iterable[Group]) -> None:
    """Call it from the `state_dict()` of what differs between the ranks of `groups`.

    Only the call stack tells a framework that will write rank 0's dict alone from a user who saves each rank's.
    """
    group = next((group for group in groups if group.size > 1), None)
    frame = None if group is None else inspect.currentframe()
    while frame is not None:
        if saver := _RANK_ZERO_SAVERS.get((frame.f_globals.get("__name__", ""), frame.f_code.co_name)):
            raise CheckpointError(
                f"{saver} writes rank 0's state_dict() alone, but that of {type(part).__name__} is one rank's part "
                "and the others would be lost. Call dist_checkpointing.save on every rank. For whole weights, "
                "use pc.full_state_dict(model)."
            )
        frame = frame.f_back


def refuse_torch_checkpoint(shard: Tensor) -> None:
    """Call it on a tensor of a `state_dict()` that differs between ranks.

    `torch.distributed.checkpoint` takes plain tensors of one name for copies, unless they say how they are written.
    `__getstate__` keeps both attributes out of the files of `torch.save`.
    """
    if type(shard) is Tensor:
        vars(shard).update(__create_write_items__=_refuse_write, __getstate__=dict)


def _refuse_write(name: str, _: Tensor) -> None:
    raise CheckpointError(
        f"{name} is one rank's shard, but torch.distributed.checkpoint would take the other ranks' for copies of it "
        "and lose them. Give it dist_checkpointing.to_torch({'model': model}, mesh=mesh), not state_dict()."
    )
