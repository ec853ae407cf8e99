"""Streams tensors into a safetensors file. The safetensors package needs all of them in host memory at once."""

from __future__ import annotations

import ctypes
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor
from xxhash import xxh3_64, xxh3_64_hexdigest

from parallel_core._geometry.regions import Region, slabs, strides_of
from parallel_core._storage import writing
from parallel_core.dist_checkpointing.manifest import DTYPE_NAMES, ShardFile, TensorInfo
from parallel_core.errors import CheckpointError

BLOCK_BYTES = 128 << 10  # What one checksum covers.
CHUNK_BYTES = 2 << 20  # What moves at a time: it is still in the cache when it is checksummed.
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit.
_FLUSH_BYTES = 8 << 20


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
    """A new safetensors file. Append the tensors in their `order`, then call `finish`.

    The header is written last, so its metadata may change as long as its length does not.
    """

    def __init__(self, path: Path, tensors: Mapping[str, TensorInfo], metadata: dict[str, str]) -> None:
        self.path, self.metadata = path, metadata
        self._entries, offset = {}, 0
        for key in self.order(tensors):
            dtype, shape = tensors[key]
            end = offset + math.prod(shape) * dtype.itemsize
            self._entries[key] = {"dtype": DTYPE_NAMES[dtype], "shape": shape, "data_offsets": [offset, end]}
            offset = end
        self._position = self._flushed = len(self._header())
        if self._position > MAX_HEADER_BYTES:
            raise CheckpointError(
                f"The header of {path} would take {self._position:,} bytes, and the limit is "
                f"{MAX_HEADER_BYTES:,}. Save fewer tensors, or save from more ranks."
            )
        with writing(path):
            self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)

    @staticmethod
    def order(tensors: Mapping[str, TensorInfo]) -> list[str]:
        """Wide types come first, which leaves every tensor aligned with no padding between them."""
        return sorted(tensors, key=lambda key: -tensors[key].dtype.itemsize)

    def _header(self) -> bytes:
        text = json.dumps({"__metadata__": self.metadata, **self._entries}, separators=(",", ":")).encode()
        text += b" " * (-(8 + len(text)) % 64)
        return len(text).to_bytes(8, "little") + text

    def _write(self, data: memoryview, position: int) -> None:
        with writing(self.path):
            while data:
                count = os.pwrite(self._descriptor, data, position)
                data, position = data[count:], position + count

    def append(self, data: memoryview) -> None:
        self._write(data, self._position)
        self._position += len(data)
        if self._position - self._flushed >= _FLUSH_BYTES and hasattr(os, "posix_fadvise"):
            # This starts the disk on the new pages, which otherwise wait for the final fsync. It also frees those
            # that have reached the disk, so a large save reuses a few pages and does not fill the system's cache.
            with suppress(OSError):
                os.posix_fadvise(self._descriptor, 0, self._position, os.POSIX_FADV_DONTNEED)
            self._flushed = self._position

    def finish(self) -> ShardFile:
        """Make the file complete and durable."""
        header = self._header()
        self._write(memoryview(header), 0)
        with writing(self.path):
            os.fsync(self._descriptor)
        self.close()
        return ShardFile(self.path.name, self._position, xxh3_64_hexdigest(header))

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            with writing(self.path):
                os.close(descriptor)


def write_shard(path: Path, pieces: Mapping[str, Tensor], advance: Callable[[int], None]) -> ShardFile:
    """Write pieces under their keys, with a checksum for each block. A failure leaves no file."""
    metadata = {key: "0" * 16 * -(-tensor.nbytes // BLOCK_BYTES) for key, tensor in pieces.items()}
    infos = {key: TensorInfo(tensor.dtype, tuple(tensor.shape)) for key, tensor in pieces.items()}
    file = TensorFile(path, infos, {"block_bytes": str(BLOCK_BYTES), **metadata})
    try:
        for key in file.order(infos):
            checksums = _BlockChecksums()
            for chunk in byte_chunks(pieces[key]):
                checksums.update(chunk)
                file.append(chunk)
                advance(len(chunk))
            file.metadata[key] = checksums.text()
        return file.finish()
    except BaseException:
        with suppress(OSError, CheckpointError):
            os.unlink(path)
        raise
    finally:
        file.close()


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
