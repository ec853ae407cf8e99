"""A caller's dense mask and position bias: the only tensors of attention that grow as the length squared."""

from __future__ import annotations

import torch
from torch import Tensor

from parallel_core._devices import to_device
from parallel_core.attention.sequences import Memory, Sequences
from parallel_core.comm.differentiable import sum_grads
from parallel_core.comm.group import Group
from parallel_core.errors import InputError

_BLOCKED = -(2.0**15)


def dense_parts(
    sequences: Sequences, memory: Memory | None, q: Tensor, group: Group, first_head: int, total_heads: int
) -> tuple[Tensor | None, Tensor | None]:
    """A boolean mask and a bias, for this rank's heads and with four dimensions. All layers get the same two."""
    mask = sequences.mask if memory is None else None
    position_bias = sequences.position_bias if memory is None else memory.position_bias
    if mask is None and position_bias is None:
        return None, None
    heads, packing = range(first_head, first_head + q.shape[-2]), sequences._packing(q.shape[:-2])

    def derive() -> tuple[Tensor | None, Tensor | None]:
        bias = None if position_bias is None else _position_bias(position_bias, q)
        if mask is None:
            return None, _blocking(bias)
        length = packing.length
        if packing.cu_seqlens is not None:
            length = packing.rows * length // packing.sequences
        local = _local_heads(mask, (packing.sequences, total_heads, length, length), heads, group, q)
        if bias is not None and min(bias.shape[2:]) < length:
            raise InputError(
                f"position_bias has shape {tuple(bias.shape[1:])}. It needs at least {length} queries and keys."
            )
        bias = None if bias is None else bias[:, :, :length, :length]
        if not local.is_floating_point():
            return local.clone(), _blocking(bias)  # Backward reads it again, when its buffer may be in use.
        return None, _blocking(local.to(q.dtype) if bias is None else local.to(q.dtype) + bias)

    key = ("dense", memory is None, heads, total_heads, packing[1:], q.shape[-2], q.dtype, q.device)
    return sequences._remember(key, derive, reads=(mask, position_bias))


def _blocking(bias: Tensor | None) -> Tensor | None:
    """Make -inf of the huge negative numbers that stand for it, such as `finfo.min` in `transformers`' masks.

    In a row that holds only those, the log-sum-exp would round to the number itself, and backward would give each
    key a weight of 1. This is a sum, which saves nothing: all layers share it, so no layer's checkpoint may own it.
    """
    return None if bias is None else bias + torch.zeros_like(bias).masked_fill_(bias <= _BLOCKED, -torch.inf)


def _position_bias(bias: Tensor, q: Tensor) -> Tensor:
    if bias.ndim != 3 or bias.shape[0] != q.shape[-2]:
        raise InputError(
            f"position_bias has shape {tuple(bias.shape)}. It needs this rank's {q.shape[-2]} heads, then the "
            "queries and the keys."
        )
    return to_device(bias, q.device)[None].to(q.dtype)


def _local_heads(mask: Tensor, whole: tuple[int, ...], heads: range, group: Group, q: Tensor) -> Tensor:
    fits = all(n == 1 or n == m for n, m in zip(mask.shape[::-1], whole[::-1], strict=False))
    if not 2 <= mask.ndim <= 4 or not fits:
        raise InputError(
            f"mask has shape {tuple(mask.shape)}, which does not broadcast to {whole}. A dense mask also needs "
            "sequences of one length."
        )
    mask = to_device(mask, q.device)
    if mask.requires_grad:  # Each rank's heads give a part of a learned mask's gradient.
        mask = sum_grads(mask, group)
    mask = mask[(None,) * (4 - mask.ndim)]
    return mask if mask.shape[1] == 1 else mask[:, heads.start : heads.stop]
