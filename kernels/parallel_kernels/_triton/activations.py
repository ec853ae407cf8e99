"""The Triton kernels of `parallel_kernels.activations`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from parallel_kernels._triton.launch import Tiling, strided_rows, vector
from parallel_kernels._triton.tiles import SUMMING_COLS, ColumnSums, locate, read, rows_of, write_partial

_SQRT_HALF = tl.constexpr(0.7071067811865476)
_NORMAL_PEAK = tl.constexpr(0.3989422804014327)
# (1 + tanh(u)) / 2 is sigmoid(2u), and these are the coefficients of x and x**3 in GELU's 2u.
_LINEAR = tl.constexpr(1.5957691216057308)
_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)


@triton.jit
def _activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The activation and its derivative. Each is `x` times a factor that rises from 0 to 1."""
    if ACTIVATION == "silu":
        factor = tl.sigmoid(x)
        slope = factor * (1 - factor)
    elif ACTIVATION == "gelu_tanh":
        factor = tl.sigmoid(x * (x * x * _CUBIC + _LINEAR))
        slope = factor * (1 - factor) * (x * x * 3 * _CUBIC + _LINEAR)
    else:
        factor = 0.5 + 0.5 * tl.erf(x * _SQRT_HALF)
        slope = tl.exp(-0.5 * x * x) * _NORMAL_PEAK
    return x * factor, factor + x * slope


@triton.jit(do_not_specialize=["rows"])
def _activation_forward(
    OUT: tl.tensor,
    X: tl.tensor,
    x_stride: tl.tensor,
    BIAS: tl.tensor,
    UP: tl.tensor,
    up_stride: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    tile, _, col = locate(width, COLS)
    row = rows_of(tile, ROWS)
    inside = (row < rows) & (col < width)
    x = read(X + row * x_stride + col, inside)
    if BIAS is not None:
        x += read(BIAS + col, col < width)
    result, _derivative = _activate(x, ACTIVATION)
    if UP is not None:
        result *= read(UP + row * up_stride + col, inside)
    tl.store(OUT + row * width + col, result, mask=inside)


@triton.jit(do_not_specialize=["rows"])
def _gated_backward(
    FUSED_GRAD: tl.tensor,
    GATE: tl.tensor,
    gate_stride: tl.tensor,
    UP: tl.tensor,
    up_stride: tl.tensor,
    GRAD: tl.tensor,
    grad_stride: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    tile, _, col = locate(width, COLS)
    row = rows_of(tile, ROWS)
    inside = (row < rows) & (col < width)
    gate = read(GATE + row * gate_stride + col, inside)
    up = read(UP + row * up_stride + col, inside)
    grad = read(GRAD + row * grad_stride + col, inside)
    activated, derivative = _activate(gate, ACTIVATION)
    tl.store(FUSED_GRAD + 2 * row * width + col, grad * up * derivative, mask=inside)
    tl.store(FUSED_GRAD + (2 * row + 1) * width + col, grad * activated, mask=inside)


@triton.jit(do_not_specialize=["rows"])
def _bias_activation_backward(
    X_GRAD: tl.tensor,
    BIAS_PARTIAL: tl.tensor,
    X: tl.tensor,
    x_stride: tl.tensor,
    BIAS: tl.tensor,
    GRAD: tl.tensor,
    grad_stride: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    group, groups, col = locate(width, COLS)
    if BIAS is not None:
        bias = read(BIAS + col, col < width)
    bias_sums = tl.zeros((ROWS, COLS), tl.float32)
    for tile in tl.range(group, tl.cdiv(rows, ROWS), groups, num_stages=STAGES):
        row = rows_of(tile, ROWS)
        inside = (row < rows) & (col < width)
        x = read(X + row * x_stride + col, inside)
        if BIAS is not None:
            x += bias
        _activated, derivative = _activate(x, ACTIVATION)
        grad = read(GRAD + row * grad_stride + col, inside) * derivative
        bias_sums += grad
        tl.store(X_GRAD + row * width + col, grad, mask=inside)
    if BIAS_PARTIAL is not None:
        write_partial(BIAS_PARTIAL, bias_sums, group, col, width)


def gated_forward(product: Tensor, gate: Tensor, up: Tensor, activation: str) -> None:
    inputs = (*strided_rows(gate), None, *strided_rows(up))
    Tiling.of_elements(gate).launch(_activation_forward, product, *inputs, ACTIVATION=activation)


def gated_backward(fused_grad: Tensor, gate: Tensor, up: Tensor, grad: Tensor, activation: str) -> None:
    inputs = (*strided_rows(gate), *strided_rows(up), *strided_rows(grad))
    Tiling.of_elements(gate).launch(_gated_backward, fused_grad, *inputs, ACTIVATION=activation)


def bias_activation_forward(activated: Tensor, x: Tensor, bias: Tensor | None, activation: str) -> None:
    inputs = (*strided_rows(x), vector(bias), *strided_rows(None))
    Tiling.of_elements(x).launch(_activation_forward, activated, *inputs, ACTIVATION=activation)


def bias_activation_backward(
    x_grad: Tensor,
    bias_grad: Tensor | None,
    x: Tensor,
    bias: Tensor | None,
    grad: Tensor,
    activation: str,
    _bias_dtype: torch.dtype | None,
) -> None:
    tiling = Tiling.of_elements(x, max_cols=SUMMING_COLS)
    sums = ColumnSums(tiling, bias_grad)
    arguments = (x_grad, *sums.partials, *strided_rows(x), vector(bias), *strided_rows(grad))
    constants = {"ACTIVATION": activation, "STAGES": sums.stages(x, grad)}
    tiling.launch(_bias_activation_backward, *arguments, programs=sums.programs, **constants)
    sums.finish()
