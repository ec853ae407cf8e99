"""Local attention on `[batch, heads, length, head_dim]`: torch's fused kernel, or explicit scores."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import parallel_kernels as kernels
from parallel_core.backends.native import Backend
from parallel_core.group import Group
from parallel_core.randomness import derive_key, draw_seed
from parallel_core.transformer.masks import Mask

_WITH_MASKS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, *_WITH_MASKS]


def fused(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float, p: float
) -> Tensor:
    """Attention that never holds the scores. Its dropout draws from torch's generator."""
    groups = q.shape[1] // k.shape[1]
    step = not torch.compiler.is_compiling() and q.shape[2] == 1 and not causal
    if step and groups > 1 and (bias is None or bias.shape[1] == 1):
        # The queries of one key/value head become its rows, so that the cache is read once and never repeated.
        stacked = q.reshape(*k.shape[:2], groups, q.shape[3])
        return _attend(stacked, k, v, bias, False, scale, p, step).reshape(q.shape)
    if groups > 1 and not q.is_cpu and (bias is not None or q.element_size() > 2):
        # Only the flash kernel reads grouped heads, and it takes neither; torch would fall back to scores.
        k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)
    return _attend(q, k, v, bias, causal, scale, p, step)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float, p: float, step: bool
) -> Tensor:
    # cuDNN's kernel has given NaN gradients for masked rows whose scores are all very negative. It also makes
    # a plan for each length, and every decoding step has another.
    choices = _WITHOUT_CUDNN if bias is None else _WITH_MASKS
    kernel = sdpa_kernel(choices) if q.is_cuda and (step or bias is not None) else nullcontext()
    with kernel:
        return F.scaled_dot_product_attention(
            q, k, v, bias, dropout_p=p, is_causal=causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        )


@contextmanager
def _own_stream(device: torch.device) -> Iterator[None]:
    """Ranks are often seeded alike, and would then drop the same weights in different heads and samples."""
    key = derive_key(draw_seed(), f"attention/{Group().ranks[0]}")
    generator = (
        torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    )
    state = generator.get_state()
    generator.manual_seed(key)
    try:
        yield
    finally:
        generator.set_state(state)


def fused_runs(
    qkv: list[list[Tensor]], masks: list[Mask], scale: float, p: float, backend: Backend
) -> list[Tensor]:
    """Fused attention for each run. The back end has the first choice of those that need no bias."""
    with _own_stream(qkv[0][0].device) if p and not torch.compiler.is_compiling() else nullcontext():
        if len(masks) > 1 and all(mask.bias is None and mask.causal == masks[0].causal for mask in masks):
            together = backend.packed_attention(qkv, masks[0].causal, scale, p)
            if together is not None:
                return together
        outputs = []
        for q, k, v, mask in zip(qkv[0], qkv[1], qkv[2], masks, strict=True):
            out = backend.attention(q, k, v, mask.causal, scale, p) if mask.bias is None else None
            outputs.append(fused(q, k, v, mask.bias, mask.causal, scale, p) if out is None else out)
    return outputs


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
