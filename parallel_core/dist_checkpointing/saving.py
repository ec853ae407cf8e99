"""Saving, in three steps: agree on who writes what, write, and commit."""

from __future__ import annotations

import json
import os
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from parallel_core._geometry.regions import Region
from parallel_core._storage import as_path
from parallel_core.comm.coordinator import from_root, to_root
from parallel_core.comm.group import Group
from parallel_core.comm.mesh import Mesh, check_mesh
from parallel_core.comm.values import fail_together
from parallel_core.dist_checkpointing import folders
from parallel_core.dist_checkpointing.contents import DOCUMENT, Contents, merge_notes
from parallel_core.dist_checkpointing.entries import describe
from parallel_core.dist_checkpointing.manifest import Index, Manifest, Piece, ShardFile
from parallel_core.dist_checkpointing.planning import plan
from parallel_core.dist_checkpointing.progress import Progress, Report
from parallel_core.dist_checkpointing.shard_writer import piece_key, write_shard
from parallel_core.errors import require_positive


def divide_work(
    contents: Contents, world: Group, begin: Callable[[], str] = str
) -> tuple[list[tuple[str, Region]], Index, str]:
    """Collective. Agree on who stores what. Once the state is known to be sound, rank 0 calls `begin`.

    Returns:
        The pieces that this rank is to store; on rank 0, where those of all ranks go; and what `begin` gave.
    """
    claim = contents.claim()
    reports = to_root(f"{contents.notes()}\n{json.dumps(contents.own_digests)}\n{claim.text}", world)
    share, index, answers = [], Index({}, {}, []), list[str]()
    with fail_together(world):
        if world.rank == 0:
            index, answers = plan(_claims(reports, contents, world.size))
            info = contents.info(DOCUMENT)
            index.tensors[DOCUMENT], index.tiling_of[DOCUMENT] = info, len(index.tilings)
            index.tilings.append((Piece(0, Region.whole(info.shape)),))
            share.append((DOCUMENT, Region.whole(info.shape)))
            begun = begin()
            answers = [f"{begun}\n{answer}" for answer in answers]
    begun, _, answer = from_root(answers, world).partition("\n")
    return [*share, *claim.share(answer)], index, begun


def _claims(reports: Iterator[str], contents: Contents, ranks: int) -> Iterator[str]:
    """Each rank's claim. After the last, what else they said joins `contents`, as the description of the state."""
    notes: dict[str, int] = {}
    alike = set[tuple[str, str]]()
    for rank, report in enumerate(reports):
        shared, own, claim = report.split("\n", 2)
        notes.setdefault(shared, rank)
        digests = set(json.loads(own).items())
        alike = alike & digests if rank else digests
        yield claim
    contents.add_text(DOCUMENT, _document(notes, alike, ranks))


def _document(notes: dict[str, int], alike: set[tuple[str, str]], ranks: int) -> str:
    paths = sorted(path for path, _ in alike)
    return json.dumps({"ranks": ranks, "alike": paths, "entries": merge_notes(notes)})


class SaveJob:
    """One rank's part of a save. `prepare_save` makes it, and its methods do not communicate."""

    identity: str
    pieces: dict[str, Tensor]
    index: Index

    def __init__(self, folder: Path, rank: int, keep: int | None, report: Report | None) -> None:
        if keep is not None:
            require_positive(keep=keep)
        self.folder, self.rank, self.keep, self.report = folder, rank, keep, report

    def begin(self) -> str:
        """On rank 0: make the folder ready, and return an identity for this save."""
        identity = secrets.token_hex(8)
        self.parents = folders.begin(self.folder, identity)
        # Not at the commit: a background save may be overtaken by a later one.
        self.saved_at = folders.next_time(self.folder)
        return identity

    def write(self) -> ShardFile:
        total = sum(piece.nbytes for piece in self.pieces.values())
        progress = Progress(f"Saving {self.folder}", total, self.report, self.rank)
        return write_shard(self.folder / folders.shard_name(self.rank, self.identity), self.pieces, progress)

    def commit(self, files: Sequence[ShardFile]) -> None:
        """On rank 0, given what `write` returned on each rank."""
        manifest = Manifest(self.identity, self.saved_at, list(files), self.index)
        folders.commit(self.folder, manifest, self.parents)
        if self.keep is not None:
            folders.prune(self.folder, self.keep)

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Only rank 0 clears up after a failure: no other can know that the commit has not happened."""
        try:
            yield
        except BaseException:
            if self.rank == 0:
                folders.abandon(self.folder)
            raise


def prepare_save(
    path: str | os.PathLike[str],
    state: Mapping[str, Any],
    world: Group,
    *,
    keep: int | None,
    trainable_only: bool,
    progress: Report | None,
    stage: Callable[[dict[str, Tensor]], dict[str, Tensor]] = dict,
) -> SaveJob:
    """Collective. Check the state, divide the work, check that all the ranks see the folder, and `stage` the pieces."""
    with fail_together(world):
        job = SaveJob(as_path(path), world.rank, keep, progress)
        contents = describe(state, world.rank, trainable_only=trainable_only)
    share, job.index, job.identity = divide_work(contents, world, job.begin)
    with job.guarded(), fail_together(world):
        folders.require_shared(job.folder, job.identity)
        job.pieces = stage({piece_key(*piece): contents.view(*piece) for piece in share})
    return job


def save(
    path: str | os.PathLike[str],
    state: Mapping[str, Any],
    *,
    mesh: Mesh | None,
    keep: int | None = None,
    trainable_only: bool = False,
    progress: Report | None = None,
) -> None:
    """Collective. Write a checkpoint that loads at any layout.

    When it returns, the checkpoint is on the disk. If it raises or is killed, `path` holds either all of the
    new checkpoint or what it held before. If one rank fails, all raise.

    Args:
        path: A folder that every rank sees. It is made if need be, and a checkpoint in it is replaced.
        state: Modules, their optimizers, objects with `state_dict()`, `torch.Generator`s and plain values, as in
            `{"model": model, "optimizer": optimizer, "step": 12}`. Objects and plain values must be equal on
            all ranks, or be wrapped in `PerRank`.
        mesh: The layout, or `None` for this process alone.
        keep: Afterwards, remove all but the newest `keep` checkpoints of this series: the folders beside `path`
            whose names differ from its name only in their numbers.
        trainable_only: Leave out frozen parameters. A load then leaves them as they are.
        progress: Called with this rank's bytes done and bytes in all. By default rank 0 writes a line to
            stderr every 10 seconds.
    """
    world = check_mesh(mesh).world
    job = prepare_save(path, state, world, keep=keep, trainable_only=trainable_only, progress=progress)
    with job.guarded():
        with fail_together(world):
            written = job.write()
        receipts = to_root(json.dumps(written), world)
        with fail_together(world):
            if world.rank == 0:
                job.commit([ShardFile(*json.loads(receipt)) for receipt in receipts])
