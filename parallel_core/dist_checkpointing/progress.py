"""Reports how far long work has come."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from typing import TypeAlias

Report: TypeAlias = Callable[[int, int], object]
_INTERVAL = 10.0  # Seconds between the default lines, and before the first.


class Progress:
    """Counts one rank's bytes. With no `report`, rank 0 writes a line to stderr now and then."""

    def __init__(self, title: str, total: int, report: Report | None, rank: int = 0) -> None:
        self._title, self._total, self._report, self._rank = title, total, report, rank
        self._done, self._due = 0, time.monotonic() + _INTERVAL

    def __call__(self, count: int) -> None:
        self._done += count
        if self._report is not None:
            self._report(self._done, self._total)
        elif self._rank == 0 and time.monotonic() >= self._due:
            self._due = time.monotonic() + _INTERVAL
            line = f"{self._title}: {self._done >> 20:,} of this process's {self._total >> 20:,} MiB"
            print(line, file=sys.stderr, flush=True)
