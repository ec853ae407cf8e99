"""What stands between the two linears of an MLP or an expert."""

from __future__ import annotations

from typing import Literal, TypeAlias

import torch.nn.functional as F
from torch import Tensor

import parallel_kernels as kernels

Activation: TypeAlias = Literal["gelu", "gelu_tanh", "silu", "relu"]


def activate(activation: Activation, gated: bool, x: Tensor, bias: Tensor | None = None) -> Tensor:
    """If `gated`, `x` holds the gate and then the up projection. Only a plain GELU takes a bias."""
    if activation in ("gelu", "gelu_tanh"):
        form: Literal["tanh", "none"] = "tanh" if activation == "gelu_tanh" else "none"
        if gated:
            return kernels.geglu(x, None, approximate=form)
        return kernels.bias_gelu(x, bias, approximate=form).to(x.dtype)
    if activation == "silu":
        return kernels.swiglu(x, None) if gated else F.silu(x)
    if gated:
        gate, up = x.tensor_split(2, -1)
        return F.relu(gate) * up
    return F.relu(x)


def inner_unit(ffn_hidden: int, ranks: int) -> int:
    """Shares that are multiples of 8 keep GPU matmuls on their fast path when the group does not divide."""
    return 8 if ffn_hidden % 8 == 0 and ffn_hidden >= 64 * ranks else 1
