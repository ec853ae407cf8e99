"""The norm of the last step and the count of skipped ones, which stay on the device until someone asks."""

from __future__ import annotations

import torch
from torch import Tensor

from parallel_core._devices import HOST, Timestamp, host_list
from parallel_core.data_parallel.scaling import LossScaler


class StepOutcomes:
    """Tells a constant loss scale of the steps that were skipped, as the host learns of them.

    The tensors keep their addresses, so they follow the replays of a CUDA graph too.
    """

    def __init__(self, scaler: LossScaler, device: torch.device) -> None:
        self._scaler = scaler
        self._norm = torch.zeros((), dtype=torch.float64, device=device)
        self._skips = torch.zeros((), dtype=torch.int64, device=device)
        self._reported, self._stepped = 0, False
        self._arriving: tuple[Tensor, Timestamp] | None = None

    def record(self, norm: Tensor, skip: Tensor) -> None:
        self._norm.copy_(norm)
        self._stepped = True
        if not self._scaler.dynamic:
            self._skips.add_(skip)

    def poll(self) -> None:
        """Report the skips of steps that the device has finished, with no wait for the others."""
        if self._arriving is None and not self._skips.is_meta:
            self._arriving = self._skips.to(HOST, non_blocking=True, copy=True), Timestamp(self._skips.device)
        if self._arriving is not None and self._arriving[1].reached():
            (skips, _), self._arriving = self._arriving, None
            self._report(host_list(skips))

    def settle(self) -> None:
        """Wait for the device, and report all skips so far."""
        if self._stepped and not self._scaler.dynamic and not self._skips.is_meta:
            self._arriving = None
            self._report(self._skips.tolist())  # type: ignore[arg-type]

    def norm(self) -> float | None:
        """It waits for the device."""
        self.settle()
        return self._norm.item() if self._stepped else None

    def _report(self, skips: int) -> None:
        new, self._reported = skips - self._reported, skips
        if new:
            self._scaler.skipped(new)
