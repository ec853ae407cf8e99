"""Where checkpoints and exported models are kept, and how they become durable and visible all at once.

`Storage` is all that a checkpoint needs of a store. It has no seeking and no renaming, which object stores lack.
"""

from __future__ import annotations

import errno
import fcntl
import os
import re
import stat
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, Protocol

from parallel_core.errors import CheckpointError, ConfigError

_PATIENCE = 2.0  # Seconds for a network file system to show one machine what another has made.
# `Path` drops a URL's second slash, and making it absolute puts folders in front.
_URL = re.compile(r"(^|/|::)[A-Za-z][A-Za-z0-9+]+:/")
LOCK_FILE = ".writer.lock"  # What a lock may leave in its folder after a kill. The next lock clears it.
_OWN_WRITER_PATIENCE = 600.0  # Seconds to wait for a background save of this process.
_FLUSH_BYTES = 8 << 20


class Entry(NamedTuple):
    """A name in a folder. `link` is where it leads in the end, if it is a link."""

    is_folder: bool
    link: Path | None = None


class Reader(Protocol):
    size: int

    def read_range(self, start: int, out: memoryview) -> int:
        """Fill the beginning of `out` from byte `start`. Returns the count, which is 0 only at the end."""


class Writer(Protocol):
    """A new file, written from front to back. Others may or may not see it before `finish`."""

    def append(self, data: memoryview) -> None: ...

    def finish(self, *, durable: bool = True) -> None: ...

    def close(self) -> None:
        """Let go of the file, and discard it unless it was finished."""


class Storage(Protocol):
    """Files that are written once. Every failure is an `OSError`."""

    def read(self, path: Path) -> AbstractContextManager[Reader]: ...

    def write(self, path: Path) -> Writer:
        """Begin a file under a name that is new, in a folder that some rank has locked."""

    def list(self, folder: Path) -> dict[str, Entry]:
        """What is directly in a folder; nothing if there is no such folder."""

    def exists(self, path: Path, *, expected: bool = False) -> bool:
        """With `expected`, allow a store time to show what another machine has just written."""

    def delete(self, path: Path) -> None:
        """Remove a file or an empty folder, if it is there."""

    def publish(self, path: Path, data: bytes, *, marker: Path) -> None:
        """Make `path` hold `data` in one durable step, after every file that was finished beside it.

        The empty file `marker` must exist, and is removed in that step or after it.
        """

    def lock(self, folder: Path, *, wait: bool) -> Callable[[], None] | None:
        """Become the folder's one writer, until the result is called or this process dies. `None` if it has one."""


def storage_of(path: Path) -> Storage:
    """The store that has this path."""
    return _DISK


def refuse_url(path: str | os.PathLike[str]) -> None:
    """Raise `ConfigError` for a URL, which the system would take for a local folder such as `s3:`."""
    if _URL.search(os.fspath(path)):
        raise ConfigError(
            f"{path} is a URL, and only files are supported. Use a mounted file system that all ranks see."
        )


def as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise ConfigError(f"The path must be a string or a Path that names a folder, but is {path!r:.80}.")
    refuse_url(path)
    return Path(os.path.abspath(Path(path).expanduser()))


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's errors, such as a full disk, into ours."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"{path} could not be written: {error.strerror or error}.") from error


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some network file systems have no such call.
            raise
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> list[Path]:
    """Make a folder and its parents. Returns the folders to sync before that is durable."""
    with writing(folder):
        new = [path for path in (folder, *folder.parents) if not path.exists()]
        folder.mkdir(parents=True, exist_ok=True)
    return [path.parent for path in new]


def appears(path: Path) -> bool:
    """Whether a file that another machine may just have made exists, after a short wait."""
    deadline = time.monotonic() + _PATIENCE
    while not path.exists():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
        for folder in path.parents:
            with suppress(OSError):
                os.listdir(folder)  # NFS remembers that a name was absent, until its folder is read again.
                break
    return True


def write(path: Path, data: bytes, *, create: bool = True) -> None:
    """Write a small file durably. Without `create`, it must exist and be empty."""
    with open(path, "wb" if create else "r+b") as stream:
        stream.write(data)
        stream.flush()
        os.fsync(stream.fileno())


def remove(folder: Path, unwanted: Callable[[str], object]) -> None:
    """Remove the files whose names are `unwanted`, in sorted order."""
    for name in filter(unwanted, sorted(os.listdir(folder))):
        (folder / name).unlink(missing_ok=True)


def publish(
    folder: Path, drafts: Mapping[str, str], stale: Callable[[str], object], parents: Iterable[Path] = ()
) -> None:
    """Rename durable drafts into place, so that no crash leaves a mix of old and new files that a reader accepts.

    Args:
        folder: Where the drafts lie.
        drafts: The draft's name for each final name. The last is the marker, without which readers refuse the
            folder. If it is the only one, the folder changes in one step; otherwise it is refused for a moment.
        stale: Picks the names of the files that this version makes obsolete.
        parents: What `make_folder` returned.
    """
    *others, marker = drafts
    if others:
        (folder / marker).unlink(missing_ok=True)
        sync_folder(folder)  # Otherwise a crash could keep the old marker beside new files.
        remove(folder, stale)
        for name in others:
            os.replace(folder / drafts[name], folder / name)
    for changed in (folder, *parents):
        sync_folder(changed)
    os.replace(folder / drafts[marker], folder / marker)
    sync_folder(folder)
    if not others:
        with suppress(OSError):  # The new version is complete, so a leftover file is no failure.
            remove(folder, stale)


class _DiskReader:
    def __init__(self, descriptor: int, size: int) -> None:
        self._descriptor, self.size = descriptor, size

    def read_range(self, start: int, out: memoryview) -> int:
        return os.preadv(self._descriptor, [out], start)


class _DiskWriter:
    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        self._path, self._size, self._flushed, self._finished = path, 0, 0, False

    def append(self, data: memoryview) -> None:
        while data:
            count = os.pwrite(self._descriptor, data, self._size)
            data, self._size = data[count:], self._size + count
        if self._size - self._flushed >= _FLUSH_BYTES and hasattr(os, "posix_fadvise"):
            # This starts the disk on the new pages, which otherwise wait for the final fsync. It also frees those
            # that have reached the disk, so a large save reuses a few pages and does not fill the system's cache.
            with suppress(OSError):
                os.posix_fadvise(self._descriptor, 0, self._size, os.POSIX_FADV_DONTNEED)
            self._flushed = self._size

    def finish(self, *, durable: bool = True) -> None:
        if durable:
            os.fsync(self._descriptor)
        descriptor, self._descriptor = self._descriptor, -1
        os.close(descriptor)  # A network file system may report a full disk only now.
        self._finished = True

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            with suppress(OSError):
                os.close(descriptor)
        if not self._finished:
            with suppress(OSError):
                os.unlink(self._path)


class _Disk:
    """The `Storage` of a mounted file system."""

    def __init__(self) -> None:
        self._forget_locks()
        os.register_at_fork(after_in_child=self._forget_locks)

    def _forget_locks(self) -> None:
        self._released = threading.Condition()
        self._locked: dict[str, list[Path]] = {}  # By real path: the parents to sync, if the folder is new.

    @contextmanager
    def read(self, path: Path) -> Iterator[Reader]:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A pipe in the file's place must not block.
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise OSError(errno.EINVAL, "it is not a regular file")
            yield _DiskReader(descriptor, status.st_size)
        finally:
            os.close(descriptor)

    def write(self, path: Path) -> Writer:
        return _DiskWriter(path)

    def list(self, folder: Path) -> dict[str, Entry]:
        try:
            with os.scandir(folder) as found:
                return {
                    entry.name: Entry(os.path.isdir(entry), _link_target(entry.path))
                    if entry.is_symlink()
                    else Entry(entry.is_dir())
                    for entry in found
                }
        except FileNotFoundError:
            return {}

    def exists(self, path: Path, *, expected: bool = False) -> bool:
        return appears(path) if expected else os.path.lexists(path)

    def delete(self, path: Path) -> None:
        with suppress(FileNotFoundError):
            (os.rmdir if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)

    def publish(self, path: Path, data: bytes, *, marker: Path) -> None:
        write(marker, data, create=False)
        parents = self._locked.get(os.path.realpath(path.parent), ())
        publish(path.parent, {path.name: marker.name}, lambda name: False, parents)

    def lock(self, folder: Path, *, wait: bool) -> Callable[[], None] | None:
        """A POSIX lock: the kernel drops it at a kill, and a forked data worker does not inherit it.

        Such a lock does not keep out the threads of its own process, so those are kept out here.
        """
        real, process, descriptor = os.path.realpath(folder), os.getpid(), None

        def release() -> None:
            if os.getpid() != process:
                return
            if descriptor is not None:
                with suppress(OSError):
                    os.unlink(folder / LOCK_FILE)
                with suppress(OSError):
                    os.close(descriptor)
            with self._released:
                del self._locked[real]
                self._released.notify_all()

        with self._released:
            if not self._released.wait_for(lambda: real not in self._locked, _OWN_WRITER_PATIENCE * wait):
                return None
            parents = self._locked[real] = []
        try:
            descriptor = _take_lock(folder, parents, time.monotonic() + _PATIENCE * wait)
        finally:
            if descriptor is None:
                release()
        return None if descriptor is None else release


def _link_target(path: str) -> Path:
    """Where a link leads, spelled as its own folder is if it leads to somewhere in that."""
    target, folder = Path(os.path.realpath(path)), Path(path).parent
    real = os.path.realpath(folder)
    return folder / target.relative_to(real) if target.is_relative_to(real) else target


def _take_lock(folder: Path, parents: list[Path], deadline: float) -> int | None:
    """The descriptor that holds the lock, or `None` if another process still had it at the deadline."""
    while True:
        parents += make_folder(folder)
        descriptor = None
        try:
            descriptor = os.open(folder / LOCK_FILE, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder removes the file, and a lock on a removed file keeps nobody out.
            if os.path.samestat(os.fstat(descriptor), os.stat(folder / LOCK_FILE)):
                return descriptor
        except OSError as error:
            if descriptor is not None and error.errno in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP):
                warnings.warn(
                    "The checkpoints' file system has no locks, so nothing keeps a second job from saving to "
                    "the same folder at the same time. Mount it with locks, such as Lustre's flock.",
                    stacklevel=1,
                )
                return descriptor
            busy = () if descriptor is None else (errno.EACCES, errno.EAGAIN, errno.ESTALE)
            if descriptor is not None:
                os.close(descriptor)
            if error.errno not in (errno.ENOENT, *busy):
                raise
        else:
            os.close(descriptor)
        if time.monotonic() >= deadline:
            return None
        time.sleep(0.02)


_DISK = _Disk()
