"""Grouped products in FP8, with a scale for each row of both factors.

The weights' gradients stay in the input's type. They sum down the rows of one expert, which in FP8 would need scales
for each expert's columns and its rows padded to 16; and FP8 matmuls can't add to an fp32 bucket.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from parallel_core import _torch
from parallel_core.backends.grouped_matmul import GroupedGemm, ProductArgs
from parallel_core.backends.weight_casts import reused_cast
from parallel_kernels import fp8, grouped
from parallel_kernels.hardware import capabilities


def _cast(x: Tensor, dtype: torch.dtype, rows: bool, columns: bool) -> Any:
    source = fp8.Source(x, dtype)
    return fp8.cast(
        source, fp8.find_maxima(source, "row"), capabilities(x.device).fp8[0], "row", rows, columns
    )


def _cast_stack(weight: Tensor, dtype: torch.dtype, *, columns: bool, later_columns: bool = False) -> Any:
    """The stack is cast as one tall matrix. So experts share their columns' scales, which are powers of two."""
    make = partial(_cast, weight.flatten(0, 1), dtype)
    if not _torch.may_compile():
        kept = reused_cast(weight, ("row", dtype), columns or later_columns, partial(make, True))
        if kept is not None:
            return kept
    return make(not columns, columns)


class ScaledGroupedGemm(GroupedGemm):
    def output(
        self, backend: str, x: Tensor, weight: Tensor, args: ProductArgs, *, for_input: bool
    ) -> Tensor:
        if not x.shape[0]:
            return super().output(backend, x, weight, args, for_input=for_input)
        left = _cast(x, x.dtype, True, False)
        right = _cast_stack(weight, x.dtype, columns=False, later_columns=for_input)
        scales = left.scales[0], right.scales.view(weight.shape[:2])
        factors = left.values, right.values.view(weight.shape)
        return grouped.scaled_product(backend, *scales, x.dtype, True, *factors, *args)

    def input_grad(
        self, backend: str, grad: Tensor, weight: Tensor, ends: Tensor, sources: Tensor | None, full: bool
    ) -> Tensor:
        if not grad.shape[0]:
            return super().input_grad(backend, grad, weight, ends, sources, full)
        left, right = _cast(grad, grad.dtype, True, False), _cast_stack(weight, grad.dtype, columns=True)
        groups, outputs, inputs = weight.shape
        scales = left.scales[0], right.column_scales.expand(groups, inputs)
        factors = left.values, right.columns.view(inputs, groups, outputs).transpose(0, 1)
        return grouped.scaled_product(
            backend, *scales, grad.dtype, False, *factors, ends, sources, None, None, full
        )


SCALED_GROUPED = ScaledGroupedGemm()
