"""The products of `matmul` for a stack of weights, each of which has its own run of rows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, cached_property
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_core.backends import matmul
from parallel_kernels.pages import on_huge_pages

_MAX_GROUPS = 1023  # The limit of torch's GPU kernel.


class Segments:
    """How many consecutive rows belong to each weight. The host knows them, so no product needs a sync."""

    def __init__(self, sizes: Sequence[int], device: torch.device) -> None:
        self.sizes, self._device = list(sizes), device

    @cached_property
    def ends(self) -> Tensor:
        ends = torch.tensor(list(accumulate(self.sizes)), dtype=torch.int32, device="cpu")
        return ends.to(self._device, non_blocking=True)

    def of(self, x: Tensor) -> tuple[Tensor, ...]:
        return x.split_with_sizes(self.sizes)


@cache
def _has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """Elsewhere `F.grouped_mm` is missing, or is itself a loop that first reads the sizes back."""
    if device.type != "cuda" or torch.version.hip is not None:
        return False
    return dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)


def _in_one_call(segments: Segments, *factors: Tensor) -> bool:
    return (
        _has_kernel(factors[0].device, factors[0].dtype)
        and len(segments.sizes) <= _MAX_GROUPS
        and all(
            x.numel() and x.is_contiguous() and x.data_ptr() % 16 == 0 and x.shape[-1] * x.itemsize % 16 == 0
            for x in factors
        )
    )


def output(x: Tensor, weight: Tensor, bias: Tensor | None, segments: Segments) -> Tensor:
    """`[R, in]` times `[groups, out, in]`, plus `[groups, out]`."""
    if bias is None and weight.shape[1] * x.itemsize % 16 == 0 and _in_one_call(segments, x, weight):
        return F.grouped_mm(x, weight.mT, offs=segments.ends)
    out = on_huge_pages(x.new_empty(x.shape[0], weight.shape[1]))
    for index, (rows, matrix, result) in enumerate(
        zip(segments.of(x), weight.mT, segments.of(out), strict=True)
    ):
        if bias is None:
            torch.mm(rows, matrix, out=result)
        else:
            torch.addmm(bias[index], rows, matrix, out=result)
    return out


def input_grad(grad: Tensor, weight: Tensor, segments: Segments) -> Tensor:
    if _in_one_call(segments, grad, weight):
        return F.grouped_mm(grad, weight, offs=segments.ends)
    out = on_huge_pages(grad.new_empty(grad.shape[0], weight.shape[2]))
    for rows, matrix, result in zip(segments.of(grad), weight, segments.of(out), strict=True):
        torch.mm(rows, matrix, out=result)
    return out


def weight_grad(grad: Tensor, x: Tensor, segments: Segments, into: Tensor | None = None) -> Tensor:
    """The stack's gradient, or `into` with it added. A weight with no rows gets zeros."""
    if _in_one_call(segments, grad, x):
        out = F.grouped_mm(grad.t(), x, offs=segments.ends)
        for index, size in enumerate(segments.sizes):
            if not size:  # torch does not promise to write a product over no rows.
                out[index].zero_()
        return out if into is None else into.add_(out)
    out = on_huge_pages(x.new_empty(len(segments.sizes), grad.shape[1], x.shape[1])) if into is None else into
    for grad_rows, rows, result in zip(segments.of(grad), segments.of(x), out, strict=True):
        if into is None:
            torch.mm(grad_rows.t(), rows, out=result)
        elif rows.shape[0]:
            matmul.weight_grad(grad_rows, rows, result)
    return out


def bias_grad(grad: Tensor, segments: Segments) -> Tensor:
    out = grad.new_empty(len(segments.sizes), grad.shape[1])
    for rows, result in zip(segments.of(grad), out, strict=True):
        torch.sum(rows, 0, out=result)
    return out
