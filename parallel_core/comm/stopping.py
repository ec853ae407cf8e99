"""Tells all ranks, at one step, that the job is to end."""

from __future__ import annotations

import math
import os
import signal
import threading
import time
import warnings
from collections.abc import Iterable, Iterator
from datetime import datetime, timedelta
from types import FrameType

import torch

from parallel_core.comm.mesh import Mesh, check_mesh
from parallel_core.comm.pending import Pending, done
from parallel_core.comm.strictness import open_checkers
from parallel_core.comm.values import vote
from parallel_core.errors import ConfigError

_UNIX_TIME = 1e9  # Seconds. As a duration, so many would be over 30 years.
_MOST_OPEN = 32
# Signals that came too late for their listener to report them. They belong to the process, so the next one does.
_unreported: set[int] = set()


class StopSignal:
    """Turns a signal to any rank, or a deadline, into a stop of all ranks at the same step.

    Make it on every rank, in the main thread. Until `close`, or the end of a `with` block, the signals no longer end
    the process, and their other handlers do not run: `requested` takes a signal back from one that was set later. The
    workers of a `data.Loader` outlive them. A signal that it has not reported passes to the next `StopSignal`.

    Args:
        mesh: The ranks that stop together; `None` for one process.
        signals: Those that ask for a stop.
        deadline: When to ask for one anyway: a `datetime`, or a `timedelta` or seconds from now. Leave time for two
            steps and a save.

    Attributes:
        reason: Once `requested` is true, the signal's name or `"deadline"`, equal on all ranks. Until then, `None`.
    """

    def __init__(
        self,
        mesh: Mesh | None,
        *,
        signals: Iterable[int] = (signal.SIGTERM,),
        deadline: datetime | timedelta | float | None = None,
    ) -> None:
        self._world = check_mesh(mesh).world
        self._deadline = time.monotonic() + _seconds_until(deadline)
        self._pid, self._closed = os.getpid(), False
        self._vote: Pending[list[int]] = done([0, 0])
        self.reason: str | None = None
        self._replaced = {number: signal.getsignal(number) for number in _check_signals(signals)}
        if any(len(list(_listeners(number))) >= _MOST_OPEN for number in self._replaced):
            raise ConfigError(
                f"{_MOST_OPEN} StopSignals are open. A new one needs two steps to answer, so make one before the "
                "loop, and call its requested() at each step."
            )
        self._caught = max(_unreported & self._replaced.keys(), default=0)
        for number in self._replaced:
            self._listen(number)

    def requested(self) -> bool:
        """Collective. Call it once a step. It is true from the second call after the signal or the deadline.

        A call starts an all-reduce of two numbers between the hosts, and reads the one that the last call started.
        So it waits only for a rank that is a whole step behind, and never for the device.
        """
        if self.reason is None:
            if self._closed:
                raise ConfigError("This StopSignal was closed, and hears no more signals. Make a new one.")
            self._take_back()
            number, late = self._vote.wait()
            if number or late:
                self.reason = signal.Signals(number).name if number else "deadline"
                _unreported.difference_update(self._replaced)
            else:
                self._vote = vote(
                    [self._caught, time.monotonic() >= self._deadline], self._world, torch.int32
                )
                # Strict mode refuses a handle that is left open, as the last step's would be.
                if open_checkers:
                    self._vote.wait()
        return self.reason is not None

    def close(self) -> None:
        """Give the signals back to their earlier handlers. It waits for no other rank."""
        self._closed = True
        for number in self._replaced:
            if _listener(signal.getsignal(number)) is self:
                handler = self._replaced[number]
                while (older := _listener(handler)) and older._closed:
                    handler = older._replaced[number]
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def __enter__(self) -> StopSignal:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _listen(self, number: int) -> None:
        signal.signal(number, self._catch)
        # Native code may not retry a call that a signal has cut short.
        signal.siginterrupt(number, False)

    def _take_back(self) -> None:
        """A handler that was set after ours would get the signal in its place, and the job would never save."""
        for number in self._replaced:
            if self not in _listeners(number) and threading.current_thread() is threading.main_thread():
                self._replaced[number] = handler = signal.getsignal(number)
                self._listen(number)
                if _listener(handler):  # Another has taken it back first, and said so.
                    continue
                warnings.warn(
                    f"{handler!r:.200} was set for {number.name} after the StopSignal, and will not run until that "
                    "is closed. Do its work when requested() is true.",
                    stacklevel=3,
                )

    def _catch(self, number: int, frame: FrameType | None) -> None:
        # A forked child inherits this handler, and its parent must be able to end it.
        if os.getpid() != self._pid:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        if self.reason is None:
            _unreported.add(number)
        for listener in (self, *_listeners(number)):
            listener._caught = number


def caught_signals() -> set[int]:
    """The signals that some `StopSignal` of this process is listening for."""
    return {number for number in signal.Signals if _listener(signal.getsignal(number))}


def _listener(handler: object) -> StopSignal | None:
    owner = getattr(handler, "__self__", None)
    return owner if isinstance(owner, StopSignal) else None


def _listeners(number: int) -> Iterator[StopSignal]:
    """The open ones that hear this signal, newest first."""
    handler = signal.getsignal(number)
    while listener := _listener(handler):
        if not listener._closed:
            yield listener
        handler = listener._replaced[signal.Signals(number)]


def _check_signals(signals: Iterable[int]) -> set[signal.Signals]:
    given = list(signals) if isinstance(signals, Iterable) else [None]
    catchable = [number for number in signal.Signals if number not in (signal.SIGKILL, signal.SIGSTOP)]
    if not all(number in catchable for number in given):
        raise ConfigError(
            f"signals is {signals!r:.200}. Pass a list of signals that can be caught, such as [signal.SIGTERM]."
        )
    if given and threading.current_thread() is not threading.main_thread():
        raise ConfigError(
            "Only Python's main thread can catch signals. Make the StopSignal there, or pass signals=() and a deadline."
        )
    return {number for number in catchable if number in given}


def _seconds_until(deadline: datetime | timedelta | float | None) -> float:
    if deadline is None:
        return math.inf
    if isinstance(deadline, datetime):
        return deadline.timestamp() - time.time()
    if isinstance(deadline, timedelta):
        return deadline.total_seconds()
    if isinstance(deadline, bool) or not isinstance(deadline, int | float) or not deadline < _UNIX_TIME:
        raise ConfigError(
            f"deadline is {deadline!r:.80}. Pass seconds from now, a timedelta or a datetime. For a Unix time, pass "
            "datetime.fromtimestamp(it)."
        )
    return deadline
