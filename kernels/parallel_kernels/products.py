"""Adds a matrix product to a sum that may be wider than its factors."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from parallel_kernels.blocks import row_blocks
from parallel_kernels.hardware import capabilities


class Accumulate(Protocol):
    """Stands for `parallel_core.accumulate`, with a sink that defers nothing: it calls one of the two at once."""

    def __call__(
        self, compute: Callable[[Tensor | None], Tensor], *, write: Callable[[Tensor], object]
    ) -> Tensor | None: ...


def add_product(total: Tensor, left: Tensor, right: Tensor, *, overwrite: bool = False) -> Tensor:
    """`total += left @ right`; or with `overwrite`, `total = left @ right`, whatever `total` held."""
    beta = 0 if overwrite else 1
    if total.dtype == left.dtype:
        return total.addmm_(left, right, beta=beta)
    fused = capabilities(total.device).fp32_accumulation and total.dtype == torch.float32
    if fused and left.element_size() == 2 and left.numel() and right.numel():
        return torch.addmm(total, left, right, out_dtype=total.dtype, beta=beta, out=total)
    # Each product is rounded once, and the errors don't build up as those of a 16-bit running sum do.
    for block, factor in row_blocks(total, left):
        (block.copy_ if overwrite else block.add_)(factor @ right)
    return total
