"""A torch optimizer as an update rule, and the trial that finds out whether an unknown one is element-wise."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from parallel_core import _torch
from parallel_core.data_parallel.update import Groups, Shard, settings_of

Make = Callable[[Groups], torch.optim.Optimizer]


def needs_matrices_by_name(kind: object) -> bool:
    return any(base.__name__ in ("Adafactor", "Muon") for base in getattr(kind, "__mro__", ()))


class TorchUpdate:
    """Any torch optimizer as an `Update`. It scales, steps and rounds in three passes over the memory."""

    def __init__(self, make: Make, groups: Groups) -> None:
        self._make, self._settings = make, [settings_of(group) for group in groups]
        self.optimizer = make(groups)

    @cached_property
    def whole_matrices(self) -> bool:
        """torch's own optimizers are known by name. Any other is tried on a small matrix."""
        kind = type(self.optimizer)
        if needs_matrices_by_name(kind):
            return True
        master = next((each for group in self.optimizer.param_groups for each in group["params"]), None)
        if kind.__module__.startswith("torch.optim.") or master is None or master.is_meta:
            return False
        return any(_mixes_elements(self._make, settings, master.device) for settings in self._settings)

    def init_state(self, shards: Sequence[Shard]) -> None:
        """Only a step makes a torch optimizer create its state, so take one and undo it."""
        before = [shard.master.clone() for shard in shards]
        self._step([shard._replace(grad=torch.zeros_like(shard.master)) for shard in shards])
        for shard, master in zip(shards, before, strict=True):
            shard.master.copy_(master)

    def step(self, shards: Sequence[Shard], *, grad_scale: Tensor, skip: Tensor) -> None:
        factor = grad_scale.masked_fill(skip, math.nan).item()  # One wait for the device answers both.
        if math.isnan(factor):
            return
        if shards and factor != 1:
            _torch.foreach_mul_([shard.grad for shard in shards], factor)
        self._step(shards)
        _torch.copy_pairs(
            (shard.weight, shard.master) for shard in shards if shard.weight is not shard.master
        )

    def _step(self, shards: Sequence[Shard]) -> None:
        for shard in shards:
            shard.master.grad = shard.grad
        try:
            self.optimizer.step()
        finally:
            for shard in shards:
                shard.master.grad = None


def _mixes_elements(make: Make, settings: Mapping[str, Any], device: torch.device) -> bool:
    """Whether a small matrix steps differently whole and in two shares. False if the trial can't tell."""
    # The weights and two gradients. Their rows differ in size, so no two shares have the same statistics.
    trial = torch.arange(3 * 64, dtype=torch.float32, device=device).square().sin().view(3, 8, 8)
    trial *= torch.linspace(0.1, 1, 8, device=device)[:, None]
    trial[0] = trial[0].flip(0)
    try:
        with torch.random.fork_rng([]):
            whole, again = (_stepped(make, settings, trial) for _ in range(2))
            shares = torch.cat([_stepped(make, settings, share) for share in trial.flatten(1).chunk(2, 1)])
    except Exception:  # It may need a closure or a mode, and says so itself at the first step.
        return False
    tolerance = 1e-2 * (whole - trial[0].flatten()).abs().max() + 1e-6
    return torch.equal(whole, again) and bool((shares - whole).abs().max() > tolerance)


def _stepped(make: Make, settings: Mapping[str, Any], trial: Tensor) -> Tensor:
    weight, *grads = (tensor.clone() for tensor in trial)
    optimizer = make([{**copy.deepcopy(settings), "params": [weight]}])
    for grad in grads:
        weight.grad = grad
        optimizer.step()
    return weight.flatten()
