"""How a folder becomes a checkpoint in a single step, and how it stops being one.

A save locks the folder, leaves a marker, writes files under names of its own, and then publishes its manifest. Until
then the folder is the checkpoint that it was before. Nothing here removes a file whose name is not of our making.
"""

from __future__ import annotations

import re
import weakref
from collections.abc import Iterable
from contextlib import suppress

from parallel_core import _storage as storage
from parallel_core._storage import Location
from parallel_core.dist_checkpointing.manifest import (
    MANIFEST,
    Manifest,
    NewerManifestError,
    Summary,
    read_manifest,
    read_summary,
)
from parallel_core.dist_checkpointing.shard_reader import check_sizes
from parallel_core.errors import CheckpointError

_SHARD = re.compile(r"rank-\d{5,}\.([0-9a-f]{16})\.safetensors")
_MARKER = re.compile(r"manifest\.([0-9a-f]{16})\.partial")


def shard_name(rank: int, identity: str) -> str:
    return f"rank-{rank:05}.{identity}.safetensors"


def marker_of(folder: Location, identity: str) -> Location:
    """While this file exists, that save's shards are unfinished work. Without it, they were once a checkpoint."""
    return folder / f"manifest.{identity}.partial"


def _saves(names: Iterable[str], pattern: re.Pattern[str]) -> dict[str, str]:
    """The save that each name of this form belongs to."""
    return {name: found[1] for name in sorted(names) if (found := pattern.fullmatch(name))}


def has_checkpoint_files(folder: Location) -> bool:
    with suppress(OSError):
        names = storage.storage_of(folder).list(folder)
        return bool(_saves(names, _SHARD) or _saves(names, _MARKER))
    return False


def has_finished_shards(folder: Location) -> bool:
    """Whether the folder has shards that no unfinished save accounts for."""
    with suppress(OSError):
        names = storage.storage_of(folder).list(folder)
        return bool(set(_saves(names, _SHARD).values()) - set(_saves(names, _MARKER).values()))
    return False


def _remove_leftovers(folder: Location, manifest: Manifest | None) -> None:
    """Under the lock: remove what the manifest does not name or, with none, what unfinished saves wrote."""
    store = storage.storage_of(folder)
    names = store.list(folder)
    markers = _saves(names, _MARKER)
    named = {file.name for file in manifest.files} if manifest else None
    for name, identity in _saves(names, _SHARD).items():
        if identity in markers.values() if named is None else name not in named:
            store.delete(folder / name)
    if markers:
        store.abort_uploads(folder, lambda name: set(_saves([name], _SHARD).values()) & {*markers.values()})
    for name in markers:
        store.delete(folder / name)


def _manifest_in(folder: Location) -> Manifest | None:
    return read_manifest(folder) if storage.storage_of(folder).exists(folder / MANIFEST) else None


class FolderWriter:
    """Rank 0's hold on a folder, from before any rank writes to it until `close`."""

    def __init__(self, folder: Location, identity: str) -> None:
        self.folder, self._store = folder, storage.storage_of(folder)
        self._marker, self._committed = marker_of(folder, identity), False
        self._replaced: Summary | None = None
        with storage.writing(folder):
            release = self._store.lock(folder, wait=True)
        if release is None:
            raise CheckpointError(
                f"Another job is saving to {folder}, which takes one writer at a time. Give each job a root of "
                "its own, or stop the other."
            )
        self._release = weakref.finalize(self, release)
        try:
            with storage.writing(folder):
                self._begin()
        except BaseException:
            self._release()
            raise

    def _begin(self) -> None:
        try:
            manifest = _manifest_in(self.folder)
        except CheckpointError as error:
            storage.raise_if_store_failed(error)
            if isinstance(error, NewerManifestError) or not has_checkpoint_files(self.folder):
                raise CheckpointError(f"{error} It is not overwritten: save to another folder.") from error
        else:
            self._replaced = manifest.summary if manifest else None
            _remove_leftovers(self.folder, manifest)
        marker = self._store.write(self._marker, 0)
        try:
            marker.finish(durable=False)
        finally:
            marker.close()

    def commit(self, manifest: Manifest, non_finite: str | None) -> None:
        """Once every shard is durable: make the folder this checkpoint."""
        if non_finite and manifest.summary.run and self._replaced and self._replaced.finite:
            raise CheckpointError(
                f"{non_finite} is not finite, so the sound checkpoint in {self.folder} was not replaced. Resume "
                "from that one, or save to another folder."
            )
        with storage.writing(self.folder / MANIFEST):
            listed = self._store.list(self.folder)
            if self._marker.name not in listed:
                raise CheckpointError(
                    f"{self.folder} was not saved: another job took the folder over, or it was cleared meanwhile."
                )
            for file in manifest.files:
                if file.name not in listed:
                    self._store.exists(self.folder / file.name, expected=True)
            check_sizes(self.folder, manifest.files)
            self._store.publish(self.folder / MANIFEST, manifest.dump(), marker=self._marker)
        self._committed = True
        with suppress(OSError):  # The new checkpoint is complete, so a leftover file is no failure.
            _remove_leftovers(self.folder, manifest)

    def close(self) -> None:
        """After a failure this gives back the space. What the manifest names stays, whichever save's it is."""
        try:
            if self._release.alive and not self._committed:
                with suppress(OSError, CheckpointError):
                    _remove_leftovers(self.folder, _manifest_in(self.folder))
        finally:
            self._release()


def require_shared(folder: Location, identity: str) -> None:
    with storage.reading(folder):
        shared = storage.storage_of(folder).exists(marker_of(folder, identity), expected=True)
    if not shared:
        raise CheckpointError(
            f"{folder} is not the folder that rank 0 is saving to. Give every rank the same path, on a file "
            "system that they share."
        )


def discard_if_abandoned(folder: Location, rank: int, identity: str) -> None:
    """A shard written after rank 0 gave up, or lost its lock, would pass for one whose manifest has been lost."""
    store = storage.storage_of(folder)
    with suppress(OSError):
        if not store.exists(marker_of(folder, identity), expected=True):
            store.delete(folder / shard_name(rank, identity))


def remove(folder: Location, identity: str | None) -> None:
    """Remove the checkpoint of this save or, with `None`, what unfinished saves left. A folder in use is spared."""
    store = storage.storage_of(folder)
    if (release := store.lock(folder, wait=False)) is None:
        return
    try:
        # Another job may have saved here since the caller looked.
        if (read_summary(folder).id if store.exists(folder / MANIFEST) else None) != identity:
            return
        if identity is not None:
            # The manifest goes last. After a kill it shows the next save that the rest may go.
            for name in _saves(store.list(folder), _SHARD):
                store.delete(folder / name)
            store.delete(folder / MANIFEST)
        _remove_leftovers(folder, None)
    finally:
        release()
    with suppress(OSError):  # It stays if it has files of the user's.
        store.delete_folder(folder)
