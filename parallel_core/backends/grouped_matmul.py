"""A linear's products for a stack of weights, each of which has its own run of rows."""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

import parallel_kernels as kernels
from parallel_core._devices import host_list, on_host, to_device
from parallel_core.backends.matmul import compute_dtype
from parallel_core.errors import InputError
from parallel_kernels import grouped
from parallel_kernels.backend import forced_backend
from parallel_kernels.checks import check_values
from parallel_kernels.hardware import capabilities

# The arguments of `grouped.product` after its factors: ends, sources, bias, bias_factors and full.
ProductArgs: TypeAlias = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, bool]


class Segments(NamedTuple):
    """Which consecutive rows belong to each weight.

    Attributes:
        ends: int32 `[groups]` on the device: where each weight's rows end.
        full: The host knows that no row is past the last end.
        slots: `[T, k]`, if the rows are copies of tokens: those of each token.
        sources: With `slots`, the token of each row.
    """

    ends: Tensor
    full: bool
    slots: Tensor | None
    sources: Tensor | None


def segments_of(x: Tensor, counts: Tensor, slots: Tensor | None = None, rows: int | None = None) -> Segments:
    """Runs of these sizes among the rows of `x`; or with `slots`, among `rows` copies of them. It needs no sync."""
    sizes = host_list(counts) if on_host(counts) else None
    if rows is None and sizes is not None:
        rows = sum(sizes)
    rows = x.shape[0] if slots is None else slots.numel() if rows is None else min(rows, slots.numel())
    if sizes is not None and (sum(sizes) > rows or min(sizes, default=0) < 0):
        raise InputError(
            f"counts is {sizes}, for {max(rows, 0)} rows. Give counts from 0 up that add up to no more than that."
        )
    with torch.no_grad():
        ends, valid, sources = grouped.locate_rows(
            forced_backend(), x, to_device(counts, x.device), slots, rows
        )
    if sizes is None:
        check_values(valid, "counts must be from 0 up, and add up to no more than the number of rows")
    return Segments(ends, sizes is not None and sum(sizes) == rows, slots, sources)


class GroupedGemm:
    """The two products that read the weights. A weight's own gradient is `weight_grad` on every back end."""

    def output(
        self, backend: str, x: Tensor, weight: Tensor, args: ProductArgs, *, for_input: bool
    ) -> Tensor:
        """The forward product. `for_input` says that `input_grad` will follow."""
        return grouped.product(backend, x, weight.to(x.dtype), *args)

    def input_grad(
        self, backend: str, grad: Tensor, weight: Tensor, ends: Tensor, sources: Tensor | None, full: bool
    ) -> Tensor:
        return grouped.product(backend, grad, weight.to(grad.dtype).mT, ends, sources, None, None, full)


PLAIN_GROUPED = GroupedGemm()


def weight_grad(
    backend: str,
    dtype: torch.dtype,
    grad: Tensor,
    x: Tensor,
    ends: Tensor,
    grad_sources: Tensor | None,
    x_sources: Tensor | None,
    into: Tensor | None = None,
    *,
    overwrite: bool = False,
) -> Tensor:
    """The stack's gradient as `dtype`, or `into` with it added or written. A weight with no rows gets zeros."""
    operands = grad, x, ends, grad_sources, x_sources, dtype
    if into is None:
        return grouped.outer_product(backend, *operands, False)
    grouped.outer_product.fill(backend, (into,), *operands, not overwrite)
    return into


def describe(weight: Tensor, *, fp8: bool = False) -> str:
    """What a stack of weights gets here and now."""
    record, dtype = capabilities(weight.device), compute_dtype(weight)
    own = (
        "triton grouped matmul" if kernels.backend_for(weight) == "triton" else "torch matmul for each expert"
    )
    by_torch = dtype == torch.bfloat16 and record.grouped_matmul and (record.fp8_grouped_matmul or not fp8)
    return f"torch grouped matmul where it serves, else {own}" if by_torch else own
