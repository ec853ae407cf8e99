"""The models, optimizers and options that `DistributedOptimizer` can't serve, each with what to do instead."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from parallel_core.data_parallel.copies import Placement
from parallel_core.dtensors import is_dtensor
from parallel_core.errors import ConfigError

_NEED_MATRICES = ("Adafactor", "Muon")
_UNSUPPORTED = {"LBFGS": "runs a line search of its own", "SparseAdam": "needs sparse gradients"}


def check_model(model: nn.Module, placements: Sequence[Placement], chosen: Sequence[Tensor]) -> None:
    wrapped = any(isinstance(part, nn.parallel.DistributedDataParallel) for part in model.modules())
    if wrapped or any(is_dtensor(each.held.tensor) for each in placements):
        raise ConfigError(
            "DDP or FSDP2 already reduces this model's gradients. Use a plain optimizer with it, or give "
            "DistributedOptimizer the model without it."
        )
    known = {each.held.tensor for each in placements}
    for tensor in chosen:
        if tensor not in known:
            raise ConfigError(
                f"param_groups has a tensor of shape {tuple(tensor.shape)} that is no parameter of the model. "
                "Pass a module that contains all of them, such as an nn.ModuleDict."
            )
    for held in (each.held for each in placements):
        if held.tensor.is_meta:
            raise ConfigError(
                f"{held.name} is on the meta device. Call pc.initialize(model, seed=...) first."
            )
        if held.tensor.requires_grad and (held.tensor.is_complex() or held.tensor.element_size() < 2):
            raise ConfigError(
                f"{held.name} is {held.tensor.dtype}, but only real parameters of 16 bits or more can be trained."
            )


def check_optimizer(optimizer_class: object, trained: Sequence[Placement], *, shard_state: bool) -> None:
    if not callable(optimizer_class) or isinstance(optimizer_class, torch.optim.Optimizer):
        raise ConfigError(
            f"optimizer_class must be a class such as torch.optim.AdamW, but is a {type(optimizer_class).__name__}. "
            "Pass its options as keywords."
        )
    names = [
        kind.__name__ for kind in getattr(getattr(optimizer_class, "func", optimizer_class), "__mro__", ())
    ]
    for name in names:
        if name in _UNSUPPORTED:
            raise ConfigError(
                f"{name} {_UNSUPPORTED[name]}, so it can't be distributed. Use another optimizer."
            )
        if name not in _NEED_MATRICES:
            continue
        if shard_state:
            raise ConfigError(f"{name} needs whole matrices, not flat shares. Pass shard_state=False.")
        for held in (each.held for each in trained):
            if any(box.size != box.shape for box in held.sharding.boxes):
                raise ConfigError(
                    f"{name} needs whole matrices, but {held.name} is split across ranks. Use tp=1, or an "
                    "element-wise optimizer such as AdamW."
                )
