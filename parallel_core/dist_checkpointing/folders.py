"""Checkpoint folders: how one comes into being in a single step, which is the newest, and which may go.

A save writes files under names of its own, and then renames its manifest into place. Until that rename the
folder is the checkpoint that it was before. Nothing here removes a file whose name is not of our making.
"""

from __future__ import annotations

import os
import re
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from parallel_core import _storage as storage
from parallel_core.dist_checkpointing.manifest import (
    MANIFEST,
    MAX_TIME,
    ForeignManifestError,
    Manifest,
    NewerManifestError,
    ShardFile,
    open_regular,
    read_manifest,
)
from parallel_core.dist_checkpointing.shard_reader import Shards, open_shard
from parallel_core.errors import CheckpointError

_CHECKPOINT_FILE = re.compile(r"rank-\d{5,}\.[0-9a-f]{16}\.safetensors|manifest\.[0-9a-f]{16}\.partial")
_SAVED_AT = re.compile(rb'"saved_at": (\d{1,16}),')


def shard_name(rank: int, identity: str) -> str:
    return f"rank-{rank:05}.{identity}.safetensors"


def _draft(folder: Path, identity: str) -> Path:
    return folder / f"manifest.{identity}.partial"


def begin(folder: Path, identity: str) -> list[Path]:
    """On rank 0: make the folder, clear what failed saves left, and create the draft that other ranks look for."""
    parents = storage.make_folder(folder)
    with storage.writing(folder):
        try:
            _remove_leftovers(folder)
        except CheckpointError as error:
            if isinstance(error, NewerManifestError) or not _has_checkpoint_files(folder):
                raise CheckpointError(f"{error} It is not overwritten: save to another folder.") from error
        _draft(folder, identity).touch(exist_ok=False)
    return parents


def require_shared(folder: Path, identity: str) -> None:
    if not storage.appears(_draft(folder, identity)):
        raise CheckpointError(
            f"{folder} is not the folder that rank 0 is saving to. Give every rank the same path, on a file "
            "system that they share."
        )


def next_time(folder: Path) -> int:
    """Microseconds since 1970, but later than the rest of the series even if a clock has gone back."""
    # A damaged manifest may give any time, and must not push ours past what readers accept.
    earlier = [at for at in map(_saved_at, _series(folder)) if at < MAX_TIME // 2]
    return max(time.time_ns() // 1000, max(earlier, default=0) + 1)


def commit(folder: Path, manifest: Manifest, parents: list[Path]) -> None:
    """On rank 0, once every shard is durable: make the folder this checkpoint. `begin` gave `parents`."""
    for file in manifest.files:
        storage.appears(folder / file.name)
        with open_shard(folder, file):
            pass
    draft = _draft(folder, manifest.id)
    with storage.writing(folder / MANIFEST):
        # If a rival save has swept the draft away, the shards may go next. So it is not made again.
        storage.write(draft, manifest.dump(), create=False)
        storage.publish(folder, {MANIFEST: draft.name}, _stale_except(manifest.files), parents)


def abandon(folder: Path) -> None:
    """On rank 0, after a failure: give back the space. What the manifest names stays, whichever save's it is."""
    with suppress(OSError, CheckpointError):
        _remove_leftovers(folder)


def _remove_leftovers(folder: Path) -> None:
    files = read_manifest(folder).files if os.path.lexists(folder / MANIFEST) else []
    storage.remove(folder, _stale_except(files))


def _has_checkpoint_files(folder: Path) -> bool:
    with suppress(OSError):
        return any(map(_CHECKPOINT_FILE.fullmatch, os.listdir(folder)))
    return False


def _stale_except(files: Iterable[ShardFile]) -> Callable[[str], bool]:
    """Drafts sort before shards, so a save that is being swept away loses its draft first, and can't commit."""
    spared = {file.name for file in files}
    return lambda name: name not in spared and bool(_CHECKPOINT_FILE.fullmatch(name))


def _series(folder: Path) -> list[Path]:
    """The folders beside this one whose names differ from its name only in their numbers, and itself."""
    pattern = re.compile(r"\d+".join(map(re.escape, re.split(r"\d+", folder.name))))
    with suppress(OSError):
        return [folder.parent / name for name in os.listdir(folder.parent) if pattern.fullmatch(name)]
    return [folder]


def _saved_at(folder: Path) -> int:
    """When a checkpoint was saved, or 0. Manifests can be large, and ours say it in their first lines."""
    with suppress(CheckpointError):
        with open_regular(folder / MANIFEST) as (descriptor, _):
            found = _SAVED_AT.search(os.pread(descriptor, 512, 0))
        return int(found[1]) if found else read_manifest(folder).saved_at
    return 0


def prune(folder: Path, keep: int) -> None:
    """On rank 0, after `folder` was committed: remove all but the newest `keep` complete ones of its series."""
    others = [path for path in _series(folder) if path != folder and path.is_dir() and not path.is_symlink()]
    kept, own_time = 1, _saved_at(folder)
    for other in sorted(others, key=_saved_at, reverse=True):
        try:
            if os.path.lexists(other / MANIFEST):
                shards = Shards(other)
                if kept < keep or shards.manifest.saved_at > own_time:
                    shards.check_sizes()
                    kept += 1
                    continue
                os.unlink(other / MANIFEST)
                storage.sync_folder(other)
            elif not _has_checkpoint_files(other):
                continue
            storage.remove(other, _CHECKPOINT_FILE.fullmatch)
            if not os.listdir(other):
                other.rmdir()
        except CheckpointError:
            continue  # Not ours, or not understood: it neither counts nor goes.
        except OSError as error:
            warnings.warn(f"The old checkpoint {other} could not be removed: {error}", stacklevel=2)


def _newest_first(root: Path, *, quiet: bool = False) -> Iterator[Path]:
    try:
        folders = [path for path in (root, *root.iterdir()) if os.path.lexists(path / MANIFEST)]
    except FileNotFoundError:
        return
    except OSError as error:
        raise CheckpointError(f"{root} can't be listed: {error.strerror}.") from error
    # One whose time can't be read goes first: it may be the newest, which the caller must hear of.
    for folder in sorted(folders, key=lambda path: (_saved_at(path) or 1 << 60, path), reverse=True):
        try:
            Shards(folder).check_sizes()
        except CheckpointError as error:
            if isinstance(error, ForeignManifestError) and not _has_checkpoint_files(folder):
                continue
            if isinstance(error, NewerManifestError) and not quiet:
                raise
            if not quiet:
                warnings.warn(f"Passing over a damaged checkpoint: {error}", stacklevel=3)
            continue
        yield folder


def list_checkpoints(root: str | os.PathLike[str]) -> list[Path]:
    """The complete checkpoints among `root` and the folders in it, oldest first. No process group is needed.

    Complete means that the manifest is valid and that every file has its size; `Checkpoint.verify` checks
    the contents. Unfinished saves are left out, and damaged ones with a warning. One in a newer format raises.
    """
    return list(_newest_first(storage.as_path(root)))[::-1]


def latest(root: str | os.PathLike[str]) -> Path | None:
    """The last of `list_checkpoints(root)`, or `None` if there is none or `root` does not exist."""
    return next(_newest_first(storage.as_path(root)), None)


def open_checkpoint(folder: Path, *, checksums: bool = True, first: int = 0, step: int = 1) -> Shards:
    """The folder's shards, with the sizes of every `step`th file checked, or an error that says what else to load."""
    try:
        if not folder.is_dir():
            raise CheckpointError(f"{folder} {'is not a folder' if folder.exists() else 'does not exist'}.")
        if not os.path.lexists(folder / MANIFEST):
            raise CheckpointError(
                f"{folder} has no {MANIFEST}: it is no checkpoint, or its save never finished."
            )
        shards = Shards(folder, checksums=checksums)
        shards.check_sizes(first, step)
    except CheckpointError as error:
        other = None
        for root in (folder, folder.parent):
            with suppress(CheckpointError):
                other = other or next(_newest_first(root, quiet=True), None)
        advice = f" The newest complete checkpoint is {other}." if other else ""
        raise CheckpointError(f"{error}{advice}") from error
    return shards
