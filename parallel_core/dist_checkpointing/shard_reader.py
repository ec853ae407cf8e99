"""Reads regions of stored tensors straight into their places, and checks the blocks that they touch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from xxhash import xxh3_64_hexdigest

from parallel_core._geometry.partition import round_up
from parallel_core._geometry.regions import Region, reach, slabs, strides_of
from parallel_core._storage import Location, Reader, Url, reading, storage_of
from parallel_core._weights.ancestry import Ancestry
from parallel_core._weights.ranges import require_range
from parallel_core.dist_checkpointing.manifest import (
    DTYPE_NAMES,
    Piece,
    ShardFile,
    TensorInfo,
    open_file,
    parse_json,
    read_bytes,
    read_manifest,
)
from parallel_core.dist_checkpointing.shard_writer import (
    CHUNK_BYTES,
    MAX_HEADER_BYTES,
    is_plain_memory,
    memory_of,
    piece_key,
)
from parallel_core.errors import CheckpointError

_BLOCK_LIMITS = (1 << 12, 1 << 24)


class Request(NamedTuple):
    """A region of a stored tensor. Its `target` is asked for only once everything has been checked."""

    name: str
    region: Region
    target: Callable[[], Tensor]


class Source(Protocol):
    """Stored tensors. `identity` tells one save from another."""

    path: Location
    identity: str
    ancestry: Ancestry
    tensors: Mapping[str, TensorInfo]

    def check(self, requests: Iterable[tuple[str, Region]]) -> None:
        """Raise on whatever can be found wrong without reading the values."""

    def read(self, requests: Sequence[Request], advance: Callable[[int], None]) -> None:
        """Fill the targets, converting to their types. `advance` is given counts of stored bytes."""


def read_region(
    source: Source, name: str, region: Region, advance: Callable[[int], None] = lambda _: None
) -> Tensor:
    """A new tensor on the host. The region is checked first, so that a false size allocates nothing."""
    source.check([(name, region)])
    values = torch.empty(region.size, dtype=source.tensors[name].dtype, device="cpu")
    if region.numel:
        source.read([Request(name, region, lambda: values)], advance)
    return values


class _Location(NamedTuple):
    name: str
    offset: int
    size: int
    block: int
    checksums: str


@contextmanager
def open_shard(folder: Location, file: ShardFile) -> Iterator[Reader]:
    with open_file(folder / file.name) as opened:
        if opened.size != file.size:
            raise CheckpointError(
                f"{folder / file.name} has {opened.size:,} bytes; the manifest says {file.size:,}."
            )
        yield opened


def check_sizes(folder: Location, files: Sequence[ShardFile]) -> None:
    if isinstance(folder, Url) and len(files) > 1:  # One listing saves a request for each file.
        with reading(folder):
            sizes = {name: entry.size for name, entry in storage_of(folder).list(folder).items()}
        files = [file for file in files if sizes.get(file.name) != file.size]
    for file in files:
        with open_shard(folder, file):
            pass


class Shards:
    """The `Source` for a folder in our format. It has one file open at a time."""

    def __init__(self, path: Location, *, checksums: bool = True) -> None:
        self.path, self.manifest, self._checksums = path, read_manifest(path), checksums
        self.identity, self.ancestry = self.manifest.summary.id, self.manifest.summary.ancestry
        self.tensors: Mapping[str, TensorInfo] = self.manifest.index.tensors
        self._overlaps: dict[tuple[int, Region], list[tuple[Piece, Region]]] = {}
        self._locations: dict[tuple[str, Piece], _Location] = {}

    def check_sizes(self, first: int = 0, step: int = 1) -> None:
        """Check that files are there in full. Ranks can share the work."""
        check_sizes(self.path, self.manifest.files[first::step])

    def _touched(self, name: str, region: Region) -> list[tuple[Piece, Region]]:
        key = (self.manifest.index.tiling_of[name], region)
        if key not in self._overlaps:
            pieces = self.manifest.index.pieces(name)
            self._overlaps[key] = [(p, common) for p in pieces if (common := region.overlap(p.region))]
        return self._overlaps[key]

    def check(self, requests: Iterable[tuple[str, Region]]) -> None:
        wanted: dict[int, list[tuple[str, Piece]]] = defaultdict(list)
        for name, region in requests:
            for piece, _ in self._touched(name, region):
                if (name, piece) not in self._locations:
                    wanted[piece.file].append((name, piece))
        for number, pieces in wanted.items():
            self._locations.update(
                zip(pieces, self._locate(self.manifest.files[number], pieces), strict=True)
            )

    def verify(
        self, file: ShardFile, pieces: list[tuple[str, Piece]], advance: Callable[[int], None]
    ) -> None:
        """Check these pieces of a file in full."""
        locations = sorted(self._locate(file, pieces), key=lambda at: at.offset)
        scratch = torch.empty(CHUNK_BYTES, dtype=torch.uint8, device="cpu")
        with open_shard(self.path, file) as opened:
            reader = _Reader(self.path / file.name, opened, True, scratch, advance)
            opened.prefetch((at.offset, at.offset + at.size) for at in locations)
            for at in locations:
                for first in range(0, at.size, CHUNK_BYTES):
                    reader.read(at, first, memory_of(scratch)[: at.size - first])
                    advance(min(CHUNK_BYTES, at.size - first))

    def _locate(self, file: ShardFile, pieces: list[tuple[str, Piece]]) -> Iterator[_Location]:
        """Check a file's header, and keep only what it says of `pieces`."""
        path = self.path / file.name
        with open_shard(self.path, file) as opened:
            length = 8 + int.from_bytes(read_bytes(opened, 0, 8), "little")
            data = footer = b""
            if max(length - 8, file.footer_bytes) <= MAX_HEADER_BYTES and length <= file.size:
                data = read_bytes(opened, 0, length)
                footer = read_bytes(opened, file.size - file.footer_bytes, file.footer_bytes)
        if not data or xxh3_64_hexdigest(data + footer) != file.header_checksum:
            raise CheckpointError(
                f"{path} is damaged: its header or its footer does not have the manifest's checksum."
            )
        try:
            header = {**parse_json(data[8:])}
            metadata = parse_json(footer) if footer else header["__metadata__"]
            block = int(metadata["block_bytes"])
            if not _BLOCK_LIMITS[0] <= block <= _BLOCK_LIMITS[1]:
                raise ValueError(f"block_bytes is {block}")
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
            raise CheckpointError(f"{path} has a malformed header: {error!r:.200}.") from error
        for name, piece in pieces:
            key, dtype = piece_key(name, piece.region), self.tensors[name].dtype
            size = piece.region.numel * dtype.itemsize
            match header.get(key), metadata.get(key):
                case {"dtype": kind, "shape": shape, "data_offsets": [int(low), int(high)]}, str(
                    checksums
                ) if (
                    (kind, shape) == (DTYPE_NAMES[dtype], list(piece.region.size))
                    and 0 <= low == high - size <= file.size - length - size
                    and len(checksums) == 16 * -(-size // block)
                ):
                    yield _Location(name, length + low, size, block, checksums)
                case _:
                    raise CheckpointError(
                        f"{path} lacks the piece of {name} that the manifest puts there: {DTYPE_NAMES[dtype]} of "
                        f"size {list(piece.region.size)} at {list(piece.region.start)}."
                    )

    def read(self, requests: Sequence[Request], advance: Callable[[int], None]) -> None:
        self.check([(name, region) for name, region, _ in requests])
        work = defaultdict(list)
        for name, region, target in requests:
            for piece, common in self._touched(name, region):
                work[piece.file].append((self._locations[name, piece], piece.region, common, region, target))
        scratch = torch.empty(CHUNK_BYTES, dtype=torch.uint8, device="cpu")
        for number, parts in work.items():
            file = self.manifest.files[number]
            with open_shard(self.path, file) as opened:
                reader = _Reader(self.path / file.name, opened, self._checksums, scratch, advance)
                opened.prefetch(
                    span
                    for at, stored, common, *_ in parts
                    for span in reader.spans(at, self.tensors[at.name].dtype, stored, common)
                )
                for location, stored, common, region, target in sorted(
                    parts, key=lambda part: part[0].offset
                ):
                    dtype = self.tensors[location.name].dtype
                    reader.fill(target()[common.within(region)], location, dtype, stored, common)


def _first_element(region: Region, stored: Region, strides: Sequence[int]) -> int:
    return sum((a - b) * s for a, b, s in zip(region.start, stored.start, strides, strict=True))


class _Reader(NamedTuple):
    path: Location
    file: Reader
    verify: bool
    scratch: Tensor
    advance: Callable[[int], None]

    def spans(
        self, at: _Location, dtype: torch.dtype, stored: Region, wanted: Region
    ) -> Iterator[tuple[int, int]]:
        """The bytes of the file that `fill` reads."""
        strides, block = strides_of(stored.size), at.block if self.verify else 1
        for slab in slabs(wanted, strides, CHUNK_BYTES // dtype.itemsize):
            start = _first_element(slab, stored, strides) * dtype.itemsize
            stop = start + reach(slab.size, strides) * dtype.itemsize
            yield at.offset + start - start % block, at.offset + min(round_up(stop, block), at.size)

    def fill(self, target: Tensor, at: _Location, dtype: torch.dtype, stored: Region, wanted: Region) -> None:
        strides, itemsize = strides_of(stored.size), dtype.itemsize

        def offset(region: Region) -> int:
            return itemsize * _first_element(region, stored, strides)

        if target.dtype == dtype and is_plain_memory(target) and reach(wanted.size, strides) == wanted.numel:
            memory, first, done = memory_of(target), offset(wanted), 0
            while done < len(memory):
                # Chunks end on block boundaries, so that no block is read twice.
                count = min(len(memory) - done, CHUNK_BYTES - (first + done) % CHUNK_BYTES)
                self.read(at, first + done, memory[done : done + count])
                self.advance(count)
                done += count
            torch.autograd.graph.increment_version(target)
            return
        memory = memory_of(self.scratch)
        for slab in slabs(wanted, strides, CHUNK_BYTES // itemsize):
            self.read(at, offset(slab), memory[: reach(slab.size, strides) * itemsize])
            values = self.scratch.view(dtype).as_strided(slab.size, strides)
            require_range(at.name, values, target.dtype, CheckpointError)
            target[slab.within(wanted)].copy_(values)
            self.advance(slab.numel * itemsize)

    def read(self, at: _Location, first: int, out: memoryview) -> None:
        """Read from byte `first` of a piece. Blocks that stick out at either end are read whole, to be checked."""
        if not self.verify:
            self._exactly(out, at.offset + first)
            return
        stop = first + len(out)
        low = min(round_up(first, at.block), stop)
        high = stop if stop == at.size else max(stop - stop % at.block, low)
        self._blocks(at, low, out[low - first : high - first])
        for begin, end in ((first, low), (high, stop)):
            if begin < end:
                base = begin - begin % at.block
                block = memoryview(bytearray(min(at.block, at.size - base)))
                self._blocks(at, base, block)
                out[begin - first : end - first] = block[begin - base : end - base]

    def _blocks(self, at: _Location, first: int, out: memoryview) -> None:
        self._exactly(out, at.offset + first)
        for done in range(0, len(out), at.block):
            mark = (first + done) // at.block * 16
            if xxh3_64_hexdigest(out[done : done + at.block]) != at.checksums[mark : mark + 16]:
                raise CheckpointError(
                    f"{self.path} is damaged: {at.name} fails its checksum in the block at byte "
                    f"{at.offset + first + done:,}."
                )

    def _exactly(self, out: memoryview, position: int) -> None:
        while out:
            count = self.file.read_range(position, out)
            if not count:
                raise CheckpointError(f"{self.path} was cut short, at byte {position:,}, while it was read.")
            out, position = out[count:], position + count
