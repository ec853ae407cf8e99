"""Tells the `MoE` layers inside any module about their tokens, though that module passes on no arguments."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from parallel_core import _torch
from parallel_core.moe.layer import MoE, TokenInfo


def call_with_tokens(
    module: nn.Module, layers: Sequence[MoE], x: Tensor, tokens: TokenInfo, **arguments: Any
) -> Any:
    """`module(x, **arguments)`, in which each of its `layers` takes from `tokens` the arguments that it lacks."""
    if isinstance(module, MoE) and type(module).forward is MoE.forward:
        return module(x, **tokens._asdict(), **arguments)
    return _call_wrapper(module, layers, x, tokens, arguments)


@_torch.disable_dynamo
def _call_wrapper(
    module: nn.Module, layers: Sequence[MoE], x: Tensor, tokens: TokenInfo, arguments: dict[str, Any]
) -> Any:
    named = inspect.signature(module.forward).parameters
    for layer in layers:
        layer._tokens = tokens
    try:
        output = module(x, **{name: v for name, v in tokens._asdict().items() if name in named}, **arguments)
    finally:
        for layer in layers:
            layer._tokens = None

    # A wrapper that checkpoints runs its layers again in backward, perhaps after other microbatches' forward.
    def restore(_: Tensor) -> None:
        for layer in layers:
            layer._tokens_in_backward = tokens

    for value in _torch.tree_leaves(output):
        if isinstance(value, Tensor) and value.requires_grad:
            value.register_hook(restore)
    return output
