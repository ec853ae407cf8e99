"""Attention on one block, with its log-sum-exp. Every call of torch's private attention operators is here.

Tensors are `[batch, heads, rows, head_dim]`. Backward takes the output and log-sum-exp of the whole rows, over
all their blocks, and gives this block's part of the gradients.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_PREFIX = "_scaled_dot_product_"


def _operator(name: str) -> Any:
    return getattr(torch.ops.aten, _PREFIX + name, None)


class _Cpu:
    name = "flash_attention_for_cpu"

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        return _operator(self.name)(q, k, v, 0.0, causal, attn_mask=bias, scale=scale)

    def backward(
        self, grad: Tensor, saved: tuple[Tensor, ...], bias: Tensor | None, causal: bool, scale: float
    ) -> tuple[Tensor, ...]:
        return _operator(f"{self.name}_backward")(grad, *saved, 0.0, causal, attn_mask=bias, scale=scale)


class _Flash:
    """16-bit, with no mask."""

    name = "flash_attention"

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        return _operator(self.name)(q, k, v, 0.0, causal, scale=scale)[:2]

    def backward(
        self, grad: Tensor, saved: tuple[Tensor, ...], bias: Tensor | None, causal: bool, scale: float
    ) -> tuple[Tensor, ...]:
        q, k, v, out, lse = saved
        sizes = None, None, q.shape[2], k.shape[2]
        random = _unused_random_state(q) if torch.version.hip else [q.new_empty(2, dtype=torch.uint64)] * 2
        return _operator(f"{self.name}_backward")(
            grad, q, k, v, out, lse.contiguous(), *sizes, 0.0, causal, *random, scale=scale
        )


class _Efficient:
    """Takes fp32 and masks, but no grouped heads."""

    name = "efficient_attention"

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        operands = q, *repeated(q, k, v), _aligned(bias, q)
        out, lse = _operator(self.name)(*operands, True, 0.0, causal, scale=scale)[:2]
        return out, lse[..., : q.shape[2]]

    def backward(
        self, grad: Tensor, saved: tuple[Tensor, ...], bias: Tensor | None, causal: bool, scale: float
    ) -> tuple[Tensor, ...]:
        q, k, v, out, lse = saved
        # CUDA's kernel reads the log-sum-exp in tiles of 32 rows, and the output as its forward lays it out.
        lse = F.pad(lse, (0, 0 if torch.version.hip else -q.shape[2] % 32), value=torch.inf).contiguous()
        grad, out = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (grad, out))
        operands = grad, q, *repeated(q, k, v), _aligned(bias, q), out, lse, *_unused_random_state(q)
        wanted = [True, True, True, False]
        dq, *dkv = _operator(f"{self.name}_backward")(*operands, 0.0, wanted, causal, scale=scale)[:3]
        return dq, *(x.unflatten(1, (k.shape[1], -1)).sum(2) for x in dkv)


def repeated(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Keys and values with a head for each query head."""
    groups = q.shape[1] // k.shape[1]
    return (k, v) if groups == 1 else (k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1))


def _aligned(bias: Tensor | None, q: Tensor) -> Tensor | None:
    if bias is None:
        return None
    keys = bias.shape[-1]
    return F.pad(bias, (0, -keys % 16))[..., :keys].expand(*q.shape[:3], keys)


def _unused_random_state(q: Tensor) -> list[Tensor]:
    return [torch.zeros((), dtype=torch.int64, device="cpu")] * 2


Kernel = _Cpu | _Flash | _Efficient


def choose(q: Tensor, k: Tensor, v: Tensor, masked: bool, causal: bool) -> Kernel | None:
    """The fused kernel for these operands, if torch has one and `torch.nn.attention.sdpa_kernel` allows it."""
    cuda, kernel = torch.backends.cuda, None
    if q.is_cpu or q.is_meta:
        kernel = _Cpu() if cuda.flash_sdp_enabled() else None
    elif q.is_cuda and q.shape[-1] % 8 == 0:
        # Some GPUs have a forward kernel for wider heads, and no backward.
        plain = not masked and q.shape[-1] <= 192
        if plain and cuda.can_use_flash_attention(cuda.SDPAParams(q, k, v, None, 0.0, causal, True)):
            return _present(_Flash())
        if cuda.can_use_efficient_attention(cuda.SDPAParams(q, q, q, None, 0.0, causal, False)):
            return _present(_Efficient())
    return kernel and _present(kernel)


def _present(kernel: Kernel) -> Kernel | None:
    return kernel if _operator(kernel.name) and _operator(f"{kernel.name}_backward") else None
