"""What modules say of themselves beside their tensors, as checkpoints, hand-offs and exports all read it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from parallel_core._torch import tree_leaves
from parallel_core.errors import ConfigError


def has_extra_state(part: nn.Module) -> bool:
    return type(part).get_extra_state is not nn.Module.get_extra_state


def refuse_extra_tensors(name: str, part: nn.Module, *, by: str, advice: str) -> None:
    if has_extra_state(part) and any(isinstance(x, Tensor) for x in tree_leaves(part.get_extra_state())):
        raise ConfigError(f"{name} keeps tensors in get_extra_state(), which {by} would leave out. {advice}")


def has_config(part: nn.Module) -> bool:
    return hasattr(type(part), "checkpoint_config")


def config_changes(
    part: Any, stored: Mapping[str, Any], as_stored: Callable[[Any], Any] = dict
) -> dict[str, tuple[Any, Any]]:
    """The stored and the present value of each field that keeps `part` from taking the weights."""
    if hasattr(type(part), "config_changes"):
        return part.config_changes(stored)
    present = as_stored(part.checkpoint_config())
    return {field: (stored[field], now) for field, now in present.items() if stored.get(field, now) != now}
