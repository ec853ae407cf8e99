"""The twin of `parallel_kernels.embedding`."""

import torch
from torch import Tensor

from parallel_kernels.hardware import capabilities
from parallel_kernels.rows import wide_dtype


def _add_rows(total: Tensor, index: Tensor, rows: Tensor) -> Tensor:
    # Of these two operators, each sums in a fixed order on only one kind of device.
    if capabilities(total.device).gpu:
        return total.index_put_((index,), rows, accumulate=True)
    return total.index_add_(0, index, rows)


def embedding_gradient(
    table: Tensor, grad: Tensor, ids: Tensor, rows: int, padding_row: int, overwrite: bool
) -> None:
    if overwrite:
        table.zero_()
    if not (table.numel() and grad.numel()):
        return
    # Skipped ids wrap around. Clamped, they would pile up on two rows, whose sums a GPU takes serially.
    index = ids % rows
    skipped = (index != ids) | (ids == padding_row)
    grad = grad.to(wide_dtype(table), copy=True).masked_fill_(skipped[:, None], 0)
    if table.dtype == grad.dtype:
        _add_rows(table, index, grad)
        return
    # A 16-bit row would be rounded after every token. So equal ids meet in one fp32 row, and all write its sum.
    slots = torch.searchsorted(index.sort().values, index)
    sums = _add_rows(torch.zeros_like(grad), slots, grad)
    table[index] = sums[slots].add_(table[index]).to(table.dtype)
