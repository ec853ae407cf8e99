"""The file operations by which checkpoints and exported models become durable, and visible all at once."""

from __future__ import annotations

import errno
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from parallel_core.errors import CheckpointError, ConfigError

_PATIENCE = 2.0  # Seconds for a network file system to show one machine what another has made.
# `Path` drops a URL's second slash, and making it absolute puts folders in front.
_URL = re.compile(r"(^|/|::)[A-Za-z][A-Za-z0-9+]+:/")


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
