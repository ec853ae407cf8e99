"""Embeddings and output layers, whose gradient is too large to make anew for each microbatch."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_core import _torch
from parallel_core._autograd.weight_grads import WeightGradQueue, WeightGradSink, accumulate
from parallel_kernels.backend import forced_backend
from parallel_kernels.embedding import embedding_gradient
from parallel_kernels.products import Accumulate
from parallel_kernels.rows import wide_dtype


def accumulate_at_once(table: Tensor) -> Accumulate | None:
    """`accumulate` for one use of a table, or `None` if its gradient can only go to autograd.

    It defers nothing, and it adds to an existing `.grad` outside pipelines too.
    """
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return None
    with WeightGradQueue(defer=False).collecting():
        sink = WeightGradSink(table, defer=False)
    return None if sink._weight is None else partial(accumulate, sink)


def lookup(ids: Tensor, table: Tensor, *, padding_row: int | None = None, has_gaps: bool = False) -> Tensor:
    """`F.embedding`, whose backward sums each row in at least fp32 and adds it to the running total.

    With `has_gaps`, an id outside the table gives zeros.
    """
    differentiated = torch.is_grad_enabled() and table.requires_grad
    if _torch.in_functional_transform():  # The backward is then torch's, which sums in the table's type.
        return _rows(ids, table.to(wide_dtype(table)), padding_row, has_gaps).to(table.dtype)
    if not differentiated or _torch.exporting():
        return _rows(ids, table, padding_row, has_gaps)
    return _Lookup.apply(ids, table, padding_row, has_gaps, accumulate_at_once(table))


def _rows(ids: Tensor, table: Tensor, padding_row: int | None, has_gaps: bool) -> Tensor:
    if not has_gaps:
        return F.embedding(ids, table, padding_row)
    index = ids % table.shape[0]
    rows, gaps = F.embedding(index, table, padding_row), (index != ids)[..., None]
    # torch 2.11 compiles a Function to gradients of zero if its result was last written in place.
    return rows.masked_fill(gaps, 0) if torch.compiler.is_compiling() else rows.masked_fill_(gaps, 0)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        ids: Tensor,
        table: Tensor,
        padding_row: int | None,
        has_gaps: bool,
        accumulate: Accumulate | None,
    ) -> Tensor:
        # A copy, since the caller may refill its ids, or have made them in inference mode.
        ctx.save_for_backward(ids.flatten().clone())
        ctx.rows, ctx.padding_row = table.shape[0], -1 if padding_row is None else padding_row
        ctx.backend, ctx.accumulate = forced_backend(), accumulate
        return _rows(ids, table, padding_row, has_gaps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (ids,) = ctx.saved_tensors
        grad, rows, padding_row = grad.reshape(ids.shape[0], grad.shape[-1]), ctx.rows, ctx.padding_row

        def table_grad(total: Tensor | None, overwrite: bool = False) -> Tensor:
            if total is None:
                return embedding_gradient(ctx.backend, grad, ids, rows, padding_row, True)
            embedding_gradient.fill(ctx.backend, (total,), grad, ids, rows, padding_row, overwrite)
            return total

        result: Tensor | None
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():  # The kernel has no derivative.
            index = ids % rows
            wide = grad.to(wide_dtype(grad)).masked_fill((index != ids)[:, None], 0)
            result = torch.ops.aten.embedding_dense_backward(wide, index, rows, padding_row, False).to(
                grad.dtype
            )
        elif ctx.accumulate is None:
            result = table_grad(None)
        else:
            result = ctx.accumulate(table_grad, write=partial(table_grad, overwrite=True))
        return None, result, None, None, None
