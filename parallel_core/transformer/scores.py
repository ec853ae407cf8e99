"""Local attention on `[batch, heads, length, head_dim]`: torch's fused kernel, or explicit scores."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

import parallel_kernels as kernels


def fused(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float, p: float
) -> Tensor:
    """Attention that never holds the scores. Its dropout draws from torch's generator."""
    groups = q.shape[1] // k.shape[1]
    if groups > 1 and q.is_cuda and (bias is not None or q.element_size() > 2):
        # Only the flash kernel reads grouped heads, and it takes neither; torch would fall back to scores.
        k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
    return F.scaled_dot_product_attention(
        q, k, v, bias, dropout_p=p, is_causal=causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
    )


def explicit(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    row_keys: Tensor | None,
    causal: bool,
    scale: float,
    p: float,
    key: int,
) -> Tensor:
    """Attention through the whole score matrix, whose dropout mask follows `row_keys` and not the layout."""
    # The queries of one key/value head become rows of one matrix, so that keys and values are not repeated.
    kv_heads, groups = k.shape[1], q.shape[1] // k.shape[1]
    stack, unstack = "b (kv g) s x -> b kv (g s) x", "b kv (g s) x -> b (kv g) s x"
    scores = rearrange(torch.matmul(rearrange(q, stack, kv=kv_heads), k.mT), unstack, g=groups)
    weights = kernels.masked_softmax(scores, mask, scale=scale, causal=causal, bias=bias)
    if row_keys is not None:
        weights = kernels.dropout(weights, p, row_keys, key=key)
    return rearrange(torch.matmul(rearrange(weights, stack, kv=kv_heads), v), unstack, g=groups)
