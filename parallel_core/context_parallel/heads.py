"""Attention by all-to-all (DeepSpeed-Ulysses, Jacobs et al. 2023): ranks trade some tokens for some heads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import cycle
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_core._geometry.partition import split_ranges
from parallel_core.comm.collectives import all_to_all
from parallel_core.context_parallel.split import Split
from parallel_core.errors import LayoutError
from parallel_kernels.rows import wide_dtype


def require_heads(heads: int, ranks: int) -> None:
    if heads < ranks:
        raise LayoutError(
            f"Attention by all-to-all gives each of {ranks} ranks some heads, but there are only {heads} to "
            f"share. Use the ring, or at most {heads} ranks."
        )


def over_heads(
    attend: Callable[[Tensor, Tensor, Tensor, range], Tensor], q: Tensor, k: Tensor, v: Tensor, split: Split
) -> Tensor:
    """Call `attend(q, k, v, heads)` on all tokens of this rank's heads, and return this rank's tokens of all."""
    require_heads(q.shape[1], split.group.size)
    rank, per_key = split.group.rank, q.shape[1] // k.shape[1]
    queries = split_ranges(q.shape[1], split.group.size)
    keys = [range(part[0] // per_key, part[-1] // per_key + 1) for part in queries]
    widths = [x.shape[2] for x in (q, k, v)]
    if widths[0] != widths[2]:  # One message has one width.
        q, k, v = (F.pad(x, (0, max(widths) - x.shape[2])) for x in (q, k, v))
    q, k, v = MoveHeads.apply(HeadAllToAll(split, [queries, keys, keys]), True, q, k, v)
    if widths[0] != widths[2]:
        q, k, v = (x[..., :width] for x, width in zip((q, k, v), widths, strict=True))
    mine = queries[rank]
    if len(keys[rank]) > 1 and (mine.start % per_key or mine.stop % per_key):
        # These queries do not form equal groups, so each gets its own copy of its keys.
        read = torch.arange(mine.start, mine.stop, device=q.device) // per_key - keys[rank].start
        k, v = k.index_select(1, read), v.index_select(1, read)
    return MoveHeads.apply(HeadAllToAll(split, [queries]), False, attend(q, k, v, mine))[0]


class HeadAllToAll:
    """Moves several tensors in one all-to-all. `shares[i][r]` are the heads of tensor i that rank r works on.

    Each direction is the other's backward.
    """

    def __init__(self, split: Split, shares: Sequence[Sequence[range]]) -> None:
        self.split, self.shares = split, shares
        self.widths = [[len(share[rank]) for share in shares] for rank in range(split.group.size)]
        self.rows = [split.tokens * sum(widths) for widths in self.widths]
        self.my_rows = [self.rows[split.group.rank]] * split.group.size

    def to_heads(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        split, mine = self.split, self.widths[self.split.group.rank]
        leaving = tensors[0].new_empty(sum(self.rows), tensors[0].shape[-1])
        for slot, part in self._pairs(leaving, tensors):
            slot.copy_(part)
        arrived = all_to_all(leaving, split.group, send=self.rows, receive=self.my_rows).wait()
        arrived = arrived.unflatten(0, (split.group.size * split.tokens, sum(mine)))
        return tuple(part.index_select(0, split._index(part.device)[0]) for part in arrived.split(mine, 1))

    def to_tokens(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        split, mine, like = self.split, self.widths[self.split.group.rank], tensors[0]
        rows = split.group.size * split.tokens
        leaving = (like.new_zeros if rows > split.total else like.new_empty)(rows, sum(mine), like.shape[-1])
        for slot, part in zip(leaving.split(mine, 1), tensors, strict=True):
            slot.index_copy_(0, split._index(like.device)[0], part)
        arrived = all_to_all(leaving.flatten(0, 1), split.group, send=self.my_rows, receive=self.rows).wait()
        # A head that went to several ranks gets the sum of what comes back.
        shared = [sum(map(len, share)) > share[-1].stop for share in self.shares]
        wide = wide_dtype(like)
        shapes = [(split.tokens, share[-1].stop, like.shape[-1]) for share in self.shares]
        totals = [
            like.new_zeros(shape, dtype=wide) if summed else like.new_empty(shape)
            for shape, summed in zip(shapes, shared, strict=True)
        ]
        for (slot, part), summed in zip(self._pairs(arrived, totals), cycle(shared)):
            (part.add_ if summed else part.copy_)(slot)
        return tuple(total.to(like.dtype) for total in totals)

    def _pairs(self, message: Tensor, tensors: Sequence[Tensor]) -> list[tuple[Tensor, Tensor]]:
        """Each part of a message, with the heads of this rank's tokens that it stands for."""
        pairs = []
        for rank, (piece, widths) in enumerate(zip(message.split(self.rows), self.widths, strict=True)):
            slots = piece.unflatten(0, (self.split.tokens, sum(widths))).split(widths, 1)
            for slot, tensor, share in zip(slots, tensors, self.shares, strict=True):
                pairs.append((slot, tensor[:, share[rank].start : share[rank].stop]))
        return pairs


class MoveHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trade: HeadAllToAll, to_heads: bool, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.trade, ctx.to_heads = trade, to_heads
        return trade.to_heads(tensors) if to_heads else trade.to_tokens(tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *MoveHeads.apply(ctx.trade, not ctx.to_heads, *grads)
