"""Refuses a `DistributedDataParallel` that would spoil the model, before its constructor has done so.

That constructor overwrites every rank's weights with the first rank's, and Fabric, accelerate and transformers'
`Trainer` all call it over the whole world without asking. It calls nothing of the model's that could object, so
the check is a hook on torch's registration of submodules, which sees `self.module = module`.
"""

from __future__ import annotations

import weakref

import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from parallel_core._autograd.grad_owners import owner_of
from parallel_core._weights.logical import declared_shardings, spread_groups
from parallel_core.errors import ConfigError, LayoutError

_WITHOUT_DDP = (
    "fabric.setup, accelerator.prepare and transformers' Trainer wrap a model in DDP over all ranks. Under Fabric, "
    "use a strategy whose setup_module returns the model; under accelerate, prepare_model(model, "
    "evaluation_mode=True); in place of Trainer, one of those two or a loop of your own."
)
_wrappers: weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]] = weakref.WeakKeyDictionary()


def wrapped_in_ddp(module: nn.Module) -> bool:
    """Whether a DDP that still exists holds this module, at any depth."""
    return module in _wrappers and _wrappers[module]() is not None


def _check(ddp: nn.Module, name: str, model: nn.Module | None) -> None:
    if not isinstance(ddp, DistributedDataParallel) or name != "module" or model is None:
        return
    reduced = {p: path for path, p in model.named_parameters() if path not in ddp.parameters_to_ignore}
    if taken := next((path for parameter, path in reduced.items() if owner_of(parameter)), None):
        raise ConfigError(
            f"A DistributedOptimizer sums the gradient of {taken} over the data ranks, and DDP would average it as "
            f"well. Use DDP with a plain optimizer, or DistributedOptimizer with no DDP. {_WITHOUT_DDP}"
        )
    differing = [(group, "different layers") for group in spread_groups(model)]
    for (owner, attribute), record in declared_shardings(model).items():
        if path := reduced.get(owner._parameters.get(attribute)):  # type: ignore[arg-type]
            differing += [(group, f"different parts of {path}") for group in record.split_over]
    ranks = set(dist.get_process_group_ranks(ddp.process_group))
    for group, what in differing:
        if len(shared := sorted(ranks.intersection(group.ranks))) > 1:
            raise LayoutError(
                f"DDP takes ranks {shared[0]} and {shared[1]} for copies, but they hold {what}, which it would "
                "overwrite. Give it process_group=mesh.dp_cp.process_group, or use DistributedOptimizer with no "
                f"DDP. {_WITHOUT_DDP}"
            )
    _wrappers.update(dict.fromkeys(model.modules(), weakref.ref(ddp)))


register_module_module_registration_hook(_check)
