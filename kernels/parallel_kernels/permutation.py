"""Moves tokens into the rows that experts work on, and adds the rows up again.

Both directions go token by token and use no atomics, so every sum has one order.
"""

from typing import Any

import torch
from torch import Tensor

from parallel_kernels.backend import forced_backend
from parallel_kernels.checks import check_floats, check_operand
from parallel_kernels.dispatch import Kernel
from parallel_kernels.errors import InputError


def permute(tokens: Tensor, slots: Tensor, num_rows: int, *, gaps: bool = True) -> Tensor:
    """Copy each token into its slots: `out[slots[t, j]] = tokens[t]`.

    Args:
        tokens: `[T, width]`.
        slots: int64 or int32 `[T, k]`. No two may name the same row. One outside `range(num_rows)` is skipped.
        num_rows: The number of rows of the result.
        gaps: Rows that no slot names are zero. `False` promises that there are none, and saves a pass.
    """
    _check(tokens, slots, what="tokens")
    if slots.shape[0] != tokens.shape[0] or num_rows < 0:
        raise InputError(
            f"There are {tokens.shape[0]} tokens, slots for {slots.shape[0]}, and num_rows={num_rows}. Give each token "
            "its slots, and a number of rows from 0 up."
        )
    return _Permute.apply(tokens, slots, num_rows, gaps)


def combine(rows: Tensor, slots: Tensor, weights: Tensor | None = None, *, gaps: bool = True) -> Tensor:
    """Add up each token's rows in at least fp32: `out[t] = sum(weights[t, j] * rows[slots[t, j]])`.

    Args:
        rows: `[R, width]`.
        slots: As for `permute`. One that is skipped adds nothing, and its weight's gradient is zero.
        weights: `[T, k]`, of any floating type. By default, ones.
        gaps: As for `permute`, for the gradient of `rows`.
    """
    _check(rows, slots, what="rows")
    check_operand(weights, slots.shape, rows, what="weights")
    return _Combine.apply(rows, slots, weights, gaps)


def _check(x: Tensor, slots: Tensor, *, what: str) -> None:
    check_floats(x, what=what)
    if x.ndim != 2 or slots.ndim != 2:
        raise InputError(
            f"{what} has shape {list(x.shape)} and slots {list(slots.shape)}. Flatten both to two dimensions."
        )
    check_operand(slots, slots.shape, x, what="slots", dtypes=(torch.int64, torch.int32))


@Kernel
def spread_rows(
    tokens: Tensor, slots: Tensor, weights: Tensor | None, partners: Tensor | None, rows: int, gaps: bool
) -> tuple[Tensor, Tensor | None]:
    """The weighted copies of the tokens; and, for each slot, its token's dot product with its row of `partners`."""
    dots = None if partners is None or weights is None else weights.new_empty(weights.shape)
    return tokens.new_empty(rows, tokens.shape[1]), dots


@Kernel
def sum_rows(rows: Tensor, slots: Tensor, weights: Tensor | None) -> Tensor:
    """The weighted sum of each token's rows."""
    return rows.new_empty(slots.shape[0], rows.shape[1])


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, slots: Tensor, rows: int, gaps: bool) -> Tensor:
        ctx.backend = forced_backend()
        ctx.save_for_backward(slots)
        return spread_rows(ctx.backend, tokens, slots, None, None, rows, gaps)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return sum_rows(ctx.backend, grad, *ctx.saved_tensors, None), None, None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, slots: Tensor, weights: Tensor | None, gaps: bool) -> Tensor:
        ctx.backend, ctx.rows, ctx.gaps = forced_backend(), rows.shape[0], gaps
        ctx.save_for_backward(slots, weights, rows if ctx.needs_input_grad[2] else None)
        return sum_rows(ctx.backend, rows, slots, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        rows_grad, weights_grad = spread_rows(ctx.backend, grad, *ctx.saved_tensors, ctx.rows, ctx.gaps)
        return rows_grad, None, weights_grad, None
