"""Moves values between the host and a device, and makes the calls of `torch.cuda` that the library needs."""

from __future__ import annotations

import resource
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from parallel_core import _torch
from parallel_core.errors import ConfigError
from parallel_kernels.hardware import capabilities

HOST = torch.device("cpu")
_captures = threading.local()


def default_device() -> torch.device:
    """The current GPU, or the CPU where there is none."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else HOST


def on_host(x: Tensor) -> bool:
    """Whether the values of `x` can be read now, with no wait for a device and no break in a compiled graph."""
    return x.is_cpu and type(x) is Tensor and not torch.compiler.is_compiling()


def host_list(x: Tensor) -> Any:
    """`tolist()`, which `count_host_syncs` counts only for a tensor that is not on the host."""
    return _torch.uncounted_tolist(x) if on_host(x) else x.tolist()


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """`x.to(device)`, with no wait for the device unless the copy goes to the host."""
    if x.device == device or device.type == "cpu":
        return x.to(device)
    if x.is_cpu and capabilities(device).gpu and not torch.compiler.is_compiling():
        refuse_capture("A tensor on the host", "Move the whole batch to the device, and refill it in place.")
        x = x.contiguous().pin_memory()  # From other memory, the driver may wait for the stream first.
    return x.to(device, non_blocking=True)


def generators(devices: Iterable[torch.device]) -> list[torch.Generator]:
    """Torch's default generators for the host and for these devices."""
    gpus = [torch.cuda.default_generators[_index(each)] for each in devices if capabilities(each).gpu]
    return list(dict.fromkeys([torch.default_generator, *gpus]))


@contextmanager
def seeded(devices: Iterable[torch.device], seed: int) -> Iterator[None]:
    """A context in which torch's generators for these devices start from `seed`. It leaves them as they were."""
    states = [(generator, generator.get_state()) for generator in generators(devices)]
    try:
        for generator, _ in states:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in states:
            generator.set_state(state)


def refuse_capture(what: str, advice: str) -> None:
    if capturing():
        raise ConfigError(f"{what} would be the same in every replay of this CUDA graph. {advice}")


class Graph:
    """A CUDA graph. Unlike `torch.cuda.graph`, it neither waits for the device nor empties the allocator's cache.

    A thread's graphs on one device share their memory, which torch would otherwise keep for each. So only the
    newest may be replayed.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._graph = device, torch.cuda.CUDAGraph()
        if (shared := vars(_captures).get(str(device))) is None:
            shared = vars(_captures)[str(device)] = SimpleNamespace(
                stream=torch.cuda.Stream(device), newest=None
            )
        self._shared = shared

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """Run on the stream of the capture, so that cuBLAS makes that stream's workspace outside any graph."""
        current, side = torch.cuda.current_stream(self._device), self._shared.stream
        side.wait_stream(current)
        try:
            with torch.cuda.stream(side):
                yield
        finally:
            current.wait_stream(side)

    @contextmanager
    def recording(self) -> Iterator[None]:
        pool = None if self._shared.newest is None else self._shared.newest.pool()
        with self.warming_up():
            # Other threads go on, as a loader's does that pins memory.
            self._graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                yield
            finally:
                self._graph.capture_end()
        self._shared.newest = self._graph  # A pool lives only as long as one of its graphs.

    def replay(self) -> None:
        self._graph.replay()


def pinned_bytes(size: int, device: torch.device) -> Tensor:
    """Host memory that `device` can copy to and from while the host goes on."""
    memory = torch.empty(size, dtype=torch.uint8, device=HOST)
    return memory.pin_memory() if capabilities(device).gpu else memory


def current_place(device: torch.device) -> tuple[torch.device, Any]:
    """The device as its tensors name it, and its current stream if it has streams."""
    device = torch.device("cuda", _index(device)) if device.type == "cuda" else torch.device(device.type)
    return device, torch.cuda.current_stream(device) if _has_streams(device) else None


def _has_streams(device: torch.device) -> bool:
    return device.type != "meta" and capabilities(device).gpu


def start_copy_to_host(x: Tensor) -> Callable[[], Tensor]:
    """Copy a small tensor on the current stream. Calling the result waits for that, but for no work queued since."""
    if not _has_streams(x.device):
        return lambda: x
    host = pinned_bytes(x.nbytes, x.device).view(x.dtype).view(x.shape).copy_(x, non_blocking=True)
    copied = torch.cuda.current_stream(x.device).record_event()

    def wait() -> Tensor:
        copied.synchronize()
        return host

    return wait


class CopyStream:
    """A stream for copies, beside the main one that is current now. With no GPU, copies are made at once.

    Make one and keep it. torch hands out 32 streams in rotation, to NCCL too, so a new one for each copy would soon
    be the stream on which a pipeline's receive waits.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self._main = current_place(device)
        self._side = torch.cuda.Stream(device) if _has_streams(device) else None

    def serves_current(self) -> bool:
        return self._side is None or torch.cuda.current_stream(self.device) == self._main

    def follow(self) -> None:
        """Later copies wait for all that the main stream has been given so far."""
        if self._side is not None:
            self._side.wait_stream(self._main)

    def copy(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> Any:
        """Start to fill the first of each pair from the second. Returns an event for `join`, or `None` if done."""
        with nullcontext() if self._side is None else torch.cuda.stream(self._side):
            for target, source in pairs:
                target.copy_(source, non_blocking=self._side is not None)
        return None if self._side is None else self._side.record_event()

    def join(self, event: Any) -> None:
        self._main.wait_event(event)


def _index(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index


def gpu_generator_state() -> Tensor | None:
    """That of the current GPU, if this process has used one."""
    return torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None


def restore_gpu_generator(state: Tensor | None) -> None:
    if state is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state)


def capturing() -> bool:
    """Whether the current stream is being captured into a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def made_current(device: torch.device) -> AbstractContextManager[Any]:
    """A context in which `device` is this thread's current GPU, if it is one."""
    return torch.cuda.device(device) if capabilities(device).gpu else nullcontext()


def inherited_place(device: torch.device) -> AbstractContextManager[None]:
    """A context for another thread, in which the device and its stream are current as they are on this one."""
    place, stream = current_place(device)

    @contextmanager
    def entered() -> Iterator[None]:
        with made_current(place), torch.cuda.stream(stream):
            yield

    return nullcontext() if stream is None else entered()


def synchronize(device: torch.device) -> None:
    """Wait for the work on the device's current stream."""
    if capabilities(device).gpu:
        torch.cuda.current_stream(device).synchronize()


def peak_memory(device: torch.device) -> int:
    """The most that torch has allocated on a GPU, or that this process has had resident on a CPU."""
    if capabilities(device).gpu:
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Timestamp:
    """When a device reaches this point: an event on a GPU's current stream, or else the host's clock now."""

    def __init__(self, device: torch.device) -> None:
        self._event, self._seconds = None, 0.0
        if capabilities(device).gpu:
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record(torch.cuda.current_stream(device))
        else:
            self._seconds = time.perf_counter()

    def reached(self) -> bool:
        return self._event is None or self._event.query()

    def seconds_since(self, earlier: Timestamp) -> float:
        """It waits until the device has reached this point."""
        if self._event is None or earlier._event is None:
            return self._seconds - earlier._seconds
        if not self.reached():
            self._event.synchronize()
        return earlier._event.elapsed_time(self._event) / 1e3
