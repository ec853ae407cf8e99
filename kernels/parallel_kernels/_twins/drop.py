"""The twins of `parallel_kernels.drop`, which defines the mask."""

import torch
from torch import Tensor

from parallel_kernels.blocks import column_sums_for, row_blocks, store, widen
from parallel_kernels.drop import cutoff, kept_scale
from parallel_kernels.hashing import INCREMENT, mix64


def _seeds(row_keys: Tensor, key: int, x: Tensor) -> Tensor:
    return mix64(mix64(row_keys + INCREMENT) ^ key).expand(x.shape[:-1]).unsqueeze(-1)


def _masked(rows: Tensor, seeds: Tensor, p: float, offset: int) -> Tensor:
    """`rows` times 1 where an element is kept, and times 0 elsewhere."""
    if p == 0 or rows.numel() == 0:
        return rows
    words = (offset % 4 + rows.shape[1] + 3) // 4
    steps = (torch.arange(words, device=rows.device) + (offset // 4 + 1)) * INCREMENT
    bits = mix64(seeds + steps).view(-1).view(torch.int16).view(rows.shape[0], -1)
    return rows * (bits.narrow(1, offset % 4, rows.shape[1]) > cutoff(p))


def dropout_forward(
    result: Tensor,
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    row_keys: Tensor,
    p: float,
    key: int,
    offset: int,
) -> None:
    for rows, residual_rows, seeds, out in row_blocks(x, residual, _seeds(row_keys, key, x), result):
        rows = widen(rows)
        if bias is not None:
            rows = rows + bias.to(rows.dtype)
        kept = _masked(rows, seeds, p, offset)
        if residual_rows is None:
            torch.mul(kept, kept_scale(p), out=out)
        else:
            torch.add(residual_rows, kept, alpha=kept_scale(p), out=out)


def dropout_backward(
    x_grad: Tensor,
    bias_grad: Tensor | None,
    grad: Tensor,
    row_keys: Tensor,
    p: float,
    key: int,
    offset: int,
    *_dtypes: torch.dtype | None,
) -> None:
    bias_sums = column_sums_for(bias_grad, grad)
    for rows, seeds, out in row_blocks(grad, _seeds(row_keys, key, grad), x_grad):
        kept = _masked(widen(rows), seeds, p, offset)
        torch.mul(kept, kept_scale(p), out=out)
        if bias_sums is not None:
            bias_sums.add_(kept.sum(0), alpha=kept_scale(p))
    store(bias_grad, bias_sums)
