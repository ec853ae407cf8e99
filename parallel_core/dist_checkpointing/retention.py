"""Which checkpoints `keep=` may remove: those that enough later ones make redundant, by what the manifests record."""

from __future__ import annotations

import logging
import re
import warnings
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from parallel_core import _storage as storage
from parallel_core._storage import Location
from parallel_core._weights.ancestry import descends
from parallel_core._weights.state import summarize
from parallel_core.dist_checkpointing import folders
from parallel_core.dist_checkpointing.contents import DOCUMENT
from parallel_core.dist_checkpointing.manifest import MANIFEST, Manifest, Summary, read_manifest
from parallel_core.dist_checkpointing.shard_reader import check_sizes
from parallel_core.errors import CheckpointError

_NUMBER = re.compile(r"\d+")
_PER_RANK = re.compile(r"/rank\.\d+(/|$)")


class _Stored(NamedTuple):
    name: str
    summary: Summary
    holdings: frozenset[Any]
    shapes: int
    sound: bool

    def supersedes(self, other: _Stored) -> bool:
        holds_all = other.holdings is self.holdings or other.holdings <= self.holdings
        return self.sound and holds_all and self.follows(other)

    def follows(self, other: _Stored) -> bool:
        mine, theirs = self.summary, other.summary
        if theirs.version == 1:  # It does not say whose it is.
            return False
        if mine.ancestry or theirs.ancestry:
            return descends(mine.ancestry, theirs.ancestry)
        # With no module there is only the series. A fresh start counts anew, and another model has other shapes.
        pairs = zip(_NUMBER.findall(self.name), _NUMBER.findall(other.name), strict=True)
        changes = [int(new) - int(old) for new, old in pairs] or [0]
        counts_on = max(changes) > 0 and (min(changes) >= 0 or self.shapes == other.shapes)
        return counts_on and mine.saved_at > theirs.saved_at


def _stored(folder: Location, manifest: Manifest, *, complete: bool) -> _Stored:
    """Weights count with their type and shape. How many ranks had values of their own does not count."""
    summary, kinds = manifest.summary, manifest.summary.kinds or {}
    tensors = {
        name: info
        for name, info in manifest.index.tensors.items()
        if name != DOCUMENT and not _PER_RANK.search(name)
    }
    holdings = set[Any](kinds.items())
    for name, info in tensors.items():
        kind = kinds.get(name.partition("/")[0])
        if kind == "module" and "/extra" not in name:
            holdings.add((name, info))
        elif kind == "optimizer" or not summary.ancestry:
            holdings.add(name)
        else:  # Beside a model, lists and tables by step are the run's bookkeeping, whose items come and go.
            holdings.add(_NUMBER.sub("0", name))
    shapes = hash(frozenset(tensors.items()))
    return _Stored(folder.name, summary, frozenset(holdings), shapes, complete and bool(summary.finite))


def _report_pile(newest: _Stored, others: list[_Stored], keep: int) -> None:
    """Sparing a checkpoint is safe, but must not fill the disk in silence."""
    spared: dict[str, list[str]] = {}
    for old in sorted(others, key=lambda old: old.summary.saved_at):
        if newest.supersedes(old) or old.follows(newest):  # A background save can be overtaken.
            continue
        if old.summary.version == 1:
            reason = "are of format version 1"
        elif not newest.follows(old):
            reason = (
                "are of another run or branch (a module joins a run by its first save or by a load of it)"
            )
        elif not newest.sound:
            reason = f"have no successor in {newest.name}, which is not finite"
        else:
            reason = f"hold keys or tensors that {newest.name} lacks, or has in another shape or type"
        spared.setdefault(reason, []).append(old.name)
    # As many again are usual, as with full and model-only saves in turn.
    if sum(map(len, spared.values())) > keep:
        logging.getLogger("parallel_core.dist_checkpointing").warning(
            "keep=%d does not remove these checkpoints, so delete those that you no longer need. %s",
            keep,
            " ".join(f"Those that {reason}: {summarize(names)}." for reason, names in spared.items()),
        )


def _is_complete(folder: Location, manifest: Manifest) -> bool:
    with suppress(CheckpointError):
        check_sizes(folder, manifest.files)
        return True
    return False


def prune(folder: Location, manifest: Manifest, keep: int) -> None:
    """On rank 0, which has committed `manifest` and still holds `folder`.

    Names only ever spare a checkpoint: one is looked at only if its name differs from ours just in numbers.
    """
    store, root = storage.storage_of(folder), folder.parent
    series = re.compile(r"\d+".join(map(re.escape, _NUMBER.split(folder.name))))
    try:
        entries = store.list(root)
    except OSError as error:
        warnings.warn(f"Old checkpoints were not removed, as {root} can't be listed: {error}", stacklevel=2)
        return
    linked = {path for entry in entries.values() if entry.link for path in (entry.link, *entry.link.parents)}
    newest = _stored(folder, manifest, complete=True)
    stored, doomed = {folder: newest}, dict[Location, str | None]()
    distinct = {newest.holdings: newest.holdings}
    own = entries.get(folder.name, storage.Entry(True)).link or folder
    for name, entry in sorted(entries.items()):
        other = root / name
        if not series.fullmatch(name) or not entry.is_folder or entry.link or other == own:
            continue
        # What is not ours, or not understood, neither counts nor goes.
        with suppress(CheckpointError, OSError):
            if not store.exists(other / MANIFEST):
                if folders.has_checkpoint_files(other) or store.exists(other / storage.LOCK_FILE):
                    doomed[other] = None
            else:
                theirs = read_manifest(other)
                old = _stored(other, theirs, complete=_is_complete(other, theirs))
                stored[other] = old._replace(holdings=distinct.setdefault(old.holdings, old.holdings))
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
    _report_pile(newest, [old for path, old in stored.items() if path != folder and path not in linked], keep)
