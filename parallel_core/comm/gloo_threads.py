"""Keeps gloo's threads from taking the core of the thread that they wait for."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def no_preemption(backend: str) -> Iterator[None]:
    """The threads of a gloo group that is made inside wait for their turn on a core when they wake.

    gloo's socket thread spins while a sender holds the connection's lock. With every core busy, Linux lets it
    preempt that sender, and the message then costs a time slice. Threads inherit their maker's policy, and
    `SCHED_BATCH` keeps their share of the CPU but ends the preempting. NCCL's threads are left as they are.
    """
    changed = backend == "gloo" and _switch(batch=True)
    try:
        yield
    finally:
        if changed:
            _switch(batch=False)


def _switch(*, batch: bool) -> bool:
    """Move this thread between the default policy and the batch one. A policy that the user chose stays."""
    if sys.platform != "linux":
        return False
    old, new = (os.SCHED_OTHER, os.SCHED_BATCH) if batch else (os.SCHED_BATCH, os.SCHED_OTHER)
    try:
        if os.sched_getscheduler(0) != old:
            return False
        os.sched_setscheduler(0, new, os.sched_param(0))
    except OSError:  # Some sandboxes refuse the call, which costs only speed.
        return False
    return True
