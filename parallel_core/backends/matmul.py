"""The three matrix products of a linear layer, on 2-D tensors of one dtype."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_kernels.products import add_product


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which `F.linear` would multiply `x`: autocast's where that applies, else its own."""
    device = x.device.type
    if device != "meta" and x.dtype != torch.float64 and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return x.dtype


def no_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """A context with autocast off. The meta device has none to turn off."""
    return nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


def output(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
    if out is None:
        return F.linear(x, weight, bias)
    return torch.mm(x, weight.t(), out=out) if bias is None else torch.addmm(bias, x, weight.t(), out=out)


def input_grad(grad: Tensor, weight: Tensor, out: Tensor | None = None) -> Tensor:
    return grad @ weight if out is None else torch.mm(grad, weight, out=out)


def weight_grad(grad: Tensor, x: Tensor, into: Tensor | None = None) -> Tensor:
    """The weight's gradient, or `into` with that gradient added."""
    return grad.t() @ x if into is None else add_product(into, grad.t(), x)
