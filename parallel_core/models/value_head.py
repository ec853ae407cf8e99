"""A decoder's head for values and rewards."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from parallel_core._devices import to_device
from parallel_core._weights.declared import DeclaredModule
from parallel_core._weights.randomness import Normal
from parallel_core._weights.sharding import Sharding
from parallel_core.comm.group import Group
from parallel_core.models.tokens import Tokens
from parallel_core.moe.wide_linear import WideLinear


class ValueHead(DeclaredModule):
    """A narrow linear with no bias, whole on every rank. The ranks of `group` apply it to different tokens.

    Its results are in at least fp32: losses take differences of them, which 16 bits would round away.
    """

    def __init__(self, hidden: int, outputs: int, *, group: Group | None, std: float, **placed: Any) -> None:
        record = Sharding.replicated((outputs, hidden), partial_over=group, init=Normal(std))
        super().__init__({"weight": record}, **placed)

    def forward(self, x: Tensor) -> Tensor:
        weight = self._with_grad_reduction("weight")
        return WideLinear.apply(x.reshape(-1, x.shape[-1]), weight, None).unflatten(0, x.shape[:-1])


def last_values(values: Tensor, tokens: Tokens, ids: Tensor | None, pad_id: int | None) -> Tensor:
    """From `[batch, seq, n]`, those of each sequence's last real token, or 0 if it has none.

    As in `transformers`, a token that is `pad_id` is not real, whatever the mask says.
    """
    values = values.flatten(0, 1)
    member, count, real = tokens.unsplit._membership(values.shape[:1], values.device)
    places = torch.arange(1, len(values) + 1, device=values.device)
    if real is not None:
        places = places * real
    if ids is not None and pad_id is not None:
        places = places * (to_device(ids, values.device).flatten() != pad_id)
    last = places.new_zeros(count).scatter_reduce(0, member, places, "amax")
    return torch.cat([values.new_zeros(1, values.shape[1]), values])[last]
