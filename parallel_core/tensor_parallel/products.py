"""The two parallel linears as functions of inputs with any leading dimensions."""

from __future__ import annotations

import math

from torch import Tensor

from parallel_core._autograd.linear import WHOLE, ColumnLinear, Overlap, RowLinear, apply_linear
from parallel_core.backends import matmul
from parallel_core.backends.native import NATIVE, Backend
from parallel_core.comm.collectives import rows_per_rank
from parallel_core.comm.group import Group
from parallel_core.errors import InputError


def _rows(x: Tensor, weight: Tensor, sequence_parallel: bool) -> Tensor:
    if sequence_parallel and x.ndim < 2:
        raise InputError(
            f"Sequence parallelism needs tokens on dimension 0, but the shape is {tuple(x.shape)}."
        )
    dtype = matmul.compute_dtype(x)
    if not x.is_floating_point() or dtype != matmul.compute_dtype(weight):
        raise InputError(
            f"The input is {x.dtype} and the weight is {weight.dtype}. Cast one, or use autocast."
        )
    return x.to(dtype).reshape(math.prod(x.shape[:-1]), x.shape[-1])


def column_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    group: Group,
    sequence_parallel: bool,
    overlap: Overlap = WHOLE,
    backend: Backend = NATIVE,
) -> Tensor:
    """All tokens times this rank's output features."""
    rows = _rows(x, weight, sequence_parallel)
    out = apply_linear(ColumnLinear, rows, weight, bias, group, sequence_parallel, overlap, backend)
    leading = (x.shape[0] * group.size, *x.shape[1:-1]) if sequence_parallel else x.shape[:-1]
    return out.view(*leading, weight.shape[0])


def row_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    group: Group,
    sequence_parallel: bool,
    overlap: Overlap = WHOLE,
    backend: Backend = NATIVE,
) -> Tensor:
    """The sum over ranks of their input features' products."""
    rows = _rows(x, weight, sequence_parallel)
    leading = (rows_per_rank(x.shape[0], group), *x.shape[1:-1]) if sequence_parallel else x.shape[:-1]
    out = apply_linear(RowLinear, rows, weight, bias, group, sequence_parallel, overlap, backend)
    return out.view(*leading, weight.shape[0])
