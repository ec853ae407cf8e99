"""What stands before and after a model's blocks, and is too small to split."""

from __future__ import annotations

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from parallel_core import _torch
from parallel_core._autograd.adapters import Adaptable
from parallel_core._autograd.linear import native_settings
from parallel_core._autograd.tables import lookup
from parallel_core._devices import on_host
from parallel_core._weights.declared import DeclaredModule
from parallel_core._weights.dropout import Dropout
from parallel_core._weights.randomness import Constant, Normal
from parallel_core._weights.sharding import Sharding
from parallel_core.comm.group import Group
from parallel_core.errors import InputError
from parallel_core.models.tokens import Tokens
from parallel_core.transformer.residual import local_share
from parallel_kernels.checks import check_ids


class Table(DeclaredModule):
    """A small embedding, whole on every rank. The ranks of `group` look up different tokens."""

    def __init__(self, count: int, hidden: int, *, group: Group | None, std: float, **placed: Any) -> None:
        record = Sharding.replicated((count, hidden), partial_over=group, init=Normal(std), role="embedding")
        super().__init__({"weight": record}, **placed)
        self.count = count

    def forward(self, ids: Tensor) -> Tensor:
        weight = self._with_grad_reduction("weight")
        if _torch.exporting():
            # ONNX drops the callers' checks. Unclamped, an id past the table makes the runtime raise.
            return F.embedding(ids, weight)
        return lookup(ids.clamp(0, self.count - 1), weight)


class Dense(DeclaredModule, Adaptable):
    """A small linear, whole on every rank. The ranks of `group` apply it to different tokens."""

    def __init__(self, inputs: int, outputs: int, *, group: Group | None, std: float, **placed: Any) -> None:
        records: dict[str, Sharding | None] = {
            "weight": Sharding.replicated((outputs, inputs), partial_over=group, init=Normal(std)),
            "bias": Sharding.replicated((outputs,), partial_over=group, init=Constant(0)),
        }
        super().__init__(records, **placed)
        # What an adapter asks of a parallel linear. The features of this one are not split.
        self.in_features, self.out_features, self.ranges = inputs, outputs, (range(inputs),)
        self.group, self.sequence_parallel = Group(), False

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self._with_grad_reduction("weight"), self._with_grad_reduction("bias")
        if self._adapter is None:
            return F.linear(x, weight, bias)
        return self._multiply("column", x, weight, bias, native_settings(self.group))


def dropped(hidden: Tensor, dropout: Dropout, tokens: Tokens) -> Tensor:
    """Dropout on hidden states between layers."""
    if not dropout._active:
        return hidden
    keys = tokens.sequences._keys_for(dropout, tuple(tokens.ids.shape), hidden.device)
    return dropout(hidden, local_share(keys, dropout))


def learned_positions(tokens: Tokens, most: int) -> Tensor:
    """Every token's row in a table of `most` positions."""
    sequences, count = tokens.sequences, tuple(tokens.ids.shape)
    # Lengths that the host can't read are left to the check of the positions.
    bounds = sequences._cu_seqlens
    readable = not sequences._is_split and sequences.positions is None and (bounds is None or on_host(bounds))
    if readable and (longest := tokens.packing.longest()) > most:
        raise InputError(f"A sequence has {longest} tokens, but the model has {most} positions. Cut it.")
    positions = sequences._token_positions(count, tokens.ids.device)
    check_ids(positions, most, what="position_ids")
    return positions
