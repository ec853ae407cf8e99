"""The twins of `parallel_kernels.grouped`: a matmul for each run. On a GPU, reading the runs' ends is a sync."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from parallel_kernels.grouped import row_count
from parallel_kernels.products import add_product


def _runs(ends: Tensor, rows: int) -> Iterator[slice]:
    """Each group's rows, and then those past the last end."""
    if ends.is_meta or not rows:
        bounds = [rows * (group + 1) // len(ends) for group in range(len(ends))]
    else:  # A counter of syncs replaces `Tensor.tolist`, and reading the host's memory is none.
        bounds = torch._C.TensorBase.tolist(ends) if ends.is_cpu else ends.tolist()
    return (slice(*pair) for pair in pairwise([0, *bounds, rows]))


def _rows(x: Tensor, sources: Tensor | None, run: slice) -> Tensor:
    return x[run] if sources is None else x.index_select(0, sources[run])


def locate_rows(
    ends: Tensor,
    valid: Tensor,
    sources: Tensor | None,
    _x: Tensor,
    counts: Tensor,
    slots: Tensor | None,
    rows: int,
) -> None:
    counts = counts.long()
    sizes = counts.clamp(0, rows)
    ends.copy_(sizes.cumsum(0).clamp_(max=rows))
    valid.copy_((sizes == counts).all() & (sizes.sum() <= rows))
    if sources is not None and slots is not None:
        targets = slots.long().masked_fill((slots < 0) | (slots >= rows), rows)
        tokens = torch.arange(len(slots), dtype=sources.dtype, device=slots.device)[:, None].expand_as(slots)
        sources.copy_(sources.new_zeros(rows + 1).scatter_(0, targets.flatten(), tokens.flatten())[:rows])


def clear_tail(out: Tensor, _x: Tensor, ends: Tensor) -> None:
    out.masked_fill_(torch.arange(len(out), device=out.device)[:, None] >= ends[-1], 0)


def grouped_rows(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    ends: Tensor,
    sources: Tensor | None,
    bias: Tensor | None,
    bias_factors: Tensor | None,
    _full: bool,
) -> None:
    *runs, tail = _runs(ends, len(out))
    out[tail].zero_()
    for group, (run, matrix) in enumerate(zip(runs, weight.mT, strict=True)):
        if run.start == run.stop:
            continue
        rows = _rows(x, sources, run)
        if bias is None:
            torch.mm(rows, matrix, out=out[run])
        else:
            added = bias[group] if bias_factors is None else bias[group] * bias_factors[run, None]
            torch.addmm(added.to(out.dtype), rows, matrix, out=out[run])


def scaled_grouped_rows(
    out: Tensor,
    x_scales: Tensor,
    weight_scales: Tensor,
    _dtype: torch.dtype,
    _fast_accum: bool,
    x: Tensor,
    weight: Tensor,
    *others: Any,
) -> None:
    wide = torch.empty_like(out, dtype=torch.float32)
    grouped_rows(wide, x.float() * x_scales[:, None], weight.float() * weight_scales[..., None], *others)
    out.copy_(wide)


def grouped_outer(
    out: Tensor,
    left: Tensor,
    right: Tensor,
    ends: Tensor,
    left_sources: Tensor | None,
    right_sources: Tensor | None,
    _dtype: torch.dtype,
    add: bool,
) -> None:
    for total, run in zip(out, _runs(ends, row_count(left, left_sources)), strict=False):
        if run.start < run.stop:
            factors = _rows(left, left_sources, run).t(), _rows(right, right_sources, run)
            add_product(total, *factors, overwrite=not add)
        elif not add:
            total.zero_()
