"""Puts any token-wise module between sequence-parallel layers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from parallel_core.errors import ConfigError
from parallel_core.group import Group, GroupLike
from parallel_core.logical import declared_shardings
from parallel_core.sharding import Sharding

# These would give another answer on a share of the tokens than on all of them.
_NOT_TOKEN_WISE = (nn.modules.batchnorm._BatchNorm, nn.MultiheadAttention, nn.RNNBase)


class SequenceParallel(nn.Module):
    """Runs a module on this rank's tokens, and completes its gradients over the group.

    The module must treat each token on its own, as a norm, a gate or an adapter does. Its parameters stay
    whole on every rank and keep their logical names; backward all-reduces their gradients. Layers inside it
    that declare a group look after their own. Use `pc.Dropout` in it, since torch's draws a mask for each rank.

    Attributes:
        module: The wrapped module.
    """

    def __init__(self, module: nn.Module, *, group: GroupLike) -> None:
        super().__init__()
        self.module, self.group = module, Group.of(group)
        declared = declared_shardings(module)
        parallel = {
            owner
            for (owner, _), record in declared.items()
            if any(other.process_group for other in record.split_over) or record.partial_boxes
        }
        self._records: dict[str, Sharding] = {}
        for path, owner in module.named_modules():
            if isinstance(owner, _NOT_TOKEN_WISE):
                raise ConfigError(
                    f"{type(owner).__name__} mixes tokens, so it can't run on a share of them. Call "
                    "gather_tokens before it and scatter_tokens after it instead."
                )
            if owner in parallel:
                continue
            for name, parameter in owner.named_parameters(path, recurse=False):
                record = declared.get((owner, name.rpartition(".")[2])) or Sharding.replicated(
                    parameter.shape
                )
                boxes = tuple(replace(box, partial_over=self.group) for box in record.boxes)
                self._records[name] = replace(record, boxes=boxes)

    def shardings(self) -> dict[str, Sharding]:
        """The wrapped module's plain parameters are replicated, with partial gradients."""
        return {f"module.{name}": record for name, record in self._records.items()}

    def logical_names(self) -> dict[str, str]:
        """The wrapper adds nothing to logical names."""
        return {"module": ""}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module."""
        if self.group.size == 1:
            return self.module(*args, **kwargs)
        parameters = dict(self.module.named_parameters(remove_duplicate=False))
        completed = {name: record.complete_grad(parameters[name]) for name, record in self._records.items()}
        return torch.func.functional_call(self.module, completed, args, kwargs, tie_weights=False)
