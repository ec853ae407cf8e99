"""The twins of `parallel_kernels.permutation`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_kernels._twins.blocks import adopt, can_adopt, row_blocks, widen
from parallel_kernels.backend import exporting
from parallel_kernels.hardware import capabilities
from parallel_kernels.rows import wide_dtype


def _readable(x: Tensor) -> bool:
    return not (capabilities(x.device).gpu or x.is_meta or exporting())


def _skipped(indices: Tensor, size: int) -> Tensor | None:
    """Where the indices are out of range; `None` if none is, and finding that out stalls no device."""
    outside = (indices < 0) | (indices >= size)
    if _readable(indices) and not torch._C.TensorBase.tolist(outside.any()):
        return None
    return outside


def _cleared(rows: Tensor, skipped: Tensor | None) -> Tensor:
    """Not a product with zero, which would let a NaN in the stand-in row through."""
    return rows if skipped is None else rows.masked_fill_(skipped, 0)


def spread_rows(
    out: Tensor,
    dots: Tensor | None,
    tokens: Tensor,
    slots: Tensor,
    weights: Tensor | None,
    partners: Tensor | None,
    rows: int,
    _gaps: bool,
) -> None:
    if not (rows and slots.numel()):
        out.zero_()
        if dots is not None:
            dots.zero_()
        return
    # Each row fetches its token, since torch has no masked write that works without a sync.
    flat = slots.flatten().long()
    unused = _skipped(flat, rows)
    targets = flat if unused is None else flat.masked_fill(unused, rows)
    choices = torch.arange(flat.shape[0], device=flat.device)
    sources = flat.new_full((rows + 1,), -1).scatter_(0, targets, choices)[:rows, None]
    empty = _skipped(sources, flat.shape[0])
    sources = sources.clamp(min=0)
    owners = sources // slots.shape[1]
    if weights is None:
        _cleared(torch.index_select(tokens, 0, owners[:, 0], out=out), empty)
        return
    factors = weights.flatten().to(wide_dtype(tokens))[sources]
    row_dots = None if dots is None else torch.empty_like(factors)
    for block, owner, factor, gap, partner, dot in row_blocks(
        out, owners, factors, empty, partners, row_dots
    ):
        fetched = widen(tokens.index_select(0, owner[:, 0]))
        _cleared(torch.mul(fetched, factor, out=block), gap)
        if dot is not None:
            torch.sum(fetched.mul_(partner), 1, keepdim=True, out=dot)
    if dots is not None and row_dots is not None:
        dots.copy_(_cleared(row_dots[flat.clamp(0, rows - 1), 0], unused).view(dots.shape))


def _ragged(slots: Tensor, skipped: Tensor, factors: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """The slots in use and their factors, flat, and where each token's begin. For a CPU, which has no sync."""
    counts = slots.shape[1] - skipped.sum(1)
    (total,) = torch._C.TensorBase.tolist(counts.sum(0, keepdim=True))
    used = torch.nonzero_static(~skipped.flatten(), size=total)[:, 0]
    offsets = (counts.cumsum(0) - counts).to(slots.dtype)
    return slots.flatten()[used], offsets, None if factors is None else factors.flatten()[used]


def sum_rows(out: Tensor, rows: Tensor, slots: Tensor, weights: Tensor | None) -> None:
    if not (rows.shape[0] and slots.shape[1]):
        out.zero_()
        return
    skipped = _skipped(slots, rows.shape[0])
    factors = None if weights is None else weights.detach().to(wide_dtype(rows))
    if skipped is None and factors is None and slots.shape[1] == 1:
        torch.index_select(rows.detach(), 0, slots[:, 0], out=out)
        return
    if (skipped is None or _readable(rows)) and rows.dtype == torch.float32 and can_adopt(out):
        # One pass with no temporaries. In 16 bits it would round the weights.
        offsets = None
        if skipped is not None:
            slots, offsets, factors = _ragged(slots, skipped, factors)
        adopt(out, F.embedding_bag(slots, rows.detach(), offsets, per_sample_weights=factors, mode="sum"))
        return
    if factors is not None and skipped is not None:
        factors = factors.masked_fill(skipped, 0)
    for block, places, factor, skip in row_blocks(out, slots.clamp(0, rows.shape[0] - 1), factors, skipped):
        for choice in range(slots.shape[1]):
            column = slice(choice, choice + 1)
            fetched = _cleared(
                rows.index_select(0, places[:, choice]), None if skip is None else skip[:, column]
            )
            if choice == 0:
                total = widen(fetched) if factor is None else widen(fetched).mul_(factor[:, column])
            else:
                total = total.add_(fetched) if factor is None else total.addcmul_(fetched, factor[:, column])
        block.copy_(total)
