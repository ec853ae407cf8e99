"""An adapter's two products, on either side of its layer's local matmul.

They take over the layer's collectives, so that the adapter's terms travel inside the layer's own messages.
`Down` has those of a column linear and `Up` those of a row linear; the other gets a group of one rank.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import parallel_kernels as kernels
from parallel_core._autograd.weight_grads import WeightGradSink, accumulate
from parallel_core.backends.matmul import PLAIN, first_order
from parallel_core.comm.collectives import all_gather, all_reduce, reduce_scatter
from parallel_core.comm.group import Group


class Term(NamedTuple):
    """One logical linear's adapter: its local outputs, and where its rows begin in the stacks of B and of A."""

    first_output: int
    outputs: int
    first_b: int
    first_a: int
    rank: int
    scale: float

    def of_output(self, y: Tensor) -> Tensor:
        return y.narrow(-1, self.first_output, self.outputs)

    def of_low(self, low: Tensor) -> Tensor:
        return low.narrow(-1, self.first_a, self.rank)

    def of_a(self, a: Tensor) -> Tensor:
        return a.narrow(-2, self.first_a, self.rank)

    def of_b(self, b: Tensor) -> Tensor:
        return b.narrow(-2, self.first_b, self.outputs).narrow(-1, 0, self.rank)


class Mask(NamedTuple):
    """What a dropout mask depends on, beside each token's key."""

    p: float
    key: int
    first_feature: int


def _dropped(x: Tensor, keys: Tensor | None, mask: Mask, residual: Tensor | None = None) -> Tensor:
    if keys is None:
        return x
    return kernels.dropout(x, mask.p, keys, key=mask.key, residual=residual, first_feature=mask.first_feature)


def _writable(x: Tensor) -> Tensor:
    """A result of the layer's matmul, which nothing else reads. The compiler finds that out by itself."""
    return x.clone() if torch.compiler.is_compiling() else x.detach()


class Down(torch.autograd.Function):
    """All the tokens of `x`, for the layer's matmul, and `dropout(x) @ a.T`. Of `x`, it saves the local part."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, a: Tensor, keys: Tensor | None, mask: Mask, group: Group, split_tokens: bool
    ) -> tuple[Tensor, Tensor]:
        ctx.mask, ctx.group, ctx.split_tokens, ctx.sink = mask, group, split_tokens, WeightGradSink(a)
        ctx.split_change = group, "tokens" if split_tokens else "whole", "features"
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        a = a.to(x.dtype)
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, a, keys)
        whole = all_gather(x, group).wait() if split_tokens else x.view_as(x)
        return whole, F.linear(_dropped(whole, keys, mask), a)

    @staticmethod
    @first_order
    def backward(ctx: Any, grad_x: Any, grad_low: Tensor) -> tuple[Tensor | None, ...]:
        (x, a, keys), mask, group = ctx.saved_tensors, ctx.mask, ctx.group
        for_input, summed, grad_a = ctx.needs_input_grad[0], None, None

        def with_own_term(total: Tensor) -> Tensor:
            if keys is None:
                return _writable(total).addmm_(grad_low, a)
            return _dropped(grad_low @ a, keys, mask, total)

        if ctx.split_tokens:
            # Scattering the narrow gradient spares gathering the wide input a second time.
            grad_low = reduce_scatter(grad_low, group).wait()
            keys = None if keys is None else keys.view(group.size, -1)[group.rank]
            summed = reduce_scatter(grad_x, group) if for_input else None
        elif for_input:
            summed = all_reduce(with_own_term(grad_x), group)

        def weight_grad(into: Tensor | None, overwrite: bool = False) -> Tensor:
            return PLAIN.weight_grad(grad_low, _dropped(x, keys, mask), into, overwrite=overwrite)

        if x is not None:
            write = partial(weight_grad, overwrite=True)
            grad_a = accumulate(ctx.sink, weight_grad, reads=(grad_low, x), write=write)
        grad_x = None if summed is None else summed.wait()
        if ctx.split_tokens and for_input:
            grad_x = with_own_term(grad_x)
        return grad_x, grad_a, None, None, None, None


class Up(torch.autograd.Function):
    """Adds each term's `scale * low @ b.T` to the layer's local output, in place, and sums that over the group."""

    @staticmethod
    def forward(
        ctx: Any,
        out: Tensor,
        low: Tensor,
        b: Tensor,
        terms: tuple[Term, ...],
        group: Group,
        split_tokens: bool,
    ) -> Tensor:
        ctx.terms, ctx.group, ctx.split_tokens, ctx.sink = terms, group, split_tokens, WeightGradSink(b)
        ctx.split_change = group, "features", "tokens" if split_tokens else "whole"
        out, b = _writable(out), b.to(out.dtype)
        ctx.save_for_backward(low if ctx.needs_input_grad[2] else None, b)
        for term in terms:
            term.of_output(out).addmm_(term.of_low(low), term.of_b(b).t(), alpha=term.scale)
        return (reduce_scatter if split_tokens else all_reduce)(out, group).wait()

    @staticmethod
    @first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (low, b), terms = ctx.saved_tensors, ctx.terms
        grad = all_gather(grad, ctx.group).wait() if ctx.split_tokens else grad
        grad_low = grad_b = None
        # With beta=0 torch reads nothing of the target. Inductor may, so there it starts from zeros.
        blank = grad.new_zeros if torch.compiler.is_compiling() else grad.new_empty
        if ctx.needs_input_grad[1]:
            grad_low = blank(grad.shape[0], terms[-1].first_a + terms[-1].rank)
            for term in terms:
                term.of_low(grad_low).addmm_(term.of_output(grad), term.of_b(b), beta=0, alpha=term.scale)

        def weight_grad(into: Tensor | None) -> Tensor:
            padded = any([term.rank < b.shape[1] for term in terms])  # noqa: C419
            found = (grad.new_zeros if padded else blank)(b.shape)
            for term in terms:
                term.of_b(found).addmm_(term.of_output(grad).t(), term.of_low(low), beta=0, alpha=term.scale)
            return found if into is None else into.add_(found)

        if low is not None:
            grad_b = accumulate(ctx.sink, weight_grad, reads=(grad, low))
        return grad if ctx.needs_input_grad[0] else None, grad_low, grad_b, None, None, None
