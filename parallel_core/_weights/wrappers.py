"""Other libraries' wrappers, known by name so that none of those libraries is imported."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")

# The attribute under which each keeps the optimizer or scheduler that has all the state.
_HOLDERS = {
    "AcceleratedOptimizer": "optimizer",
    "AcceleratedScheduler": "scheduler",
    "_FabricOptimizer": "optimizer",
    "LightningOptimizer": "optimizer",
}
_PACKAGES = {"accelerate", "lightning", "lightning_fabric", "peft", "pytorch_lightning", "torch"}


def look_up(table: Mapping[str, T], value: object) -> T | None:
    """The row of the nearest class of `value` that the table names, if it is one of those libraries'."""
    for kind in type(value).__mro__:
        if kind.__name__ in table and kind.__module__.partition(".")[0] in _PACKAGES:
            return table[kind.__name__]
    return None


def unwrap(value: Any) -> Any:
    """The optimizer or scheduler that accelerate or Lightning has wrapped. Anything else is returned as it is."""
    while attribute := look_up(_HOLDERS, value):
        value = getattr(value, attribute)
    return value
