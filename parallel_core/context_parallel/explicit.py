"""The fallback for `flash`, in plain torch. It also does dropout, with the mask of one process."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from parallel_core.context_parallel.flash import repeated

_SCORES = 2**24  # How many are held at a time.


class Explicit:
    """Works through the scores of some queries at a time, in at least fp32.

    Args:
        kept: Given the scores and their rows of the block, returns what dropout multiplies the weights by.
    """

    def __init__(self, kept: Callable[[Tensor, slice], Tensor] | None = None) -> None:
        self.kept = kept

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]:
        q, k, v = _wide(q, *repeated(q, k, v))
        out, lse = torch.empty_like(q), torch.empty_like(q[..., 0])
        for rows, scores in _tiles(q, k, bias, causal, scale):
            total = lse[:, :, rows] = scores.logsumexp(-1)
            weights = scores.sub_(total.masked_fill(total == -torch.inf, 0)[..., None]).exp_()
            out[:, :, rows] = (weights if self.kept is None else weights * self.kept(weights, rows)) @ v
        return out, lse

    def backward(
        self, grad: Tensor, saved: tuple[Tensor, ...], bias: Tensor | None, causal: bool, scale: float
    ) -> tuple[Tensor, ...]:
        kv_heads = saved[1].shape[1]
        grad, q, k, v, out, lse = _wide(grad, saved[0], *repeated(*saved[:3]), *saved[3:])
        dq, dk, dv = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        mean = (grad * out).sum(-1, keepdim=True)
        for rows, scores in _tiles(q, k, bias, causal, scale):
            weights = scores.sub_(lse[:, :, rows, None]).exp_()
            kept = 1.0 if self.kept is None else self.kept(weights, rows)
            dv += (weights * kept).mT @ grad[:, :, rows]
            slopes = (grad[:, :, rows] @ v.mT).mul_(kept).sub_(mean[:, :, rows]).mul_(weights).mul_(scale)
            dq[:, :, rows] = slopes @ k
            dk += slopes.mT @ q[:, :, rows]
        return dq, *(x.unflatten(1, (kv_heads, -1)).sum(2) for x in (dk, dv))


def _wide(*tensors: Tensor) -> list[Tensor]:
    return [x.to(torch.promote_types(x.dtype, torch.float32)) for x in tensors]


def _tiles(
    q: Tensor, k: Tensor, bias: Tensor | None, causal: bool, scale: float
) -> Iterator[tuple[slice, Tensor]]:
    queries, step = q.shape[2], max(1, _SCORES // k.shape[:3].numel())
    for first in range(0, queries, step):
        rows = slice(first, min(first + step, queries))
        scores = (q[:, :, rows] @ k.mT).mul_(scale)
        if bias is not None:
            scores += bias.expand(-1, -1, queries, -1)[:, :, rows]
        if causal:
            later = scores.new_ones(scores.shape[2:], dtype=torch.bool).triu_(first + 1)
            scores.masked_fill_(later, -torch.inf)
        yield rows, scores
