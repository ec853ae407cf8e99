"""Forces and records the experts of a decoder's tokens."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from parallel_core._devices import to_device
from parallel_core.comm.differentiable import gather_tokens, scatter_tokens
from parallel_core.comm.group import Group
from parallel_core.errors import InputError
from parallel_core.models.config import DecoderConfig
from parallel_core.models.feed_forward import experts_at
from parallel_core.models.tokens import Tokens
from parallel_core.moe.router import check_expert_ids


class RoutingReplay:
    """The `expert_ids` that one call takes and gives. Every stage checks all of them, so that none is left waiting.

    `shards` divides the tokens between layers.
    """

    def __init__(
        self, config: DecoderConfig, tokens: Tokens, shards: Group, forced: Tensor | None, record: bool
    ) -> None:
        self._tokens, self._shards, self._record = tokens, shards, record
        self._slots: dict[int, int] = {}
        self._forced: Tensor | None = None
        if forced is None and not record:
            return
        layers = [index for index in range(config.layers) if experts_at(config, index)]
        if config.moe is None or not layers:
            raise InputError("The model has no experts. Leave out expert_ids and return_expert_ids.")
        self._slots = {index: slot for slot, index in enumerate(layers)}
        if forced is None:
            return
        shape = (*tokens.shape, len(layers), config.moe.top_k)
        if not isinstance(forced, Tensor) or forced.shape != shape:
            given = list(forced.shape) if isinstance(forced, Tensor) else f"a {type(forced).__name__}"
            raise InputError(
                f"expert_ids must be [batch, seq, layers with experts, top_k], here {list(shape)}, but is {given}. "
                "Leave out the dense layers, and fill with -1 where a token has no record."
            )
        if forced.dtype in (torch.uint8, torch.int8, torch.int16):  # Rollouts keep them small.
            forced = forced.int()
        check_expert_ids(forced, config.moe.num_experts)
        self._forced = scatter_tokens(tokens.flatten(to_device(forced, tokens.ids.device), -1), shards)

    def arguments(self, layer: int) -> dict[str, Any]:
        """For the block with this index."""
        if layer not in self._slots:
            return {}
        forced = None if self._forced is None else self._forced[:, self._slots[layer]]
        return {"expert_ids": forced, "return_expert_ids": self._record}

    def recorded(self, earlier: Tensor | None, chosen: dict[int, Any], *, whole: bool) -> dict[str, Tensor]:
        """What earlier stages recorded, and then the ids that each layer of this one has `chosen`."""
        if not self._record:
            return {}
        parts = [] if earlier is None else [earlier]
        for layer, ids in chosen.items():
            if layer in self._slots:
                if ids is None:
                    raise InputError(
                        f"The mlp of layer {layer} gave no expert_ids. Return its MoE's MoEOutput."
                    )
                parts.append(ids[:, None])
        if not parts:
            return {}
        ids = torch.cat(parts, 1)
        return {"expert_ids": self._tokens.unflatten(gather_tokens(ids, self._shards)) if whole else ids}
