"""Keeps an update rule's settings and state, which go by shard, in step with those that go by parameter."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parallel_core._weights.optimizer_state import ParameterState
from parallel_core.data_parallel.buckets import Bucket, BucketView
from parallel_core.data_parallel.fused_update import FusedUpdate, has_fused_update
from parallel_core.data_parallel.matrix_exchange import MatrixExchange
from parallel_core.data_parallel.muon import is_muon
from parallel_core.data_parallel.muon_update import MuonUpdate
from parallel_core.data_parallel.torch_update import TorchUpdate
from parallel_core.data_parallel.update import Groups, Shard, Update, settings_of
from parallel_core.errors import CheckpointError


def _copy_settings(sources: Groups, targets: Groups) -> None:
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


def make_update(
    optimizer_class: Any,
    options: dict[str, Any],
    buckets: list[Bucket],
    exchange: MatrixExchange,
    groups: Groups,
) -> Update:
    if hasattr(optimizer_class, "whole_matrices"):
        return optimizer_class(groups, **options)
    make = partial(optimizer_class, **options)
    if is_muon(optimizer_class):
        return MuonUpdate(make, groups, buckets, exchange)
    if has_fused_update(optimizer_class, buckets):
        return FusedUpdate(make, groups, buckets, buckets[0].values.device)
    return TorchUpdate(make, groups)


def _shard(view: BucketView) -> Shard:
    grad, bucket = view.shard_grad, view.bucket
    # A bucket lays its values out as it does its gradients.
    weight = bucket.values.as_strided(grad.shape, grad.stride(), grad.storage_offset())
    return Shard(view.placement.held, view.shard, grad, weight if bucket.has_masters else view.shard)


class ShardedState:
    """An update rule over one shard of each trained parameter. Empty ones too, so every rank counts every step."""

    def __init__(self, make: Callable[[Groups], Update], groups: Groups, buckets: list[Bucket]) -> None:
        self._make, self._buckets = make, buckets
        self.views = {view.parameter: view for bucket in buckets for view in bucket.views}
        self.shards = {parameter: _shard(view) for parameter, view in self.views.items()}
        masters = [[self.shards[p].master for p in group["params"] if p in self.shards] for group in groups]
        self.update = make([{**settings_of(g), "params": m} for g, m in zip(groups, masters, strict=True)])

    def inherit(self, earlier: ShardedState) -> None:
        """Keep the state of a rule that had some of the same shards."""
        for master in (shard.master for shard in earlier.shards.values()):
            self.inner.state[master] = earlier.inner.state.get(master, {})
        if isinstance(self.update, FusedUpdate):
            self.update.adopt_state()

    @property
    def inner(self) -> torch.optim.Optimizer:
        return self.update.optimizer

    @property
    def fused(self) -> bool:
        """Whether the next step is one pass that adopts edited weights by itself, and waits for nothing."""
        return isinstance(self.update, FusedUpdate) and self.update.serves()

    def read_from(self, outer: torch.optim.Optimizer) -> None:
        """Take in what the caller changed, such as a learning rate, or a state that was deleted to reset it."""
        _copy_settings(outer.param_groups, self.inner.param_groups)
        self.inner.state.clear()
        self.inner.state.update(
            {self.shards[p].master: s for p, s in outer.state.items() if p in self.shards}
        )

    def write_to(self, outer: torch.optim.Optimizer) -> None:
        """Show the rule's settings, and its own dicts of state under the model's parameters."""
        _copy_settings(self.inner.param_groups, outer.param_groups)
        states = self.inner.state
        outer.state.clear()
        outer.state.update({p: states[s.master] for p, s in self.shards.items() if states.get(s.master)})

    def parameter_state(self, view: BucketView) -> ParameterState:
        state = self.inner.state.get(view.shard, {})
        moments = {
            key: view.unpadded(value)
            for key, value in state.items()
            if isinstance(value, Tensor) and value.shape == view.shard.shape and key != "step"
        }
        master = view.unpadded(view.shard) if view.bucket.has_masters else None
        return ParameterState(view.span, master, moments, _Scalars(state, moments))

    def allocate(self, parameters: Iterable[Tensor]) -> None:
        """Forget all state, and make room for that of `parameters`, a bucket at a time to bound the memory."""
        wanted = set(parameters)
        settings = [settings_of(group) for group in self.inner.param_groups]
        self.inner.state.clear()
        # Some optimizers, such as Adagrad, create their state in the constructor.
        self.update = self._make([dict(group) for group in self.inner.param_groups])
        for bucket in self._buckets:
            if shards := [self.shards[view.parameter] for view in bucket.views if view.parameter in wanted]:
                self.update.init_state(shards)
        _copy_settings(settings, self.inner.param_groups)

    def _layout(self) -> list[list[Any]]:
        # The boxes tell tp and ep ranks apart, whose names and spans are the same.
        return [
            [view.name, view.span.start, view.span.stop, view.shard.numel(), view.bucket.has_masters]
            + [[box.name, *box.start, *box.size] for box in view.placement.held.sharding.boxes]
            for view in sorted(self.views.values(), key=lambda view: view.name)
        ]

    def state_dict(self) -> dict[str, Any]:
        masters = {view.name: view.shard for view in self.views.values() if view.bucket.has_masters}
        return {**self.inner.state_dict(), "masters": masters, "layout": self._layout()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("layout") != self._layout():
            raise CheckpointError(
                "This state was not saved by a DistributedOptimizer of the same model, layout and rank: "
                "state_dict() holds one rank's share. To change the layout, use dist_checkpointing."
            )
        self.inner.load_state_dict({"state": state["state"], "param_groups": state["param_groups"]})
        if isinstance(self.update, FusedUpdate):
            self.update.adopt_state()
        for view in self.views.values():
            if view.bucket.has_masters:
                view.shard.copy_(state["masters"][view.name])
