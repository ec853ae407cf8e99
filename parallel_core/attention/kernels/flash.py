"""torch's flash attention in its variable-length form: one call for a block, whatever its lengths."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_core._devices import host_list, to_device
from parallel_core._geometry.partition import round_up
from parallel_core.attention.blocks import CAUSAL, FULL, Block, Rows, Run
from parallel_core.attention.call import Call, Gradients, Output, Saved
from parallel_core.attention.kernels.operands import (
    ALIGNMENT,
    enabled,
    narrowed,
    random_stream,
    widened,
)
from parallel_kernels.hardware import Capabilities, capabilities

aten = torch.ops.aten
_MOST_SEQUENCES = 65_535 // 3  # A grid's second dimension, over the most segments that a sequence becomes.
_MASKED_SCORE = -(2.0**16)


class _Segments(NamedTuple):
    """A block as the operator takes it: segments of queries and of keys that follow each other.

    Attributes:
        offsets: int32 `[segments + 1]`, for the queries and for the keys.
        longest: Bounds for the lengths of the segments that have work.
        unused: True at the queries, and at the keys, whose results the operator may leave unwritten; or `None`.
        key_counts: How many keys of each segment count, where a decoding step reads a cache.
    """

    offsets: Sequence[Tensor]
    longest: tuple[int, int]
    unused: tuple[Tensor | None, Tensor | None] = (None, None)
    key_counts: Tensor | None = None


class Flash:
    """16 bits, with any band and grouped heads, but no dense mask or bias."""

    name = "flash_attention"
    tiled = False

    def takes(self, q: Tensor, v: Tensor, call: Call) -> bool:
        fits = q.element_size() == 2 and max(q.shape[2], v.shape[2]) <= capabilities(q.device).flash_attention
        return fits and call.bias is None and enabled(torch.backends.cuda.flash_sdp_enabled, call)

    def supports(self, q: Tensor, v: Tensor, block: Block, call: Call) -> bool:
        if not self.takes(q, v, call) or block.allowed is not None or block.ranges.shape[0] > _MOST_SEQUENCES:
            return False
        record = capabilities(q.device)
        band = record.flash_bands or block.band == FULL or (block.band == CAUSAL and block.square)
        return band and _width(q, v, block) <= record.flash_attention

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, call: Call) -> Iterator[Output]:
        segments = _segments(block, q, k, call)
        operands, options = _operands(q, k, v, block, call), _options(block, call)
        sizes = (*segments.offsets, *segments.longest, call.p, block.band.right == 0)
        with random_stream(q.device, block, call):
            out, lse, *_ = aten._flash_attention_forward.default(
                *operands, *sizes, False, seqused_k=segments.key_counts, **options
            )
        out, lse = narrowed(out, v.shape[2]), _by_token(lse, segments.offsets[0], q.shape[0])
        empty = None if segments.unused[0] is None else segments.unused[0][:, None]
        if block.key_mask is not None or (block.band != FULL and not block.square):
            # It gives +inf to a query whose band holds no key.
            no_key = lse == torch.inf if block.key_mask is None else lse.abs() > -_MASKED_SCORE / 2
            empty = no_key if empty is None else no_key | empty
        if empty is not None:
            out.masked_fill_(empty[..., None], 0)
            lse.masked_fill_(empty, -torch.inf)
        yield Output(_all_of(q), out, lse, finite=empty is None)

    def backward(self, saved: Saved, block: Block, call: Call) -> Iterator[Gradients]:
        grad, q, k, v, out, lse = saved
        segments, width = _segments(block, q, k, call), _width(q, v, block)
        if call.dropout is None:
            padded_lse, state = _probe_once(capabilities(q.device), q.device, q.dtype)
        else:
            with random_stream(q.device, block, call):
                padded_lse, state = _probe(q.device, q.dtype, call.p)
        lse = _by_segment(lse, segments) if padded_lse else lse.t().contiguous()
        tensors = (widened(grad, width), *_operands(q, k, v, block, call), widened(out, width), lse)
        sizes = (*segments.offsets, *segments.longest, call.p, block.band.right == 0)
        grads = aten._flash_attention_backward.default(*tensors, *sizes, *state, **_options(block, call))
        grads = [narrowed(x, like.shape[2]) for x, like in zip(grads, (q, k, v), strict=True)]
        for x, unused in zip(grads, (*segments.unused, segments.unused[1]), strict=True):
            if unused is not None:
                x.masked_fill_(unused[:, None, None], 0)
        yield Gradients(Run(0, _all_of(q), _all_of(k), 0, 0, 0), *grads)


def _all_of(x: Tensor) -> Rows:
    return Rows(0, 1, x.shape[0], x.shape[0])


def _width(q: Tensor, v: Tensor, block: Block) -> int:
    return round_up(max(q.shape[2] + (block.key_mask is not None), v.shape[2]), ALIGNMENT)


def _operands(q: Tensor, k: Tensor, v: Tensor, block: Block, call: Call) -> list[Tensor]:
    """The operator takes no mask. So a key mask becomes one more feature, which sinks the scores of masked keys."""
    width = _width(q, v, block)
    operands = [widened(x, width) for x in (q, k, v)]
    if block.key_mask is not None:
        size = (-_MASKED_SCORE / call.scale) ** 0.5
        operands[0][..., -1].fill_(size)
        operands[1][..., -1].masked_fill_(~block.key_mask[:, None], -size)
    return operands


def _options(block: Block, call: Call) -> dict[str, Any]:
    left, right = (None, None) if block.band == CAUSAL else block.band
    return {"scale": call.scale, "window_size_left": left, "window_size_right": right}


def _segments(block: Block, q: Tensor, k: Tensor, call: Call) -> _Segments:
    # With one query in each segment, the operator stacks grouped heads and splits the keys over its blocks. That
    # is what makes decoding fast, but we do not rely on the order of its log-sum-exp then.
    decoding = block.generating and call.sinks is None and capabilities(q.device).flash_key_counts
    return block.remember(("segments", decoding), lambda: _derive(block, q, k, decoding))


def _derive(block: Block, q: Tensor, k: Tensor, decoding: bool) -> _Segments:
    starts, stops = block.ranges[:, ::3].t(), block.ranges[:, 1::3].t()
    lengths = stops - starts
    decoding = decoding and block.key_mask is None and len(block.ranges) == len(q)
    if decoding and (
        block.decoding or (block.on_host and host_list(((lengths[0] == 1) & (lengths[1] > 0)).all()))
    ):
        offsets = torch.cat([starts, stops[:, -1:]], 1)
        table = to_device(torch.cat([offsets, F.pad(lengths[1:], (0, 1))]).int(), q.device)
        return _Segments((table[0], table[1]), (1, block.longest[1]), key_counts=table[2, :-1])
    # A longest query of 1 would be taken to mean one in every segment. A window is dropped if it is at least the
    # longest key, and an open side of one is set to that, so queries must count there too.
    longest = (
        max(block.longest[0], 2),
        max(block.longest[1], 2 if block.band == FULL else block.longest[0], 2),
    )
    offsets = F.pad(stops, (1, 0))
    if block.gapless and block.on_host and len(q) == len(block.ranges) * block.longest[0]:
        # Equal rows need no copy from the host, which a CUDA graph could not repeat.
        bounds = torch.arange(0, len(q) + 1, block.longest[0], dtype=torch.int32, device=q.device)
        return _Segments((bounds, bounds), longest)
    if block.gapless:
        return _Segments(to_device(offsets.int().contiguous(), q.device).unbind(), longest)
    # Before each sequence come the queries that are skipped, with no keys, and the skipped keys, with no queries.
    skipped_queries = torch.stack([starts[0], offsets[1, :-1]])
    offsets = F.pad(torch.stack([skipped_queries, starts, stops], 2).flatten(1), (1, 0))
    working = [0, 0]  # How many queries, and keys, the host knows to be in segments with work.
    if block.on_host and not block.decoding:
        working = host_list((lengths * (lengths > 0).all(0)).sum(1))
        pairs = dict.fromkeys(map(tuple, host_list(offsets.t())))
        offsets = offsets.new_tensor([*pairs, (0, 0)] if len(pairs) == 1 else [*pairs]).t()
    offsets = to_device(offsets.int().contiguous(), q.device)

    def unused(side: int, tokens: int) -> Tensor | None:
        if working[side] == tokens:
            return None
        idle = F.pad((offsets.diff() == 0).any(0), (0, 1), value=True)
        return idle[_segment_of(offsets[side], tokens)]

    return _Segments(offsets.unbind(), longest, (unused(0, len(q)), unused(1, len(k))))


def _segment_of(offsets: Tensor, tokens: int) -> Tensor:
    """Each token's segment. Those past the last get the number of segments."""
    index = torch.arange(tokens, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(offsets, index, right=True) - 1


def _by_token(lse: Tensor, offsets: Tensor, tokens: int) -> Tensor:
    """As `[tokens, heads]`, from `[heads, tokens]`, or from the `[segments, heads, longest]` of some ROCm builds."""
    if lse.ndim == 2:
        return lse.t()
    segment = _segment_of(offsets, tokens).clamp_(max=len(lse) - 1)
    place = torch.arange(tokens, device=lse.device) - offsets[segment]
    return lse[segment, :, place.clamp_(max=lse.shape[2] - 1)]


def _by_segment(lse: Tensor, segments: _Segments) -> Tensor:
    index = segments.offsets[0][:-1, None] + torch.arange(segments.longest[0], device=lse.device)
    return lse[index.clamp_(max=len(lse) - 1)].transpose(1, 2).contiguous()


def _probe(device: torch.device, dtype: torch.dtype, p: float) -> tuple[bool, list[Tensor]]:
    """Attend with two tokens. That shows whether the log-sum-exp is padded, and gives the seed's random state."""
    x = torch.zeros(2, 1, ALIGNMENT, dtype=dtype, device=device)
    offsets = torch.arange(0, 3, 2, dtype=torch.int32, device=device)
    _, lse, *state, _ = aten._flash_attention_forward.default(
        x, x, x, offsets, offsets, 2, 2, p, False, False
    )
    return lse.ndim == 3, state


@functools.cache
def _probe_once(record: Capabilities, device: torch.device, dtype: torch.dtype) -> tuple[bool, list[Tensor]]:
    return _probe(device, dtype, 0.0)
