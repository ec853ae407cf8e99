"""`Storage` is all that a checkpoint needs of a store. It has no seeking and no renaming, which object stores lack."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from parallel_core._storage.locations import Location
from parallel_core.errors import CheckpointError

LOCK_FILE = ".writer.lock"  # What a lock may leave in its folder after a kill. The next lock clears it.
_OWN_WRITER_PATIENCE = 600.0  # Seconds to wait for a background save of this process.
_Place = TypeVar("_Place", contravariant=True)


class StoreError(OSError):
    """A store did not answer, or refused a request. That says nothing of the file that was asked for."""


class Entry(NamedTuple):
    """A name in a folder. `link` is where it leads in the end, if it is a link. Only some stores give `size`."""

    is_folder: bool
    link: Path | None = None
    size: int | None = None


class Reader(Protocol):
    size: int

    def read_range(self, start: int, out: memoryview) -> int:
        """Fill the beginning of `out` from byte `start`. Returns the count, which is 0 only at the end."""

    def prefetch(self, spans: Iterable[tuple[int, int]]) -> None:
        """A hint: the bytes from each start to its stop will be read, roughly in the order of the file."""


class Writer(Protocol):
    """A new file, written from front to back. Others may or may not see it before `finish`."""

    def append(self, data: memoryview) -> None: ...

    def finish(self, *, durable: bool = True) -> None: ...

    def close(self) -> None:
        """Let go of the file, and discard it unless it was finished."""


class Storage(Protocol[_Place]):
    """Files that are written once. Every failure is an `OSError`."""

    def read(self, path: _Place) -> AbstractContextManager[Reader]: ...

    def write(self, path: _Place, size: int) -> Writer:
        """Begin a file of `size` bytes, under a name that is new, in a folder that some rank has locked."""

    def list(self, folder: _Place) -> dict[str, Entry]:
        """What is directly in a folder; nothing if there is no such folder."""

    def exists(self, path: _Place, *, expected: bool = False) -> bool:
        """With `expected`, allow a store time to show what another machine has just written."""

    def delete(self, path: _Place) -> None:
        """Remove a file, if it is there."""

    def delete_folder(self, folder: _Place) -> None:
        """Remove a folder that is empty. In a bucket a file may have the same name, and that stays."""

    def abort_uploads(self, folder: _Place, unwanted: Callable[[str], object]) -> None:
        """Free what dead writers of `unwanted` names have left where `list` does not show it."""

    def publish(self, path: _Place, data: bytes, *, marker: _Place) -> None:
        """Make `path` hold `data` in one durable step, after every file that was finished beside it.

        The empty file `marker` must exist, and is removed in that step or after it.
        """

    def lock(self, folder: _Place, *, wait: bool) -> Callable[[], None] | None:
        """Become the folder's one writer, until the result is called or this process dies. `None` if it has one."""


class ThreadLocks:
    """Keeps the threads of one process from writing to one folder at once, which a store's own lock does not."""

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._released, self._held = threading.Condition(), set[object]()

    def acquire(self, folder: object, *, wait: bool) -> bool:
        with self._released:
            if free := self._released.wait_for(lambda: folder not in self._held, _OWN_WRITER_PATIENCE * wait):
                self._held.add(folder)
            return free

    def release(self, folder: object) -> None:
        with self._released:
            self._held.remove(folder)
            self._released.notify_all()


@contextmanager
def writing(path: Location) -> Iterator[None]:
    """Turn the system's errors, such as a full disk, into ours."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"{path} could not be written: {error.strerror or error}.") from error


@contextmanager
def reading(path: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"{path} can't be read: {error.strerror or error}.") from error


def raise_if_store_failed(error: CheckpointError) -> None:
    """For code that passes over damaged files: an outage must not be taken for damage."""
    if isinstance(error.__cause__, StoreError):
        raise error
