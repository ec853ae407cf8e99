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


def _factors(gate: Tensor, up: Tensor, limit: float, offset: float) -> tuple[Tensor, Tensor]:
    gate = widen(gate)
    if limit:
        gate, up = gate.clamp(max=limit), widen(up).clamp(-limit, limit)
    return gate, widen(up) + offset if offset else up


def _steepened(gate: Tensor, activation: str, alpha: float) -> Tensor:
    return _activate(gate, activation) if alpha == 1 else _activate(gate * alpha, activation) / alpha


def gated_forward(
    product: Tensor,
    gate: Tensor,
    up: Tensor,
    activation: str,
    alpha: float = 1.0,
    limit: float = 0.0,
    offset: float = 0.0,
) -> None:
    for gate_rows, up_rows, out in row_blocks(gate, up, product):
        gate_rows, up_rows = _factors(gate_rows, up_rows, limit, offset)
        torch.mul(_steepened(gate_rows, activation, alpha), up_rows, out=out)


def gated_backward(
    fused_grad: Tensor,
    gate: Tensor,
    up: Tensor,
    grad: Tensor,
    activation: str,
    alpha: float = 1.0,
    limit: float = 0.0,
    offset: float = 0.0,
) -> None:
    width = gate.shape[-1]
    for gate_rows, up_rows, grad_rows, out in row_blocks(gate, up, grad, fused_grad):
        (first, second), grad_rows = _factors(gate_rows, up_rows, limit, offset), widen(grad_rows)
        steep = first if alpha == 1 else first * alpha
        torch.mul(_input_grad(grad_rows, steep, activation), second, out=out[:, :width])
        torch.mul(_steepened(first, activation, alpha), grad_rows, out=out[:, width:])
        if limit:
            out[:, :width].masked_fill_(widen(gate_rows) > limit, 0)
            out[:, width:].masked_fill_(widen(up_rows).abs() > limit, 0)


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
