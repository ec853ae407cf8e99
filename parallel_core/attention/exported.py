"""Attention in standard operators, for ONNX and `torch.export`, whose runtimes know no operator of ours."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_core.attention.call import Call
from parallel_core.attention.mask import Mask, Packing


def serves(mask: Mask, call: Call) -> bool:
    """It takes unpacked rows, and the options that `scaled_dot_product_attention` has a form for."""
    rows = mask.queries.cu_seqlens is None and mask.keys.cu_seqlens is None and not mask.generating
    return rows and call.softcap is None and call.sinks is None and call.dropout is None


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask, call: Call) -> Tensor:
    (_, rows, queries, _), keys = mask.queries, mask.keys.length
    limits = [] if mask.allowed is None else [mask.allowed.to(q.device)]
    if mask.padding is not None:
        limits.append((mask.padding.to(q.device) != 0).expand(rows, keys)[:, None, None])
    key, query = torch.arange(keys, device=q.device), torch.arange(queries, device=q.device)[:, None]
    if mask.causal and mask.prefix_lengths is not None:
        limits.append((key <= query) | (key < mask.prefix_lengths.to(q.device)[:, None, None, None]))
    elif mask.causal:
        limits.append((key <= query)[None, None])
    if mask.window is not None:
        limits.append(((key - query).abs() < mask.window)[None, None])
    bias = call.bias if call.bias is None or mask.dense else call.bias[:, :, :queries, :keys]
    for limit in limits:
        bias = torch.where(limit, q.new_zeros(()) if bias is None else bias, -torch.inf)
    # Runtimes turn a row of -inf into NaN. Such a row is opened, and zeroed afterwards.
    empty = (
        None
        if bias is None or (mask.padding is None and not mask.dense)
        else (bias == -torch.inf).all(-1, True)
    )
    if bias is not None and empty is not None:
        bias = bias.masked_fill(empty, 0)
    operands = _batched(q, mask.queries), _batched(k, mask.keys), _batched(v, mask.keys)
    out = F.scaled_dot_product_attention(
        *operands, bias, scale=call.scale, enable_gqa=q.shape[1] != k.shape[1]
    )
    out = (out if empty is None else out.masked_fill(empty, 0)).transpose(1, 2).flatten(0, 1)
    filler = q.shape[0] - rows * queries
    return F.pad(out, (0, 0, 0, 0, 0, filler)) if filler else out


def _batched(x: Tensor, packing: Packing) -> Tensor:
    _, rows, length, _ = packing
    x = x[: rows * length] if x.shape[0] != rows * length else x
    return x.reshape(rows, length, *x.shape[1:]).transpose(1, 2)
