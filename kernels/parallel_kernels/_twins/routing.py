"""The twins of `parallel_kernels.routing`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_kernels.blocks import widen


def _ordered(x: Tensor) -> Tensor:
    return x.nan_to_num(math.inf, math.inf, -math.inf)


def _best(x: Tensor, count: int) -> Tensor:
    """`topk` leaves the order of ties open."""
    return _ordered(x).sort(dim=-1, descending=True, stable=True).indices[:, :count]


def choose_experts(
    weights: Tensor,
    ids: Tensor,
    logits: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    forced: Tensor | None,
    top_k: int,
    sigmoid: bool,
    renormalize: bool,
    scale: float,
    groups: int,
    top_groups: int,
) -> None:
    logits, experts = widen(logits), logits.shape[1]
    # A softmax of these gives the scores' shares, also where the scores themselves would underflow.
    log_scores = F.logsigmoid(logits) if sigmoid else logits.log_softmax(-1)
    # Scores that round to 0 or 1 would tie, so the logits rank the experts where they can.
    ranked = logits if bias is None else log_scores.exp() + bias
    if top_groups < groups:
        shape = groups, experts // groups
        scores = _ordered(log_scores.exp() if bias is None else ranked).unflatten(1, shape)
        merits = scores.topk(min(2, shape[1]), dim=-1).values.sum(-1)
        closed = torch.ones_like(merits, dtype=torch.bool).scatter_(1, _best(merits, top_groups), False)
        ranked = ranked.unflatten(1, shape).masked_fill(closed[..., None], -math.inf).flatten(1)
    best = _best(ranked, top_k)
    ids.copy_(best if forced is None else best.where(forced < 0, forced.clamp(max=experts - 1)))
    chosen = log_scores.gather(1, ids)
    torch.mul(chosen.softmax(-1) if renormalize else chosen.exp(), scale, out=weights)
    if mask is not None:
        weights.masked_fill_(~mask[:, None], 0)


def choose_experts_backward(
    out: Tensor,
    logits: Tensor,
    grad: Tensor,
    weights: Tensor,
    ids: Tensor,
    sigmoid: bool,
    renormalize: bool,
    scale: float,
) -> None:
    logits, chosen = widen(logits), grad * weights
    total = chosen.sum(-1, keepdim=True)
    if renormalize:
        chosen = chosen - weights * (total / scale)
    spread = torch.zeros_like(logits).scatter(1, ids, chosen)
    if sigmoid:
        spread = spread * (-logits).sigmoid()
    elif not renormalize:
        spread = spread - logits.softmax(-1) * total
    out.copy_(spread)


def counting_sort(slots: Tensor, counts: Tensor, ids: Tensor, bins: int) -> None:
    # The ids that are left out go to a bin past the last. A radix sort of 32 bits takes half the passes.
    keys, order = ids.where((ids >= 0) & (ids < bins), bins).flatten().int().sort(stable=True)
    counts.copy_(
        torch.searchsorted(keys, torch.arange(bins + 1, dtype=keys.dtype, device=keys.device)).diff()
    )
    places = torch.arange(keys.shape[0], dtype=slots.dtype, device=keys.device)
    slots.view(-1).scatter_(0, order, places.where(keys < bins, -1))
