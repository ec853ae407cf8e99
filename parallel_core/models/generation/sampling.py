"""Draws each row's next token."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from parallel_core._weights.randomness import derive_key, fold, uniform
from parallel_core.models.generation.settings import Settings


def sample(logits: Tensor, settings: Settings, seed: int, sample_ids: Tensor, step: int) -> Tensor:
    """`[batch]` tokens from `[batch, vocab]` logits. A draw depends only on the arguments and its own row."""
    scores = logits.double() / settings.temperature
    if settings.top_k is not None and settings.top_k < scores.shape[-1]:
        scores = scores.masked_fill(scores < scores.topk(settings.top_k).values[:, -1:], -math.inf)
    if settings.top_p < 1:
        ordered, order = scores.softmax(-1).sort(descending=True, stable=True)
        beyond = ordered.cumsum(-1) - ordered >= settings.top_p
        scores = scores.masked_fill(beyond.scatter(-1, order, beyond), -math.inf)
    if settings.min_p:
        scores = scores.masked_fill(scores < scores.amax(-1, True) + math.log(settings.min_p), -math.inf)
    # Gumbel noise belongs to a token, so rounding changes the draw only when the best two all but tie.
    rows = fold(derive_key(seed, f"generate/{step}"), sample_ids)[:, None]
    draws = uniform(rows, torch.arange(scores.shape[-1], device=scores.device))
    return (scores - draws.log_().neg_().log_()).argmax(-1)
