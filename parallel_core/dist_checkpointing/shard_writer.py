"""Streams tensors into a safetensors file. The safetensors package needs all of them in host memory at once."""

from __future__ import annotations

import ctypes
import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64, xxh3_64_hexdigest

from parallel_core import _storage as storage
from parallel_core._geometry.regions import Region, slabs, strides_of
from parallel_core._storage import Location
from parallel_core.dist_checkpointing.manifest import DTYPE_NAMES, ShardFile, TensorInfo, size_fault
from parallel_core.errors import CheckpointError

BLOCK_BYTES = 128 << 10  # What one checksum covers.
CHUNK_BYTES = 2 << 20  # What moves at a time: it is still in the cache when it is checksummed.
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit.
FOOTER = "/checksums"  # The keys of pieces all have an @.
# For each type: the bytes of one real number, and the least bit patterns that mean infinity and NaN.
_NON_FINITE = {
    torch.float64: (8, 0x7FF << 52, (0x7FF << 52) + 1),
    torch.float32: (4, 0x7F800000, 0x7F800001),
    torch.complex64: (4, 0x7F800000, 0x7F800001),
    torch.float16: (2, 0x7C00, 0x7C01),
    torch.bfloat16: (2, 0x7F80, 0x7F81),
    torch.float8_e4m3fn: (1, 0x7F, 0x7F),
    torch.float8_e5m2: (1, 0x7C, 0x7D),
}


def memory_of(tensor: Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, which the caller keeps alive. `numpy()` would freeze its storage."""
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def is_plain_memory(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def byte_chunks(tensor: Tensor) -> Iterator[memoryview]:
    """The row-major bytes of any tensor, a little at a time. Each chunk is valid until the next."""
    if not tensor.numel():
        return
    if is_plain_memory(tensor):
        memory = memory_of(tensor)
        yield from (memory[at : at + CHUNK_BYTES] for at in range(0, len(memory), CHUNK_BYTES))
        return
    whole, limit = Region.whole(tensor.shape), CHUNK_BYTES // tensor.itemsize
    scratch = torch.empty(min(limit, whole.numel), dtype=tensor.dtype, device="cpu")
    for slab in slabs(whole, strides_of(whole.size), limit):
        yield memory_of(scratch[: slab.numel].view(slab.size).copy_(tensor[slab.within(whole)]))


def piece_key(name: str, region: Region) -> str:
    return f"{name}@{','.join(map(str, region.start))}"


class TensorFile:
    """A new safetensors file. Append the tensors in their `order`, then call `finish`. `close` alone discards it."""

    def __init__(self, path: Location, tensors: Mapping[str, TensorInfo], metadata: dict[str, str]) -> None:
        entries, offset = {}, 0
        for key in self.order(tensors):
            dtype, shape = tensors[key]
            end = offset + math.prod(shape) * dtype.itemsize
            entries[key] = {"dtype": DTYPE_NAMES[dtype], "shape": shape, "data_offsets": [offset, end]}
            offset = end
        text = json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % 64)
        if len(text) > MAX_HEADER_BYTES or size_fault(text):
            raise CheckpointError(
                f"The header of {path}, with {len(tensors):,} tensors in {len(text):,} bytes, would be too large "
                "to read back. Save fewer tensors, or save from more ranks."
            )
        self.path, self.header = path, len(text).to_bytes(8, "little") + text
        self.size = len(self.header) + offset
        with storage.writing(path):
            self._writer = storage.storage_of(path).write(path, self.size)
            try:
                self._writer.append(memoryview(self.header))
            except BaseException:
                self.close()
                raise

    @staticmethod
    def order(tensors: Mapping[str, TensorInfo]) -> list[str]:
        """Wide types come first, which leaves every tensor aligned with no padding between them."""
        return sorted(tensors, key=lambda key: -tensors[key].dtype.itemsize)

    def append(self, data: memoryview) -> None:
        with storage.writing(self.path):
            self._writer.append(data)

    def finish(self) -> None:
        """Make the file complete and durable."""
        with storage.writing(self.path):
            self._writer.finish()

    def close(self) -> None:
        self._writer.close()


class Receipt(NamedTuple):
    """A rank's file, and the name of the first tensor in it that is not finite, if there is one."""

    file: ShardFile
    non_finite: str | None

    @staticmethod
    def parse(text: str | bytes) -> Receipt | None:
        values = json.loads(text)
        return values and Receipt(ShardFile(*values[0]), values[1])


def write_shard(
    path: Location,
    pieces: Mapping[str, Tensor],
    allows_infinity: Mapping[str, bool],
    advance: Callable[[int], None],
) -> Receipt:
    """Write pieces under their keys, and then a checksum for each block. A failure leaves no file.

    The tensors that `allows_infinity` names are searched for NaN, and for infinity if it says no.
    """
    marks = {"block_bytes": str(BLOCK_BYTES)}
    marks |= {key: "0" * 16 * -(-tensor.nbytes // BLOCK_BYTES) for key, tensor in pieces.items()}
    infos = {key: TensorInfo(tensor.dtype, tuple(tensor.shape)) for key, tensor in pieces.items()}
    file = TensorFile(path, {**infos, FOOTER: TensorInfo(torch.uint8, (len(json.dumps(marks)),))}, {})
    non_finite = None
    try:
        for key in file.order(infos):
            checksums, name = _BlockChecksums(), key.rpartition("@")[0]
            searched = name in allows_infinity and pieces[key].dtype in _NON_FINITE
            for chunk in byte_chunks(pieces[key]):
                checksums.update(chunk)
                if searched and not non_finite and _has_non_finite(chunk, infos[key], allows_infinity[name]):
                    non_finite = name
                file.append(chunk)
                advance(len(chunk))
            marks[key] = checksums.text()
        footer = json.dumps(marks).encode()
        file.append(memoryview(footer))
        file.finish()
    finally:
        file.close()
    checksum = xxh3_64_hexdigest(file.header + footer)
    return Receipt(ShardFile(path.name, file.size, checksum, len(footer)), non_finite)


def _has_non_finite(chunk: memoryview, info: TensorInfo, allows_infinity: bool) -> bool:
    """As signed integers the positive numbers are the largest, and as unsigned ones the negative.

    That serves every type, allocates nothing, and starts none of torch's threads beside the training.
    """
    width, infinity, nan = _NON_FINITE[info.dtype]
    least, sign = nan if allows_infinity else infinity, 1 << (8 * width - 1)
    if int(np.frombuffer(chunk, f"i{width}").max()) >= least:
        return True
    return int(np.frombuffer(chunk, f"u{width}").max()) >= sign + least


class _BlockChecksums:
    def __init__(self) -> None:
        self._done: list[str] = []
        self._open, self._filled = xxh3_64(), 0

    def update(self, data: memoryview) -> None:
        while data:
            part, data = data[: BLOCK_BYTES - self._filled], data[BLOCK_BYTES - self._filled :]
            self._open.update(part)
            self._filled = (self._filled + len(part)) % BLOCK_BYTES
            if not self._filled:
                self._done.append(self._open.hexdigest())
                self._open.reset()

    def text(self) -> str:
        return "".join(self._done) + (self._open.hexdigest() if self._filled else "")
