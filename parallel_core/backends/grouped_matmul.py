"""The products of `matmul` for a stack of weights, each of which has its own run of rows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_core._devices import to_device
from parallel_core.backends import matmul
from parallel_kernels.hardware import capabilities

Rows: TypeAlias = Sequence[Tensor]
"""All the rows as one tensor, or apart: a tensor for each weight."""

_MAX_GROUPS = 1023  # The limit of torch's GPU kernel.


class Segments:
    """How many consecutive rows belong to each weight. The host knows them, so no product needs a sync."""

    def __init__(self, sizes: Sequence[int], device: torch.device) -> None:
        self.sizes, self._device = list(sizes), device

    @cached_property
    def ends(self) -> Tensor:
        ends = torch.tensor(list(accumulate(self.sizes)), dtype=torch.int32, device="cpu")
        return to_device(ends, self._device)

    def of(self, x: Rows) -> Rows:
        return x[0].split_with_sizes(self.sizes) if len(x) == 1 else x

    def new_rows(self, like: Tensor, width: int, apart: bool) -> Rows:
        return [like.new_empty(size, width) for size in (self.sizes if apart else [sum(self.sizes)])]


def _has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 and capabilities(device).grouped_matmul


def describe(weight: Tensor) -> str:
    """What a stack of weights gets here and now, where its sizes allow."""
    grouped = _has_kernel(weight.device, matmul.compute_dtype(weight))
    return "grouped matmul where the sizes allow" if grouped else "matmul for each expert"


def _in_one_call(segments: Segments, *factors: Tensor, apart: bool = False) -> bool:
    return (
        not apart
        and len(factors) == 2
        and _has_kernel(factors[0].device, factors[0].dtype)
        and len(segments.sizes) <= _MAX_GROUPS
        and all(
            x.numel() and x.is_contiguous() and x.data_ptr() % 16 == 0 and x.shape[-1] * x.itemsize % 16 == 0
            for x in factors
        )
    )


def output(x: Rows, weight: Tensor, bias: Tensor | None, segments: Segments, *, apart: bool) -> Rows:
    """`[R, in]` times `[groups, out, in]`, plus `[groups, out]`."""
    aligned = weight.shape[1] * weight.itemsize % 16 == 0
    if bias is None and aligned and _in_one_call(segments, *x, weight, apart=apart):
        return [F.grouped_mm(x[0], weight.mT, offs=segments.ends)]
    out = segments.new_rows(weight, weight.shape[1], apart)
    for index, (rows, result) in enumerate(zip(segments.of(x), segments.of(out), strict=True)):
        if bias is None:
            torch.mm(rows, weight[index].t(), out=result)
        else:
            torch.addmm(bias[index], rows, weight[index].t(), out=result)
    return out


def input_grad(grad: Rows, weight: Tensor, segments: Segments, *, apart: bool) -> Rows:
    if _in_one_call(segments, *grad, weight, apart=apart):
        return [F.grouped_mm(grad[0], weight, offs=segments.ends)]
    out = segments.new_rows(weight, weight.shape[2], apart)
    for rows, matrix, result in zip(segments.of(grad), weight, segments.of(out), strict=True):
        torch.mm(rows, matrix, out=result)
    return out


def weight_grad(grad: Rows, x: Rows, segments: Segments, into: Tensor | None = None) -> Tensor:
    """The stack's gradient, or `into` with it added. A weight with no rows gets zeros."""
    if _in_one_call(segments, *grad, *x):
        out = F.grouped_mm(grad[0].t(), x[0], offs=segments.ends)
        for index, size in enumerate(segments.sizes):
            if not size:  # torch does not promise to write a product over no rows.
                out[index].zero_()
        return out if into is None else into.add_(out)
    out = x[0].new_empty(len(segments.sizes), grad[0].shape[1], x[0].shape[1]) if into is None else into
    for grad_rows, rows, result in zip(segments.of(grad), segments.of(x), out, strict=True):
        if into is None:
            torch.mm(grad_rows.t(), rows, out=result)
        elif rows.shape[0]:
            matmul.weight_grad(grad_rows, rows, result)
    return out


def bias_grad(grad: Rows, segments: Segments) -> Tensor:
    out = grad[0].new_empty(len(segments.sizes), grad[0].shape[1])
    for rows, result in zip(segments.of(grad), out, strict=True):
        torch.sum(rows, 0, out=result)
    return out
