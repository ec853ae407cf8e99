"""Finds out whether an unknown optimizer is element-wise, by stepping a small matrix whole and in two shares."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from parallel_core.data_parallel.shards import Groups, settings_of

Make = Callable[[Groups], torch.optim.Optimizer]


def mixes_elements(make: Make, group: Mapping[str, Any], device: torch.device) -> bool:
    """Whether an element's update depends on other elements. False if the trial can't tell."""
    # The weights and two gradients. Their rows differ in size, so no two shares have the same statistics.
    trial = torch.arange(3 * 64, dtype=torch.float32, device=device).square().sin().view(3, 8, 8)
    trial *= torch.linspace(0.1, 1, 8, device=device)[:, None]
    trial[0] = trial[0].flip(0)
    try:
        with torch.random.fork_rng([]):
            whole, again = (_stepped(make, group, trial) for _ in range(2))
            shares = torch.cat([_stepped(make, group, share) for share in trial.flatten(1).chunk(2, 1)])
    except Exception:  # It may need a closure or a mode, and says so itself at the first step.
        return False
    tolerance = 1e-2 * (whole - trial[0].flatten()).abs().max() + 1e-6
    return torch.equal(whole, again) and bool((shares - whole).abs().max() > tolerance)


def _stepped(make: Make, group: Mapping[str, Any], trial: Tensor) -> Tensor:
    weight, *grads = (tensor.clone() for tensor in trial)
    optimizer = make([{**copy.deepcopy(settings_of(group)), "params": [weight]}])
    for grad in grads:
        weight.grad = grad
        optimizer.step()
    return weight.flatten()
