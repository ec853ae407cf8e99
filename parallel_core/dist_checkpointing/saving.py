"""Saving, in three steps: agree on who writes what, write, and commit."""

from __future__ import annotations

import json
import os
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from parallel_core.comm.values import fail_together
from parallel_core.dist_checkpointing import folders
from parallel_core.dist_checkpointing.contents import DOCUMENT, Contents, merge_notes
from parallel_core.dist_checkpointing.coordinator import from_root, to_root
from parallel_core.dist_checkpointing.entries import describe
from parallel_core.dist_checkpointing.manifest import Index, Manifest, Piece, ShardFile
from parallel_core.dist_checkpointing.planning import plan
from parallel_core.dist_checkpointing.progress import Progress, Report
from parallel_core.dist_checkpointing.regions import Region
from parallel_core.dist_checkpointing.shard_writer import piece_key, write_shard
from parallel_core.errors import require_positive
from parallel_core.group import Group
from parallel_core.mesh import Mesh, check_mesh


def divide(
    contents: Contents, world: Group, begin: Callable[[], str] = str
) -> tuple[list[tuple[str, Region, Tensor]], Index, str]:
    """Collective. The pieces that this rank is to store, on rank 0 the index of all, and what `begin` gave.

    Rank 0 calls `begin` once the state is known to be sound. Training waits for every round of messages, so
    all of this shares one.
    """
    claim, index, answers = contents.claim(), Index({}, {}, []), list[str]()
    messages = to_root(f"{contents.notes()}\n{json.dumps(contents.own_digests)}\n{claim.text}", world)

    def claims() -> Iterator[str]:
        notes: dict[str, int] = {}
        alike = set(contents.own_digests.items())
        for rank, message in enumerate(messages):
            shared, own, theirs = message.split("\n", 2)
            notes.setdefault(shared, rank)
            alike &= set(json.loads(own).items())
            yield theirs
        contents.add_text(DOCUMENT, _document(notes, alike, world.size))

    share = []
    with fail_together(world):
        if world.rank == 0:
            index, answers = plan(claims())
            whole = Region.whole(contents.info(DOCUMENT).shape)
            index.tensors[DOCUMENT], index.tiling_of[DOCUMENT] = contents.info(DOCUMENT), len(index.tilings)
            index.tilings.append((Piece(0, whole),))
            share.append((DOCUMENT, whole))
            begun = begin()
            answers = [f"{begun}\n{answer}" for answer in answers]
    begun, _, answer = from_root(answers, world).partition("\n")
    share += claim.share(answer)
    return [(name, region, contents.view(name, region)) for name, region in share], index, begun


def _document(notes: dict[str, int], alike: set[tuple[str, str]], ranks: int) -> str:
    paths = sorted(path for path, _ in alike)
    return json.dumps({"ranks": ranks, "alike": paths, "entries": merge_notes(notes)})


@dataclass
class Save:
    """One rank's part of a save that all the ranks have agreed on. Its methods do not communicate."""

    folder: Path
    identity: str
    rank: int
    pieces: dict[str, Tensor]
    index: Index
    keep: int | None
    report: Report | None
    parents: list[Path]

    def write(self) -> ShardFile:
        total = sum(piece.nbytes for piece in self.pieces.values())
        progress = Progress(f"Saving {self.folder}", total, self.report, self.rank)
        return write_shard(self.folder / folders.shard_name(self.rank, self.identity), self.pieces, progress)

    def commit(self, files: Sequence[ShardFile]) -> None:
        """On rank 0, given what `write` returned on each rank."""
        manifest = Manifest(self.identity, folders.next_time(self.folder), list(files), self.index)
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


def agree(
    path: str | os.PathLike[str],
    state: Mapping[str, Any],
    world: Group,
    *,
    keep: int | None,
    trainable_only: bool,
    progress: Report | None,
    stage: Callable[[dict[str, Tensor]], dict[str, Tensor]] = dict,
) -> Save:
    """Collective. Check the state, divide the work, check that all the ranks see the folder, and `stage` the pieces."""
    with fail_together(world):
        folder = folders.as_path(path)
        if keep is not None:
            require_positive(keep=keep)
        contents = describe(state, world.rank, trainable_only=trainable_only)
    parents: list[Path] = []

    def begin() -> str:
        identity = secrets.token_hex(8)
        parents.extend(folders.begin(folder, identity))
        return identity

    pieces, index, identity = divide(contents, world, begin)
    keyed = {piece_key(name, region): view for name, region, view in pieces}
    job = Save(folder, identity, world.rank, keyed, index, keep, progress, parents)
    with job.guarded(), fail_together(world):
        folders.require_shared(folder, identity)
        job.pieces = stage(job.pieces)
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
    job = agree(path, state, world, keep=keep, trainable_only=trainable_only, progress=progress)
    with job.guarded():
        with fail_together(world):
            written = job.write()
        receipts = to_root(json.dumps(written), world)
        with fail_together(world):
            if world.rank == 0:
                job.commit([ShardFile(*json.loads(receipt)) for receipt in receipts])
