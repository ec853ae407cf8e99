"""The Triton kernels of `parallel_kernels.activations`."""

from typing import Any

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
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
        factor = tl.where(x <= 0, 0.0, 1.0)
        slope = 0.0
    elif ACTIVATION == "gelu_tanh":
        factor = tl.sigmoid(x * (x * x * _CUBIC + _LINEAR))
        slope = factor * (1 - factor) * (x * x * 3 * _CUBIC + _LINEAR)
    else:
        factor = 0.5 + 0.5 * tl.erf(x * _SQRT_HALF)
        slope = tl.exp(-0.5 * x * x) * _NORMAL_PEAK
    return x * factor, factor + x * slope


@triton.jit
def _gate(
    gate: tl.tensor,
    up: tl.tensor,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A gated activation, and its derivatives by `gate` and by `up`."""
    if LIMIT != 0:
        # `tl.minimum` would hide a NaN.
        gate_cut, up_cut = gate > LIMIT, tl.abs(up) > LIMIT
        gate = tl.where(gate_cut, LIMIT, gate)
        up = tl.where(up_cut, tl.where(up > 0, LIMIT, -LIMIT), up)
    if OFFSET != 0:
        up += OFFSET
    if ALPHA != 1:
        gate *= ALPHA
    by_up, derivative = _activate(gate, ACTIVATION)
    if ALPHA != 1:
        by_up *= 1 / ALPHA
    product, by_gate = by_up * up, derivative * up
    if LIMIT != 0:
        by_gate, by_up = tl.where(gate_cut, 0.0, by_gate), tl.where(up_cut, 0.0, by_up)
    return product, by_gate, by_up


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
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    tile, _, col = locate(width, COLS)
    row = rows_of(tile, ROWS)
    inside = (row < rows) & (col < width)
    x = read(X + row * x_stride + col, inside)
    if BIAS is not None:
        x += read(BIAS + col, col < width)
    if UP is None:
        result, _derivative = _activate(x, ACTIVATION)
    else:
        up = read(UP + row * up_stride + col, inside)
        result, _by_gate, _by_up = _gate(x, up, ACTIVATION, ALPHA, LIMIT, OFFSET)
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
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    tile, _, col = locate(width, COLS)
    row = rows_of(tile, ROWS)
    inside = (row < rows) & (col < width)
    gate = read(GATE + row * gate_stride + col, inside)
    up = read(UP + row * up_stride + col, inside)
    grad = read(GRAD + row * grad_stride + col, inside)
    _product, by_gate, by_up = _gate(gate, up, ACTIVATION, ALPHA, LIMIT, OFFSET)
    tl.store(FUSED_GRAD + 2 * row * width + col, grad * by_gate, mask=inside)
    tl.store(FUSED_GRAD + (2 * row + 1) * width + col, grad * by_up, mask=inside)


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


@triton.jit
def _unit(
    X: tl.tensor,
    width: tl.tensor,
    inside: tl.tensor,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """An expert's activation, and its derivatives by `X` and, if it is gated, by the up projection behind that."""
    if GATED:
        value, by_x, by_up = _gate(read(X, inside), read(X + width, inside), ACTIVATION, ALPHA, LIMIT, OFFSET)
    else:
        value, by_x = _activate(read(X, inside), ACTIVATION)
        by_up = by_x
    return value, by_x, by_up


@triton.jit(do_not_specialize=["rows"])
def _weighted_forward(
    OUT: tl.tensor,
    X: tl.tensor,
    x_stride: tl.tensor,
    WEIGHTS: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    tile, _, col = locate(width, COLS)
    row = rows_of(tile, ROWS)
    inside = (row < rows) & (col < width)
    value, _by_x, _by_up = _unit(
        X + row * x_stride + col, width, inside, GATED, ACTIVATION, ALPHA, LIMIT, OFFSET
    )
    if WEIGHTS is not None:
        value *= read(WEIGHTS + row, row < rows)
    tl.store(OUT + row * width + col, value, mask=inside)


@triton.jit(do_not_specialize=["rows"])
def _weighted_backward(
    X_GRAD: tl.tensor,
    WEIGHTS_GRAD: tl.tensor,
    X: tl.tensor,
    x_stride: tl.tensor,
    WEIGHTS: tl.tensor,
    GRAD: tl.tensor,
    grad_stride: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
) -> None:
    """A program goes along whole rows, so that it has all of their dot products."""
    row = rows_of(tl.program_id(0), ROWS)
    if WEIGHTS is not None:
        weight = read(WEIGHTS + row, row < rows)
    dots = tl.zeros((ROWS, COLS), tl.float32)
    for first in range(0, width, COLS):
        col = first + tl.arange(0, COLS)[None, :]
        inside = (row < rows) & (col < width)
        value, by_x, by_up = _unit(
            X + row * x_stride + col, width, inside, GATED, ACTIVATION, ALPHA, LIMIT, OFFSET
        )
        grad = read(GRAD + row * grad_stride + col, inside)
        dots += grad * value
        if WEIGHTS is not None:
            grad *= weight
        if GATED:
            tl.store(X_GRAD + 2 * row * width + col, grad * by_x, mask=inside)
            tl.store(X_GRAD + (2 * row + 1) * width + col, grad * by_up, mask=inside)
        else:
            tl.store(X_GRAD + row * width + col, grad * by_x, mask=inside)
    if WEIGHTS_GRAD is not None:
        tl.store(WEIGHTS_GRAD + row, tl.sum(dots, 1)[:, None], mask=row < rows)


def _constants(
    activation: str, alpha: float = 1.0, limit: float = 0.0, offset: float = 0.0
) -> dict[str, Any]:
    return {"ACTIVATION": activation, "ALPHA": alpha, "LIMIT": limit, "OFFSET": offset}


def gated_forward(product: Tensor, gate: Tensor, up: Tensor, *options: Any) -> None:
    inputs = (*strided_rows(gate), None, *strided_rows(up))
    Tiling.of_elements(gate).launch(_activation_forward, product, *inputs, **_constants(*options))


def gated_backward(fused_grad: Tensor, gate: Tensor, up: Tensor, grad: Tensor, *options: Any) -> None:
    inputs = (*strided_rows(gate), *strided_rows(up), *strided_rows(grad))
    Tiling.of_elements(gate).launch(_gated_backward, fused_grad, *inputs, **_constants(*options))


def bias_activation_forward(activated: Tensor, x: Tensor, bias: Tensor | None, activation: str) -> None:
    inputs = (*strided_rows(x), vector(bias), *strided_rows(None))
    Tiling.of_elements(x).launch(_activation_forward, activated, *inputs, **_constants(activation))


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


def _in_fp32(weights: Tensor | None) -> Tensor | None:
    return None if weights is None else weights.float().contiguous()


def weighted_forward(
    result: Tensor, x: Tensor, weights: Tensor | None, activation: str, gated: bool, *options: Any
) -> None:
    inputs, constants = (*strided_rows(x), _in_fp32(weights)), _constants(activation, *options)
    Tiling.of_elements(result).launch(_weighted_forward, result, *inputs, GATED=gated, **constants)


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
    tiling, constants = Tiling.of_elements(grad), _constants(activation, *options)
    arguments = x_grad, weights_grad, *strided_rows(x), _in_fp32(weights), *strided_rows(grad)
    tiling.launch(_weighted_backward, *arguments, programs=tiling.row_tiles, GATED=gated, **constants)
