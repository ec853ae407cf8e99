"""Where an update rule plugs into `DistributedOptimizer`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from parallel_core._weights.logical import ShardedTensorInfo

Groups = list[dict[str, Any]]


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def without(group: Mapping[str, Any], parameters: set[Tensor]) -> dict[str, Any]:
    """A copy of a group that lists none of these parameters."""
    kept = [index for index, parameter in enumerate(group["params"]) if parameter not in parameters]
    lists = {key: [group[key][index] for index in kept] for key in ("params", "param_names") if key in group}
    return {**group, **lists}


class Shard(NamedTuple):
    """What this rank steps of a parameter: a flat part that may be empty, or all of it with `shard_state=False`.

    Attributes:
        info: The parameter, with its name and its sharding record.
        master: The weights in at least fp32. It stands for the parameter in the rule's groups and state.
        grad: Their gradient, summed over the data ranks and still scaled. A rule may overwrite it.
        weight: The same elements in the model's dtype. It is `master` itself if that dtype is wide enough.
    """

    info: ShardedTensorInfo
    master: Tensor
    grad: Tensor
    weight: Tensor


class Update(Protocol):
    """An update rule. Its class is passed as `optimizer_class`, and is called with groups of masters and options."""

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """Holds the settings and the state, as schedulers and checkpoints see them. Only the rule may step it."""

    @property
    def whole_matrices(self) -> bool:
        """Whether an element's update depends on others, so that the rule must never see part of a matrix."""

    def init_state(self, shards: Sequence[Shard]) -> None:
        """Make room for the state of these shards, which a checkpoint then fills. No weight changes."""

    def step(self, shards: Sequence[Shard], *, grad_scale: Tensor, skip: Tensor) -> None:
        """Update each `master` from `grad * grad_scale` and round it into `weight`; with `skip`, change nothing.

        Args:
            shards: Those of the parameters that have a gradient on any data rank.
            grad_scale: Undoes the loss scale and clips. Both are scalars, on the host or on the shards' device.
            skip: Whether the gradients are unusable. It is equal on all ranks.
        """
