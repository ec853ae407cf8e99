"""The `Storage` of a mounted file system, and the steps by which exports become durable there."""

from __future__ import annotations

import errno
import fcntl
import os
import stat
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from parallel_core._storage.interface import LOCK_FILE, Entry, Reader, ThreadLocks, Writer, writing

_PATIENCE = 2.0  # Seconds for a network file system to show one machine what another has made.
_FLUSH_BYTES = 8 << 20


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

    def prefetch(self, spans: Iterable[tuple[int, int]]) -> None:
        """The system reads ahead by itself."""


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
    def __init__(self) -> None:
        self._threads = ThreadLocks()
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

    def write(self, path: Path, size: int) -> Writer:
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
            os.unlink(path)

    def delete_folder(self, folder: Path) -> None:
        with suppress(FileNotFoundError):
            os.rmdir(folder)

    def abort_uploads(self, folder: Path, unwanted: Callable[[str], object]) -> None:
        """A file is listed from its first byte."""

    def publish(self, path: Path, data: bytes, *, marker: Path) -> None:
        write(marker, data, create=False)
        parents = self._locked.get(os.path.realpath(path.parent), ())
        publish(path.parent, {path.name: marker.name}, lambda name: False, parents)

    def lock(self, folder: Path, *, wait: bool) -> Callable[[], None] | None:
        """A POSIX lock: the kernel drops it at a kill, and a forked data worker does not inherit it."""
        real, process, descriptor = os.path.realpath(folder), os.getpid(), None

        def release() -> None:
            if os.getpid() != process:
                return
            if descriptor is not None:
                with suppress(OSError):
                    os.unlink(folder / LOCK_FILE)
                with suppress(OSError):
                    os.close(descriptor)
            del self._locked[real]
            self._threads.release(real)

        if not self._threads.acquire(real, wait=wait):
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


DISK = _Disk()
