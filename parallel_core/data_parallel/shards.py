"""The inner optimizer, which sees this rank's shards in place of the parameters, and access to its state."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from parallel_core._weights.optimizer_state import ParameterState
from parallel_core.data_parallel.buckets import Bucket, BucketView
from parallel_core.errors import CheckpointError

Groups = list[dict[str, Any]]


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def copy_settings(sources: Groups, targets: Groups) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.update(settings_of(source))


class _Scalars(MutableMapping[str, Any]):
    """The entries of a parameter's state that are not per element."""

    def __init__(self, state: dict[str, Any], moments: Iterable[str]) -> None:
        self._state, self._moments = state, set(moments)

    def __getitem__(self, key: str) -> Any:
        if key in self._moments:
            raise KeyError(key)
        return self._state[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._state[key] = value

    def __delitem__(self, key: str) -> None:
        del self._state[key]

    def __iter__(self) -> Iterator[str]:
        return (key for key in self._state if key not in self._moments)

    def __len__(self) -> int:
        return len(self._state) - len(self._moments)


class ShardOptimizer:
    """Steps one shard for each trained parameter. Empty ones too, so that every rank counts every step."""

    def __init__(
        self, make: Callable[[Groups], torch.optim.Optimizer], groups: Groups, buckets: list[Bucket]
    ) -> None:
        self._make, self.buckets = make, buckets
        self.slots = {slot.parameter: slot for bucket in buckets for slot in bucket.slots}
        self.inner = make(
            [
                {
                    **settings_of(group),
                    "params": [self.slots[p].shard for p in group["params"] if p in self.slots],
                }
                for group in groups
            ]
        )

    def step(self, slots: Iterable[BucketView], grads: Callable[[BucketView], Tensor]) -> None:
        slots = list(slots)
        for slot in slots:
            slot.shard.grad = grads(slot)
        try:
            self.inner.step()
        finally:
            for slot in slots:
                slot.shard.grad = None

    def states(self) -> dict[Tensor, dict[str, Any]]:
        """The inner optimizer's own dicts, by the model's parameters."""
        state = self.inner.state
        return {
            parameter: state[slot.shard] for parameter, slot in self.slots.items() if state.get(slot.shard)
        }

    def adopt(self, states: Mapping[Tensor, dict[str, Any]]) -> None:
        """The inverse of `states`, so that a caller can reset a parameter by deleting its entry."""
        self.inner.state.clear()
        self.inner.state.update({self.slots[p].shard: own for p, own in states.items() if p in self.slots})

    def parameter_state(self, slot: BucketView) -> ParameterState:
        state = self.inner.state.get(slot.shard, {})
        moments = {
            key: slot.unpadded(value)
            for key, value in state.items()
            if isinstance(value, Tensor) and value.shape == slot.shard.shape and key != "step"
        }
        master = slot.unpadded(slot.shard) if slot.bucket.has_masters else None
        return ParameterState(slot.span, master, moments, _Scalars(state, moments))

    def allocate(self, parameters: Iterable[Tensor]) -> None:
        """Only a step makes an optimizer create its state, so take one and undo it, a bucket at a time."""
        wanted = set(parameters)
        settings = [settings_of(group) for group in self.inner.param_groups]
        self.inner.state.clear()
        # Some optimizers, such as Adagrad, create their state in the constructor.
        self.inner = self._make([dict(group) for group in self.inner.param_groups])
        for bucket in self.buckets:
            if slots := [slot for slot in bucket.slots if slot.parameter in wanted]:
                before = bucket.masters.clone()
                self.step(slots, lambda slot: torch.zeros_like(slot.shard))
                bucket.masters.copy_(before)
        copy_settings(settings, self.inner.param_groups)

    def _layout(self) -> list[list[Any]]:
        # The boxes tell tp and ep ranks apart, whose names and spans are the same.
        return [
            [slot.name, slot.span.start, slot.span.stop, slot.shard.numel(), slot.bucket.has_masters]
            + [[box.name, *box.start, *box.size] for box in slot.placement.held.sharding.boxes]
            for slot in sorted(self.slots.values(), key=lambda slot: slot.name)
        ]

    def state_dict(self) -> dict[str, Any]:
        masters = {slot.name: slot.shard for slot in self.slots.values() if slot.bucket.has_masters}
        return {**self.inner.state_dict(), "masters": masters, "layout": self._layout()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("layout") != self._layout():
            raise CheckpointError(
                "This state was not saved by a DistributedOptimizer of the same model, layout and rank: "
                "state_dict() holds one rank's share. To change the layout, use dist_checkpointing."
            )
        self.inner.load_state_dict({"state": state["state"], "param_groups": state["param_groups"]})
        for slot in self.slots.values():
            if slot.bucket.has_masters:
                slot.shard.copy_(state["masters"][slot.name])
