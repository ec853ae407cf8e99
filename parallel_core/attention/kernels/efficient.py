"""torch's memory-efficient attention: a GPU's kernel for fp32, for dense masks and for learned biases."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_core._geometry.partition import round_up
from parallel_core.attention.blocks import Block
from parallel_core.attention.call import Call, Saved
from parallel_core.attention.kernels.batched import Batched, RunMask
from parallel_core.attention.kernels.operands import ALIGNMENT, enabled
from parallel_kernels.hardware import Capabilities, capabilities

aten = torch.ops.aten
_MOST_SEQUENCES = 65_535


class Efficient(Batched):
    """It takes no grouped heads, so keys and values are repeated for the length of a call."""

    name = "efficient_attention"

    def supports(self, q: Tensor, v: Tensor, block: Block, call: Call) -> bool:
        record = capabilities(q.device)
        there = q.dtype in record.efficient_attention
        fits = max(q.shape[2], v.shape[2]) <= record.efficient_width and len(block.ranges) <= _MOST_SEQUENCES
        allowed = enabled(torch.backends.cuda.mem_efficient_sdp_enabled, call)
        return there and fits and allowed and self.takes_band(block, call)

    def widths(self, key_width: int, value_width: int) -> tuple[int, int]:
        return (
            round_up(max(key_width, value_width), ALIGNMENT),
        ) * 2  # CUDA's kernel takes unequal ones, but not ROCm's.

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: RunMask, call: Call) -> tuple[Tensor, Tensor]:
        out, lse, *_ = aten._scaled_dot_product_efficient_attention.default(
            q, *_operands(q, k, v, mask), True, call.p, mask.causal, scale=call.scale
        )
        return out, lse[..., : q.shape[2]]

    def differentiate(self, saved: Saved, mask: RunMask, call: Call) -> Sequence[Tensor]:
        grad, q, k, v, out, lse = saved
        if call.dropout is None:
            tile, state = _probe_once(capabilities(q.device), q.device, q.dtype)
        else:
            tile, state = _probe(q.device, q.dtype, call.p)
        lse = F.pad(lse, (0, -q.shape[2] % tile), value=torch.inf).contiguous()
        # It reads the output as its forward lays it out.
        grad, out = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (grad, out))
        wanted = [True, True, True, call.bias_grad]
        dq, dk, dv, dbias = aten._scaled_dot_product_efficient_attention_backward.default(
            grad,
            q,
            *_operands(q, k, v, mask),
            out,
            lse,
            *state,
            call.p,
            wanted,
            mask.causal,
            scale=call.scale,
        )
        if k.shape[1] != q.shape[1]:
            dk, dv = (x.unflatten(1, (k.shape[1], -1)).sum(2) for x in (dk, dv))
        return dq, dk, dv, *[dbias] * call.bias_grad


def _operands(q: Tensor, k: Tensor, v: Tensor, mask: RunMask) -> tuple[Tensor, Tensor, Tensor | None]:
    if (groups := q.shape[1] // k.shape[1]) > 1:
        k, v = (x[:, :, None].expand(-1, -1, groups, -1, -1).flatten(1, 2) for x in (k, v))
    return k, v, None if mask.bias is None else mask.bias.expand(*q.shape[:3], k.shape[2])


def _probe(device: torch.device, dtype: torch.dtype, p: float) -> tuple[int, list[Tensor]]:
    """Attend with one token. That shows to what the log-sum-exp is padded, and gives the seed's random state."""
    x = torch.zeros(1, 1, 1, ALIGNMENT, dtype=dtype, device=device)
    _, lse, *state = aten._scaled_dot_product_efficient_attention.default(x, x, x, None, True, p)
    return lse.shape[2], state


@functools.cache
def _probe_once(record: Capabilities, device: torch.device, dtype: torch.dtype) -> tuple[int, list[Tensor]]:
    return _probe(device, dtype, 0.0)
