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

from parallel_core._geometry.regions import Region
from parallel_core._storage import as_path
from parallel_core.comm.coordinator import ask_root, to_root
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


class SavePlan:
    """Constructing one is collective: the ranks agree on who stores what.

    Args:
        get_contents: Gives this rank's contents. If it raises, all ranks do.
        world: The ranks.
        begin: Called on rank 0, once the state is known to be sound.

    Attributes:
        contents: What `get_contents` gave.
        pieces: What this rank is to store.
        index: On rank 0, where the pieces of all ranks go.
        begun: What `begin` gave.
    """

    def __init__(
        self, get_contents: Callable[[], Contents], world: Group, begin: Callable[[], str] = str
    ) -> None:
        self._get_contents, self._ranks, self._begin = get_contents, world.size, begin
        self._share: list[tuple[str, Region]] = []
        self.index = Index({}, {}, [])
        self.begun, _, answer = ask_root(self._question, self._answers, world).partition("\n")
        self._share += self._claim.share(answer)
        self.pieces = [(name, region, self.contents.view(name, region)) for name, region in self._share]

    def _question(self) -> str:
        self.contents = self._get_contents()
        self._claim = self.contents.claim()
        return f"{self.contents.notes()}\n{json.dumps(self.contents.own_digests)}\n{self._claim.text}"

    def _answers(self, questions: Iterator[str]) -> list[str]:
        self.index, answers = plan(self._claims(questions))
        index, info = self.index, self.contents.info(DOCUMENT)
        index.tensors[DOCUMENT], index.tiling_of[DOCUMENT] = info, len(index.tilings)
        index.tilings.append((Piece(0, Region.whole(info.shape)),))
        self._share.append((DOCUMENT, Region.whole(info.shape)))
        begun = self._begin()
        return [f"{begun}\n{answer}" for answer in answers]

    def _claims(self, questions: Iterator[str]) -> Iterator[str]:
        """Each rank's claim. After the last, what else they said becomes the stored description of the state."""
        notes: dict[str, int] = {}
        alike = set[tuple[str, str]]()
        for rank, question in enumerate(questions):
            shared, own, claim = question.split("\n", 2)
            notes.setdefault(shared, rank)
            digests = set(json.loads(own).items())
            alike = alike & digests if rank else digests
            yield claim
        self.contents.add_text(DOCUMENT, _document(notes, alike, self._ranks))


def _document(notes: dict[str, int], alike: set[tuple[str, str]], ranks: int) -> str:
    paths = sorted(path for path, _ in alike)
    return json.dumps({"ranks": ranks, "alike": paths, "entries": merge_notes(notes)})


@dataclass
class SaveJob:
    """One rank's part of a save that all the ranks have agreed on. Its methods do not communicate."""

    folder: Path
    identity: str
    rank: int
    pieces: dict[str, Tensor]
    index: Index
    keep: int | None
    report: Report | None
    parents: list[Path]
    saved_at: int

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
    parents: list[Path] = []
    saved_at = 0

    def get_contents() -> Contents:
        as_path(path)
        if keep is not None:
            require_positive(keep=keep)
        return describe(state, world.rank, trainable_only=trainable_only)

    def begin() -> str:
        nonlocal saved_at
        folder, identity = as_path(path), secrets.token_hex(8)
        parents.extend(folders.begin(folder, identity))
        # Not at the commit: a background save may be overtaken by a later one.
        saved_at = folders.next_time(folder)
        return identity

    save_plan = SavePlan(get_contents, world, begin)
    keyed = {piece_key(name, region): view for name, region, view in save_plan.pieces}
    job = SaveJob(
        as_path(path),
        save_plan.begun,
        world.rank,
        keyed,
        save_plan.index,
        keep,
        progress,
        parents,
        saved_at,
    )
    with job.guarded(), fail_together(world):
        folders.require_shared(job.folder, job.identity)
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
    job = prepare_save(path, state, world, keep=keep, trainable_only=trainable_only, progress=progress)
    with job.guarded():
        with fail_together(world):
            written = job.write()
        receipts = to_root(json.dumps(written), world)
        with fail_together(world):
            if world.rank == 0:
                job.commit([ShardFile(*json.loads(receipt)) for receipt in receipts])
