"""Adds up the pieces that kernels yield. A piece that is the whole result is never copied."""

from __future__ import annotations

import torch
from torch import Tensor

from parallel_core.attention import kernels
from parallel_core.attention.blocks import Block, Rows
from parallel_core.attention.call import Call, Output, Saved
from parallel_kernels.rows import wide_dtype


class Softmax:
    """The attention of `q` over the keys that it has met so far. Pieces that overlap merge in at least fp32."""

    def __init__(self, q: Tensor, value_width: int) -> None:
        self._q, self._shape = q, (*q.shape[:2], value_width)
        self._sums: tuple[Tensor, Tensor] | None = None
        self._finite = False  # Every query has seen a key.

    @property
    def started(self) -> bool:
        return self._sums is not None

    def add(self, piece: Output, *, overlaps: bool) -> None:
        """`overlaps` says that its queries may have met keys before."""
        rows, part, part_lse, finite = piece
        if self._sums is None and rows.are_all(self._shape[0]):
            self._sums = (part, part_lse) if part.ndim == 3 else (part.flatten(0, 1), part_lse.flatten(0, 1))
            self._finite = finite
            return
        out, lse = self._sums or self._empty(part.dtype)
        self._sums = out.to(lse.dtype) if overlaps else out, lse
        out, lse = map(rows.of, self._sums)
        if overlaps:
            # The share is NaN for a query that has seen no key in either.
            out.lerp_(part.to(out.dtype), (part_lse - lse).sigmoid_().nan_to_num_(0)[..., None])
            lse.copy_(torch.logaddexp(lse, part_lse))
        else:
            out.copy_(part)
            lse.copy_(part_lse)

    def result(self, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
        """The output, and the log-sum-exp as `Saved` has it."""
        out, lse = self._sums or self._empty(self._q.dtype)
        if sinks is not None:
            total = torch.logaddexp(lse, sinks)
            out, lse = out.mul_((lse - total).exp_().nan_to_num_(0)[..., None]), total
        # For a query with no key, any finite value makes backward's weights 0 and not NaN.
        if not self._finite:
            lse.nan_to_num_(torch.nan, torch.inf, 0)
        out = out if out.dtype == self._q.dtype else out.to(self._q.dtype)
        # `out` may be a view of a kernel's result, and autograd lets nobody write to a Function's views.
        return out.contiguous().detach(), lse

    def _empty(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        lse = self._q.new_full(self._shape[:2], -torch.inf, dtype=wide_dtype(self._q))
        return self._q.new_zeros(self._shape, dtype=dtype), lse


class Gradient:
    """The gradient of one operand so far."""

    def __init__(self, operand: Tensor) -> None:
        self._operand = operand
        self.value: Tensor | None = None

    def add(self, rows: Rows, part: Tensor, *, overlaps: bool) -> None:
        if self.value is None and rows.are_all(self._operand.shape[0]):
            self.value = part if part.ndim == 3 else part.flatten(0, 1)
            return
        value = part.new_zeros(self._operand.shape) if self.value is None else self.value
        self.value = value.to(wide_dtype(value)) if overlaps else value
        (rows.of(self.value).add_ if overlaps else rows.of(self.value).copy_)(part)

    def result(self) -> Tensor:
        like, value = self._operand, self.value
        if value is None:
            return like.new_zeros(like.shape)
        return value if value.dtype == like.dtype else value.to(like.dtype)


def add_gradients(
    totals: tuple[Gradient, ...], saved: Saved, block: Block, call: Call, bias_grad: Tensor | None = None
) -> None:
    """Add one block's share to the gradients of q, k and v, and to that of the bias."""
    if not saved.q.numel() or not saved.k.numel():
        return
    kernel = kernels.choose(saved.q, saved.v, block, call)
    overlaps = [kernel.tiled or total.value is not None for total in totals]
    for run, *parts, part_bias in kernel.backward(saved, block, call):
        sides = (run.queries, run.keys, run.keys)
        for total, rows, part, shared in zip(totals, sides, parts, overlaps, strict=True):
            total.add(rows, part, overlaps=shared)
        if bias_grad is not None and part_bias is not None:
            corner = run.of(bias_grad)
            broadcast = [dim for dim in range(4) if corner.shape[dim] < part_bias.shape[dim]]
            corner += part_bias.sum(broadcast, keepdim=True, dtype=corner.dtype) if broadcast else part_bias
