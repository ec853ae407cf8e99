"""One writer for a folder, on a store that can't tell when a process dies.

The writer keeps rewriting the lock file, and a lock that has not changed for `LEASE` seconds may be taken. Its holder
may only have been paused, so no safety rests on that time. The holder is fenced off instead:

- It deletes only files that it listed before it last found the lock to be its own, and only as they were then.
- It replaces a file on the condition that this is unchanged, and first names it in the lock. Whoever takes the lock
  over adds a line end to that file, which fails the condition, before it deletes anything.
"""

from __future__ import annotations

import errno
import json
import secrets
import threading
import time
from contextlib import suppress
from typing import Any

from parallel_core._storage.client import Client, Version
from parallel_core._storage.interface import LOCK_FILE, StoreError
from parallel_core._storage.locations import Url

LEASE = 30.0
_RENEWALS = 10  # In that time.


def _fields(lock: Version | None) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if lock is not None and isinstance(fields := json.loads(lock.data[:4096]), dict):
            return fields
    return {}


def _age(lock: Version) -> float:
    if lock.age is not None:
        return lock.age
    return time.time() - at if isinstance(at := _fields(lock).get("time"), float) else 0.0


class Lease:
    def __init__(self, client: Client, folder: Url) -> None:
        self._client, self._folder, self._path = client, folder, folder / LOCK_FILE
        self._owner, self._renewals = secrets.token_hex(8), 0
        self._publishing: str | None = None
        self._mutex, self._ended = threading.RLock(), threading.Event()
        self._tags: dict[str, str | None] = {}
        self._confirmed = True

    def acquire(self, *, wait: bool) -> bool:
        """With `wait`, watch another's lock until it is released, runs out, or shows that its holder lives."""
        start = time.monotonic()
        watched, since = None, start
        while True:
            lock, now = self._client.get(self._path), time.monotonic()
            if lock is not None and lock.data != watched:
                if watched is not None and now - start > LEASE / _RENEWALS:
                    return False
                watched, since = lock.data, now
            if lock is None or max(_age(lock), now - since) >= LEASE:
                name = _fields(lock).get("publishing")
                self._publishing = name if isinstance(name, str) and name and "/" not in name else None
                if self._write(lock):
                    break
            if not wait or now - start > 3 * LEASE:
                return False
            time.sleep(LEASE / _RENEWALS / 5)
        # If this fails, the lock stays, and tells the next writer to do it.
        if self._publishing and (old := self._client.get(path := self._folder / self._publishing)):
            self._client.replace(path, old.data + b"\n", old)
        self._publishing = None
        if lock is not None:
            self._client.remove_drafts(self._folder)
        threading.Thread(target=self._keep, name="parallel-core lease", daemon=True).start()
        return True

    def _write(self, old: Version | None) -> bool:
        self._renewals += 1
        fields = {"owner": self._owner, "renewals": self._renewals, "time": time.time()}
        return self._client.replace(
            self._path, json.dumps(fields | {"publishing": self._publishing}).encode(), old
        )

    def _keep(self) -> None:
        while not self._ended.wait(LEASE / _RENEWALS):
            with suppress(OSError):  # After an outage the lock is still ours, unless somebody took it.
                self._renew()

    def _own(self) -> Version:
        """The lock, if it is still ours."""
        with self._mutex:
            lock = None if self._ended.is_set() else self._client.get(self._path)
            if lock is None or _fields(lock).get("owner") != self._owner:
                self._ended.set()
                raise StoreError(
                    errno.ENOLCK,
                    f"another job took the folder over, as this one had been out of touch for {LEASE:g} s",
                )
            return lock

    def _renew(self) -> None:
        with self._mutex:
            while not self._write(self._own()):  # An earlier attempt of our own may have arrived late.
                time.sleep(LEASE / _RENEWALS / 5)

    def note_listing(self, tags: dict[str, str | None]) -> None:
        with self._mutex:
            self._tags, self._confirmed = tags, False

    def confirm(self) -> dict[str, str | None]:
        """Raise unless the last listing was made under our lock. Returns the tags of its files."""
        with self._mutex:
            if not self._confirmed or self._ended.is_set():
                self._own()
                self._confirmed = True
            return self._tags

    def publish(self, path: Url, data: bytes) -> None:
        old = self._client.get(path)
        try:
            self._publishing = path.name
            self._renew()
            replaced = self._client.replace(path, data, old)
            self._own()
            if not replaced:
                raise StoreError(errno.ENOLCK, "another job changed it during this save")
        except BaseException:
            # The request may yet arrive. So the files that it names must stay, and the lock too, to have it fenced off.
            self._ended.set()
            raise
        self._publishing = None

    def release(self) -> None:
        with self._mutex, suppress(OSError):
            try:
                self._client.delete(self._path, self._own().tag)
            finally:
                self._ended.set()
