"""Lets plain `nn.Linear` layers take part in the split backward."""

from __future__ import annotations

from typing import TypeVar

import torch
from torch import Tensor, nn

from parallel_core._autograd.linear import WHOLE, ColumnLinear, apply_linear
from parallel_core.backends import matmul
from parallel_core.backends.native import NATIVE
from parallel_core.comm.group import Group

M = TypeVar("M", bound=nn.Module)
_ONE_RANK = Group()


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
        dtype = matmul.compute_dtype(input)
        plain = (
            input.is_floating_point() and input.ndim and input.layout == torch.strided and not input.is_nested
        )
        if dtype != matmul.compute_dtype(self.weight) or not plain or not self.weight.requires_grad:
            return super().forward(input)
        rows = input if input.ndim == 2 else input.reshape(input.shape[:-1].numel(), input.shape[-1])
        out = apply_linear(
            ColumnLinear, rows.to(dtype), self.weight, self.bias, _ONE_RANK, False, WHOLE, NATIVE
        )
        return out if input.ndim == 2 else out.view(*input.shape[:-1], self.out_features)
