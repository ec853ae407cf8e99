"""The torch twins of `parallel_kernels.optimizers`. They read no coefficient, so a skipped step runs too."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from parallel_kernels.blocks import row_blocks, store
from parallel_kernels.optimizers import ALIGNMENT


def _blocks(coefficients: Tensor, host_table: Tensor, *flats: Tensor | None) -> Iterator[tuple[Any, ...]]:
    """The coefficients after `active`, and the same block of each buffer, for all the blocks of each segment."""
    matrices: list[Any] = [None if x is None else x.view(-1, ALIGNMENT) for x in flats]
    # The table is on the host in a GPU job too, and a count of host syncs watches only `Tensor.tolist`.
    for _, start, stop, row in torch._C.TensorBase.tolist(host_table):
        scalars = coefficients[row, 1:].unbind()
        for blocks in row_blocks(*(None if x is None else x[start:stop] for x in matrices)):  # type: ignore[arg-type]
            yield scalars, *blocks


def _adopt(master: Tensor, weight: Tensor | None) -> None:
    if weight is not None:
        torch.where(master.to(weight.dtype) == weight, master, weight, out=master)


def _gradient(grad: Tensor, master: Tensor, scale: Tensor, penalty: Tensor) -> Tensor:
    """In a skipped step both factors are 0, and 0 times an infinity must be 0 too."""
    return (grad * scale).addcmul_(master, penalty).nan_to_num_(0, math.inf, -math.inf)


def adam_step(
    masters: Tensor,
    weights: Tensor | None,
    means: Tensor,
    squares: Tensor,
    grads: Tensor,
    coefficients: Tensor,
    table: Tensor,
    host_table: Tensor,
    tiles: int,
) -> None:
    for scalars, grad, master, weight, mean, square in _blocks(
        coefficients, host_table, grads, masters, weights, means, squares
    ):
        scale, penalty, mean_share, square_share, rate, beta2, eps, decay = scalars
        _adopt(master, weight)
        grad = _gradient(grad, master, scale, penalty)
        mean.lerp_(grad, mean_share)
        square.mul_(beta2).addcmul_(grad.square_(), square_share)
        root = torch.sqrt(square, out=grad).add_(eps)
        master.mul_(decay).addcmul_(torch.div(mean, root, out=root), rate, value=-1)
        store(weight, master)


def sgd_step(
    masters: Tensor,
    weights: Tensor | None,
    buffers: Tensor | None,
    grads: Tensor,
    coefficients: Tensor,
    table: Tensor,
    host_table: Tensor,
    tiles: int,
) -> None:
    for scalars, grad, master, weight, buffer in _blocks(
        coefficients, host_table, grads, masters, weights, buffers
    ):
        scale, penalty, buffered, grad_rate, buffer_rate, momentum = scalars
        _adopt(master, weight)
        grad = _gradient(grad, master, scale, penalty)
        if buffer is None:
            grad.mul_(grad_rate)
        else:
            buffer.mul_(momentum).addcmul_(grad, buffered)
            grad.mul_(grad_rate).addcmul_(buffer, buffer_rate)
        store(weight, master.sub_(grad))
