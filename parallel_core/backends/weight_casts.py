"""Keeps weights in FP8 for as long as they are known to stay the same.

A write through `.data` leaves no trace, and only a read of the whole weight could find it, which costs about as
much as a cast. So casts outlive a call only inside a block in which no such write can come, or none may.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from parallel_core import _torch
from parallel_core._devices import capturing
from parallel_core.backends.native import HasBackend


@dataclass
class _Entry:
    """Holding the parameter keeps its `id` from being used again, and `memory` does so for its address."""

    parameter: Tensor
    captured: bool
    memory: Tensor | None = None
    stamp: tuple[Any, ...] = ()
    cast: Any = None
    has_columns: bool = False


# By the parameter's `id`. They are no context variable, since a GPU recomputes on another thread.
_entries: dict[int, _Entry] = {}


@contextmanager
def reuse_weight_casts(module: nn.Module) -> Iterator[None]:
    """A context in which each FP8 linear of `module` casts its weight once, for all microbatches.

    Put it around a step's forward and backward passes, and write no weight through `.data` inside it. A write
    that torch can see ends that weight's reuse, and the step of any torch optimizer ends that of all. The casts
    take two bytes for each weight. Compiled layers, and weights that FSDP gathers, are cast in each pass as usual.
    """
    mine = {}
    for weight in _fp8_weights(module):
        if id(weight) not in _entries:
            mine[id(weight)] = _Entry(weight, capturing())

    def end(*_: object) -> None:
        while mine:
            _entries.pop(mine.popitem()[0], None)

    _entries.update(mine)
    try:
        with register_optimizer_step_post_hook(end):
            yield
    finally:
        end()


def reuse_if_safe(module: nn.Module) -> AbstractContextManager[None]:
    """`reuse_weight_casts`, unless a hook or a module of the user's might write to weights as `module` runs."""
    if not _fp8_weights(module):
        return nullcontext()
    # A stage runs a model that is not its child.
    parts = [
        each
        for part in module.modules()
        for each in (part, *vars(part).values())
        if isinstance(each, nn.Module)
    ]
    ours = all(_torch.runs_only_ours(part, "torch.nn.modules.") for part in parts)
    hooked = any(each._backward_hooks or each._post_accumulate_grad_hooks for each in module.parameters())
    return reuse_weight_casts(module) if ours and not hooked else nullcontext()


def _fp8_weights(module: nn.Module) -> list[Tensor]:
    layers = [
        part for part in module.modules() if isinstance(part, HasBackend) and part._backend.casts_to_fp8
    ]
    found = (
        layer._parameters.get(name) for layer in layers for name in ("weight", "up_weight", "down_weight")
    )
    return [weight for weight in found if weight is not None]


def parameter_of(weight: Tensor) -> Tensor:
    """A layer passes a view of its parameter if ranks hold copies of some rows."""
    return weight if weight._base is None else weight._base


def reused_cast(weight: Tensor, kind: tuple[Any, ...], columns: bool, make: Callable[[bool], Any]) -> Any:
    """What `make(columns)` gave for this weight and `kind` of cast, or `None` if its casts are not being reused."""
    entry = _entries.get(key := id(parameter_of(weight)))
    # A graph's replays must cast for themselves, and what is cast during a capture has no values yet.
    if entry is None or entry.captured != capturing():
        return None
    version = None if weight.is_inference() else weight._version
    stamp = (weight.data_ptr(), weight.shape, weight.stride(), version, kind)
    if entry.stamp and entry.stamp != stamp:
        entry.cast = entry.memory = None
        del _entries[key]
        return None
    if entry.cast is None or (columns and not entry.has_columns):
        entry.memory, entry.stamp, entry.cast, entry.has_columns = (
            weight.detach(),
            stamp,
            make(columns),
            columns,
        )
    return entry.cast
