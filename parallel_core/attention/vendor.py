"""Offers a call to a back end that has attention of its own, with its own backward: Transformer Engine."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_core._devices import host_list, seeded, to_device
from parallel_core.attention.blocks import Block
from parallel_core.attention.call import Call
from parallel_core.attention.kernels.cudnn import shape_repeats
from parallel_core.backends.native import Backend


def attend(
    backend: Backend, q: Tensor, k: Tensor, v: Tensor, blocks: list[Block], call: Call
) -> Tensor | None:
    """The back end's result, or `None` if the call has an option that we do not pass on to it."""
    block, plain = blocks[0], call.bias is None and call.sinks is None and call.softcap is None
    if len(blocks) > 1 or not plain or call.explicit or call.p == 1 or q.shape[2] != v.shape[2]:
        return None
    # In 32 bits it would hold all the scores.
    if block.key_mask is not None or block.allowed is not None or block.generating or q.element_size() != 2:
        return None
    ends = block.remember("vendor", lambda: _offsets(block, q.device))
    if ends is None or not q.numel() or not k.numel():
        return None
    options: dict[str, Any] = {
        "band": block.band,
        "cross": not block.square and not block.gapless,
        "scale": call.scale,
        "p": call.p,
    }
    with nullcontext() if call.dropout is None else seeded([q.device], call.dropout.seed(block)):
        if shape_repeats(block):
            run = block.runs[0]
            out = backend.attention(run.queries.of(q), run.keys.of(k), run.keys.of(v), **options).flatten(
                0, 1
            )
        else:
            offsets, (queries, keys) = ends
            out = backend.attention(q[:queries], k[:keys], v[:keys], offsets, block.longest, **options)
    return out if len(out) == len(q) else F.pad(out, (0, 0, 0, 0, 0, len(q) - len(out)))


def _offsets(block: Block, device: torch.device) -> tuple[Tensor, list[int]] | None:
    """`cu_seqlens` of queries and keys, and their totals; `None` if there are gaps or empty sequences."""
    if not block.on_host:
        return None
    starts, stops = block.ranges[:, ::3], block.ranges[:, 1::3]
    offsets = F.pad(stops, (0, 0, 1, 0))
    if not host_list(((starts == offsets[:-1]) & (starts < stops)).all()):
        return None
    return to_device(offsets.t().int().contiguous(), device), host_list(offsets[-1])
