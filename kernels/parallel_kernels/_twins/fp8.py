"""The torch twin of `parallel_kernels.fp8`."""

import torch
from torch import Tensor

from parallel_kernels.fp8 import top_exponent


def scaled_cast(
    scale: Tensor,
    values: Tensor | None,
    columns: Tensor | None,
    x: Tensor,
    dtype: torch.dtype,
    plain: bool,
    transposed: bool,
) -> None:
    largest = x.abs().amax().float() if x.numel() else torch.zeros_like(scale)
    exponent = (largest.view(torch.int32) >> 23) & 0xFF
    power = ((exponent + (1 - top_exponent(dtype))).clamp_(min=1) << 23).view(torch.float32)
    scale.copy_(power.masked_fill(exponent == 0xFF, torch.nan))
    scaled = x.float() / power
    rounded = scaled.to(dtype) if values is None else values.copy_(scaled)
    if columns is not None:
        stored = columns.view(torch.uint8)
        stored[:, : x.shape[0]].copy_(rounded.view(torch.uint8).t())
        stored[:, x.shape[0] :].zero_()
