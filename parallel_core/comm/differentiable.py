"""Collectives with their backward passes.

They keep one convention: a tensor that is whole on every rank of a group has its whole gradient on each.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from parallel_core.comm.collectives import all_gather, all_reduce, reduce_scatter, rows_per_rank
from parallel_core.comm.group import Group, GroupLike
from parallel_core.errors import InputError


def _contiguous_copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _move(x: Tensor, group: Group, how: str) -> Tensor:
    if how == "keep_rows":
        rows = rows_per_rank(x.shape[0], group)
        # A view would keep all the other rows alive.
        return _contiguous_copy(x.narrow(0, group.rank * rows, rows))
    if how == "all_gather":
        return all_gather(x, group).wait()
    if how == "reduce_scatter":
        return reduce_scatter(x, group).wait()
    if how == "all_reduce":
        return all_reduce(_contiguous_copy(x), group).wait()
    return x.view_as(x)


class _Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, forward_op: str, backward_op: str) -> Tensor:
        ctx.group, ctx.forward_op, ctx.backward_op = group, forward_op, backward_op
        return _move(x, group, forward_op)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        if torch.is_grad_enabled():  # Someone wants the gradient of this gradient.
            return _Pair.apply(grad, ctx.group, ctx.backward_op, ctx.forward_op), None, None, None
        return _move(grad, ctx.group, ctx.backward_op), None, None, None


def _pair(x: Tensor, group: GroupLike, forward_op: str, backward_op: str) -> Tensor:
    group = Group.of(group)
    if x.ndim == 0 and forward_op not in ("identity", "all_reduce"):
        raise InputError("Tokens lie on dimension 0, but this tensor is a scalar.")
    return x if group.size == 1 else _Pair.apply(x, group, forward_op, backward_op)


def scatter_tokens(x: Tensor, group: GroupLike) -> Tensor:
    """Keep this rank's rows of a tensor that is whole on every rank: `[T, ...]` gives `[T / n, ...]`.

    Backward all-gathers.
    """
    return _pair(x, group, "keep_rows", "all_gather")


def gather_tokens(x: Tensor, group: GroupLike, *, partial_grad: bool = False) -> Tensor:
    """Join the rows of all ranks: `[T / n, ...]` gives `[T, ...]`.

    Backward keeps this rank's rows, which is right if all ranks go on to compute the same thing. If each
    computes a different part, as with split weights, pass `partial_grad=True` and backward reduce-scatters.
    """
    return _pair(x, group, "all_gather", "reduce_scatter" if partial_grad else "keep_rows")


def sum_grads(x: Tensor, group: GroupLike) -> Tensor:
    """Return `x`, and all-reduce its gradient. Use it where a whole tensor enters work that is split."""
    return _pair(x, group, "identity", "all_reduce")


def sum_partials(x: Tensor, group: GroupLike, *, scatter: bool = False) -> Tensor:
    """Add up the ranks' partial results. With `scatter=True`, keep only this rank's rows of the sum."""
    if scatter:
        return _pair(x, group, "reduce_scatter", "all_gather")
    return _pair(x, group, "all_reduce", "identity")
