"""Attention in standard operators, for ONNX and `torch.export`, whose runtimes know no operator of ours."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_core.attention.call import Call
from parallel_core.attention.mask import Mask, Packing
from parallel_kernels.rows import wide_dtype


def serves(mask: Mask, call: Call) -> bool:
    """It takes all but dropout, a cache, and a dense mask over packed documents."""
    plain = call.dropout is None and not mask.generating
    return plain and not (mask.dense and mask.queries.cu_seqlens is not None)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask, call: Call) -> Tensor:
    """Rows are a batch. Packed documents are one long row under a dense mask."""
    packed = mask.queries.cu_seqlens is not None or mask.keys.cu_seqlens is not None
    (sequence, query), (theirs, key) = (_places(side, packed, q.device) for side in (mask.queries, mask.keys))
    rows, query = 1 if packed else mask.queries.rows, query[:, None]
    limits = [] if mask.allowed is None else [mask.allowed]
    if packed:
        limits.append(sequence[:, None] == theirs)
    if mask.padding is not None:
        valid = (mask.padding.to(q.device) != 0).expand(mask.keys.rows, mask.keys.length)
        limits.append(valid.reshape(rows, 1, 1, key.shape[0]))
    if mask.window is not None:
        limits.append((key - query).abs() < mask.window)
    if mask.chunk is not None:
        counted = key[None]
        if mask.padding is not None:  # Chunks count from a sequence's first real token.
            same = sequence[:, None] == theirs if packed else torch.ones_like(key <= query)
            begun = (same & (key <= query) & valid.reshape(rows, 1, -1)).long().sum(-1) > 0
            counted = counted - (same & ~begun[:, None]).long().sum(-1)
        chunks = counted.clamp(min=0) // mask.chunk
        limits.append((chunks[:, :, None] == chunks[:, None])[:, None])
    fused = not any(call.mods) and call.sinks is None
    flag = fused and mask.causal and mask.prefix_lengths is None and not limits and call.bias is None
    if mask.prefix_lengths is not None:
        prefixes = mask.prefix_lengths.to(q.device)
        limits.append(
            (key <= query) | (key < (prefixes[theirs] if packed else prefixes[:, None, None, None]))
        )
    elif mask.causal and not flag:
        limits.append(key <= query)
    bias, empty = call.bias, None
    if bias is not None and not mask.dense:
        bias = bias[:, :, query, key] if packed else bias[:, :, : query.shape[0], : key.shape[0]]
    for limit in limits:
        bias = torch.where(limit, q.new_zeros(1, 1, 1, 1) if bias is None else bias, -torch.inf)
    if bias is not None:  # Runtimes turn a row of -inf into NaN. Such a row is opened, and zeroed afterwards.
        empty = (bias == -torch.inf).all(-1, True)
        bias = bias.masked_fill(empty, 0)
    operands = (
        _batched(q, rows, query.shape[0]),
        _batched(k, rows, key.shape[0]),
        _batched(v, rows, key.shape[0]),
    )
    if fused:
        out = F.scaled_dot_product_attention(
            *operands, bias, is_causal=flag, scale=call.scale, enable_gqa=q.shape[1] != k.shape[1]
        )
    else:
        out = _with_explicit_scores(*operands, bias, call)
    out = (out if empty is None else out.masked_fill(empty, 0)).transpose(1, 2).flatten(0, 1)
    return out if out.shape[0] == q.shape[0] else F.pad(out, (0, 0, 0, 0, 0, q.shape[0] - out.shape[0]))


def _with_explicit_scores(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, call: Call) -> Tensor:
    """Soft caps and sinks, which `scaled_dot_product_attention` lacks. Scores are in at least fp32."""
    wide = wide_dtype(q)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    with torch.autocast(q.device.type, enabled=False):
        scores = q.to(wide) @ k.to(wide).mT * call.scale
    if cap := call.mods.softcap:
        scores = cap * (scores / cap).tanh()
    if bias is not None:
        scores = scores + bias
    if call.sinks is None:
        return scores.softmax(-1).to(v.dtype) @ v
    sinks = call.sinks[:, None, None].expand(*scores.shape[:-1], 1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1].to(v.dtype) @ v


def _places(side: Packing, packed: bool, device: torch.device) -> tuple[Tensor, Tensor]:
    """For each token of a row, its sequence (if packed) and its place there. ONNX has no `searchsorted`."""
    index = torch.arange(side.rows * side.length if packed else side.length, device=device)
    if not packed:
        return index, index
    starts, stops = (x.to(device) for x in side.ends())
    sequence = (index[:, None] >= stops).sum(1)
    return sequence, index - starts[sequence]


def _batched(x: Tensor, rows: int, length: int) -> Tensor:
    x = x[: rows * length] if x.shape[0] != rows * length else x
    return x.reshape(rows, length, *x.shape[1:]).transpose(1, 2)
