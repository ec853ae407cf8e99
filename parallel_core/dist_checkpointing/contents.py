"""What one rank has to save, as tensors and notes, and the merge of all ranks' notes into one document."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from parallel_core._geometry.regions import Region, Shape
from parallel_core._weights.ancestry import Ancestry
from parallel_core.dist_checkpointing.frozen import Fingerprints
from parallel_core.dist_checkpointing.manifest import DTYPE_NAMES, MAX_DIMENSIONS, TensorInfo, size_fault
from parallel_core.dist_checkpointing.planning import Claim, Holding
from parallel_core.errors import CheckpointError

DOCUMENT = "/state"  # No key of a state is empty or has a slash, so no other tensor can have this name.
MAX_DOCUMENT_BYTES = 128 << 20
TABLES = (
    *("aliases", "frozen", "masters", "streams", "extras", "magnitudes", "configs", "forwards"),
    *("groups", "fields"),
)
_DIGESTS = "digests"  # A table that is compared between ranks, and not stored.


@dataclass
class _Local:
    info: TensorInfo
    may_overlap: bool
    views: dict[Region, Tensor] = field(default_factory=dict)


class Contents:
    """Views of this rank's state under their stored names, and a JSON entry for each key of the state.

    An entry's tables map names to values, and ranks may each know a part of them. The rest must be equal.

    Attributes:
        parameters: The stored names of the modules' parameters.
        buffers: Those of their buffers.
        frozen: The fingerprints of the parameters that are left out. Rank 0 ends up with the whole job's.
        owners: The submodules that hold tensors.
        ancestry: On rank 0, once the work is divided: what all ranks' `owners` descend from, if there are any.
        copies_differ: Ranks train different models on purpose, and the first one's is stored.
    """

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.entries: dict[str, dict[str, Any]] = {}
        self.own_digests: dict[str, str] = {}
        self.parameters: set[str] = set()
        self.buffers: set[str] = set()
        self.frozen: Fingerprints = {}
        self.owners: list[nn.Module] = []
        self.ancestry: Ancestry | None = None
        self.copies_differ = False
        self._tensors: dict[str, _Local] = {}
        self._tables: dict[tuple[str, str], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def add(
        self, name: str, shape: Shape, start: Shape, values: Tensor, *, may_overlap: bool = False
    ) -> None:
        """Hold `values` as the box at `start` of a tensor."""
        if values.is_meta:
            raise CheckpointError(
                f"{name} is on the meta device, and has no values to save. Initialise it first."
            )
        if values.dtype not in DTYPE_NAMES or values.layout != torch.strided or len(shape) > MAX_DIMENSIONS:
            raise CheckpointError(
                f"{name} is a {values.layout} tensor of {values.dtype} with {len(shape)} dimensions. Checkpoints "
                f"hold dense tensors of up to {MAX_DIMENSIONS} dimensions, of {', '.join(DTYPE_NAMES.values())}."
            )
        if type(values) is not Tensor:
            raise CheckpointError(
                f"{name} is a {type(values).__name__}. Convert it to a plain tensor or a DTensor."
            )
        local = self._tensors.setdefault(name, _Local(TensorInfo(values.dtype, tuple(shape)), may_overlap))
        if values.numel():
            local.views[Region(tuple(start), tuple(values.shape))] = values

    def add_whole(self, name: str, values: Tensor) -> None:
        self.add(name, values.shape, (0,) * values.ndim, values)

    def add_text(self, name: str, text: str) -> None:
        data = text.encode()
        if fault := size_fault(data):
            raise CheckpointError(
                f"The JSON of the plain values of {name} {fault}. Keep long lists of numbers in tensors."
            )
        self.add_whole(name, torch.frombuffer(bytearray(data), dtype=torch.uint8))

    def note(self, key: str, table: str, names: Iterable[str], value: Any) -> None:
        assert table in TABLES or table == _DIGESTS  # Any other would have to be equal on all ranks.
        self._tables[key, table][json.dumps(value)] += names

    def note_digest(self, key: str, name: str, digest: str) -> None:
        self.note(key, _DIGESTS, [name], digest)

    def notes(self) -> str:
        entries = {key: dict(entry) for key, entry in self.entries.items()}
        for (key, table), rows in self._tables.items():
            entries[key][table] = [[json.loads(value), names] for value, names in rows.items()]
        return json.dumps(entries)

    def claim(self) -> Claim:
        # Buffers such as a BatchNorm's statistics follow each rank's own data.
        return Claim(
            {
                name: Holding(
                    t.info, tuple(t.views), t.may_overlap, self.copies_differ or name in self.buffers
                )
                for name, t in self._tensors.items()
            }
        )

    def allows_infinity(self) -> dict[str, bool]:
        """The tensors that a NaN spoils. Infinity spoils only a parameter: masks and running minima hold it.

        Metrics may well hold a NaN, so other entries count only in a state that has no module to judge by.
        """
        judged = {key for key, entry in self.entries.items() if entry["kind"] in ("module", "optimizer")}
        return {
            name: name not in self.parameters
            for name in self._tensors
            if not judged or name.partition("/")[0] in judged
        }

    def info(self, name: str) -> TensorInfo:
        return self._tensors[name].info

    def view(self, name: str, region: Region) -> Tensor:
        """A region that lies within one of this rank's boxes."""
        views = self._tensors[name].views
        if region in views:
            return views[region]
        box = next(box for box in views if box.overlap(region) == region)
        return views[box][region.within(box)]


def rows_of(entry: Mapping[str, Any], table: str) -> Iterator[tuple[str, Any]]:
    """Each name of a stored table, with its value."""
    return ((name, value) for value, names in entry.get(table, ()) for name in names)


def canonical(node: Any) -> str:
    """Text that is the same for equal values, whatever the order of their dicts."""

    def ordered(part: dict[str, Any]) -> dict[str, Any]:
        return {
            tag: sorted(inner, key=json.dumps)
            if tag in ("dict", "counter") and isinstance(inner, list)
            else inner
            for tag, inner in sorted(part.items())
        }

    return json.dumps(json.loads(json.dumps(node), object_hook=ordered))


def merge_notes(notes: Mapping[str, int]) -> dict[str, dict[str, Any]]:
    """The entries of the whole job, from each distinct `Contents.notes()` and the first rank that gave it."""
    entries: dict[str, dict[str, Any]] = {}
    tables: dict[tuple[str, str], dict[str, tuple[str, int, Any]]] = defaultdict(dict)
    for text, rank in notes.items():
        theirs = json.loads(text)
        if rank and (odd := sorted(theirs.keys() ^ entries.keys())):
            raise CheckpointError(
                f"Only one of ranks 0 and {rank} saves {odd}. Give every rank the same keys."
            )
        for key, entry in theirs.items():
            for table in (*TABLES, _DIGESTS):
                for value, names in entry.pop(table, ()):
                    _merge_row(key, table, tables[key, table], names, (canonical(value), rank, value))
            if rank and canonical(entry) != canonical(entries[key]):
                raise _unequal(
                    key, (0, entries[key].get("value", entries[key])), (rank, entry.get("value", entry))
                )
            entries.setdefault(key, entry)
    for (key, table), rows in tables.items():
        packed: dict[str, list[Any]] = {}
        for name, (text, _, value) in rows.items():
            packed.setdefault(text, [value, []])[1].append(name)
        if table != _DIGESTS:
            entries[key][table] = list(packed.values())
    return entries


def _merge_row(
    key: str, table: str, rows: dict[str, tuple[str, int, Any]], names: list[str], row: tuple[str, int, Any]
) -> None:
    for name in names:
        known = rows.setdefault(name, row)
        if known[0] == row[0]:
            continue
        if table == "streams":
            # A stage may hold a dropout site that only another stage runs.
            rows[name] = max(known, row, key=lambda candidate: candidate[2]["calls"])
        elif table == "magnitudes":
            # Each rank has seen its own shards and tokens. The largest is safe at every layout.
            largest = list(map(max, known[2], row[2]))
            rows[name] = canonical(largest), known[1], largest
        elif table in ("configs", "forwards"):
            continue  # The first rank's is kept. A config may name a path, which can differ between machines.
        elif table == _DIGESTS:
            raise _unequal(name, (known[1], "one tensor"), (row[1], "another"))
        else:
            raise _unequal(f"{key} (the {table} of {name})", known[1:], row[1:])


def _unequal(what: str, one: tuple[int, Any], other: tuple[int, Any]) -> CheckpointError:
    shown = [value if isinstance(value, str) else json.dumps(value) for _, value in (one, other)]
    same = next((at for at, (a, b) in enumerate(zip(*shown, strict=False)) if a != b), 0)
    first, second = (("…" if same > 60 else "") + text[max(0, same - 60) : same + 60] for text in shown)
    return CheckpointError(
        f"{what} differs between ranks: rank {one[0]} has {first} and rank {other[0]} has {second}. Make them "
        "equal, or wrap a plain value that each rank has for itself in PerRank."
    )
