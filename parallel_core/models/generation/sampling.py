"""Chooses each row's next token."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from parallel_core._weights.randomness import derive_key, fold, uniform
from parallel_core.errors import ConfigError, require_positive


@dataclass(frozen=True)
class Sampler:
    """Greedy, or a draw that depends only on the seed, the sample's id, the step and the logits."""

    do_sample: bool
    temperature: float
    top_k: int | None
    top_p: float

    def __post_init__(self) -> None:
        if not 0 < self.temperature < math.inf or not 0 < self.top_p <= 1:
            raise ConfigError(
                f"temperature={self.temperature} must be above 0, and top_p={self.top_p} above 0 and at most 1. "
                "For greedy decoding, leave do_sample off."
            )
        if self.top_k is not None:
            require_positive(top_k=self.top_k)
        if not self.do_sample and (self.temperature, self.top_k, self.top_p) != (1, None, 1):
            raise ConfigError(
                "temperature, top_k and top_p have no effect on greedy decoding. Pass do_sample=True."
            )

    def choose(self, logits: Tensor, seed: int, sample_ids: Tensor, step: int) -> Tensor:
        """`[batch]` tokens from `[batch, vocab]` logits."""
        if not self.do_sample:
            return logits.argmax(-1)
        scores = logits.double() / self.temperature
        if self.top_k is not None and self.top_k < scores.shape[-1]:
            scores = scores.masked_fill(scores < scores.topk(self.top_k).values[:, -1:], -math.inf)
        if self.top_p < 1:
            ordered, order = scores.softmax(-1).sort(descending=True, stable=True)
            beyond = ordered.cumsum(-1) - ordered >= self.top_p
            scores = scores.masked_fill(beyond.scatter(-1, order, beyond), -math.inf)
        # Gumbel noise belongs to a token, so rounding changes the draw only when the best two all but tie.
        rows = fold(derive_key(seed, f"generate/{step}"), sample_ids)[:, None]
        draws = uniform(rows, torch.arange(scores.shape[-1], device=scores.device))
        return (scores - draws.log_().neg_().log_()).argmax(-1)
