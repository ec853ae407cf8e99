"""The twins of `parallel_kernels.permutation`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_kernels.blocks import row_blocks, widen
from parallel_kernels.rows import wide_dtype


def _outside(indices: Tensor, size: int) -> Tensor:
    return (indices < 0) | (indices >= size)


def _fetch(x: Tensor, indices: Tensor, out: Tensor | None = None) -> Tensor:
    """The rows of `x` that `[n, 1]` indices name, and zeros for an index out of range."""
    rows = torch.index_select(x, 0, indices[:, 0].clamp(0, x.shape[0] - 1), out=out)
    # A product with zero would let a NaN in the stand-in row through.
    return rows.masked_fill_(_outside(indices, x.shape[0]), 0)


def spread_rows(
    out: Tensor,
    dots: Tensor | None,
    tokens: Tensor,
    slots: Tensor,
    weights: Tensor | None,
    partners: Tensor | None,
    rows: int,
    gaps: bool,
) -> None:
    if not (rows and slots.numel()):
        out.zero_()
        if dots is not None:
            dots.zero_()
        return
    # Each row fetches its token, since torch has no masked write that works without a sync.
    flat = slots.flatten().long()
    targets = flat.masked_fill(_outside(flat, rows), rows)
    choices = torch.arange(flat.shape[0], device=flat.device)
    sources = flat.new_full((rows + 1,), -1).scatter_(0, targets, choices)[:rows, None]
    owners = sources // slots.shape[1]
    if weights is None:
        if gaps:
            _fetch(tokens, owners, out)
        else:
            torch.index_select(tokens, 0, owners[:, 0].clamp(min=0), out=out)
        return
    factors = _fetch(weights.reshape(-1, 1).to(wide_dtype(tokens)), sources)
    row_dots = torch.empty_like(factors)
    for block, owner, factor, partner, dot in row_blocks(out, owners, factors, partners, row_dots):
        fetched = widen(_fetch(tokens, owner))
        torch.mul(fetched, factor, out=block)
        if partner is not None:
            torch.sum(fetched.mul_(partner), 1, keepdim=True, out=dot)
    if dots is not None:
        dots.copy_(_fetch(row_dots, flat[:, None]).view(dots.shape))


def sum_rows(out: Tensor, rows: Tensor, slots: Tensor, weights: Tensor | None) -> None:
    if not (rows.numel() and slots.numel()):
        out.zero_()
        return
    # Each token is a bag of its rows. Skipped slots move to one more bag, since a zero weight would let NaN through.
    skipped = _outside(slots, rows.shape[0])
    order = skipped.flatten().sort(stable=True).indices
    starts = F.pad((~skipped).sum(1).cumsum(0), (1, 0))
    indices = slots.masked_fill(skipped, 0).flatten()[order].long()
    factors = None if weights is None else weights.detach().flatten()[order].to(wide_dtype(rows))
    table = widen(rows.detach()).contiguous()
    out.copy_(F.embedding_bag(indices, table, starts, mode="sum", per_sample_weights=factors)[:-1])
