"""Holds a Ctrl-C back while messages are half sent, until a point from which the other ranks can be told of it."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Interrupts:
    """The context of one run. A second Ctrl-C is never held back, and a handler of the user's is left alone."""

    def __init__(self, *, enabled: bool) -> None:
        self._enabled = enabled and threading.current_thread() is threading.main_thread()
        self._allowed = self._pending = self._seen = False

    def __enter__(self) -> Interrupts:
        if self._enabled and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        if self._enabled and signal.getsignal(signal.SIGINT) == self._handle:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        self._raise_pending()

    @contextmanager
    def allowed(self) -> Iterator[None]:
        """A context for the user's code, whose errors reach the other ranks."""
        self._allowed = True
        try:
            self._raise_pending()
            yield
        finally:
            self._allowed = False

    def _handle(self, *_: object) -> None:
        at_once, self._pending, self._seen = self._allowed or self._seen, True, True
        if at_once:
            self._raise_pending()

    def _raise_pending(self) -> None:
        if self._pending:
            self._pending = False
            raise KeyboardInterrupt
