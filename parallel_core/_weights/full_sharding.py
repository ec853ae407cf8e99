"""What `fully_shard` leaves on a module, and when a pipeline has its weights gathered and its gradients reduced."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch
from torch import nn

from parallel_core import _torch
from parallel_core._weights.dtensors import is_dtensor, is_fsdp_managed
from parallel_core._weights.logical import ShardedTensorInfo

_ATTRIBUTE = "_full_sharding"


class FullSharding(ABC):
    """The units of one call of `fully_shard`. FSDP2 does their work, or in a dry run a count of its bytes.

    Attributes:
        units: The modules whose weights are gathered together, inner ones first. The last is the root.
        keeps: Weights stay gathered from forward to backward, and through a pipeline's whole run.
        offloaded: The shards live on the host.
        running: A pipeline is in charge.
        widened: By module and attribute, the former type of each parameter whose shard became its master weight.
    """

    def __init__(self, units: Sequence[nn.Module], *, keeps: bool, offloaded: bool) -> None:
        self.units, self.keeps, self.offloaded, self.running = list(units), keeps, offloaded, False
        self.widened: dict[tuple[nn.Module, str], torch.dtype] = {}
        for part in units[-1].modules():
            vars(part)[_ATTRIBUTE] = self

    @abstractmethod
    def check(self, *, training: bool) -> None:
        """Refuse what has been done to the module since it was sharded."""

    @abstractmethod
    def begin(self) -> None:
        """Several backward passes follow, so the end of one need not wait for its reductions."""

    @abstractmethod
    def hold(self, unit: nn.Module) -> None:
        """Collective. Gather a unit's weights. Backward then neither frees them nor reduces their gradients."""

    @abstractmethod
    def release(self, unit: nn.Module) -> None:
        """Undo `hold`, from the next backward or `flush` on."""

    @abstractmethod
    def flush(self) -> None:
        """Collective. Do for the gradients that have come since backward what its end would have done."""

    @abstractmethod
    def end(self, *, failed: bool) -> None:
        """Collective, unless `failed`. Reduce what is left, wait for it, and free all gathered weights."""


def full_sharding_of(module: nn.Module) -> FullSharding | None:
    """The record of the call of `fully_shard` that included this module."""
    return vars(module).get(_ATTRIBUTE)


def is_offloaded(held: ShardedTensorInfo) -> bool:
    sharding = full_sharding_of(held.places[0][0])
    return sharding is not None and sharding.offloaded and is_dtensor(held.tensor)


def model_dtype(held: ShardedTensorInfo) -> torch.dtype:
    """The type that a tensor would have if the model were not fully sharded."""
    sharding, own = full_sharding_of(held.places[0][0]), held.tensor.dtype
    return own if sharding is None else sharding.widened.get(held.places[0], own)


class ShardedStages:
    """The fully sharded stages of one rank, during one run of a pipeline. With none it does nothing.

    A unit outside the stages, as a model's root is, may serve several of them, so it is held in any case.
    """

    def __init__(self, stages: Mapping[int, nn.Module]) -> None:
        self._stage_of = {part: stage for stage, module in stages.items() for part in module.modules()}
        parts = _torch.modules_run_by(*stages.values())
        self._shardings = list(dict.fromkeys(filter(None, map(full_sharding_of, parts))))
        self._held = [
            (sharding, unit)
            for sharding in self._shardings
            for unit in sharding.units
            if sharding.keeps or unit not in self._stage_of
        ]

    def __bool__(self) -> bool:
        return bool(self._shardings)

    def may_defer(self, stage: nn.Module) -> bool:
        """FSDP2 reduces a gradient as soon as autograd has passed its layer, unless that is held."""
        records = [full_sharding_of(part) for part in stage.modules() if is_fsdp_managed(part)]
        return all(sharding is not None and sharding.keeps for sharding in records)

    def check(self, *, training: bool) -> None:
        for sharding in self._shardings:
            sharding.check(training=training)

    @contextmanager
    def running(self) -> Iterator[None]:
        """On leaving, every gradient is in its shard and no weight is gathered."""
        failed = True
        for sharding in self._shardings:
            sharding.running = True
        try:
            yield
            failed = False
        finally:
            for sharding in self._shardings:
                sharding.running = False
                sharding.end(failed=failed)

    def gather(self) -> None:
        """Collective. Later stages do this while they wait for their first input."""
        for sharding in self._shardings:
            sharding.begin()
        for sharding, unit in self._held:
            sharding.hold(unit)

    def release(self, stage: int) -> None:
        """The stage's next backward pass, or `flush`, is its last."""
        for sharding, unit in self._held:
            if self._stage_of.get(unit) == stage:
                sharding.release(unit)

    def flush(self) -> None:
        for sharding in self._shardings:
            sharding.flush()
