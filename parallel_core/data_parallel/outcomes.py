"""The norm of the last step and the count of skipped ones, which stay on the device until someone asks."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from parallel_core._devices import HOST, Timestamp, host_list
from parallel_core.data_parallel.scaling import LossScaler


class StepOutcomes:
    """Decides which steps are skipped, and tells the loss scale of them as the host learns of them.

    The tensors keep their addresses, so they follow the replays of a CUDA graph too.
    """

    def __init__(self, scaler: LossScaler, device: torch.device) -> None:
        self._scaler = scaler
        self._norm = torch.zeros((), dtype=torch.float64, device=device)
        # Overflows, but for those that a dynamic scale has counted itself; and finite norms over the limit.
        self._skips = torch.zeros(2, dtype=torch.int64, device=device)
        self._overflows, self._spikes = self._skips.unbind()
        self._reported, self._stepped, self._counting = [0, 0], False, False
        self._limit = math.inf
        self._arriving: tuple[Tensor, Timestamp] | None = None

    def record(self, norm: Tensor, overflow: Tensor, limit: float | None) -> Tensor:
        """Returns whether to skip the step."""
        self._norm.copy_(norm)
        self._stepped, self._limit = True, limit or math.inf
        self._counting = self._counting or not self._scaler.dynamic or limit is not None
        if not self._scaler.dynamic:
            self._overflows.add_(overflow)
        if limit is None:
            return overflow
        spike = (norm > limit) & ~overflow
        self._spikes.add_(spike)
        return overflow | spike

    def poll(self) -> None:
        """Report the skips of steps that the device has finished, with no wait for the others."""
        if self._arriving is None and not self._skips.is_meta:
            self._arriving = self._skips.to(HOST, non_blocking=True, copy=True), Timestamp(self._skips.device)
        if self._arriving is not None and self._arriving[1].reached():
            (skips, _), self._arriving = self._arriving, None
            self._report(host_list(skips))

    def settle(self) -> None:
        """Wait for the device, and report all skips so far."""
        if self._counting and not self._skips.is_meta:
            self._arriving = None
            self._report(self._skips.tolist())

    def norm(self) -> float | None:
        """It waits for the device."""
        self.settle()
        return self._norm.item() if self._stepped else None

    def skipped(self) -> bool:
        """Whether the last step was. It waits for the device."""
        norm = self.norm() or 0
        return not math.isfinite(norm) or norm > self._limit

    def _report(self, skips: list[int]) -> None:
        overflows, spikes = (now - before for now, before in zip(skips, self._reported, strict=True))
        self._reported = skips
        self._scaler.skipped_steps += spikes  # They say nothing of the scale, and were asked for: no warning.
        if overflows:
            self._scaler.skipped(overflows)
