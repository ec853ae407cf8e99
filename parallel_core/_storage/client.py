"""The requests that checkpoints make of a store, in the calls that every fsspec file system has."""

from __future__ import annotations

import errno
import os
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

import fsspec

from parallel_core._storage.interface import Writer
from parallel_core._storage.locations import Url
from parallel_core._storage.retries import MissingCredentialFileError, Retries
from parallel_core._storage.transfers import LastingExecutor

_DRAFT = re.compile(r"\..+\.[0-9a-f]{16}\.draft")
_T = TypeVar("_T")


class Version(NamedTuple):
    """A small file as it was read. Some stores give a `tag` for conditions, and its `age` by their own clock."""

    data: bytes
    tag: str | None = None
    age: float | None = None


class Client:
    """Every failure is an `OSError`. fsspec has no conditional replacement, so here a comparison stands in for one."""

    def __init__(self, origin: str) -> None:
        self._retries = Retries(origin)
        # fsspec drops its instances in a forked data worker, where collecting one would close the parent's sockets.
        self._kept: set[Any] = set()

    def _options(self) -> dict[str, Any]:
        return {}

    def _adopt(self, fs: Any) -> None:
        fs.loop.call_soon_threadsafe(fs.loop.set_default_executor, LastingExecutor())

    def call(self, path: Url, request: Callable[[Any, str], _T], *, once: bool = False) -> _T:
        """Run `request` on the file system and its own name for `path`."""

        def attempt() -> _T:
            fs = None
            try:
                fs, name = fsspec.core.url_to_fs(str(path), **self._options())
                if fs.async_impl and fs not in self._kept:
                    self._adopt(fs)
                    self._kept.add(fs)
                fs.invalidate_cache()
                return request(fs, name)
            except FileNotFoundError as error:
                # A missing key or token on this machine must not pass for an empty store, or the run would start anew.
                if fs is None or _is_local(str(error.filename), fs, name):
                    raise MissingCredentialFileError from None
                raise

        return self._retries(attempt, once=once)

    def info(self, path: Url) -> dict[str, Any] | None:
        """Not fsspec's `exists`, which answers no on any error."""
        with suppress(FileNotFoundError):
            return self.call(path, lambda fs, name: fs.info(name))
        return None

    def list(self, folder: Url) -> dict[str, dict[str, Any]]:
        def request(fs: Any, name: str) -> dict[str, dict[str, Any]]:
            # One name can be both an object and a folder, and a folder can be listed in itself.
            found = sorted(fs.ls(name, detail=True), key=lambda info: info["type"] == "directory")
            inside = [info for info in found if info["name"].strip("/") != name.strip("/")]
            return {info["name"].rstrip("/").rpartition("/")[2]: info for info in inside}

        with suppress(FileNotFoundError):
            return self.call(folder, request)
        return {}

    def read_range(self, path: Url, start: int, stop: int) -> bytes:
        return self.call(path, lambda fs, name: fs.cat_file(name, start=start, end=stop))

    def get(self, path: Url) -> Version | None:
        with suppress(FileNotFoundError):
            return Version(self.call(path, lambda fs, name: fs.cat_file(name)))
        return None

    def replace(self, path: Url, data: bytes, old: Version | None) -> bool:
        """Make `path` hold `data` in one step, unless it has changed since `old` was read."""
        try:
            self._replace(path, data, old)
        except (FileExistsError, FileNotFoundError) as error:
            now = self.get(path)
            if now is None and old is None and isinstance(error, FileNotFoundError):
                raise
            # An attempt that succeeded, but whose answer was lost, makes the next one fail.
            return now is not None and now.data == data
        return True

    def _replace(self, path: Url, data: bytes, old: Version | None) -> None:
        if old is None and self.info(path.parent) is None:
            self.call(path.parent, lambda fs, name: fs.makedirs(name, exist_ok=True))
        # On a file server, a kill in the middle of a write leaves half a file.
        draft = path.parent / f".{path.name}.{secrets.token_hex(8)}.draft"
        try:
            self.call(draft, lambda fs, name: fs.pipe_file(name, data))
            if self.get(path) != old:
                raise FileExistsError(errno.EEXIST, "another job has changed it")
            self.call(path, lambda fs, name: fs.mv(name.removesuffix(path.name) + draft.name, name))
        except BaseException:
            with suppress(OSError):
                self.delete(draft)
            raise

    def remove_drafts(self, folder: Url) -> None:
        """Those that a kill has left in the middle of `replace`."""
        for name in filter(_DRAFT.fullmatch, self.list(folder)):
            self.delete(folder / name)

    def delete(self, path: Url, tag: str | None = None) -> None:
        """Remove a file, if it is there and still has that tag."""
        with suppress(FileNotFoundError):
            self.call(path, lambda fs, name: fs.rm_file(name))

    def delete_folder(self, folder: Url) -> None:
        if not self.list(folder):
            self.call(folder, lambda fs, name: fs.rmdir(name))

    def upload(self, path: Url, size: int) -> Writer:
        return _StreamWriter(self, path)

    def unfinished_uploads(self, folder: Url) -> dict[Callable[[], object], str]:
        """What aborts each upload that `list` does not show, with the name of its file."""
        return {}


def _is_local(missing: str, fs: Any, asked: str) -> bool:
    """Whether a missing file is one of this machine. That can be told where the store's own names are not absolute."""
    return os.path.isabs(missing) and not fs.root_marker and not missing.endswith(asked)


class _StreamWriter:
    """A stream can't be taken up again after a failure, so its retries are the file system's own."""

    def __init__(self, client: Client, path: Url) -> None:
        self._client, self._path, self._finished = client, path, False
        self._file = client.call(path, lambda fs, name: fs.open(name, "wb"))

    def append(self, data: memoryview) -> None:
        self._client.call(self._path, lambda *_: self._file.write(bytes(data)), once=True)

    def finish(self, *, durable: bool = True) -> None:
        self._client.call(self._path, lambda *_: self._file.close(), once=True)
        self._finished = True

    def close(self) -> None:
        if not self._finished:
            with suppress(OSError):
                self.finish()
            with suppress(OSError):
                self._client.delete(self._path)
