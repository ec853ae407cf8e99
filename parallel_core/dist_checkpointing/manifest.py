"""The manifest: which file holds which piece of which tensor. docs/checkpoint-format.md specifies it."""

from __future__ import annotations

import errno
import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from xxhash import xxh3_64_hexdigest

from parallel_core import _storage as storage
from parallel_core._geometry.regions import Region, Shape, tiling_fault
from parallel_core._storage import Location
from parallel_core._version import __version__
from parallel_core._weights.ancestry import Ancestry
from parallel_core.errors import CheckpointError

MANIFEST = "manifest.json"
FORMAT, VERSION = "parallel-core checkpoint", 2
MAX_MANIFEST_BYTES = 128 << 20
MAX_PARSED_BYTES = 1 << 30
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
_SAVED_AT = re.compile(rb'"saved_at": (\d{1,16}),')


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
    footer_bytes: int = 0  # Version 1 has the checksums of its blocks in the header.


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
        """Raises `ValueError` unless the pieces lie in the files, and hold each element exactly once.

        It empties the lists of pieces as it goes, so that their memory is used again.
        """
        sizes: dict[Shape, Shape] = {}
        tilings = []
        for tiling in _typed(values.get("tilings"), list, "tilings"):
            _typed(tiling, list, "a tiling").reverse()
            tilings.append(tuple([_piece(tiling.pop(), files, sizes) for _ in range(len(tiling))]))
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


class Summary(NamedTuple):
    """What a manifest says of the checkpoint as a whole. What version 1 does not record is `None`."""

    id: str
    saved_at: int
    ancestry: Ancestry
    kinds: dict[str, str] | None
    whole: bool | None
    finite: bool | None
    version: int = VERSION
    library: str = __version__

    @property
    def run(self) -> str | None:
        return next(iter(self.ancestry), None)


@dataclass
class Manifest:
    summary: Summary
    files: list[ShardFile]
    index: Index

    def dump(self) -> bytes:
        """JSON with one line for each file, tensor and tiling."""
        about = self.summary
        head: dict[str, Any] = {"format": FORMAT, "version": VERSION, "library": about.library}
        head |= {"id": about.id, "saved_at": about.saved_at, "whole": about.whole, "finite": about.finite}
        head |= {"ancestry": list(about.ancestry.items()), "kinds": about.kinds}
        index = self.index.to_json()
        files = [
            {"name": name, "bytes": size, "header_checksum": mark, "footer_bytes": footer}
            for name, size, mark, footer in self.files
        ]
        head["checksum"] = checksum_of({**head, "files": files, **index})
        tensors = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in index["tensors"].items()]
        tilings = [json.dumps(tiling, separators=(",", ":")) for tiling in index["tilings"]]

        def block(key: str, brackets: str, lines: list[str]) -> str:
            return f'"{key}": {brackets[0]}\n    ' + ",\n    ".join(lines) + f"\n  {brackets[1]}"

        fields = [f'"{key}": {json.dumps(value)}' for key, value in head.items()]
        fields.append(block("files", "[]", [json.dumps(file) for file in files]))
        fields += [block("tensors", "{}", tensors), block("tilings", "[]", tilings)]
        data = ("{\n  " + ",\n  ".join(fields) + "\n}\n").encode()
        if fault := size_fault(data):
            raise CheckpointError(f"The manifest {fault}. Save the state as several checkpoints.")
        return data


def checksum_of(values: dict[str, Any]) -> str:
    """That of what a manifest says, so it still holds after an editor has changed line ends or indentation."""
    said = {key: value for key, value in values.items() if key != "checksum"}
    return xxh3_64_hexdigest(json.dumps(said, sort_keys=True, separators=(",", ":")).encode())


def size_fault(data: bytes) -> str | None:
    """Why a JSON text is too large to parse, if it is. Python's objects can take 40 times the room of their text."""
    if len(data) > MAX_MANIFEST_BYTES:
        return f"has {len(data):,} bytes, and the limit is {MAX_MANIFEST_BYTES:,}"
    if len(data) < MAX_PARSED_BYTES // 512:
        return None
    # One wide character makes Python keep a whole string at 4 bytes each.
    needed = len(data) * (5 if data.isascii() and b"\\u" not in data and b"\0" not in data else 20)
    needed += sum(
        cost * data.count(mark) for mark, cost in ((b"[", 120), (b"{", 200), (b",", 100), (b":", 250))
    )
    if needed > MAX_PARSED_BYTES:
        return f"could take {needed >> 20:,} MiB to parse, and the limit is {MAX_PARSED_BYTES >> 20:,} MiB"
    return None


def parse_json(data: bytes) -> Any:
    """Raises `ValueError` or `RecursionError`."""
    if fault := size_fault(data):
        raise ValueError(f"the text {fault}")
    return json.loads(data)  # From bytes, json detects a BOM and UTF-16.


@contextmanager
def open_file(path: Location) -> Iterator[storage.Reader]:
    try:
        with storage.storage_of(path).read(path) as reader:
            yield reader
    except FileNotFoundError as error:
        raise CheckpointError(f"{path} is missing.") from error
    except OSError as error:
        raise CheckpointError(f"{path} can't be read: {error.strerror}.") from error


def read_bytes(reader: storage.Reader, start: int, count: int) -> bytes:
    """Fewer than `count`, if the file ends first."""
    out, done = memoryview(bytearray(max(0, min(count, reader.size - start)))), 0
    while done < len(out) and (step := reader.read_range(start + done, out[done:])):
        done += step
    return out[:done].tobytes()


def claimed_time(folder: Location) -> int:
    """When a checkpoint says that it was saved, unchecked, or 0. Ours say it in their first lines."""
    try:
        with open_file(folder / MANIFEST) as reader:
            start = read_bytes(reader, 0, 512)
        return int(found[1]) if (found := _SAVED_AT.search(start)) else read_summary(folder).saved_at
    except CheckpointError as error:
        storage.raise_if_store_failed(error)
    return 0


def read_summary(folder: Location) -> Summary:
    """It checks the manifest's checksum, but not its pieces, which takes far longer."""
    return _parse_summary(_read(folder / MANIFEST), folder / MANIFEST)[0]


def read_manifest(folder: Location) -> Manifest:
    return parse_manifest(_read(folder / MANIFEST), folder / MANIFEST)


def _read(path: Location, attempts: int = 3) -> bytes:
    with open_file(path) as reader:
        if reader.size > MAX_MANIFEST_BYTES:
            raise CheckpointError(f"{path} has {reader.size:,} bytes; the limit is {MAX_MANIFEST_BYTES:,}.")
        try:
            return read_bytes(reader, 0, reader.size)
        except OSError as error:  # An object store keeps no replaced file for those who have it open.
            if error.errno != errno.ESTALE or attempts == 1:
                raise
    return _read(path, attempts - 1)


@contextmanager
def _checking(path: Location) -> Iterator[None]:
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is damaged: {error!s:.400}.") from error


def _parse_summary(data: bytes, path: Location) -> tuple[Summary, dict[str, Any]]:
    try:
        values = parse_json(data)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is damaged: it can't be read as JSON ({error}).") from error
    if not isinstance(values, dict) or values.get("format") != FORMAT:
        raise ForeignManifestError(f'{path} is not a manifest of ours: it lacks "format": "{FORMAT}".')
    with _checking(path):
        version = _count(values.get("version"), "version")
        library = _typed(values.get("library"), str, "library")
        if version > VERSION:
            raise NewerManifestError(
                f"{path} has format version {version}, from parallel-core {library:.40}. This is "
                f"{__version__}, which reads up to version {VERSION}. Upgrade parallel-core."
            )
        if version < 1:
            raise ValueError("there is no version 0")
        if (version > 1 or "checksum" in values) and values.get("checksum") != checksum_of(values):
            raise ValueError("it fails its checksum")
        identity = _matching(values.get("id"), _HEX, "id")
        saved_at = _count(values.get("saved_at"), "saved_at", MAX_TIME)
        if version == 1:
            return Summary(identity, saved_at, {identity: 1}, None, None, None, version, library), values
        ancestry = dict(map(_branch, _typed(values.get("ancestry"), list, "ancestry")))
        kinds = _typed(values.get("kinds"), dict, "kinds")
        for kind in kinds.values():
            _typed(kind, str, "a kind")
        whole, finite = (_typed(values.get(key), bool, key) for key in ("whole", "finite"))
        return Summary(identity, saved_at, ancestry, kinds, whole, finite, version, library), values


def parse_manifest(data: bytes, path: Location) -> Manifest:
    summary, values = _parse_summary(data, path)
    with _checking(path):
        files = [_file(entry, summary.version) for entry in _typed(values.get("files"), list, "files")]
        if len({file.name for file in files}) < len(files):
            raise ValueError("it lists a file twice")
        index = Index.from_json(values, len(files))
        needed = sum([math.prod(shape) * dtype.itemsize for dtype, shape in index.tensors.values()])
        if needed > (stored := sum([file.size for file in files])):
            raise ValueError(f"its tensors take {needed:,} bytes, and its files have only {stored:,}")
        return Manifest(summary, files, index)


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
    for value in values:
        if type(value) is not int or not 0 <= value < 1 << 60:
            _count(value, what)
    return tuple(values)


def _matching(value: Any, pattern: re.Pattern[str], what: str) -> str:
    if not pattern.fullmatch(_typed(value, str, what)):
        raise ValueError(f"{what} is {value!r:.80}, which does not have the form {pattern.pattern}")
    return value


def _branch(entry: Any) -> tuple[str, int]:
    if len(_typed(entry, list, "a branch")) != 2:
        raise ValueError("a branch must be [id, saves]")
    return _matching(entry[0], _HEX, "a branch's id"), _count(entry[1], "a branch's saves", MAX_TIME)


def _file(entry: Any, version: int) -> ShardFile:
    name = _matching(_typed(entry, dict, "a file").get("name"), _FILE_NAME, "a file's name")
    checksum = _matching(entry.get("header_checksum"), _HEX, f"the header_checksum of {name}")
    size = _count(entry.get("bytes"), f"the size of {name}")
    footer = _count(entry.get("footer_bytes"), f"the footer_bytes of {name}", size) if version > 1 else 0
    return ShardFile(name, size, checksum, footer)


def _piece(entry: Any, files: int, sizes: dict[Shape, Shape]) -> Piece:
    if len(_typed(entry, list, "a piece")) != 3:
        raise ValueError("a piece must be [file, start, size]")
    size = _counts(entry[2], "a piece's size")
    region = Region(_counts(entry[1], "a piece's start"), sizes.setdefault(size, size))
    if 0 in region.size:
        raise ValueError("a piece is empty")
    return Piece(_count(entry[0], "a piece's file", files), region)
