"""The base of the kernels that take `[batch, heads, length, width]`, and so make a call for each run of a block."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from parallel_core._geometry.partition import round_up
from parallel_core.attention.blocks import CAUSAL, FULL, Block, Run
from parallel_core.attention.call import Call, Gradients, Output, Saved
from parallel_core.attention.kernels.operands import is_aligned, narrowed, random_stream, widened

_BIAS_ALIGNMENT = 16


class RunMask(NamedTuple):
    """A run's masks, as these kernels take them.

    Attributes:
        bias: It broadcasts to the scores, and its rows are aligned, so that no layer has to pad a copy.
        causal: The kernel's own flag, which lines queries and keys up at their starts.
        fully_masked: True at queries with no key, for which kernels return a log-sum-exp of 0, or NaN.
    """

    bias: Tensor | None
    causal: bool
    fully_masked: Tensor | None = None


class Batched:
    """A subclass gives `supports`, `widths`, `attend` and `differentiate`."""

    tiled = False
    alignment = 8

    def widths(self, key_width: int, value_width: int) -> tuple[int, int]:
        """To what the heads must be padded."""
        raise NotImplementedError

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: RunMask, call: Call) -> tuple[Tensor, Tensor]:
        """The output, and the log-sum-exp as `[batch, heads, queries]`."""
        raise NotImplementedError

    def differentiate(self, saved: Saved, mask: RunMask, call: Call) -> Sequence[Tensor]:
        """The gradients of q, k and v, and then that of the bias if it is wanted."""
        raise NotImplementedError

    @staticmethod
    def takes_band(block: Block, call: Call) -> bool:
        """Any other band would need a dense mask, which is made only where the caller has passed one."""
        dense = call.bias is not None or block.allowed is not None
        return dense or block.band == FULL or (block.band == CAUSAL and block.square)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, call: Call) -> Iterator[Output]:
        value_width, kv_heads = v.shape[2], k.shape[1]
        q, k, v = self._padded((q, k), (v,))
        for run in block.runs:
            mask = _run_mask(block, run, call, q)
            queries, keys, values = (
                run.queries.heads_first(q),
                run.keys.heads_first(k),
                run.keys.heads_first(v),
            )
            shared_bias = mask.bias is None or mask.bias.shape[1] == 1
            if run.queries.length == 1 and not mask.causal and shared_bias and call.dropout is None:
                # The queries of one key/value head become its rows, so that a cache is read once.
                batch, heads, _, width = queries.shape
                out, lse = self.attend(queries.reshape(batch, kv_heads, -1, width), keys, values, mask, call)
                out, lse = out.reshape(batch, 1, heads, -1), lse.reshape(batch, 1, heads)
            else:
                with random_stream(q.device, block, call, run.first):
                    out, lse = self.attend(queries, keys, values, mask, call)
                out, lse = out.transpose(1, 2), lse.transpose(1, 2)
            if mask.fully_masked is not None:
                out.masked_fill_(mask.fully_masked[..., None], 0)
                lse.masked_fill_(mask.fully_masked, -torch.inf)
            yield Output(run.queries, narrowed(out, value_width), lse, finite=mask.fully_masked is None)

    def backward(self, saved: Saved, block: Block, call: Call) -> Iterator[Gradients]:
        q, k, grad, v, out = self._padded((saved.q, saved.k), (saved.grad, saved.v, saved.out))
        key_width, value_width = saved.q.shape[2], saved.v.shape[2]
        for run in block.runs:
            queries, keys = run.queries.heads_first, run.keys.heads_first
            views = Saved(queries(grad), queries(q), keys(k), keys(v), queries(out), queries(saved.lse))
            with random_stream(q.device, block, call, run.first):
                dq, dk, dv, *dbias = self.differentiate(views, _run_mask(block, run, call, q), call)
            parts = (dq, key_width), (dk, key_width), (dv, value_width)
            yield Gradients(run, *[narrowed(x.transpose(1, 2), width) for x, width in parts], *dbias)

    def _padded(self, like_keys: Sequence[Tensor], like_values: Sequence[Tensor]) -> list[Tensor]:
        widths = self.widths(like_keys[0].shape[2], like_values[0].shape[2])
        sides = zip((like_keys, like_values), widths, strict=True)
        return [widened(x, width, self.alignment) for side, width in sides for x in side]


def _run_mask(block: Block, run: Run, call: Call, q: Tensor) -> RunMask:
    return block.remember(run, lambda: _combine(block, run, call, q))


def _combine(block: Block, run: Run, call: Call, q: Tensor) -> RunMask:
    dense, keys = call.bias is not None or block.allowed is not None, run.keys.length
    causal = block.band == CAUSAL and not dense
    hidden = block.hidden(run, block.band if dense else FULL, q.device)
    bias = None if call.bias is None else run.of(call.bias.detach())
    if hidden is None and bias is None:
        return RunMask(None, causal)
    if hidden is not None or bias is None or bias.shape[3] != keys or not is_aligned(bias, _BIAS_ALIGNMENT):
        shape = torch.broadcast_shapes(*(x.shape[:3] for x in (hidden, bias) if x is not None))
        combined = q.new_zeros(*shape, round_up(keys, _BIAS_ALIGNMENT))[..., :keys]
        bias = combined if bias is None else combined.copy_(bias)
        bias = bias if hidden is None else bias.masked_fill_(hidden, -torch.inf)
    # Under the causal flag the bias is a key mask, and a query sees as many keys as have come by its own.
    fully_masked = (bias[:, :, 0] == 0).cumsum(-1) == 0 if causal else bias.amax(-1) == -torch.inf
    return RunMask(bias, causal, rearrange(fully_masked, "batch heads queries -> batch queries heads"))
