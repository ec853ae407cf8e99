"""Lets plain `nn.Linear` layers take part in the split backward."""

from __future__ import annotations

from typing import TypeVar

import torch
from torch import Tensor, nn

from parallel_core._autograd.linear import Settings, apply_linear
from parallel_core.backends.matmul import compute_dtype
from parallel_core.comm.group import Group

M = TypeVar("M", bound=nn.Module)
_ONE_RANK = Settings(Group())


def defer_weight_grads(module: M) -> M:
    """Let every plain `nn.Linear` in `module` defer its weight gradient when a schedule asks for that.

    The layers are changed in place, into a subclass with the same parameters and results, and `module` is
    returned. Subclasses of `nn.Linear` are left alone. The library's own linears need no such call.
    """
    for part in module.modules():
        if type(part) is nn.Linear:
            part.__class__ = DeferringLinear
    return module


class DeferringLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        dense = input.ndim and input.layout == torch.strided and not input.is_nested
        same_dtype = input.is_floating_point() and compute_dtype(input) == compute_dtype(self.weight)
        if not (dense and same_dtype and self.weight.requires_grad):
            return super().forward(input)
        return apply_linear("column", input, self.weight, self.bias, _ONE_RANK)
