"""What `torch.save` wrote into a range of a file: a zip that holds a pickle, and each tensor's bytes as they are."""

from __future__ import annotations

import io
import re
import struct
import zipfile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parallel_core._geometry.regions import Region, Shape, reach, slabs
from parallel_core._storage import Reader
from parallel_core.dist_checkpointing.manifest import read_bytes
from parallel_core.dist_checkpointing.shard_writer import memory_of
from parallel_core.models.megatron.pickles import Record, parse

MAX_PICKLE_BYTES = 16 << 20
_MAX_DIMS = 8
_MAX_TENSOR_PICKLE_BYTES = 4096
_PAGE_BYTES = 4096  # A shorter gap between wanted rows costs less to read than to skip.
_SLAB_BYTES = 8 << 20
_STORAGES = {
    **{"torch.DoubleStorage": torch.float64, "torch.FloatStorage": torch.float32},
    **{"torch.BFloat16Storage": torch.bfloat16, "torch.HalfStorage": torch.float16},
}
_TENSOR = re.compile(r"torch\._utils\._rebuild_tensor_v2|torch\.\w+Storage|collections\.OrderedDict")


def sizes(value: Any) -> Shape:
    """A tuple or a `torch.Size` from a pickle."""
    match value:
        case Record(name="torch.Size", args=(tuple() as inner,)):
            value = inner
    if (
        not isinstance(value, tuple)
        or len(value) > _MAX_DIMS
        or not all(type(size) is int and 0 <= size < 1 << 62 for size in value)
    ):
        raise ValueError(f"a shape or a position is not up to {_MAX_DIMS} whole numbers")
    return value


class _Range(io.RawIOBase):
    """Part of a file, as the file that `zipfile` needs."""

    def __init__(self, file: Reader, start: int, length: int) -> None:
        self._file, self._start, self._length, self._at = file, start, length, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(0, offset + (0, self._at, self._length)[whence])
        return self._at

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._length - self._at)
        if (count := left if size < 0 else min(size, left)) > MAX_PICKLE_BYTES:
            raise ValueError(f"its zip has a list of {count:,} bytes; the limit is {MAX_PICKLE_BYTES:,}")
        data = read_bytes(self._file, self._start + self._at, count)
        self._at += len(data)
        return data


class Archive:
    """Every fault in it is a `ValueError`."""

    def __init__(self, file: Reader, start: int, length: int) -> None:
        if start + length > file.size:
            raise ValueError(f"it has {file.size:,} bytes, and needs {start + length:,}")
        self._file, self._start, self._length = file, start, length
        try:
            with zipfile.ZipFile(_Range(file, start, length)) as opened:
                self._members = {each.filename.partition("/")[2]: each for each in opened.infolist()}
        except (zipfile.BadZipFile, NotImplementedError, struct.error) as error:
            raise ValueError(f"it is not what torch.save writes ({error})") from error

    def _locate(self, name: str) -> range:
        """The bytes of the file that hold a member."""
        member = self._members.get(name)
        if member is None or member.compress_type != zipfile.ZIP_STORED:
            raise ValueError(f"its zip lacks an uncompressed {name!r:.80}")
        if 0 <= member.header_offset <= self._length - 30:
            header = read_bytes(self._file, self._start + member.header_offset, 30)
            first = member.header_offset + 30 + sum(struct.unpack("<26xHH", header))
            if header.startswith(b"PK\x03\x04") and first + member.file_size <= self._length:
                return range(self._start + first, self._start + first + member.file_size)
        raise ValueError(f"its zip is wrong about the place of {name!r:.80}")

    def _read(self, name: str, limit: int) -> bytes:
        if len(span := self._locate(name)) > limit:
            raise ValueError(f"its {name} has {len(span):,} bytes; the limit is {limit:,}")
        return read_bytes(self._file, span.start, len(span))

    def value(self, allowed: re.Pattern[str], limit: int = MAX_PICKLE_BYTES) -> Any:
        return parse(self._read("data.pkl", limit), allowed)

    def tensor(self, dtype: torch.dtype, shape: Shape) -> Strided:
        """The place of its one tensor, which must have this type and, but for dimensions of 1, this shape."""
        if "byteorder" in self._members and self._read("byteorder", 6) != b"little":
            raise ValueError("it is not little-endian")
        match self.value(_TENSOR, _MAX_TENSOR_PICKLE_BYTES):
            case Record(
                args=(Record(args=("storage", Record(name=kind), str(key), *_)), skip, size, steps, _, _)
            ):
                long = [(n, step) for n, step in zip(sizes(size), sizes(steps), strict=True) if n != 1]
            case _:
                raise ValueError("it holds no plain tensor")
        if _STORAGES.get(kind) != dtype or [n for n, _ in long] != [n for n in shape if n != 1]:
            raise ValueError(
                f"it holds a {kind} of shape {list(size)}, and not {dtype} of shape {list(shape)}"
            )
        remaining = (step for _, step in long)
        strides = tuple(0 if n == 1 else next(remaining) for n in shape)
        span = self._locate(f"data/{key}")[sizes((skip,))[0] * dtype.itemsize :]
        if reach(shape, strides) * dtype.itemsize > len(span):
            raise ValueError("its tensor reaches past the end of its data")
        return Strided(span.start, strides)


class Strided(NamedTuple):
    """A tensor's first byte in a file, and its strides."""

    start: int
    strides: Shape

    def fill(self, target: Tensor, file: Reader, region: Region) -> None:
        """Read a region into a CPU tensor of its size and of the stored type."""
        width = target.itemsize

        def position(part: Region) -> int:
            return self.start + width * sum(
                at * step for at, step in zip(part.start, self.strides, strict=True)
            )

        *outer, rows, columns = (1, *region.size)
        pitch, step = (0, *self.strides)[-2:]
        if max(outer, default=1) == step == 1 and (
            rows == 1 or not 0 < (pitch - columns) * width < _PAGE_BYTES
        ):
            first, count = position(region), 1 if pitch == columns else rows
            values = target if target.is_contiguous() else target.new_empty(region.size)
            memory, run = memory_of(values), values.nbytes // count
            for row in range(count):
                _read_exactly(file, first + row * pitch * width, memory[row * run : (row + 1) * run])
            target.copy_(values)
            return
        for slab in slabs(region, self.strides, _SLAB_BYTES // width):
            values = target.new_empty(reach(slab.size, self.strides))
            _read_exactly(file, position(slab), memory_of(values))
            target[slab.within(region)].copy_(values.as_strided(slab.size, self.strides))


def _read_exactly(file: Reader, position: int, out: memoryview) -> None:
    while out:
        if not (count := file.read_range(position, out)):
            raise ValueError(f"it was cut short, at byte {position:,}, while it was read")
        out, position = out[count:], position + count
