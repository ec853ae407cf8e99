"""Saving, in three steps: agree on who writes what, write, and commit."""

from __future__ import annotations

import json
import logging
import os
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from parallel_core._geometry.regions import Region
from parallel_core._storage import Location, as_location
from parallel_core._weights import ancestry
from parallel_core.comm.coordinator import from_root, to_root
from parallel_core.comm.group import Group
from parallel_core.comm.mesh import Mesh, check_mesh
from parallel_core.comm.values import fail_together
from parallel_core.dist_checkpointing import folders, frozen
from parallel_core.dist_checkpointing.contents import DOCUMENT, Contents, merge_notes, rows_of
from parallel_core.dist_checkpointing.entries import describe, require_one_model
from parallel_core.dist_checkpointing.listing import next_time
from parallel_core.dist_checkpointing.manifest import Index, Manifest, Piece, Summary
from parallel_core.dist_checkpointing.planning import plan
from parallel_core.dist_checkpointing.progress import Progress, Report
from parallel_core.dist_checkpointing.retention import prune
from parallel_core.dist_checkpointing.shard_writer import Receipt, piece_key, write_shard
from parallel_core.errors import CheckpointError, require_positive


def divide_work(
    contents: Contents, world: Group, begin: Callable[[], str] = str
) -> tuple[list[tuple[str, Region]], Index, str]:
    """Collective. Agree on who stores what. Once the state is known to be sound, rank 0 calls `begin`.

    Returns:
        The pieces that this rank is to store; on rank 0, where those of all ranks go; and what `begin` gave.
    """
    claim = contents.claim()
    own = [
        contents.own_digests,
        ancestry.ancestry_of(contents.owners),
        contents.frozen,
        bool(contents.parameters),
    ]
    reports = to_root(f"{contents.notes()}\n{json.dumps(own)}\n{claim.text}", world)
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
    alike, any_parameters = set[tuple[str, str]](), False
    for rank, report in enumerate(reports):
        shared, own, claim = report.split("\n", 2)
        notes.setdefault(shared, rank)
        digests, past, fingerprints, has_parameters = json.loads(own)
        any_parameters |= has_parameters
        alike = alike & set(digests.items()) if rank else set(digests.items())
        contents.ancestry = ancestry.common([contents.ancestry, past])
        frozen.merge_into(contents.frozen, fingerprints)
        yield claim
    if contents.frozen and not any_parameters:
        raise CheckpointError(
            "Every parameter is frozen, as after lora.merge, so a checkpoint with trainable_only=True would hold no "
            "weight. Leave that option out."
        )
    contents.add_text(DOCUMENT, _document(notes, alike, ranks, contents.frozen))


def _document(
    notes: dict[str, int], alike: set[tuple[str, str]], ranks: int, parts: frozen.Fingerprints
) -> str:
    entries = merge_notes(notes)
    for entry in entries.values():
        if names := [name for name, _ in rows_of(entry, "frozen")]:
            entry["frozen"] = [
                [frozen.finished(parts[name]) if name in parts else None, [name]] for name in names
            ]
    return json.dumps({"ranks": ranks, "alike": sorted(path for path, _ in alike), "entries": entries})


class SaveJob:
    """One rank's part of a save. `prepare_save` makes it, and its methods do not communicate."""

    identity: str
    pieces: dict[str, Tensor]
    allows_infinity: dict[str, bool]
    index: Index

    def __init__(self, folder: Location, rank: int, keep: int | None, report: Report | None) -> None:
        if keep is not None:
            require_positive(keep=keep)
        self.folder, self.rank, self.keep, self.report = folder, rank, keep, report
        self._writer: folders.FolderWriter | None = None

    def begin(self, contents: Contents) -> str:
        """On rank 0: take the folder. Returns the identity of this save and its place in the run, as JSON."""
        identity, past = secrets.token_hex(8), contents.ancestry
        self._writer = folders.FolderWriter(self.folder, identity)
        # Both are fixed now and not at the commit: a background save may be overtaken by a later one.
        place, saved_at = ancestry.next_save(past or {}), next_time(self.folder)
        kinds = {key: entry["kind"] for key, entry in contents.entries.items()}
        lineage = {} if past is None else ancestry.extended(past, *place)
        self._summary = Summary(identity, saved_at, lineage, kinds, whole=not contents.frozen, finite=None)
        return json.dumps([identity, place])

    def write(self) -> Receipt:
        total = sum(piece.nbytes for piece in self.pieces.values())
        progress = Progress(f"Saving {self.folder}", total, self.report, self.rank)
        path = self.folder / folders.shard_name(self.rank, self.identity)
        receipt = write_shard(path, self.pieces, self.allows_infinity, progress)
        folders.discard_if_abandoned(self.folder, self.rank, self.identity)
        return receipt

    def commit(self, receipts: Sequence[Receipt]) -> None:
        """On rank 0, given what `write` returned on each rank."""
        assert self._writer is not None
        non_finite = next((name for _, name in receipts if name), None)
        summary = self._summary._replace(finite=non_finite is None)
        manifest = Manifest(summary, [file for file, _ in receipts], self.index)
        with closing(self._writer):
            self._writer.commit(manifest, non_finite)
            if self.keep is not None:
                prune(self.folder, manifest, self.keep)
        if non_finite:
            logging.getLogger("parallel_core.dist_checkpointing").warning(
                "%s is not finite in %s, so that checkpoint takes the place of no other.",
                non_finite,
                self.folder,
            )

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Only rank 0 clears up after a failure: no other can know that the commit has not happened."""
        try:
            yield
        except BaseException:
            if self._writer is not None:
                self._writer.close()
            raise


def prepare_save(
    path: str | os.PathLike[str],
    state: Mapping[str, Any],
    mesh: Mesh,
    *,
    keep: int | None,
    trainable_only: bool,
    progress: Report | None,
    stage: Callable[[dict[str, Tensor]], dict[str, Tensor]] = dict,
) -> SaveJob:
    """Collective. Check the state, divide the work, check that all the ranks see the folder, and `stage` the pieces."""
    world = mesh.world
    with fail_together(world):
        job = SaveJob(as_location(path), world.rank, keep, progress)
        contents = describe(state, world, trainable_only=trainable_only)
    with job.guarded():
        share, job.index, begun = divide_work(contents, world, partial(job.begin, contents))
        job.identity, place = json.loads(begun)
        ancestry.record_save(contents.owners, *place)
        with fail_together(world):
            require_one_model(state, mesh, trainable_only=trainable_only)
            folders.require_shared(job.folder, job.identity)
            job.allows_infinity = contents.allows_infinity()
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

    When it returns, the checkpoint is durable. If it raises or is killed, `path` holds either all of the
    new checkpoint or what it held before. If one rank fails, all raise.

    Args:
        path: A folder that every rank sees, or a URL such as `"s3://bucket/run/step-12"`. It is made if need be,
            and a checkpoint in it is replaced.
        state: Modules, their optimizers, objects with `state_dict()`, `torch.Generator`s and plain values, as in
            `{"model": model, "optimizer": optimizer, "step": 12}`. Objects and plain values must be equal on
            all ranks, or be wrapped in `PerRank`.
        mesh: The layout, or `None` for this process alone.
        keep: Afterwards, remove each checkpoint that has `keep` successors: later ones of its run that descend
            from it, hold all that it holds, and are complete and finite. Only folders beside `path` whose names
            differ from its name just in their numbers are counted or removed.
        trainable_only: Leave out frozen parameters. A load then checks that the model has the same ones.
        progress: Called with this rank's bytes done and bytes in all. By default rank 0 writes a line to
            stderr every 10 seconds.
    """
    mesh = check_mesh(mesh)
    world = mesh.world
    job = prepare_save(path, state, mesh, keep=keep, trainable_only=trainable_only, progress=progress)
    with job.guarded():
        with fail_together(world):
            written = job.write()
        receipts = to_root(json.dumps(written), world)
        with fail_together(world):
            if world.rank == 0:
                job.commit([receipt for receipt in map(Receipt.parse, receipts) if receipt])
