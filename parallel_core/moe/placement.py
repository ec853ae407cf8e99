"""Index arithmetic: which row each of a token's choices takes. Nothing here communicates or syncs."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Placement(NamedTuple):
    """Choices sorted by expert and, within an expert, by token.

    Attributes:
        slots: `[T, k]`: each choice's row, or -1.
        counts: `[experts]`: the choices that got a row.
        dropped: How many found their expert full.
    """

    slots: Tensor
    counts: Tensor
    dropped: Tensor


def _starts(counts: Tensor) -> Tensor:
    return counts.cumsum(0) - counts


def place(
    expert_ids: Tensor,
    routed: Tensor | None,
    num_experts: int,
    *,
    limit: Tensor | int | None = None,
    stride: int | None = None,
) -> Placement:
    """Give rows to the choices where `routed` is true, whose ids must be in range.

    An expert takes its first `limit` choices. Its rows follow those of the expert before it, or with `stride`
    begin at a multiple of that.
    """
    # The other choices go to an expert past the last. A radix sort of 32 bits takes half the passes.
    keys = (expert_ids if routed is None else expert_ids.where(routed, num_experts)).flatten().int()
    keys, order = keys.sort(stable=True)
    bounds = torch.searchsorted(keys, torch.arange(num_experts + 1, dtype=keys.dtype, device=keys.device))
    wanted = counts = bounds.diff()
    rows = torch.arange(keys.shape[0], device=keys.device)
    if limit is not None:
        counts = wanted.clamp(max=limit)
        experts = keys.clamp(max=num_experts - 1)
        turn = rows - bounds[experts]
        first = _starts(counts)[experts] if stride is None else experts.long() * stride
        rows = (first + turn).where(turn < counts[experts], -1)
    elif routed is not None:
        rows = rows.where(keys < num_experts, -1)
    slots = torch.empty_like(rows).scatter_(0, order, rows)
    return Placement(slots.view(expert_ids.shape), counts, (wanted - counts).sum())


def by_expert(blocks: Tensor, rows: int) -> Tensor:
    """The slots `[rows, 1]` that turn blocks of sizes `[sources, experts]` from source order to expert order."""
    sizes = blocks.flatten()
    moves = _starts(blocks.t().flatten()).view(blocks.shape[::-1]).t().flatten() - _starts(sizes)
    shifts = moves.repeat_interleave(sizes, output_size=rows)
    return (shifts + torch.arange(rows, device=blocks.device))[:, None]
