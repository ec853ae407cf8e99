"""Offers a call to a back end that has attention of its own, with its own backward: Transformer Engine."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_core._devices import host_list, to_device
from parallel_core.attention.blocks import Block
from parallel_core.attention.call import Call
from parallel_core.attention.kernels.cudnn import shape_repeats
from parallel_core.attention.kernels.operands import random_stream
from parallel_core.backends.native import Backend


def serves(q: Tensor, k: Tensor, v: Tensor, blocks: list[Block], call: Call) -> bool:
    """Whether we pass on to it every option of the call. In 32 bits it would hold all the scores."""
    block, plain = blocks[0], call.bias is None and call.sinks is None and call.fusable
    plain = plain and call.max_logits is None
    unmasked = len(blocks) == 1 and block.key_mask is None and block.allowed is None and not block.generating
    fits = q.element_size() == 2 and q.shape[2] == v.shape[2] and q.numel() > 0 and k.numel() > 0
    return (
        plain
        and unmasked
        and fits
        and block.remember("vendor", lambda: _offsets(block, q.device)) is not None
    )


def attend(backend: Backend, q: Tensor, k: Tensor, v: Tensor, block: Block, call: Call) -> Tensor:
    cross = not block.square and not block.gapless
    options: dict[str, Any] = {"band": block.band, "cross": cross, "scale": call.scale, "p": call.p}
    with random_stream(q.device, block, call):
        if shape_repeats(block):
            run = block.runs[0]
            out = backend.attention(run.queries.of(q), run.keys.of(k), run.keys.of(v), **options).flatten(
                0, 1
            )
        else:
            offsets, (queries, keys) = block.remember("vendor", lambda: _offsets(block, q.device))
            out = backend.attention(q[:queries], k[:keys], v[:keys], offsets, block.longest, **options)
    return out if len(out) == len(q) else F.pad(out, (0, 0, 0, 0, 0, len(q) - len(out)))


def _offsets(block: Block, device: torch.device) -> Any:
    """`cu_seqlens` of queries and keys, and their totals; `None` if there are gaps or empty sequences."""
    if not block.on_host:
        return None
    starts, stops = block.ranges[:, ::3], block.ranges[:, 1::3]
    offsets = F.pad(stops, (0, 0, 1, 0))
    if not host_list(((starts == offsets[:-1]) & (starts < stops)).all()):
        return None
    return to_device(offsets.t().int().contiguous(), device), host_list(offsets[-1])
