"""A column-parallel linear on a bare weight, as an output layer that is tied to an embedding needs."""

from __future__ import annotations

from torch import Tensor

from parallel_core._autograd.linear import Settings, apply_linear
from parallel_core.comm.group import Group


def column_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, group: Group, sequence_parallel: bool
) -> Tensor:
    """All tokens times this rank's output features."""
    return apply_linear("column", x, weight, bias, Settings(group, sequence_parallel))
