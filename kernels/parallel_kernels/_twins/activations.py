"""The twins of `parallel_kernels.activations`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_kernels._twins.blocks import column_sums_for, row_blocks, store, widen

_APPROXIMATE = {"gelu": "none", "gelu_tanh": "tanh"}


def _activate(x: Tensor, activation: str) -> Tensor:
    return F.silu(x) if activation == "silu" else F.gelu(x, approximate=_APPROXIMATE[activation])


def _input_grad(grad: Tensor, x: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        return torch.ops.aten.silu_backward(grad, x)
    return torch.ops.aten.gelu_backward(grad, x, approximate=_APPROXIMATE[activation])


def _biased(rows: Tensor, bias: Tensor | None) -> Tensor:
    rows = widen(rows)
    return rows if bias is None else rows + bias.to(rows.dtype)


def gated_forward(product: Tensor, gate: Tensor, up: Tensor, activation: str) -> None:
    for gate_rows, up_rows, out in row_blocks(gate, up, product):
        torch.mul(_activate(widen(gate_rows), activation), up_rows, out=out)


def gated_backward(fused_grad: Tensor, gate: Tensor, up: Tensor, grad: Tensor, activation: str) -> None:
    width = gate.shape[-1]
    for gate_rows, up_rows, grad_rows, out in row_blocks(gate, up, grad, fused_grad):
        gate_rows, grad_rows = widen(gate_rows), widen(grad_rows)
        torch.mul(_input_grad(grad_rows, gate_rows, activation), up_rows, out=out[:, :width])
        torch.mul(_activate(gate_rows, activation), grad_rows, out=out[:, width:])


def bias_activation_forward(activated: Tensor, x: Tensor, bias: Tensor | None, activation: str) -> None:
    for rows, out in row_blocks(x, activated):
        out.copy_(_activate(_biased(rows, bias), activation))


def bias_activation_backward(
    x_grad: Tensor,
    bias_grad: Tensor | None,
    x: Tensor,
    bias: Tensor | None,
    grad: Tensor,
    activation: str,
    _bias_dtype: torch.dtype | None,
) -> None:
    bias_sums = column_sums_for(bias_grad, x)
    for rows, grad_rows, out in row_blocks(x, grad, x_grad):
        result = _input_grad(widen(grad_rows), _biased(rows, bias), activation)
        out.copy_(result)
        if bias_sums is not None:
            bias_sums += result.sum(0)
    store(bias_grad, bias_sums)
