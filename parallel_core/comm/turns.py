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
    wait_for_other: Callable[[], None] | None = None


_thread = _Thread()


@contextmanager
def taking_turns(overlap: Overlap, wait_for_other: Callable[[], None]) -> Iterator[None]:
    """In this context, the all-to-alls go through `overlap`, and `let_other_pass_finish` calls `wait_for_other`."""
    outer = _thread.overlap, _thread.wait_for_other
    _thread.overlap, _thread.wait_for_other = overlap, wait_for_other
    try:
        yield
    finally:
        _thread.overlap, _thread.wait_for_other = outer


def is_taking_turns() -> bool:
    """Whether another pass may be half done, and waiting for this thread to give way."""
    return _thread.overlap is not None


def let_other_pass_finish() -> None:
    """Call it before code that may run or switch the layers in which another pass is half done."""
    if _thread.wait_for_other is not None:
        _thread.wait_for_other()


def overlapped(finish: Callable[[], T]) -> Callable[[], T]:
    """The wait for an all-to-all that has just started. While passes take turns, it lets the other run first."""
    return finish if _thread.overlap is None else _thread.overlap(finish)
