"""Which checkpoints `keep=` may remove: those that enough later ones make redundant, by what the manifests record."""

from __future__ import annotations

import re
import warnings
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from parallel_core import _storage as storage
from parallel_core.dist_checkpointing import folders
from parallel_core.dist_checkpointing.ancestry import descends
from parallel_core.dist_checkpointing.manifest import MANIFEST, Manifest, Summary, read_manifest
from parallel_core.dist_checkpointing.shard_reader import check_sizes
from parallel_core.errors import CheckpointError

_PER_RANK = re.compile(r"/rank\.\d+(/|$)")


class _Stored(NamedTuple):
    summary: Summary
    holdings: frozenset[Any]
    sound: bool

    def supersedes(self, other: _Stored) -> bool:
        mine, theirs = self.summary, other.summary
        if mine.ancestry or theirs.ancestry:
            later = descends(mine.ancestry, theirs.ancestry)
        else:
            later = mine.saved_at > theirs.saved_at  # States with no module have only their series.
        return later and self.sound and (other.holdings is self.holdings or other.holdings <= self.holdings)


def _holdings(manifest: Manifest) -> frozenset[Any]:
    """Keys and tensors. Weights count with their type and shape; how many ranks had values of their own does not."""
    kinds = manifest.summary.kinds or {}
    tensors = [
        (name, info) if kinds.get(name.partition("/")[0]) == "module" and "/extra" not in name else name
        for name, info in manifest.index.tensors.items()
        if not _PER_RANK.search(name)
    ]
    return frozenset([*kinds.items(), *tensors])


def _is_complete(folder: Path, manifest: Manifest) -> bool:
    with suppress(CheckpointError):
        check_sizes(folder, manifest.files)
        return True
    return False


def prune(folder: Path, manifest: Manifest, keep: int) -> None:
    """On rank 0, which has committed `manifest` and still holds `folder`.

    Names only ever spare a checkpoint: one is looked at only if its name differs from ours just in numbers.
    """
    store, root = storage.storage_of(folder), folder.parent
    series = re.compile(r"\d+".join(map(re.escape, re.split(r"\d+", folder.name))))
    try:
        entries = store.list(root)
    except OSError as error:
        warnings.warn(f"Old checkpoints were not removed, as {root} can't be listed: {error}", stacklevel=2)
        return
    linked = {path for entry in entries.values() if entry.link for path in (entry.link, *entry.link.parents)}
    newest = _Stored(manifest.summary, _holdings(manifest), bool(manifest.summary.finite))
    stored, doomed = {folder: newest}, dict[Path, str | None]()
    distinct = {newest.holdings: newest.holdings}
    own = entries.get(folder.name, storage.Entry(True)).link or folder
    for name, entry in sorted(entries.items()):
        other = root / name
        if not series.fullmatch(name) or not entry.is_folder or entry.link or other == own:
            continue
        with suppress(
            CheckpointError, OSError
        ):  # What is not ours, or not understood, neither counts nor goes.
            if not store.exists(other / MANIFEST):
                if folders.has_checkpoint_files(other) or store.exists(other / storage.LOCK_FILE):
                    doomed[other] = None
            elif (theirs := read_manifest(other)).summary.version > 1:  # Version 1 does not say whose it is.
                holdings, sound = _holdings(theirs), theirs.summary.finite and _is_complete(other, theirs)
                stored[other] = _Stored(theirs.summary, distinct.setdefault(holdings, holdings), bool(sound))
    for path, old in stored.items():
        # Ours must be among its successors, because no other is locked against being replaced meanwhile.
        successors = (new for new in stored.values() if new.supersedes(old))
        if path not in linked and newest.supersedes(old) and len(list(islice(successors, keep))) == keep:
            doomed[path] = old.summary.id
    for path, identity in doomed.items():
        try:
            folders.remove(path, identity)
        except (OSError, CheckpointError) as error:
            warnings.warn(f"The old checkpoint {path} could not be removed: {error}", stacklevel=2)
