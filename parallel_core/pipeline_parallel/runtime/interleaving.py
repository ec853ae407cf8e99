"""Runs a forward and a backward pass in turns, so that each one's all-to-alls travel while the other computes.

    backward   │ send ─ ─ ─ ─ ─ ─ ─│ experts │ send ─ ─ ─ ─ ─│ attention │
    forward           │ attention │ send ─ ─ ─ ─ ─│ experts │ send ─ ─ ─ ─│

A pass can only be stopped halfway if it has a stack of its own, so backward gets a second thread. The two never
run at once, and a turn ends only at the wait for an all-to-all, whether or not that has arrived. So the order of
kernels and collectives follows from the code alone, and is the same on all the ranks that compute a stage.
"""

from __future__ import annotations

import contextvars
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

import torch
from torch import nn

from parallel_core import _devices as devices
from parallel_core import _torch
from parallel_core._autograd.weight_grads import save_compiler_token
from parallel_core.comm.turns import taking_turns

Half = Literal["forward", "backward"]
_OTHER: dict[Half, Half] = {"forward": "backward", "backward": "forward"}
_uncompiled = partial(_torch.run_eagerly, callees=True)


class _Abandoned(BaseException):
    """Unwinds one half after the other has failed. A stage's `except Exception` does not stop it."""


class Interleaving:
    """One run of a pair.

    Args:
        device: The stages'.
        fsdp_roots: The units of FSDP2 that enclose both stages.

    Attributes:
        failure: The half that raised first, and its error.
    """

    def __init__(self, device: torch.device, fsdp_roots: Sequence[nn.Module]) -> None:
        self._device, self._fsdp_roots = device, fsdp_roots
        self.failure: tuple[Half, BaseException] | None = None
        self._changed = threading.Condition()
        # Backward begins, since it has next to nothing to compute before its first all-to-all.
        self._running: Half = "backward"
        self._turns = self._interrupts = 0
        self._ended: set[Half] = set()
        self._unwinding: set[Half] = set()
        self._backward_waits = False  # For all of forward, and not only for a turn.
        self._outside = _ProcessState(device, fsdp_roots)
        self._states = dict.fromkeys(_OTHER, self._outside)

    def run(self, forward: Callable[[], None], backward: Callable[[], None]) -> None:
        """Return when both have ended. If one raises, the other stops at its all-to-all, and the error is raised."""
        worker = _idle.take()
        inherited = _inherited(self._device, backward)
        worker.jobs.put(partial(contextvars.copy_context().run, self._run_half, "backward", inherited))
        self._run_half("forward", forward)
        self._sleep_until(lambda: "backward" in self._ended or self._interrupts > 1)
        if "backward" in self._ended:
            _idle.worker = worker
        # Each half drew from its own copy of the generators. Forward's draws must never be repeated.
        drew = not self._states["forward"].has_generators_of(self._outside)
        self._outside.restore()
        self._states["forward" if drew else "backward"].restore_generators()
        if self.failure:
            raise self.failure[1]

    @_uncompiled
    def wait_for_forward(self) -> None:
        """For the backward half: give way until forward has ended."""
        self._backward_waits = True
        while "forward" not in self._ended:
            self._give_way("backward")
        self._stop_if_failed("backward")

    @_uncompiled
    def _wait_for_backward(self) -> None:
        """For the forward half: give way until backward has ended, or does nothing more before forward ends."""
        while not (self._backward_waits or self._ended):
            self._give_way("forward")
        self._stop_if_failed("forward")

    def _run_half(self, half: Half, work: Callable[[], None]) -> None:
        wait_for_other = self._wait_for_backward if half == "forward" else self.wait_for_forward
        try:
            self._await_turn(half)
            if not self.failure:
                with taking_turns(partial(self._overlap, half), wait_for_other):
                    work()
            self._states[half] = _ProcessState(self._device, self._fsdp_roots)
        except BaseException as error:
            self.failure = self.failure or (half, error)
        finally:
            with self._changed:
                self._ended.add(half)
                self._changed.notify_all()

    @_uncompiled
    def _overlap(self, half: Half, finish: Callable[[], Any]) -> Callable[[], Any]:
        return partial(self._wait, half, self._turns, finish)

    @_uncompiled
    def _wait(self, half: Half, started: int, finish: Callable[[], Any]) -> Any:
        """One turn of the other half covers all the all-to-alls that were started before it."""
        if started == self._turns:
            self._give_way(half)
        result = finish()  # Also after a failure, so that the group has nothing in flight.
        self._stop_if_failed(half)
        return result

    def _give_way(self, half: Half) -> None:
        if self._ended:
            return
        self._states[half] = _ProcessState(self._device, self._fsdp_roots)
        with self._changed:
            self._running, self._turns = _OTHER[half], self._turns + 1
            self._changed.notify_all()
        self._await_turn(half)

    def _await_turn(self, half: Half) -> None:
        self._sleep_until(lambda: self._running == half or self._ended)
        self._states[half].restore()

    def _sleep_until(self, condition: Callable[[], object]) -> None:
        """A first Ctrl-C, or other signal, waits for the end of backward's turn: the halves unwind one at a time."""
        with self._changed:
            try:
                self._changed.wait_for(condition)
            except BaseException as interrupt:
                self.failure = self.failure or ("forward", interrupt)
                self._interrupts += 1
                if self._interrupts > 1:
                    raise
                self._sleep_until(condition)

    def _stop_if_failed(self, half: Half) -> None:
        """Unwind this half after a failure. It raises only once, since unwinding may wait for further all-to-alls."""
        if self.failure and half not in self._unwinding:
            self._unwinding.add(half)
            raise _Abandoned


class _ProcessState:
    """What a pass sets for the whole process while it runs, and expects to find again after the other's turn.

    A recomputation, for one, rewinds the random generators, and FSDP2's root notes which pass it is in.
    """

    def __init__(self, device: torch.device, fsdp_roots: Sequence[nn.Module]) -> None:
        with _torch.disable_current_modes():
            self._generators = {each: each.get_state() for each in devices.generators([device])}
        self._restorers = [
            save_compiler_token(),
            _torch.save_mode_flags(),
            *map(_torch.fsdp_save_phase, fsdp_roots),
        ]

    def restore(self) -> None:
        self.restore_generators()
        for restore in self._restorers:
            restore()

    def restore_generators(self) -> None:
        with _torch.disable_current_modes():
            for generator, state in self._generators.items():
                generator.set_state(state)

    def has_generators_of(self, other: _ProcessState) -> bool:
        with _torch.disable_current_modes():
            return all(map(torch.equal, self._generators.values(), other._generators.values()))


def _inherited(device: torch.device, backward: Callable[[], None]) -> Callable[[], None]:
    """`backward`, for another thread, under what it would find on this one. Autocast stays off."""
    modes, hooks, threads = _torch.inherited_modes(), _torch.saved_tensors_hooks(), torch.get_num_threads()
    place, share_graphs = devices.inherited_place(device), _torch.save_graph_trees()

    def run() -> None:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        share_graphs()
        with ExitStack() as stack:
            # Autograd would hand a GPU's nodes to the one thread that it has for that device. Stopping that
            # thread would hang any `autograd.grad` within the forward half.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            stack.enter_context(place)
            stack.enter_context(modes)
            if hooks is not None:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks))
            backward()

    return run


class _Worker:
    """A thread that ends when this object is dropped. It serves many pairs, since cuDNN keeps its plans by thread."""

    def __init__(self) -> None:
        self.jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self.thread = threading.Thread(
            target=_serve, args=(self.jobs,), name="parallel-core backward", daemon=True
        )
        self.thread.start()
        weakref.finalize(self, self.jobs.put, None).atexit = False


def _serve(jobs: queue.SimpleQueue[Callable[[], None] | None]) -> None:
    while job := jobs.get():
        job()
        del job  # It holds the step's tensors.


class _Idle(threading.local):
    """The calling thread's worker, while it has no job. One that is stuck in a collective never comes back."""

    worker: _Worker | None = None

    def take(self) -> _Worker:
        worker, self.worker = self.worker, None
        return worker if worker is not None and worker.thread.is_alive() else _Worker()


_idle = _Idle()
