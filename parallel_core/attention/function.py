"""Attention under autograd.

The backward is our own, because torch's operators drop the gradient of the log-sum-exp, through which blocks and
sinks are merged. Given the output and log-sum-exp of whole rows, a kernel's backward gives its block's exact share.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from parallel_core.attention import kernels
from parallel_core.attention.blocks import Block
from parallel_core.attention.cache import Cache
from parallel_core.attention.call import Call, Saved
from parallel_core.attention.mask import Mask, decoding_block, to_blocks, with_filled_slots
from parallel_core.attention.sums import Gradient, Softmax, add_gradients
from parallel_core.backends.matmul import first_order, no_autocast
from parallel_core.errors import InputError
from parallel_kernels.rows import wide_dtype


class Schedule(Protocol):
    """The blocks of a call, and where their keys come from."""

    def visit(self, k: Tensor, v: Tensor) -> Iterable[tuple[Block, Tensor, Tensor]]:
        """Each block of the forward pass, with its keys and values."""
        ...

    def backward(self, saved: Saved, call: Call, bias_grad: Tensor | None) -> list[Tensor]:
        """Return the gradients of q, k and v, and add to that of the bias."""
        ...


class Local(NamedTuple):
    """The schedule of a call whose keys are all on this rank."""

    blocks: list[Block]

    @staticmethod
    def of(mask: Mask, q: Tensor, k: Tensor, v: Tensor, call: Call, cache: Cache | None = None) -> Local:
        narrow = kernels.takes_any_lengths(q, v, call)
        if (
            cache is not None
            and cache.length >= cache._one_range_from
            and cache.new == 1
            and narrow
            and mask.allowed is None
        ):
            return Local([decoding_block(cache, mask)])
        if cache is not None:
            cache._host_reads += 1
            if cache.length and mask.keys.stride != cache.capacity:
                mask = with_filled_slots(mask, cache)
        blocks = to_blocks(mask, q, k, narrow=narrow)
        if call.bias is not None and not mask.dense:
            _check_corners(call.bias, blocks)
        return Local(blocks)

    def visit(self, k: Tensor, v: Tensor) -> Iterable[tuple[Block, Tensor, Tensor]]:
        return [(block, k, v) for block in self.blocks]

    def backward(self, saved: Saved, call: Call, bias_grad: Tensor | None) -> list[Tensor]:
        totals = Gradient(saved.q), Gradient(saved.k), Gradient(saved.v)
        for block in self.blocks:
            add_gradients(totals, saved, block, call, bias_grad)
        return [total.result() for total in totals]


def _check_corners(bias: Tensor, blocks: list[Block]) -> None:
    runs = [run for block in blocks for run in block.runs]
    queries = max((run.query_offset + run.queries.length for run in runs), default=0)
    keys = max((run.key_offset + run.keys.length for run in runs), default=0)
    if bias.shape[2] < queries or bias.shape[3] < keys:
        raise InputError(
            f"position_bias has shape {tuple(bias.shape[1:])}. It needs at least {queries} queries and {keys} keys."
        )


def backward(saved: Saved, schedule: Schedule, call: Call) -> list[Tensor | None]:
    """The gradients of q, k, v, the bias and the sinks."""
    bias, wide = call.bias if call.bias_grad else None, wide_dtype(saved.q)
    bias_grad, sinks_grad = None if bias is None else bias.new_zeros(bias.shape, dtype=wide), None
    saved = saved if saved.grad.is_contiguous() else saved._replace(grad=saved.grad.contiguous())
    with no_autocast(saved.q.device):
        if call.max_logits is not None and len(saved.lse):
            # What padding attends to differs between kernels, and padding has no gradient.
            peaks = saved.lse.where(saved.grad.any(-1), -torch.inf).amax(0)
            torch.maximum(call.max_logits, peaks, out=call.max_logits)
        grads = schedule.backward(saved, call, bias_grad)
        if call.sinks is not None:
            means = (saved.grad.to(wide) * saved.out).sum(-1)
            sinks_grad = -((call.sinks - saved.lse).exp_() * means).sum(0)
    return [*grads, None if bias_grad is None else bias_grad.to(saved.q.dtype), sinks_grad]


class Attend(torch.autograd.Function):
    """With `None` for `ctx`, `forward` is a plain function that also returns each query's log-sum-exp."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None,
        sinks: Tensor | None,
        schedule: Schedule,
        call: Call,
    ) -> Any:
        softmax = Softmax(q, v.shape[-1])
        with no_autocast(q.device):
            for block, keys, values in schedule.visit(k, v):
                if q.numel() and k.numel():
                    kernel = kernels.choose(q, v, block, call)
                    overlaps = kernel.tiled or softmax.started
                    for piece in kernel.forward(q, keys, values, block, call):
                        softmax.add(piece, overlaps=overlaps)
            out, lse = softmax.result(sinks)
        if ctx is None:
            return out, lse
        plain = bias is None and sinks is None
        ctx.schedule, ctx.call = schedule, call if plain else call._replace(bias=None, sinks=None)
        ctx.save_for_backward(q, k, v, out, lse, bias, sinks)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Unpacking may recompute the layer, with its collectives, so it comes before a schedule posts any.
        *tensors, bias, sinks = ctx.saved_tensors
        call = ctx.call if bias is None and sinks is None else ctx.call._replace(bias=bias, sinks=sinks)
        return *backward(Saved(grad, *tensors), ctx.schedule, call), None, None
