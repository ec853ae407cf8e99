"""The torch twins of `parallel_kernels.fp8`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_kernels._twins import activations, norms
from parallel_kernels.fp8 import BLOCK, Source, has_compact_scales, top_exponent, width_of
from parallel_kernels.rows import as_rows


def _matrix(source: Source) -> Tensor:
    """The source's values, in fp32."""
    x, rounded, function, grad, mean, rstd, weight, bias = source
    if rstd is not None and weight is not None:
        gain = 1 + weight.float() if function == "one_plus_norm" else weight
        x = (x.float() if mean is None else x - mean[:, None]) * rstd[:, None] * gain
        x = x if bias is None else x + bias
    elif function:
        (gate, up), x = x.tensor_split(2, 1), x.new_empty(x.shape[0], width_of(x, function, grad))
        if grad is None:
            activations.gated_forward(x, gate, up, function)
        else:
            activations.gated_backward(x, gate, up, grad, function)
    return x.to(rounded).float()


def _bits(x: Tensor) -> Tensor:
    return x.view(torch.int32) & 0x7FFFFFFF


def _write_maxima(maxima: Tensor, source: Source, scaling: str) -> None:
    bits = _bits(_matrix(source))
    if not bits.numel():
        maxima.zero_()
    else:
        maxima.copy_(bits.amax() if scaling == "tensor" else torch.cat([bits.amax(1), bits.amax(0)]))


def cast_maxima(
    maxima: Tensor, x: Tensor, rounded: torch.dtype, function: str, grad: Tensor | None, scaling: str
) -> None:
    _write_maxima(maxima, Source(x, rounded, function, grad), scaling)


def norm_maxima(
    maxima: Tensor | None,
    summed: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    center: bool,
    one_plus: bool,
    rounded: torch.dtype,
    scaling: str,
) -> None:
    norms.norm_forward(x.new_empty(x.shape), summed, mean, rstd, x, residual, None, None, eps, center, False)
    if maxima is not None:
        x = as_rows(x if summed is None else summed)
        function = "one_plus_norm" if one_plus else "norm"
        _write_maxima(maxima, Source(x, rounded, function, None, mean, rstd, weight, bias), scaling)


def _write_layout(values: Tensor, scales: Tensor, x: Tensor, maxima: Tensor | None, scaling: str) -> None:
    outer, inner = values.shape
    x = F.pad(x, (0, inner - x.shape[1], 0, outer - x.shape[0]))
    x = x[:, None] if maxima is not None else x.unflatten(1, (-1, BLOCK))
    if maxima is not None:
        largest = maxima[:, None]
    elif scaling == "square":
        largest = _bits(x).unflatten(0, (-1, BLOCK)).amax((1, 3)).repeat_interleave(BLOCK, 0)
    else:
        largest = _bits(x).amax(2)
    exponent = largest >> 23
    power = ((exponent + (1 - top_exponent(values.dtype))).clamp_(min=1) << 23).view(torch.float32)
    values.copy_((x / power[..., None]).flatten(1))
    power = power.masked_fill(exponent == 0xFF, torch.nan)
    compact = scaling == "square" and has_compact_scales(inner)
    scales.copy_(power[::BLOCK] if compact else power.t().reshape(scales.shape))


def scaled_cast(
    values: Tensor | None,
    scales: Tensor | None,
    columns: Tensor | None,
    column_scales: Tensor | None,
    x: Tensor,
    rounded: torch.dtype,
    function: str,
    grad: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    maxima: Tensor | None,
    _dtype: torch.dtype,
    scaling: str,
    *_layouts: bool,
) -> None:
    x, along, down = _matrix(Source(x, rounded, function, grad, mean, rstd, weight, bias)), maxima, maxima
    if maxima is not None and scaling == "row":
        along, down = maxima.split_with_sizes(list(x.shape))
    if values is not None and scales is not None:
        _write_layout(values, scales, x, along, scaling)
    if columns is not None and column_scales is not None:
        _write_layout(columns, column_scales, x.t(), down, scaling)
