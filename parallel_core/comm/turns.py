"""The place at which a thread that would wait for an all-to-all lets other work run first."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
Overlap: TypeAlias = Callable[[Callable[[], Any]], Callable[[], Any]]
"""Called as an all-to-all starts, with the function that waits for it. It returns one to call in its place."""


class _Thread(threading.local):
    overlap: Overlap | None = None


_thread = _Thread()


@contextmanager
def taking_turns(overlap: Overlap | None) -> Iterator[None]:
    """A context in which the all-to-alls of this thread go through `overlap`, or with `None` are plain."""
    outer, _thread.overlap = _thread.overlap, overlap
    try:
        yield
    finally:
        _thread.overlap = outer


def is_taking_turns() -> bool:
    """Whether another pass may be half done, and waiting for this thread to give way."""
    return _thread.overlap is not None


def overlapped(finish: Callable[[], T]) -> Callable[[], T]:
    return finish if _thread.overlap is None else _thread.overlap(finish)
