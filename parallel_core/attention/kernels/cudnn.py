"""cuDNN's attention, which on Hopper is nearly twice as fast as torch's flash attention.

It builds a plan for each new shape, in about a second, and keeps them all. So it gets only shapes that come again.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from parallel_core._geometry.partition import round_up
from parallel_core.attention.blocks import Block
from parallel_core.attention.call import Call, Saved
from parallel_core.attention.kernels.batched import Batched, RunMask
from parallel_core.attention.kernels.operands import ALIGNMENT
from parallel_kernels.hardware import capabilities

aten = torch.ops.aten
_SHORTEST, _WIDEST = 512, 128
_LATENT_WIDTHS = (192, 128)  # Of keys and values: the one wider pair that it takes in both directions.


def shape_repeats(block: Block) -> bool:
    """Whether the block is one batch, with lengths of the kind that people choose: 2^n or 3 × 2^n.

    Documents and trimmed batches seldom have those, and there are only two for each doubling. The rule keeps no
    history, so a recomputation and a resumed run get the same kernel.
    """
    if not block.on_host or block.generating or len(block.runs) != 1:
        return False
    lengths = block.runs[0].queries.length, block.runs[0].keys.length
    return all(length >= _SHORTEST and length // (length & -length) in (1, 3) for length in lengths)


class Cudnn(Batched):
    """16 bits, with no mask but the causal one. With masks it has given NaN gradients."""

    name = "cudnn_attention"

    def supports(self, q: Tensor, v: Tensor, block: Block, call: Call) -> bool:
        if not capabilities(q.device).cudnn_attention or not torch.backends.cuda.cudnn_sdp_enabled():
            return False
        unmasked = call.bias is None and block.allowed is None and block.key_mask is None
        widths = q.shape[2], v.shape[2]
        fits = max(widths) <= _WIDEST or widths == _LATENT_WIDTHS
        fits = fits and q.element_size() == 2 and call.dropout is None
        reproducible = torch.are_deterministic_algorithms_enabled()  # Its backward is not.
        return (
            unmasked and fits and not reproducible and self.takes_band(block, call) and shape_repeats(block)
        )

    def widths(self, key_width: int, value_width: int) -> tuple[int, int]:
        if (key_width, value_width) == _LATENT_WIDTHS:
            return _LATENT_WIDTHS
        return (round_up(max(key_width, value_width), ALIGNMENT),) * 2

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: RunMask, call: Call) -> tuple[Tensor, Tensor]:
        out, lse, *_ = aten._scaled_dot_product_cudnn_attention.default(
            q, k, v, None, True, 0.0, mask.causal, scale=call.scale
        )
        return out, lse.reshape(q.shape[:3])

    def differentiate(self, saved: Saved, mask: RunMask, call: Call) -> Sequence[Tensor]:
        grad, q, k, v, out, lse = saved
        # Its plans are looked up by the strides of q, k and v alone, so the others must always be the same.
        grad, out = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (grad, out))
        tensors, unused = (
            (grad, q, k, v, out, lse.contiguous()[..., None]),
            q.new_empty((), dtype=torch.int64),
        )
        return aten._scaled_dot_product_cudnn_attention_backward.default(
            *tensors,
            unused,
            unused,
            None,
            None,
            None,
            q.shape[2],
            k.shape[2],
            0.0,
            mask.causal,
            scale=call.scale,
        )
