"""Starts a loader's worker processes so that a signal to the whole job does not end them.

torchrun signals each rank's process group, and SLURM every process of a step. torch's workers die of that, and their
rank then raises before it can save. They can't just ignore SIGTERM, by which their own rank ends them at exit.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from functools import partial
from multiprocessing import resource_tracker
from typing import Any

from torch.utils.data import DataLoader

from parallel_core.comm.stopping import caught_signals

_POLL = 0.1  # Seconds between two looks at whether a signalled rank still lives.


def start(batches: DataLoader[Any]) -> Iterator[Any]:
    """`iter(batches)`. The workers inherit a mask that holds the signals back from their first instruction."""
    if not batches.num_workers or not hasattr(signal, "sigtimedwait"):  # macOS can't tell who sent a signal.
        return iter(batches)
    if multiprocessing.get_start_method() != "fork":
        batches.multiprocessing_context = (
            "spawn"  # A fork server would die of the signal, and its workers with it.
        )
        resource_tracker.ensure_running()  # Its start clears the mask.
    # A StopSignal may be made after the workers, so the signals that schedulers warn with are always held back.
    signals = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, *caught_signals()}
    batches.worker_init_fn = partial(_start_listening, signals, os.getpid())
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        return iter(batches)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _start_listening(signals: set[int], parent: int, worker: int) -> None:
    threading.Thread(target=_listen, args=(signals, parent), name="signals", daemon=True).start()


def _listen(signals: set[int], parent: int) -> None:
    """End this worker when its rank says so, or has died of a signal that both were sent."""
    heard: signal.struct_siginfo | None = signal.sigwaitinfo(signals)
    while os.getppid() == parent and not (
        heard and (heard.si_pid, heard.si_signo) == (parent, signal.SIGTERM)
    ):
        heard = signal.sigtimedwait(signals, _POLL)
    os._exit(0)
