"""The twins of `parallel_kernels.drop`, which defines the mask."""

import torch
from torch import Tensor

from parallel_kernels._twins.blocks import column_sums_for, row_blocks, store, widen
from parallel_kernels.drop import cutoff, kept_scale
from parallel_kernels.hashing import INCREMENT, mix64


def _seeds(row_keys: Tensor, key: int, x: Tensor) -> Tensor:
    return mix64(mix64(row_keys + INCREMENT) ^ key).expand(x.shape[:-1]).unsqueeze(-1)


def _steps(offset: int, x: Tensor) -> Tensor:
    """What to add to a row's seed for each of the words that cover its features."""
    words = (offset % 4 + x.shape[-1] + 3) // 4
    return torch.arange(words, device=x.device).add_(offset // 4 + 1).mul_(INCREMENT)


def _kept(seeds: Tensor, steps: Tensor, p: float, offset: int, rows: Tensor) -> Tensor:
    """1 where an element of `rows` is kept and 0 elsewhere, in its dtype."""
    if p == 0 or rows.numel() == 0:
        return torch.ones_like(rows)
    bits = mix64(seeds + steps).view(-1).view(torch.int16).view(rows.shape[0], -1)
    # Comparing floats in place is vectorised; making booleans and converting them is not.
    return bits.narrow(1, offset % 4, rows.shape[1]).to(rows.dtype).gt_(cutoff(p))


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
    steps = _steps(offset, x)
    for rows, residual_rows, seeds, out in row_blocks(x, residual, _seeds(row_keys, key, x), result):
        rows = widen(rows)
        if bias is not None:
            rows = rows + bias.to(rows.dtype)
        kept = _kept(seeds, steps, p, offset, rows).mul_(rows)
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
    steps, bias_sums = _steps(offset, grad), column_sums_for(bias_grad, grad)
    for rows, seeds, out in row_blocks(grad, _seeds(row_keys, key, grad), x_grad):
        rows = widen(rows)
        kept = _kept(seeds, steps, p, offset, rows).mul_(rows)
        torch.mul(kept, kept_scale(p), out=out)
        if bias_sums is not None:
            bias_sums.add_(kept.sum(0), alpha=kept_scale(p))
    store(bias_grad, bias_sums)
