"""Ring attention (Liu et al. 2023): queries stay, and keys and values pass from rank to rank."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import parallel_kernels as kernels
from parallel_core.backends.matmul import no_autocast
from parallel_core.comm.point_to_point import exchange, warm_up
from parallel_core.context_parallel import flash
from parallel_core.context_parallel.blocks import Block, Visibility, checked
from parallel_core.context_parallel.explicit import Explicit
from parallel_core.context_parallel.split import Split


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    split: Split,
    *,
    causal: bool = True,
    scale: float | None = None,
    padding_mask: Tensor | None = None,
    prefix_lengths: Tensor | None = None,
) -> Tensor:
    """Collective. Attend within each sequence, while the keys and values of the next step are in flight.

    With n ranks, forward sends `k` and `v` n - 1 times. Backward does so again, and sends as many gradients.
    It keeps only this rank's `q`, `k`, `v` and output, and a number for each query. Partial results add up in
    at least fp32. Filler, and a query that may attend to nothing, give zeros.

    Args:
        q: `[split.tokens, heads, head_dim]`, with rotary positions already applied.
        k: `[split.tokens, key/value heads, head_dim]`. Their number divides `heads`.
        v: As `k`.
        split: Says which tokens these are.
        causal: No token sees a later one.
        scale: Multiplies the scores; by default `head_dim ** -0.5`.
        padding_mask: True or 1 at real tokens, for all the tokens and not only this rank's: `[batch, seq]` or
            `[split.total]`. Nothing attends to the others.
        prefix_lengths: One for each sequence. So many tokens at its start all see each other.

    Returns:
        A tensor shaped as `q`.
    """
    q, k, v = checked(q, k, v, split)
    visibility = Visibility(split, causal, padding_mask, prefix_lengths, q.device)
    return Ring(visibility, q.shape[-1] ** -0.5 if scale is None else scale)(q, k, v)


class WeightDropout(NamedTuple):
    """Dropout on attention weights. `rows` has a key for each of this rank's tokens and heads."""

    p: float
    key: int
    rows: Tensor

    def kept(self, block: Block, like: Tensor, queries: slice) -> Tensor:
        """The factors for some queries of a block. A weight's feature is its key's position in the sequence."""
        rows = block.span.view(self.rows, block.queries)[:, :, queries].contiguous()
        early, late = block.span.chunks[block.source]
        first, stop = block.keys.start, block.keys.stop
        parts = early[first:stop], late[max(first - len(early), 0) : max(stop - len(early), 0)]
        pieces = [
            kernels.dropout(
                like.new_ones(*rows.shape, len(part)), self.p, rows, key=self.key, first_feature=part[0]
            )
            for part in parts
            if part
        ]
        return torch.cat(pieces, -1)


@dataclass(frozen=True, eq=False)  # torch 2.11's compiler hashes a callable before its fields are set.
class Ring:
    """One call's schedule. At step t, rank r has the keys and values of rank r - t."""

    visibility: Visibility
    scale: float
    explicit: bool = False
    dropout: WeightDropout | None = None

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        apply = torch.compiler.disable(_Attend.apply) if torch.compiler.is_compiling() else _Attend.apply
        return apply(q if q.stride(-1) == 1 else q.contiguous(), k, v, self)

    def forward(self, q: Tensor, kv: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and each query's log-sum-exp."""
        group, wide = self.visibility.split.group, torch.promote_types(q.dtype, torch.float32)
        warm_up(group, q.device)
        out, lse = q.new_zeros(q.shape, dtype=wide), q.new_full(q.shape[:2], -torch.inf, dtype=wide)
        for step in range(group.size):
            sends, receives = self._pass_on(kv, step)
            flight = exchange(sends, receives, group)
            for block in self.visibility.blocks(self._peer(-step)):
                part, part_lse = self._attend(block, q, kv)
                mine, my_lse = block.span.view(out, block.queries), block.span.view(lse, block.queries)
                if step:
                    # The share is NaN for a query that has seen no key in either.
                    mine.lerp_(part.to(wide), (part_lse - my_lse).sigmoid_().nan_to_num_(0)[..., None])
                    my_lse.copy_(torch.logaddexp(my_lse, part_lse))
                else:
                    mine.copy_(part)
                    my_lse.copy_(part_lse)
            flight.wait()
            kv = receives[0][0] if receives else kv
        # For a query with no key, any finite value makes backward's weights 0 and not NaN.
        return out.to(q.dtype), lse.masked_fill_(lse == -torch.inf, 0)

    def backward(self, grad: Tensor, q: Tensor, own: Tensor, out: Tensor, lse: Tensor) -> tuple[Tensor, ...]:
        """The gradients of `q`, `k` and `v`.

        Each step's key/value gradients go straight to their owner, during the next step. A running sum passed
        round the ring would have to travel in fp32, or be rounded at every hop.
        """
        group = self.visibility.split.group
        dq, dkv = q.new_zeros(q.shape, dtype=lse.dtype), torch.zeros_like(own, dtype=lse.dtype)

        def work(blocks: Iterable[Block], kv: Tensor, into: Tensor) -> None:
            for block in blocks:
                rows, keys = (partial(block.span.view, rows=part) for part in (block.queries, block.keys))
                saved = rows(q), keys(kv[0]), keys(kv[1]), rows(out), rows(lse)
                kernel, _, bias = self._kernel(block, *saved[:3])
                parts = kernel.backward(rows(grad), saved, bias, block.causal, self.scale)
                for total, part in zip((rows(dq), keys(into[0]), keys(into[1])), parts, strict=True):
                    total.add_(part)

        # Half of the work on this rank's own keys hides the first transfer, and half the last.
        halves, kv, owed = self.visibility.own_halves(), own, None
        for step in range(group.size + 1):
            sends, receives = self._pass_on(kv, step)
            arriving = owed is not None
            if owed is not None:
                sends.append((owed, self._peer(1 - step)))
                receives.append((torch.empty_like(owed), self._peer(step - 1)))
            flight = exchange(sends, receives, group)
            if step in (0, group.size):
                work(halves[bool(step)], own, dkv)
            else:
                owed = torch.zeros_like(kv)
                work(self.visibility.blocks(self._peer(-step)), kv, owed)
            flight.wait()
            if arriving:
                dkv += receives.pop()[0]
            kv = receives[0][0] if receives else kv
        return dq.to(q.dtype), *dkv.to(q.dtype)

    def _peer(self, distance: int) -> int:
        group = self.visibility.split.group
        return (group.rank + distance) % group.size

    def _pass_on(self, kv: Tensor, step: int) -> tuple[list[tuple[Tensor, int]], list[tuple[Tensor, int]]]:
        if step + 1 >= self.visibility.split.group.size:
            return [], []
        return [(kv, self._peer(1))], [(torch.empty_like(kv), self._peer(-1))]

    def _attend(self, block: Block, q: Tensor, kv: Tensor) -> tuple[Tensor, Tensor]:
        q, (k, v) = block.span.view(q, block.queries), (block.span.view(x, block.keys) for x in kv)
        kernel, allowed, bias = self._kernel(block, q, k, v)
        out, lse = kernel.forward(q, k, v, bias, block.causal, self.scale)
        if allowed is None:
            return out, lse
        # Kernels report 0 for a query whose keys are all masked, which would give this block weight.
        blind = allowed[:, :, 0].cumsum(-1) == 0 if block.causal else ~allowed.any(-1)
        return out.masked_fill_(blind[..., None], 0), lse.masked_fill(blind, -torch.inf)

    def _kernel(
        self, block: Block, q: Tensor, k: Tensor, v: Tensor
    ) -> tuple[flash.Kernel | Explicit, Tensor | None, Tensor | None]:
        """The kernel for a block, and its mask as booleans and as a bias."""
        allowed, bias = self.visibility.allowed(block), None
        if allowed is not None:
            bias = q.new_zeros(allowed.shape).masked_fill_(~allowed, -torch.inf)
        if self.dropout is not None:
            return Explicit(partial(self.dropout.kept, block)), allowed, bias
        fused = None if self.explicit else flash.choose(q, k, v, bias is not None, block.causal)
        return fused or Explicit(), allowed, bias


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, ring: Ring) -> Tensor:
        with no_autocast(q.device):
            out, lse = ring.forward(q, torch.stack([k, v]).contiguous())
        ctx.ring = ring
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # Unpacking may recompute the layer, ring included, so it comes before anything is posted.
        q, k, v, out, lse = ctx.saved_tensors
        with no_autocast(q.device):
            kv = torch.stack([k, v]).contiguous()
            return *ctx.ring.backward(grad.contiguous(), q, kv, out, lse), None
