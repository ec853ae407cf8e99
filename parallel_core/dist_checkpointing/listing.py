"""The checkpoints in a root, and the one to resume from."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path

from parallel_core import _storage as storage
from parallel_core._storage import Location
from parallel_core._weights.ancestry import Ancestry, descends
from parallel_core.dist_checkpointing.folders import has_checkpoint_files, has_finished_shards
from parallel_core.dist_checkpointing.manifest import (
    MANIFEST,
    MAX_TIME,
    ForeignManifestError,
    NewerManifestError,
    Summary,
    claimed_time,
    read_summary,
)
from parallel_core.dist_checkpointing.shard_reader import Shards
from parallel_core.errors import CheckpointError


def _folders(root: Location) -> list[Location]:
    try:
        entries = storage.storage_of(root).list(root)
    except OSError as error:
        raise CheckpointError(f"{root} can't be listed: {error.strerror}.") from error
    return [root, *(root / name for name, entry in entries.items() if entry.is_folder)]


def _exists(path: Location) -> bool:
    with storage.reading(path):
        return storage.storage_of(path).exists(path)


def next_time(folder: Location) -> int:
    """Microseconds since 1970, but later than every checkpoint beside this one, whatever the clocks say."""
    others: list[Location] = [folder]
    with suppress(CheckpointError):
        others = _folders(folder.parent)
    # A damaged manifest may give any time, and must not push ours past what readers accept.
    earlier = [at for at in map(claimed_time, others) if at < MAX_TIME // 2]
    return max(time.time_ns() // 1000, max(earlier, default=0) + 1)


class _Root:
    """What the manifests in a root say. `report` hears of each checkpoint that has to be passed over."""

    def __init__(self, root: Location, report: Callable[[str], object]) -> None:
        self.summaries: dict[Location, Summary] = {}
        self._newer: dict[Location, NewerManifestError] = {}
        self._report = report
        for folder in sorted(_folders(root)):
            try:
                if _exists(folder / MANIFEST):
                    self.summaries[folder] = read_summary(folder)
                elif has_finished_shards(folder) and not _exists(folder / MANIFEST):
                    raise CheckpointError(f"{folder} has the shards of a finished save, but no {MANIFEST}.")
            except NewerManifestError as error:
                self._newer[folder] = error
            except CheckpointError as error:
                storage.raise_if_store_failed(error)
                if not isinstance(error, ForeignManifestError) or has_checkpoint_files(folder):
                    report(f"Passing over a damaged checkpoint: {error}")

    def newest_first(self) -> Iterator[Location]:
        """The complete checkpoints. It raises on reaching one in a newer format."""
        times = {folder: summary.saved_at for folder, summary in self.summaries.items()}
        times |= {folder: claimed_time(folder) or MAX_TIME for folder in self._newer}
        waiting = sorted(times, key=lambda path: (times[path], path))
        while waiting:
            folder = waiting[-1]
            if folder in self._newer:
                raise self._newer[folder]
            # A save can't put its time past one that is still being written, but its ancestry tells.
            for other in waiting:
                if other in self.summaries and descends(self._past(other), self._past(folder)):
                    folder = other
            waiting.remove(folder)
            try:
                Shards(folder).check_sizes()
            except CheckpointError as error:
                storage.raise_if_store_failed(error)
                self._report(f"Passing over a damaged checkpoint: {error}")
                continue
            yield folder

    def _past(self, folder: Location) -> Ancestry:
        return self.summaries[folder].ancestry

    def latest(self) -> Location | None:
        complete = self.newest_first()
        newest = next(complete, None)
        if newest is None or self.summaries[newest].finite is not False:
            return newest
        spoiled = self.summaries[newest]
        sound = [
            folder
            for folder in complete
            if self.summaries[folder].finite is not False and self.summaries[folder].run == spoiled.run
        ]
        if not sound:
            self._report(f"{newest} is not finite, and its run has no checkpoint that is.")
            return newest
        # Another branch of the run may have been left on purpose, by a rollback.
        folder = next((path for path in sound if descends(spoiled.ancestry, self._past(path))), sound[0])
        self._report(f"Passing over {newest}, which is not finite, for {folder}.")
        return folder

    def other_runs(self, folder: Location) -> list[Location]:
        """One checkpoint of each. Those of version 1, which records no run, count as one."""
        old = {summary.run for summary in self.summaries.values() if summary.version == 1}
        runs = {
            path: "old" if summary.run in old else summary.run for path, summary in self.summaries.items()
        }
        ordered = sorted(runs, key=lambda path: self.summaries[path].saved_at)
        return list({runs[path]: path for path in ordered if runs[path] not in (runs[folder], None)}.values())


def list_checkpoints(root: str | os.PathLike[str]) -> list[Path | str]:
    """The complete checkpoints among `root` and the folders in it, oldest first. No process group is needed.

    Complete means that the manifest is valid and that every file has its size; `Checkpoint.verify` checks
    the contents. Unfinished saves are left out, and damaged ones with a warning. One in a newer format raises.
    Each is a `Path`, or a string if `root` is a URL.
    """
    reports: list[str] = []
    found = list(_Root(storage.as_location(root), reports.append).newest_first())
    for report in reports:
        warnings.warn(report, stacklevel=2)
    return [storage.for_user(folder) for folder in reversed(found)]


def latest(root: str | os.PathLike[str]) -> Path | str | None:
    """The checkpoint to resume from, or `None` if there is none or `root` does not exist.

    It is the last of `list_checkpoints(root)` or, if that one's weights are not finite, the newest of its run
    whose weights are. A warning says what was passed over, and whether the root holds other runs.
    """
    reports: list[str] = []
    found = _Root(storage.as_location(root), reports.append)
    folder = found.latest()
    if folder is not None and (others := found.other_runs(folder)):
        reports.append(
            f"{root} holds several runs. {folder.name} is of the one that saved last; other runs saved "
            f"{', '.join(path.name for path in others[-8:])}. Give each run a root of its own."
        )
    for report in reports:
        warnings.warn(report, stacklevel=2)
    return None if folder is None else storage.for_user(folder)


def newest_holding(keys: Collection[str], *, beside: Location) -> Location | None:
    """The newest checkpoint that has all these keys of a state, is not spoiled, and is of the run of `beside`."""
    with suppress(CheckpointError):
        root, run = _Root(beside.parent, lambda report: None), read_summary(beside).run
        for folder in root.newest_first():
            summary = root.summaries[folder]
            if summary.finite and set(keys) <= set(summary.kinds or ()) and run in (summary.run, None):
                return folder
    return None


def open_checkpoint(folder: Location, *, checksums: bool = True, first: int = 0, step: int = 1) -> Shards:
    """The folder's shards, with the sizes of every `step`th file checked, or an error that says what else to load."""
    try:
        if not _exists(folder / MANIFEST):
            if not _exists(folder):
                raise CheckpointError(f"{folder} does not exist.")
            lost = has_finished_shards(folder)
            reason = (
                "it was deleted after the save" if lost else "it is no checkpoint, or its save never finished"
            )
            raise CheckpointError(f"{folder} has no {MANIFEST}: {reason}.")
        shards = Shards(folder, checksums=checksums)
        shards.check_sizes(first, step)
    except CheckpointError as error:
        storage.raise_if_store_failed(error)
        other = None
        for root in (folder, folder.parent):
            with suppress(CheckpointError):
                other = other or _Root(root, lambda report: None).latest()
        advice = f" The newest complete checkpoint is {other}." if other else ""
        raise CheckpointError(f"{error}{advice}") from error
    return shards
