"""Requests that run side by side, since one connection to a store is slow."""

from __future__ import annotations

import errno
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

STREAMS = 8  # Requests in flight for one file.
RANGE_BYTES = 8 << 20
_T = TypeVar("_T")


def in_thread(work: Callable[..., _T], *arguments: Any, **options: Any) -> Future[_T]:
    """A pool takes no work once the program has ended, which a background save may outlast."""
    future: Future[_T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work(*arguments, **options))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="parallel-core transfer", daemon=True).start()
    return future


class LastingExecutor(ThreadPoolExecutor):
    """For an event loop, which looks up host names in its executor, to go on after the program has ended."""

    def submit(self, fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> Future[_T]:
        return in_thread(fn, *args, **kwargs)


class RangeReader:
    """A `Reader` that downloads what it is asked for and nothing else. `fetch` takes a start and a stop."""

    def __init__(self, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self.size, self._fetch = size, fetch
        self._ranges: list[tuple[int, int]] = []
        self._fetched: dict[int, Future[bytes]] = {}
        self._reached = 0

    def prefetch(self, spans: Iterable[tuple[int, int]]) -> None:
        joined: list[list[int]] = []
        for start, stop in sorted(spans):
            if joined and start <= joined[-1][1]:
                joined[-1][1] = max(joined[-1][1], stop)
            else:
                joined.append([start, stop])
        self._ranges = [
            (at, min(at + RANGE_BYTES, stop))
            for start, stop in joined
            for at in range(start, stop, RANGE_BYTES)
        ]
        self._fetched, self._reached = {}, 0

    def read_range(self, start: int, out: memoryview) -> int:
        stop = min(start + len(out), self.size)
        if start >= stop:
            return 0
        number = bisect_right(self._ranges, start, key=lambda span: span[0]) - 1
        if number >= max(self._reached - 1, 0) and start < self._ranges[number][1]:
            data = memoryview(self._planned(number))[start - self._ranges[number][0] :][: len(out)]
        elif stop - start == self.size:
            # A file that is read whole is a manifest, which may have been replaced since its size was asked for.
            data = memoryview(self._fetch(0, self.size + 1))
            if len(data) != self.size:
                raise OSError(errno.ESTALE, "it was replaced while it was read")
        else:
            data = memoryview(self._fetch(start, stop))[: len(out)]
        out[: len(data)] = data
        return len(data)

    def _planned(self, number: int) -> bytes:
        """The range before the furthest is kept too: a read comes back for the block at its front edge."""
        self._reached = max(self._reached, number)
        window = range(max(self._reached - 1, 0), min(self._reached + STREAMS, len(self._ranges)))
        self._fetched = {at: self._fetched[at] for at in window if at in self._fetched}
        for at in range(number, window.stop):
            if at not in self._fetched:
                self._fetched[at] = in_thread(self._fetch, *self._ranges[at])
        return self._fetched[number].result()
