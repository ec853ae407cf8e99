"""The manifest: which file holds which piece of which tensor. docs/checkpoint-format.md specifies it."""

from __future__ import annotations

import json
import math
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from parallel_core._geometry.regions import Region, Shape, tiling_fault
from parallel_core._version import __version__
from parallel_core.errors import CheckpointError

MANIFEST = "manifest.json"
FORMAT, VERSION = "parallel-core checkpoint", 1
MAX_MANIFEST_BYTES = 128 << 20
MAX_DIMENSIONS = 32
MAX_TIME = 1 << 53  # Exact in any JSON parser.
DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "C64": torch.complex64},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8, "BOOL": torch.bool},
    **{"U64": torch.uint64, "U32": torch.uint32, "U16": torch.uint16, "U8": torch.uint8},
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_FILE_NAME = re.compile(r"\w[\w.-]{0,200}\.safetensors", re.ASCII)
_HEX = re.compile(r"[0-9a-f]{16}")


class ForeignManifestError(CheckpointError):
    """The file is some other program's."""


class NewerManifestError(CheckpointError):
    """The file is intact as far as we can tell, but a later release wrote it."""


class TensorInfo(NamedTuple):
    """The type and the whole shape of a stored tensor."""

    dtype: torch.dtype
    shape: Shape


class Piece(NamedTuple):
    file: int
    region: Region


class ShardFile(NamedTuple):
    name: str
    size: int
    header_checksum: str


@dataclass
class Index:
    """Where tensors lie. Those that are cut and placed alike share a tiling, which keeps manifests small."""

    tensors: dict[str, TensorInfo]
    tiling_of: dict[str, int]
    tilings: list[tuple[Piece, ...]]

    def pieces(self, name: str) -> tuple[Piece, ...]:
        return self.tilings[self.tiling_of[name]]

    def to_json(self) -> dict[str, Any]:
        return {
            "tensors": {
                name: {"dtype": DTYPE_NAMES[dtype], "shape": shape, "tiling": self.tiling_of[name]}
                for name, (dtype, shape) in self.tensors.items()
            },
            "tilings": [[[file, *region] for file, region in tiling] for tiling in self.tilings],
        }

    @staticmethod
    def from_json(values: dict[str, Any], files: int) -> Index:
        """Raises `ValueError` unless the pieces lie in the files, and hold each element exactly once."""
        tilings = [
            tuple([_piece(piece, files) for piece in _typed(tiling, list, "a tiling")])
            for tiling in _typed(values.get("tilings"), list, "tilings")
        ]
        index, checked = Index({}, {}, tilings), set()
        for name, entry in _typed(values.get("tensors"), dict, "tensors").items():
            dtype = _typed(_typed(entry, dict, name).get("dtype"), str, f"the dtype of {name}")
            if dtype not in DTYPES:
                raise ValueError(f"{name} has the unknown dtype {dtype!r:.40}")
            shape = _counts(entry.get("shape"), f"the shape of {name}")
            _count(math.prod([max(size, 1) for size in shape]), f"the size of {name}")
            tiling = _count(entry.get("tiling"), f"the tiling of {name}", len(tilings))
            if (tiling, shape) not in checked:
                if fault := tiling_fault(shape, [region for _, region in tilings[tiling]]):
                    raise ValueError(f"{name} is not stored whole: {fault}")
                checked.add((tiling, shape))
            index.tensors[name], index.tiling_of[name] = TensorInfo(DTYPES[dtype], shape), tiling
        return index


@dataclass
class Manifest:
    id: str
    saved_at: int
    files: list[ShardFile]
    index: Index
    library: str = __version__

    def dump(self) -> bytes:
        """JSON with one line for each file, tensor and tiling."""
        head = {"format": FORMAT, "version": VERSION, "library": self.library}
        head |= {"id": self.id, "saved_at": self.saved_at}
        index = self.index.to_json()
        files = [{"name": name, "bytes": size, "header_checksum": mark} for name, size, mark in self.files]
        tensors = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in index["tensors"].items()]
        tilings = [json.dumps(tiling, separators=(",", ":")) for tiling in index["tilings"]]

        def block(key: str, brackets: str, lines: list[str]) -> str:
            return f'"{key}": {brackets[0]}\n    ' + ",\n    ".join(lines) + f"\n  {brackets[1]}"

        fields = [f'"{key}": {json.dumps(value)}' for key, value in head.items()]
        fields.append(block("files", "[]", [json.dumps(file) for file in files]))
        fields += [block("tensors", "{}", tensors), block("tilings", "[]", tilings)]
        data = ("{\n  " + ",\n  ".join(fields) + "\n}\n").encode()
        if len(data) > MAX_MANIFEST_BYTES:
            raise CheckpointError(
                f"The manifest would take {len(data):,} bytes, and the limit is {MAX_MANIFEST_BYTES:,}. "
                "Save the state as several checkpoints."
            )
        return data


@contextmanager
def open_regular(path: Path) -> Iterator[tuple[int, int]]:
    """The descriptor and size of a file to read. A pipe or a device in its place can't block the reader."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            status = os.fstat(descriptor)
            if not stat.S_ISREG(status.st_mode):
                raise CheckpointError(f"{path} is not a regular file.")
            yield descriptor, status.st_size
        finally:
            os.close(descriptor)
    except FileNotFoundError as error:
        raise CheckpointError(f"{path} is missing.") from error
    except OSError as error:
        raise CheckpointError(f"{path} can't be read: {error.strerror}.") from error


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    with open_regular(path) as (descriptor, size):
        if size > MAX_MANIFEST_BYTES:
            raise CheckpointError(f"{path} has {size:,} bytes; the limit is {MAX_MANIFEST_BYTES:,}.")
        with open(descriptor, "rb", closefd=False) as file:
            return parse_manifest(file.read(size), path)


def parse_manifest(data: bytes, path: Path) -> Manifest:
    try:
        values = json.loads(data)  # From bytes, json detects a BOM and UTF-16.
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is damaged: it can't be read as JSON ({error}).") from error
    if not isinstance(values, dict) or values.get("format") != FORMAT:
        raise ForeignManifestError(f'{path} is not a manifest of ours: it lacks "format": "{FORMAT}".')
    try:
        version = _count(values.get("version"), "version")
        library = _typed(values.get("library"), str, "library")
        if version > VERSION:
            raise NewerManifestError(
                f"{path} has format version {version}, from parallel-core {library:.40}. This is "
                f"{__version__}, which reads up to version {VERSION}. Upgrade parallel-core."
            )
        if version < 1:
            raise ValueError("there is no version 0")
        files = [_file(entry) for entry in _typed(values.get("files"), list, "files")]
        if len({file.name for file in files}) < len(files):
            raise ValueError("it lists a file twice")
        index = Index.from_json(values, len(files))
        needed = sum([math.prod(shape) * dtype.itemsize for dtype, shape in index.tensors.values()])
        if needed > (stored := sum([file.size for file in files])):
            raise ValueError(f"its tensors take {needed:,} bytes, and its files have only {stored:,}")
        saved_at = _count(values.get("saved_at"), "saved_at", MAX_TIME)
        return Manifest(_matching(values.get("id"), _HEX, "id"), saved_at, files, index, library)
    except ValueError as error:
        raise CheckpointError(f"{path} is damaged: {error}.") from error


def _typed(value: Any, kind: type, what: str) -> Any:
    if type(value) is not kind:
        raise ValueError(f"{what} must be of type {kind.__name__}, but is of type {type(value).__name__}")
    return value


def _count(value: Any, what: str, below: int = 1 << 60) -> int:
    if not 0 <= _typed(value, int, what) < below:
        raise ValueError(f"{what} must be at least 0 and below {below:,}")
    return value


def _counts(values: Any, what: str) -> Shape:
    if len(_typed(values, list, what)) > MAX_DIMENSIONS:
        raise ValueError(f"{what} has {len(values)} dimensions, and the limit is {MAX_DIMENSIONS}")
    return tuple([_count(value, what) for value in values])


def _matching(value: Any, pattern: re.Pattern[str], what: str) -> str:
    if not pattern.fullmatch(_typed(value, str, what)):
        raise ValueError(f"{what} is {value!r:.80}, which does not have the form {pattern.pattern}")
    return value


def _file(entry: Any) -> ShardFile:
    name = _matching(_typed(entry, dict, "a file").get("name"), _FILE_NAME, "a file's name")
    checksum = _matching(entry.get("header_checksum"), _HEX, f"the header_checksum of {name}")
    return ShardFile(name, _count(entry.get("bytes"), f"the size of {name}"), checksum)


def _piece(entry: Any, files: int) -> Piece:
    if len(_typed(entry, list, "a piece")) != 3:
        raise ValueError("a piece must be [file, start, size]")
    region = Region(_counts(entry[1], "a piece's start"), _counts(entry[2], "a piece's size"))
    if 0 in region.size:
        raise ValueError("a piece is empty")
    return Piece(_count(entry[0], "a piece's file", files), region)
