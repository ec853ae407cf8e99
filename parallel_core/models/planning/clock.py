"""Estimates the time of the operators, kernels and collectives that a thread runs on the meta device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor

from parallel_core.comm.tracing import Event
from parallel_core.models.planning.hardware import Hardware, direct_seconds, ring_seconds
from parallel_kernels.dispatch import meta_watcher

MEMORY_EFFICIENCY = 0.8
_KERNEL_SECONDS = 3e-6  # What any kernel takes on the device, beyond its work.
_LAUNCH_SECONDS = 30e-6  # What the host takes for one, in eager mode, with the Python around it.
_WIDE_SLOWDOWN = 16  # fp32 products don't use the tensor cores.
_AXES = {"tp": "tp", "expert_tp": "tp", "cp": "cp", "ep": "ep"}

running: ContextVar[Clock | None] = ContextVar("clock", default=None)


def touched_bytes(values: Iterable[Any]) -> int:
    """What a kernel with these arguments and results reads and writes. A broadcast tensor is read once."""
    return sum(
        min(x.nbytes, x.untyped_storage().nbytes()) for x in values if isinstance(x, Tensor) and x.is_meta
    )


class Clock:
    """One stream computes, and each axis has one that communicates. Only waiting for the latter takes time.

    Attributes:
        grouped_flops: Those of the experts' next kernel, which announces them as a product of its own.
    """

    def __init__(self, hardware: Hardware, rank: int) -> None:
        self._hardware, self._rank = hardware, rank
        self._now, self._launches, self.grouped_flops = 0.0, 0, 0
        self._parts: defaultdict[str, float] = defaultdict(float)
        self._busy_until: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def started(self) -> Iterator[None]:
        tokens = running.set(self), meta_watcher.set(self._triton_kernel)
        try:
            yield
        finally:
            running.reset(tokens[0])
            meta_watcher.reset(tokens[1])

    def lap(self) -> tuple[dict[str, float], float]:
        """The seconds since the last lap: the device's by part, and the host's."""
        times = dict(self._parts), self._launches * _LAUNCH_SECONDS
        self._parts.clear()
        self._launches = 0
        return times

    def kernel(self, part: str, moved: int, flops: int = 0, *, wide: bool = False) -> None:
        """A kernel is bound by its bytes or by its FLOPs."""
        card = self._hardware
        share = {"experts": card.expert_efficiency, "attention": card.attention_efficiency}
        rate = card.flops * share.get(part, card.matmul_efficiency) / (_WIDE_SLOWDOWN if wide else 1)
        self._launches += 1
        self._spend(
            part, _KERNEL_SECONDS + max(flops / rate, moved / (card.memory_bandwidth * MEMORY_EFFICIENCY))
        )

    def transfer(self, event: Event) -> Callable[[], None]:
        """Start it, and return the function that waits for it."""
        part = _AXES.get(event.axis, "dp")
        end = self._busy_until[event.axis] = max(self._now, self._busy_until[event.axis]) + self._time(event)
        self._launches += 1
        return lambda: self._spend(part, max(0.0, end - self._now))

    def _time(self, event: Event) -> float:
        card, node = self._hardware, self._rank // self._hardware.node_size
        if event._bytes_to:
            sent = dict(zip(event.ranks, event._bytes_to, strict=True)) | {self._rank: 0}
            far = sum(count for rank, count in sent.items() if rank // card.node_size != node)
        elif event.transfers:  # The ranks of a ring keep step, so its slowest hop sets the pace.
            far = event.bytes_sent * any(rank // card.node_size != node for rank in event.ranks)
        else:
            return ring_seconds(card, event.ranks, event.bytes_sent)
        return direct_seconds(card, event.bytes_sent - far, far)

    def _triton_kernel(self, name: str, values: tuple[Any, ...]) -> None:
        if name.startswith("grouped_"):  # With few rows for each expert, the weights' bytes are the bound.
            totals = values[:1] if name == "grouped_outer" else ()
            self.kernel("experts", touched_bytes([*values, *totals]), self.grouped_flops)
        elif name == "embedding_gradient":  # It writes only the rows of the table that were looked up.
            self.kernel("elementwise", 3 * touched_bytes(values[1:]))
        else:
            self.kernel("elementwise", 0 if name == "locate_rows" else touched_bytes(values))

    def _spend(self, part: str, seconds: float) -> None:
        self._now += seconds
        self._parts[part] += seconds
