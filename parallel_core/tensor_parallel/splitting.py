"""`torch.split` with a backward that is a view when it can be."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from parallel_core.errors import InputError


def _side_by_side(grads: Sequence[Tensor], shape: torch.Size, dim: int) -> Tensor | None:
    """The view that the gradients are consecutive slices of, if there is one."""
    filled = [grad for grad in grads if grad.numel()]
    if not filled or any(type(grad) is not Tensor for grad in filled):
        return None
    first = filled[0]
    strides = list(max(filled, key=lambda grad: grad.shape[dim]).stride())
    if len(filled) > 1 and len(filled) == shape[dim]:  # Pieces of width 1 carry no stride of their own.
        strides[dim] = int(filled[1].storage_offset() - first.storage_offset())
    offset = first.storage_offset()
    for grad in filled:
        if (
            grad.untyped_storage() is not first.untyped_storage()
            or grad.storage_offset() != offset
            or any(n > 1 and a != b for n, a, b in zip(grad.shape, grad.stride(), strides, strict=True))
        ):
            return None
        offset += grad.shape[dim] * strides[dim]
    return first.as_strided(shape, strides) if strides[dim] >= 0 else None


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sizes: int | list[int], dim: int) -> tuple[Tensor, ...]:
        ctx.shape, ctx.dim = x.shape, dim
        return tuple(x.split(sizes, dim))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        # A view past one piece's end would lose the other pieces' second derivatives.
        whole = None if torch.is_grad_enabled() else _side_by_side(grads, ctx.shape, ctx.dim)
        return torch.cat(grads, ctx.dim) if whole is None else whole, None, None


def split(x: Tensor, sizes: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """`torch.split`, but backward copies nothing if the pieces' gradients lie side by side in one buffer.

    `parallel_kernels.rope`, `swiglu` and `geglu` write their gradients so.
    """
    sizes = sizes if isinstance(sizes, int) else list(sizes)
    if not -x.ndim <= dim < x.ndim or (isinstance(sizes, list) and sum(sizes) != x.shape[dim]):
        raise InputError(f"Sizes {sizes} do not add up to dimension {dim} of shape {tuple(x.shape)}.")
    if torch.compiler.is_compiling() or not (x.requires_grad and torch.is_grad_enabled()):
        return tuple(x.split(sizes, dim))
    return _Split.apply(x, sizes, dim)
