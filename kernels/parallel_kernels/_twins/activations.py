"""The twins of `parallel_kernels.activations`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_kernels.blocks import column_sums_for, row_blocks, store, widen
from parallel_kernels.rows import wide_dtype

_APPROXIMATE = {"gelu": "none", "gelu_tanh": "tanh"}


def _activate(x: Tensor, activation: str) -> Tensor:
    if activation == "relu":
        return x.relu()
    return F.silu(x) if activation == "silu" else F.gelu(x, approximate=_APPROXIMATE[activation])


def _input_grad(grad: Tensor, x: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        return torch.ops.aten.silu_backward(grad, x)
    if activation == "relu":
        return torch.ops.aten.threshold_backward(grad, x, 0)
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
    for gate_rows, up_rows, grad_rows, out in row_blocks(gate, up, grad, fused_grad):
        _write_gated_grads(out, gate_rows, up_rows, widen(grad_rows), activation, alpha, limit, offset)


def _write_gated_grads(
    out: Tensor,
    gate: Tensor,
    up: Tensor,
    grad: Tensor,
    activation: str,
    alpha: float,
    limit: float,
    offset: float,
) -> tuple[Tensor, Tensor]:
    """Returns the two factors of the activation. The first is the caller's to change."""
    width, (first, second) = gate.shape[-1], _factors(gate, up, limit, offset)
    steep, activated = first if alpha == 1 else first * alpha, _steepened(first, activation, alpha)
    torch.mul(_input_grad(grad, steep, activation), second, out=out[:, :width])
    torch.mul(activated, grad, out=out[:, width:])
    if limit:
        out[:, :width].masked_fill_(widen(gate) > limit, 0)
        out[:, width:].masked_fill_(widen(up).abs() > limit, 0)
    return activated, second


def _column(weights: Tensor | None) -> Tensor | None:
    return None if weights is None else weights[:, None]


def weighted_forward(
    result: Tensor,
    x: Tensor,
    weights: Tensor | None,
    activation: str,
    gated: bool,
    alpha: float,
    limit: float,
    offset: float,
) -> None:
    for rows, weight, out in row_blocks(x, _column(weights), result):
        if gated:
            gate, up = rows.tensor_split(2, 1)
            gate, up = _factors(gate, up, limit, offset)
            activated = _steepened(gate, activation, alpha).mul_(up)
        else:
            activated = _activate(widen(rows), activation)
        torch.mul(activated, 1 if weight is None else weight, out=out)


def weighted_backward(
    x_grad: Tensor,
    weights_grad: Tensor | None,
    x: Tensor,
    weights: Tensor | None,
    grad: Tensor,
    _for_weights: bool,
    activation: str,
    gated: bool,
    *options: Any,
) -> None:
    for rows, weight, grad_rows, out, dots in row_blocks(
        x, _column(weights), grad, x_grad, _column(weights_grad)
    ):
        weighted = widen(grad_rows) if weight is None else widen(grad_rows) * weight.to(wide_dtype(x))
        if gated:
            gate, up = rows.tensor_split(2, 1)
            activated, up = _write_gated_grads(out, gate, up, weighted, activation, *options)
        else:
            out.copy_(_input_grad(weighted, widen(rows), activation))
        if dots is not None:
            activated = activated.mul_(up) if gated else _activate(widen(rows), activation)
            dots.copy_(activated.mul_(grad_rows).sum(1, keepdim=True))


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
