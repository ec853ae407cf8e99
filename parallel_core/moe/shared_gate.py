"""The gate on the shared experts' output (Qwen2-MoE)."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from parallel_core._weights.declared import DeclaredModule
from parallel_core._weights.randomness import Init, Uniform
from parallel_core._weights.sharding import Sharding
from parallel_core.comm.group import Group
from parallel_core.moe.wide_linear import WideLinear


class SharedGate(DeclaredModule):
    """The sigmoid of a linear of width 1, whole on every rank. With sequence parallelism its gradient is summed."""

    def __init__(
        self, hidden: int, group: Group, sequence_parallel: bool, init: Init | None, **placed: Any
    ) -> None:
        partial_over = group if sequence_parallel else None
        record = Sharding.replicated(
            (1, hidden), partial_over=partial_over, init=init or Uniform(hidden**-0.5), role="router"
        )
        super().__init__({"weight": record}, copies=group, **placed)

    def forward(self, x: Tensor) -> Tensor:
        logits = WideLinear.apply(x.flatten(0, -2), self._with_grad_reduction("weight"), None)
        return logits.sigmoid().view(*x.shape[:-1], 1)
