"""Notices fp16 autocast, under which fp32 weights need a loss scale as fp16 ones do."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from parallel_core import _torch


class AutocastWatch(_torch.Observer):
    """It is its own forward hook, because the loss is scaled after the autocast region has been left.

    Attributes:
        seen: Some training has run under fp16 autocast.
    """

    def __init__(self, device: torch.device) -> None:
        self._device_type = "cpu" if device.type == "meta" else device.type
        self.seen = self._compiled = False
        self._hooks: list[RemovableHandle] = []

    def look(self) -> None:
        kind = self._device_type
        fp16 = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.float16
        if fp16 and torch.is_grad_enabled():
            self.seen = True

    def __call__(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling():
            self._compiled = True
        self.look()

    def hook(self, model: nn.Module) -> None:
        self._hooks += [module.register_forward_pre_hook(self) for module in _outermost(model)]

    def unhook(self) -> None:
        """Hooks switch some fused paths off. But removing one that was compiled would compile the model again."""
        while self._hooks and not self._compiled:
            self._hooks.pop().remove()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_hooks": []}  # A copy of the model has no optimizer.


def _outermost(module: nn.Module) -> Iterator[nn.Module]:
    """The module, or if it is a container that can't be called, the first ones in it that can."""
    if isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
        return
    if type(module).forward is not nn.Module.forward:
        yield module
    else:
        for child in module.children():
            yield from _outermost(child)
