"""Notices the steps of an optimizer that the library knows nothing of."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from parallel_core._autograd.grad_owners import owner_of
from parallel_core._weights.dtensors import local_part
from parallel_core._weights.logical import held_tensors
from parallel_core.comm.checks import unobserved
from parallel_core.comm.pending import as_bytes


class StepCounter:
    """Counts an unknown optimizer's steps, as changes of one weight between training calls.

    A tensor's version shows a change with no wait for the device. But a write to `.data` leaves it as it was, so the
    first steps are also looked for in a sample of the values, until the version has moved. Until then the other
    weights' versions are watched too, since the optimizer may have been given only some.
    """

    def __init__(self) -> None:
        self.count = self.writes = 0
        self._weight: Tensor | None = None
        self._sample: Tensor | None = None
        self.version, self._looks = 0, 256  # A loop that never steps does not wait for ever more.
        self._others: list[tuple[Tensor, int]] = []
        self._watches = 256

    def advanced(self, model: nn.Module, *, look_again: bool) -> bool:
        """Whether this is the first training call, or the first after a step."""
        first = self._weight is None
        if look_again:
            self._choose(model)
        if self._weight is None:
            return False
        if self._others:
            self._follow_a_moving_weight()
        weight: Any = self._weight
        writes, self.version = weight._version - self.version, weight._version
        changed, self.writes = writes > 0, self.writes + writes
        if self._looks and not self.writes and self.count < 3 and not self.taken_together():
            with unobserved():
                flat = local_part(weight).flatten()
                before, self._sample = self._sample, as_bytes(flat[:: len(flat) // 4096 | 1].clone())
                changed = before is not None and not torch.equal(before.to(flat.device), self._sample)
            self._looks -= 1
        self.count += changed
        return changed or first

    def taken_together(self) -> bool:
        """Whether a `DistributedOptimizer` has the weights."""
        return self._weight is not None and owner_of(self._weight) is not None

    def _follow_a_moving_weight(self) -> None:
        weight: Any = self._weight
        self._watches -= 1
        if not self._watches or (
            not self.taken_together() and (self.count or weight._version > self.version)
        ):
            self._others = []
        for tensor, version in self._others:
            if tensor._version > version and not owner_of(tensor):
                self._weight, self.version, self._others = tensor, version, []
                self.count = self.writes = 0
                return

    def _choose(self, model: nn.Module) -> None:
        """Keep the weight, unless it has been frozen or replaced. Small steps change a matrix sooner than a gain."""
        trained = [
            held.tensor
            for held in held_tensors(model)
            if held.tensor.requires_grad and not held.tensor.is_meta and not held.sharding.expert
        ]
        if trained and not any(tensor is self._weight for tensor in trained):
            self._weight = max(reversed(trained), key=lambda tensor: tensor.ndim > 1)
            self.version, self._sample = self._weight._version, None
            self._others, self._watches = [(x, x._version) for x in trained if not owner_of(x)], 256
