"""A linear's products for a stack of weights, each of which has its own run of rows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_core._devices import to_device
from parallel_core.backends import matmul
from parallel_kernels.hardware import capabilities
from parallel_kernels.products import add_product

_MAX_GROUPS = 1023  # The limit of torch's GPU kernel.


class Segments:
    """How many consecutive rows belong to each weight. The host knows them, so no product needs a sync."""

    def __init__(self, sizes: Sequence[int], device: torch.device) -> None:
        self.sizes, self._device = list(sizes), device

    @cached_property
    def ends(self) -> Tensor:
        ends = torch.tensor(list(accumulate(self.sizes)), dtype=torch.int32, device="cpu")
        return to_device(ends, self._device)

    def owners(self) -> Tensor:
        """For each row, the index of its weight."""
        rows = torch.arange(sum(self.sizes), dtype=torch.int32, device=self._device)
        return torch.bucketize(rows, self.ends, right=True)

    def split(self, x: Tensor) -> Sequence[Tensor]:
        return x.split_with_sizes(self.sizes)


def _has_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 and capabilities(device).grouped_matmul


def describe(weight: Tensor) -> str:
    """What a stack of weights gets here and now, where its sizes allow."""
    grouped = _has_kernel(weight.device, matmul.compute_dtype(weight))
    return "grouped matmul where the sizes allow" if grouped else "matmul for each expert"


def _in_one_call(segments: Segments, left: Tensor, right: Tensor) -> bool:
    return (
        _has_kernel(left.device, left.dtype)
        and len(segments.sizes) <= _MAX_GROUPS
        and all(
            x.numel() and x.is_contiguous() and x.data_ptr() % 16 == 0 and x.shape[-1] * x.itemsize % 16 == 0
            for x in (left, right)
        )
    )


def output(x: Tensor, weight: Tensor, bias: Tensor | None, segments: Segments) -> Tensor:
    """`[R, in]` times `[groups, out, in]`, plus `[groups, out]`."""
    aligned = weight.shape[1] * weight.itemsize % 16 == 0
    if aligned and _in_one_call(segments, x, weight):
        out = F.grouped_mm(x, weight.mT, offs=segments.ends)
        return out if bias is None else out.add_(bias.index_select(0, segments.owners()))
    out = x.new_empty(x.shape[0], weight.shape[1])
    for index, (rows, result) in enumerate(zip(segments.split(x), segments.split(out), strict=True)):
        matmul.PLAIN.output(rows, weight[index], None if bias is None else bias[index], result)
    return out


def input_grad(grad: Tensor, weight: Tensor, segments: Segments) -> Tensor:
    if _in_one_call(segments, grad, weight):
        return F.grouped_mm(grad, weight, offs=segments.ends)
    out = grad.new_empty(grad.shape[0], weight.shape[2])
    for rows, matrix, result in zip(segments.split(grad), weight, segments.split(out), strict=True):
        torch.mm(rows, matrix, out=result)
    return out


def weight_grad(
    grad: Tensor, x: Tensor, segments: Segments, into: Tensor | None = None, *, overwrite: bool = False
) -> Tensor:
    """The stack's gradient, or `into` with it added or written. A weight with no rows gets zeros."""
    if _in_one_call(segments, grad, x):
        out = F.grouped_mm(grad.t(), x, offs=segments.ends)
        for index, size in enumerate(segments.sizes):
            if not size:  # torch does not promise to write a product over no rows.
                out[index].zero_()
        return out if into is None else (into.copy_ if overwrite else into.add_)(out)
    out = x.new_empty(len(segments.sizes), grad.shape[1], x.shape[1]) if into is None else into
    for grad_rows, rows, result in zip(segments.split(grad), segments.split(x), out, strict=True):
        if into is None:
            torch.mm(grad_rows.t(), rows, out=result)
        elif rows.shape[0]:
            add_product(result, grad_rows.t(), rows, overwrite=overwrite)
        elif overwrite:
            result.zero_()
    return out


def bias_grad(grad: Tensor, segments: Segments) -> Tensor:
    if _in_one_call(segments, grad, grad):
        # A bias is the weight of a feature that is always 1. Eight of those fill the 16 bytes that a row needs.
        return weight_grad(grad, grad.new_ones(grad.shape[0], 8), segments)[..., 0]
    out = grad.new_empty(len(segments.sizes), grad.shape[1])
    for rows, result in zip(segments.split(grad), out, strict=True):
        torch.sum(rows, 0, out=result)
    return out
