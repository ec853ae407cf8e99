"""What this process holds, as Linux tells it."""

import gc
import os
import time
from pathlib import Path

import pytest


def open_handles():
    if not Path("/proc/self").exists():
        pytest.skip("needs /proc")
    gc.collect()
    return {
        "files and sockets": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
    }


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def settled(measure):
    """What `measure()` gives once it stays the same.

    gloo's threads let go of a collective's buffers after its `wait()` has returned, once they get the GIL.
    """
    before, now = None, measure()
    while before != now:
        time.sleep(0.25)
        before, now = now, measure()
    return now
