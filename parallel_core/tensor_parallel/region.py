"""Puts any token-wise module between sequence-parallel layers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from parallel_core._weights.dropout import Dropout
from parallel_core._weights.logical import declared_shardings
from parallel_core._weights.sharding import Sharding
from parallel_core._weights.undeclared import NOT_TOKEN_WISE, mixes_tokens
from parallel_core.comm.group import Group, GroupLike


class SequenceParallel(nn.Module):
    """Runs a module on this rank's tokens, and completes its gradients over the group.

    The module must treat each token on its own, as a norm, a gate or an adapter does. Its parameters stay
    whole on every rank and keep their logical names; backward all-reduces their gradients. Layers inside it
    that declare a group look after their own. Use `pc.Dropout` in it, which is given this group; torch's
    draws a mask for each rank. The module may be changed after it is wrapped, as by adding an adapter.

    Attributes:
        module: The wrapped module. Its public attributes, such as `weight`, can be read on the wrapper too.
    """

    _role = "token-wise"  # A region whose tokens are whole undoes its sums.

    def __init__(self, module: nn.Module, *, group: GroupLike) -> None:
        super().__init__()
        self.module, self.group = module, Group.of(group)
        self._splits_tokens = group is not None
        self._outline: list[tuple[str, str]] = []
        self._records: dict[str, Sharding] = {}
        self._survey()

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "module":
                raise
            return getattr(self.module, name)

    def _survey(self) -> dict[str, Tensor]:
        """The module's parameters by path. If it has changed, its records are made again."""
        parts = list(self.module.named_modules())
        # Not named_parameters(): a checkpoint wrapper leaves itself out of those paths.
        parameters: dict[str, Tensor] = {
            f"{path}.{name}" if path else name: parameter
            for path, part in parts
            for name, parameter in part._parameters.items()
            if parameter is not None
        }
        outline = [(path, type(part).__name__) for path, part in parts]
        outline += [(path, str(tuple(parameter.shape))) for path, parameter in parameters.items()]
        if outline != self._outline:
            self._adopt(dict(parts), parameters)
            self._outline = outline
        return parameters

    def _adopt(self, parts: dict[str, nn.Module], parameters: dict[str, Tensor]) -> None:
        for part in parts.values():
            if isinstance(part, NOT_TOKEN_WISE):
                raise mixes_tokens(part)
            if isinstance(part, Dropout) and self._splits_tokens:
                part._join(self.group, True)
        declared = declared_shardings(self.module)
        parallel = {
            owner
            for (owner, _), record in declared.items()
            if any(other._key for other in record.split_over) or record._partial_boxes
        }
        self._records = {}
        for name, parameter in parameters.items():
            path, _, attribute = name.rpartition(".")
            if parts[path] not in parallel:
                record = declared.get((parts[path], attribute)) or Sharding.replicated(parameter.shape)
                boxes = tuple(replace(box, partial_over=self.group) for box in record.boxes)
                self._records[name] = replace(record, boxes=boxes)

    def shardings(self) -> dict[str, Sharding]:
        """The wrapped module's plain parameters are replicated, with partial gradients."""
        self._survey()
        return {f"module.{name}": record for name, record in self._records.items()}

    def logical_names(self) -> dict[str, str]:
        """The wrapper adds nothing to logical names."""
        return {"module": ""}

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module."""
        if self.group.size == 1:
            return self.module(*args, **kwargs)
        parameters = self._survey()
        completed = {name: record.complete_grad(parameters[name]) for name, record in self._records.items()}
        return torch.func.functional_call(self.module, completed, args, kwargs, tie_weights=False)
