"""The `Storage` behind a URL. It must show each write to all readers at once, as S3, GCS and Azure do."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import fsspec

from parallel_core._storage.client import Client
from parallel_core._storage.interface import Entry, Reader, ThreadLocks, Writer
from parallel_core._storage.lease import Lease
from parallel_core._storage.locations import Url
from parallel_core._storage.s3 import S3Client
from parallel_core._storage.transfers import RangeReader
from parallel_core.errors import ConfigError

_S3 = ("s3", "s3a")
_STORES: dict[str, ObjectStore] = {}


def object_store(origin: str) -> ObjectStore:
    if origin not in _STORES:
        scheme = origin.partition(":")[0]
        try:
            fsspec.get_filesystem_class(scheme)
        except (ImportError, ValueError) as error:
            advice = "Install the s3 extra, or s3fs." if scheme in _S3 else f"fsspec says: {error}"
            raise ConfigError(f"No installed package opens {scheme}:// URLs. {advice}") from error
        _STORES.setdefault(origin, ObjectStore(S3Client(origin) if scheme in _S3 else Client(origin)))
    return _STORES[origin]


class ObjectStore:
    def __init__(self, client: Client) -> None:
        self._client, self._threads, self._leases = client, ThreadLocks(), dict[Url, Lease]()
        os.register_at_fork(after_in_child=self._leases.clear)

    @contextmanager
    def read(self, path: Url) -> Iterator[Reader]:
        if (info := self._client.info(path)) is None:
            raise FileNotFoundError(errno.ENOENT, "there is no such file")
        if info["type"] == "directory":
            raise OSError(errno.EINVAL, "it is not a regular file")
        yield RangeReader(info["size"], partial(self._client.read_range, path))

    def write(self, path: Url, size: int) -> Writer:
        return self._client.upload(path, size)

    def list(self, folder: Url) -> dict[str, Entry]:
        found = self._client.list(folder)
        if lease := self._leases.get(folder):
            lease.note_listing({name: info.get("ETag") for name, info in found.items()})
        return {
            name: Entry(info["type"] == "directory", size=info.get("size")) for name, info in found.items()
        }

    def exists(self, path: Url, *, expected: bool = False) -> bool:
        return self._client.info(path) is not None

    def delete(self, path: Url) -> None:
        if (lease := self._leases.get(path.parent)) and path.name in (tags := lease.confirm()):
            self._client.delete(path, tags[path.name])
        elif info := self._client.info(path):
            if lease:
                lease.note_listing(tags)
                lease.confirm()
            self._client.delete(path, info.get("ETag"))

    def delete_folder(self, folder: Url) -> None:
        self._client.delete_folder(folder)

    def abort_uploads(self, folder: Url, unwanted: Callable[[str], object]) -> None:
        self._leases[folder].confirm()
        with suppress(OSError):  # This takes permissions of its own, and only saves space.
            for abort, name in self._client.unfinished_uploads(folder).items():
                if unwanted(name):
                    abort()

    def publish(self, path: Url, data: bytes, *, marker: Url) -> None:
        self._leases[path.parent].publish(path, data)
        with suppress(OSError):
            self._client.delete(marker)

    def lock(self, folder: Url, *, wait: bool) -> Callable[[], None] | None:
        lease, process = Lease(self._client, folder), os.getpid()

        def release() -> None:
            if os.getpid() == process:
                try:
                    self._leases.pop(folder).release()
                finally:
                    self._threads.release(folder)

        if not self._threads.acquire(folder, wait=wait):
            return None
        try:
            if lease.acquire(wait=wait):
                self._leases[folder] = lease
                return release
        finally:
            if folder not in self._leases:
                self._threads.release(folder)
        return None
