"""torch's fused attention for CPUs."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from parallel_core.attention.blocks import Block
from parallel_core.attention.call import Call, Saved
from parallel_core.attention.kernels.batched import Batched, RunMask
from parallel_kernels.hardware import capabilities

aten = torch.ops.aten


class Cpu(Batched):
    """Any floating type and any bias, but no dropout and no gradient for the bias."""

    name = "cpu_attention"
    alignment = 1

    def supports(self, q: Tensor, v: Tensor, block: Block, call: Call) -> bool:
        there = capabilities(q.device).cpu_attention and torch.backends.cuda.flash_sdp_enabled()
        return there and call.dropout is None and not call.bias_grad and self.takes_band(block, call)

    def widths(self, key_width: int, value_width: int) -> tuple[int, int]:
        return (max(key_width, value_width),) * 2

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: RunMask, call: Call) -> tuple[Tensor, Tensor]:
        return aten._scaled_dot_product_flash_attention_for_cpu.default(
            q, k, v, 0.0, mask.causal, attn_mask=mask.bias, scale=call.scale
        )

    def differentiate(self, saved: Saved, mask: RunMask, call: Call) -> Sequence[Tensor]:
        return aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
            *saved, 0.0, mask.causal, attn_mask=mask.bias, scale=call.scale
        )
