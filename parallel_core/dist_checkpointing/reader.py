"""A look into a checkpoint from one process."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from torch import Tensor

from parallel_core._geometry.regions import Region
from parallel_core._storage import as_location, for_user
from parallel_core.dist_checkpointing.contents import rows_of
from parallel_core.dist_checkpointing.document import LoadPlan
from parallel_core.dist_checkpointing.listing import open_checkpoint
from parallel_core.dist_checkpointing.manifest import Piece, TensorInfo
from parallel_core.dist_checkpointing.progress import Progress, Report
from parallel_core.dist_checkpointing.schedulers import stored_value
from parallel_core.dist_checkpointing.shard_reader import read_region
from parallel_core.errors import CheckpointError, InputError


class Checkpoint:
    """Lists, verifies and reads a checkpoint, with no process group and no model.

    Opening one checks its manifest and the sizes of its files.

    Attributes:
        path: Its folder: a `Path`, or a URL as a string.
        tensors: The type and shape under each name, such as `"model/norm.weight"`.
        saved_at: When its save began.
        library: The version of parallel-core that wrote it.
        run: The identity of its run; `None` if it holds no module, or is of format version 1.
        whole: `False` if `trainable_only` left parameters out. `None` in version 1.
        finite: `False` if a parameter is not finite, or a buffer or an optimizer holds a NaN. `None` in version 1.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._shards = open_checkpoint(as_location(path))
        summary = self._shards.manifest.summary
        self.path: Path | str = for_user(self._shards.path)
        self.tensors: Mapping[str, TensorInfo] = self._shards.tensors
        self.saved_at: datetime = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=summary.saved_at)
        self.library: str = summary.library
        self.run: str | None = summary.run if summary.version > 1 else None
        self.whole: bool | None = summary.whole
        self.finite: bool | None = summary.finite

    def read(self, name: str, *index: slice, progress: Report | None = None) -> Tensor:
        """A tensor on the CPU: whole, or what slices of its first dimensions select. Only that is read."""
        if name not in self.tensors:
            raise CheckpointError(f"{self.path} has no tensor {name!r}. Its names are the keys of .tensors.")
        dtype, shape = self.tensors[name]
        if len(index) > len(shape) or not all(isinstance(s, slice) and s.step in (None, 1) for s in index):
            raise InputError(f"{name} takes at most {len(shape)} slices with no step, but got {index}.")
        spans = [
            range(size)[index[dim]] if dim < len(index) else range(size) for dim, size in enumerate(shape)
        ]
        region = Region(tuple(span.start for span in spans), tuple(map(len, spans)))
        advance = Progress(f"Reading {name}", region.numel * dtype.itemsize, progress)
        return read_region(self._shards, name, region, advance)

    def values(self, *, rank: int = 0) -> dict[str, Any]:
        """The plain values, and the `state_dict()` of each object, as the rank that saved them had them."""
        plan = LoadPlan(self._shards, rank, 0)
        plan.ranks = plan.saved_ranks
        found = {key: stored_value(plan, entry) for key, entry in plan.entries.items() if "value" in entry}
        self._shards.read(plan.requests, lambda count: None)
        return found

    def configs(self) -> dict[str, Any]:
        """What each module's `checkpoint_config()` gave, under names such as `"model/"` and `"model/layers.0"`."""
        plan = LoadPlan(self._shards, 0, 0)
        rows = [row for entry in plan.entries.values() for row in rows_of(entry, "configs")]
        found = {name: plan.decode(node) for name, node in rows}
        self._shards.read(plan.requests, lambda count: None)
        return found

    def _table(self, table: str) -> dict[str, Any]:
        """A table of plain JSON, over all the keys."""
        entries = LoadPlan(self._shards, 0, 0).entries
        return dict(row for entry in entries.values() for row in rows_of(entry, table))

    def verify(self, *, progress: Report | None = None) -> None:
        """Read every byte and check it, in a few MiB of memory. Raises `CheckpointError` at the first fault."""
        manifest = self._shards.manifest
        pieces: dict[int, list[tuple[str, Piece]]] = defaultdict(list)
        total = 0
        for name, (dtype, _) in self.tensors.items():
            for piece in manifest.index.pieces(name):
                pieces[piece.file].append((name, piece))
                total += piece.region.numel * dtype.itemsize
        advance = Progress(f"Verifying {self.path}", total, progress)
        for number, file in enumerate(manifest.files):
            self._shards.verify(file, pieces[number], advance)
        LoadPlan(self._shards, 0, 0)
