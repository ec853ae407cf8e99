"""The stored description of a state, and the plan of one rank's load from it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from parallel_core._geometry.regions import Region, Shape
from parallel_core._weights.dtensors import is_dtensor, local_part, shard_of
from parallel_core.dist_checkpointing.contents import DOCUMENT, MAX_DOCUMENT_BYTES, TABLES
from parallel_core.dist_checkpointing.frozen import Fingerprints
from parallel_core.dist_checkpointing.manifest import parse_json
from parallel_core.dist_checkpointing.shard_reader import Request, Source, read_region
from parallel_core.dist_checkpointing.shard_writer import memory_of
from parallel_core.dist_checkpointing.values import decode, own_name
from parallel_core.errors import CheckpointError, ParallelCoreError


class WorldSizeError(CheckpointError):
    """Values that differed between ranks are asked for on another number of ranks."""


@contextmanager
def well_formed(source: Source) -> Iterator[None]:
    """Checksums catch accidents, but anyone can compute one. So a description may still be nonsense."""
    try:
        yield
    except ParallelCoreError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise CheckpointError(
            f"The description of the state in {source.path} is malformed: {error!r:.200}."
        ) from error


def read_json(source: Source, name: str) -> Any:
    dtype, shape = source.tensors.get(name, (None, ()))
    if dtype != torch.uint8 or len(shape) != 1 or not 0 < shape[0] <= MAX_DOCUMENT_BYTES:
        raise CheckpointError(
            f"{source.path} has no text named {name}, of at most {MAX_DOCUMENT_BYTES:,} bytes."
        )
    data = read_region(source, name, Region.whole(shape))
    with well_formed(source):
        return parse_json(bytes(memory_of(data)))


class LoadPlan:
    """What one rank will do to load. Making it changes nothing, so faults are found while the state is intact.

    Attributes:
        entries: The stored entry of each key.
        prepare: Allocations, which come before the reads.
        requests: The reads.
        finish: What comes after them.
        problems: Why the load can't go ahead.
        missing: What the state has and the checkpoint lacks.
        offered: What the checkpoint has for the keys that are loaded. It is the same on all ranks.
        used: The part of that which this rank has a place for.
        frozen: This rank's parts of the fingerprints of the parameters that the checkpoint left out.
    """

    def __init__(self, source: Source, rank: int, ranks: int) -> None:
        self.source, self.rank, self.ranks = source, rank, ranks
        self.prepare: list[Callable[[], object]] = []
        self.requests: list[Request] = []
        self.finish: list[Callable[[], object]] = []
        self.problems: list[str] = []
        self.missing: list[str] = []
        self.offered: list[str] = []
        self.used: set[str] = set()
        self.frozen: Fingerprints = {}
        self._whole: dict[str, Tensor] = {}
        document = read_json(source, DOCUMENT)
        with well_formed(source):
            self.entries: dict[str, dict[str, Any]] = document["entries"]
            self.saved_ranks, self._alike = document["ranks"], set(document["alike"])
            for entry in self.entries.values():
                _check_entry(entry)

    def fits(self, name: str, shape: Shape, dtype: torch.dtype | None = None) -> bool:
        """Whether a stored tensor has this shape. If not, or if it has another type than `dtype`, that is a problem."""
        stored = self.source.tensors.get(name)
        if stored is None:
            self.problems.append(f"{name} is described, but not stored")
        elif stored.shape != tuple(shape):
            self.problems.append(f"{name} has shape {list(stored.shape)}, not {list(shape)}")
        elif dtype not in (None, stored.dtype):
            self.problems.append(f"{name} is {stored.dtype}, not {dtype} (pass convert_dtype=True)")
        return stored is not None and stored.shape == tuple(shape)

    def request(self, name: str, region: Region, target: Callable[[], Tensor]) -> None:
        if region.numel:
            self.requests.append(Request(name, region, target))

    def into(self, name: str, tensor: Tensor, *, convert_dtype: bool = True) -> Tensor:
        """Fill a plain tensor or a `DTensor` in place."""
        if self.fits(name, tensor.shape, None if convert_dtype else tensor.dtype):
            held = shard_of(name, tensor)[0] if is_dtensor(tensor) else list(map(range, tensor.shape))
            region = Region(tuple(part.start for part in held), tuple(map(len, held)))
            self.request(name, region, lambda: local_part(tensor))
        return tensor

    def whole(self, name: str, device: torch.device | str = "cpu") -> Tensor:
        """A new tensor, which the reads will fill. However often it is named, it is made once."""
        if name not in self._whole:
            dtype, shape = self.source.tensors[name]
            self._whole[name] = self.into(name, torch.empty(shape, dtype=dtype, device=device))
        return self._whole[name]

    def decode(self, node: Any, like: Any = None, fill: Callable[[str, Tensor], Tensor] | None = None) -> Any:
        """A stored value. Its tensors come whole, on the CPU or on the device of their counterparts in `like`.

        A counterpart that is a `DTensor` is filled instead. Given `fill`, all counterparts are left to that.
        """
        seen = set()

        def fetch(name: str, counterpart: Any) -> Tensor:
            if not isinstance(counterpart, Tensor) or counterpart.is_meta:
                return self.whole(name)
            if fill is not None:
                return fill(name, counterpart)
            return (
                self.into(name, counterpart)
                if is_dtensor(counterpart)
                else self.whole(name, counterpart.device)
            )

        def own(path: str) -> Any:
            if path in seen:
                raise ValueError(f"{path} is named twice")
            seen.add(path)
            if self.saved_ranks != self.ranks and path not in self._alike:
                raise WorldSizeError(
                    f"{path} differs between the {self.saved_ranks} ranks that saved it, and there are {self.ranks}"
                )
            return read_json(self.source, own_name(path, self.rank if self.saved_ranks == self.ranks else 0))

        with well_formed(self.source):
            return decode(node, fetch, own, like)


def _check_entry(entry: Mapping[str, Any]) -> None:
    if entry["kind"] not in ("module", "optimizer", "object", "value"):
        raise ValueError(f"{entry['kind']!r} is no known kind of entry")
    if entry["kind"] in ("object", "value") and "value" not in entry:
        raise ValueError("an entry has no value")
    for table in TABLES:
        for _, names in entry.get(table, ()):
            if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
                raise ValueError(f"the table {table} has something other than names")
