"""How a linear layer finds its adapter, and how that is switched on and off."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor

from parallel_core._autograd.linear import Settings, apply_linear

FACTORS = ("lora_A", "lora_B")


def factor_names(weight: str) -> list[str]:
    """The attributes of a weight's A and B."""
    return [weight.removesuffix("weight") + factor for factor in FACTORS]


def adapted_weight(layer: torch.nn.Module, attribute: str) -> Tensor | None:
    """The weight that a layer's attribute is a factor of, if it is one."""
    found = (each for name, each in layer._parameters.items() if attribute in factor_names(name))
    return next(found, None)


class Adaptable:
    """A linear layer that `lora` can give an adapter. While it has one, no fused path may read its weight alone."""

    _adapter: Any = None

    def _multiply(
        self,
        kind: Literal["column", "row"],
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        settings: Settings,
    ) -> Tensor:
        if self._adapter is None:
            return apply_linear(kind, x, weight, bias, settings)
        return self._adapter(self, kind, x, weight, bias, settings)


@contextmanager
def adapters_set_to(wanted: Mapping[torch.nn.Module, Any]) -> Iterator[None]:
    """A context in which each of these adapted layers uses the given adapter, or with `None` none."""
    before = {layer: layer._adapter for layer in wanted}
    try:
        for layer, adapter in wanted.items():
            vars(layer)["_adapter"] = adapter
        yield
    finally:
        for layer, adapter in before.items():
            vars(layer)["_adapter"] = adapter


def with_present_adapters(module: torch.nn.Module, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, for a recompute: whenever it runs, the adapters of `module` are on or off as they are now."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return function
    present = {part: part._adapter for part in module.modules() if "_adapter" in vars(part)}
    return adapters_set_to(present)(function) if present else function
