"""The files of a `torch_dist` checkpoint: its weights, each in the chunks that ranks wrote, and its arguments."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from xxhash import xxh3_64_hexdigest

from parallel_core._geometry.regions import Region, Shape, tiling_fault
from parallel_core._storage import Reader
from parallel_core.dist_checkpointing.manifest import open_file, read_bytes
from parallel_core.errors import CheckpointError
from parallel_core.models.megatron.archives import Archive, Strided, sizes
from parallel_core.models.megatron.pickles import MAX_KEY, Record, parse
from parallel_kernels.checks import FLOATS

TRACKER, FORMAT, INDEX, COMMON = (
    "latest_checkpointed_iteration.txt",
    "metadata.json",
    ".metadata",
    "common.pt",
)
_COMMON_ENTRY = "common_state/shard_0_1"  # Later releases have it in place of the file.
_MAX_INDEX_BYTES = 256 << 20
_MAX_TEXT_BYTES = 4096
_MAX_NAME = 255
_MAX_LIST = 1024  # The longest lists among the arguments have an item for each layer.
_DTYPES = {str(dtype): dtype for dtype in FLOATS}
_OPTIMIZER = re.compile(r"(chained_\d+\.)*optimizer\.")

# Some releases of Python pickle a member of an enum as a call of `getattr`.
_BASICS = r"""torch\.(Size|bool|(b?float|u?int)\d\w*|serialization\._get_layout)
    | pathlib(\._local)?\.PosixPath | (builtins|__builtin__)\.getattr"""
_IN_INDEX = re.compile(
    rf"""{_BASICS}
    | torch\.distributed\.checkpoint\.(
        metadata\.(Metadata|MetadataIndex|(Tensor|Bytes|Chunk)StorageMetadata|TensorProperties|StorageMeta
            |_MEM_FORMAT_ENCODING)
        | planner\.(SavePlan|WriteItem|WriteItemType|TensorWriteData|BytesIOWriteData)
        | filesystem\.(_StorageInfo|_StoragePrefix))
    | uuid\.UUID""",
    re.VERBOSE,
)
_IN_COMMON = re.compile(
    rf"""{_BASICS} | megatron\.[\w.]+
    | argparse\.Namespace | types\.SimpleNamespace | signal\.Signals | _?io\.BytesIO | _codecs\.encode
    | collections\.(OrderedDict|defaultdict) | (builtins|__builtin__)\.(set|frozenset|bytes|dict|list|int|long)
    | numpy\.(dtype|ndarray|dtypes\.\w+|_?core\.multiarray\.(_reconstruct|scalar))
    | torch\.(\w+Storage|device|_C\.Generator|_utils\._rebuild_tensor_v[23]|storage\.UntypedStorage)
    | torch\.(nn\.functional|_C\._nn)\.(gelu|silu|relu)""",
    re.VERBOSE,
)


class _Span(NamedTuple):
    path: Path
    start: int
    length: int


@contextmanager
def _reading(path: Path, what: str = "", advice: str = "") -> Iterator[Reader]:
    with open_file(path) as file:
        try:
            yield file
        except ValueError as error:
            raise CheckpointError(f"{what}{path} is refused: {error}.{advice}") from error


def _whole(file: Reader, limit: int) -> bytes:
    if file.size > limit:
        raise ValueError(f"it has {file.size:,} bytes; the limit is {limit:,}")
    return read_bytes(file, 0, file.size)


def find_checkpoint(folder: Path) -> Path:
    """The folder itself, or the iteration that a training folder names as its latest."""
    if (folder / TRACKER).exists():
        with _reading(folder / TRACKER, advice=" Pass the folder of one iteration.") as file:
            text = _whole(file, _MAX_TEXT_BYTES).decode("utf-8-sig").strip()
            if not re.fullmatch(r"[0-9]{1,18}|release", text):
                raise ValueError(f"it holds {text!r:.40}, and needs an iteration's number or 'release'")
        folder /= text if text == "release" else f"iter_{int(text):07d}"
        if not folder.is_dir():
            raise CheckpointError(
                f"{folder} is missing, though {TRACKER} names it. Pass another iteration's folder."
            )
    if not (folder / FORMAT).exists():
        if any(folder.glob("mp_rank_*")):
            raise CheckpointError(
                f"{folder} is in Megatron-LM's older format, 'torch'. Convert it there, with "
                "--ckpt-convert-format torch_dist."
            )
        raise CheckpointError(
            f"{folder} has neither {FORMAT} nor {TRACKER}. Pass a folder that megatron-core has finished saving."
        )
    with _reading(folder / FORMAT) as file:
        try:
            stated = json.loads(_whole(file, _MAX_TEXT_BYTES))
        except RecursionError as error:
            raise ValueError("it is nested too deeply") from error
        match stated:
            case {"sharded_backend": "torch_dist", "sharded_backend_version": 1}:
                return folder
        raise ValueError(
            f"it says {stated!r:.200}, and only the sharded_backend 'torch_dist', version 1, is read"
        )


class ChunkedTensor:
    """A stored tensor. Its chunks cover it exactly, and each is opened when a part of it is first wanted."""

    def __init__(self, key: str, dtype: torch.dtype, shape: Shape, chunks: dict[Region, _Span]) -> None:
        self.key, self.dtype, self.shape, self.chunks = key, dtype, shape, chunks
        self._places: dict[Region, Strided] = {}
        self._by_first: dict[int, list[Region]] = {}

    def _candidates(self, region: Region) -> list[Region]:
        """Layers are read in turn, and looking through all layers' chunks for each expert would take long."""
        if len(self.shape) < 3:
            return list(self.chunks)
        if (first := region.start[0]) not in self._by_first:
            self._by_first[first] = [c for c in self.chunks if 0 <= first - c.start[0] < c.size[0]]
        return self._by_first[first]

    def read(self, region: Region) -> Tensor:
        """With over two dimensions, the region must have one entry of the first."""
        values = torch.empty(region.size, dtype=self.dtype, device="cpu")
        for chunk in self._candidates(region):
            if common := region.overlap(chunk):
                span = self.chunks[chunk]
                with _reading(span.path, f"The chunk of {self.key} in ") as file:
                    if chunk not in self._places:
                        archive = Archive(file, span.start, span.length)
                        self._places[chunk] = archive.tensor(self.dtype, chunk.size)
                    inside = Region(tuple(part.start for part in common.within(chunk)), common.size)
                    self._places[chunk].fill(values[common.within(region)], file, inside)
        return values


class TorchDist:
    """One checkpoint. `weights` are all its tensors but the optimizer's, and `identity` tells it from others."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._files: dict[str, Path] = {}
        with _reading(path / INDEX) as file:
            data = _whole(file, _MAX_INDEX_BYTES)
            self.identity = xxh3_64_hexdigest(data)
            match parse(data, _IN_INDEX):
                case Record(state={"state_dict_metadata": dict(entries), "storage_data": dict(places)}):
                    stored = dict(map(_by_name, places.items()))
                case _:
                    raise ValueError("it is not the metadata of a checkpoint")
            common = stored.get((_COMMON_ENTRY, None))
            self._common = None if common is None else self._span(common)
            self.weights = {
                key: self._tensor(key, entry, stored)
                for key, entry in entries.items()
                if _is_weight(key, entry)
            }

    def _span(self, place: Any) -> _Span:
        match place:
            case Record(state={"relative_path": str(name), "offset": start, "length": length} as fields):
                if fields.get("transform_descriptors"):
                    raise ValueError("its chunks are compressed or otherwise transformed")
            case _:
                raise ValueError("the place of a chunk is malformed")
        if name not in self._files:
            if len(name) > _MAX_NAME or name in ("", ".", "..") or "/" in name or "\0" in name:
                raise ValueError(f"it names the file {name!r:.80}, which is not directly in its folder")
            self._files[name] = self.path / name
        return _Span(self._files[name], *sizes((start, length)))

    def _tensor(self, key: str, entry: Any, stored: dict[tuple[str, Shape | None], Any]) -> ChunkedTensor:
        match entry:
            case Record(
                state={
                    "properties": Record(state=(Record(name=kind), *_)),
                    "size": size,
                    "chunks": list(listed),
                }
            ):
                shape = sizes(size)
            case _:
                raise ValueError(f"the entry of {key} is malformed")
        if kind not in _DTYPES:
            raise ValueError(f"{key} is {kind}, and weights must be {', '.join(_DTYPES)}")
        chunks: dict[Region, _Span] = {}
        for chunk in listed:
            match chunk:
                case Record(state={"offsets": start, "sizes": size}):
                    region = Region(sizes(start), sizes(size))
                case _:
                    raise ValueError(f"a chunk of {key} is malformed")
            if (place := stored.pop((key, region.start), None)) is None:
                raise ValueError(
                    f"the chunk of {key} at {list(region.start)} is in no file, or is listed twice"
                )
            if region.numel:
                chunks[region] = span = self._span(place)
                if region.numel * _DTYPES[kind].itemsize > span.length:
                    raise ValueError(
                        f"the chunk of {key} at {list(region.start)} has too few bytes for its size"
                    )
        if fault := tiling_fault(shape, list(chunks)):
            raise ValueError(f"the chunks of {key} do not cover it: {fault}")
        return ChunkedTensor(key, _DTYPES[kind], shape, chunks)

    def arguments(self) -> dict[Any, Any]:
        """The `args` that Megatron-LM's trainer stores. Other trainers store none."""
        advice = " Pass check_arguments=False to leave the stored arguments unread."
        span = self._common
        with _reading(span.path if span else self.path / COMMON, "The common state in ", advice) as file:
            state = Archive(file, *(span[1:] if span else (0, file.size))).value(_IN_COMMON)
            match state[0] if isinstance(state, list) and state else state:
                case {"args": Record(state=dict(arguments))} | {"args": dict(arguments)}:
                    return {name: _flat(value) for name, value in arguments.items()}
                case dict(others) if others.get("args") is None:
                    return {}
            raise ValueError("it is no dict, or its args are no Namespace")


def _flat(value: Any) -> Any:
    """No argument that is checked has containers in it, and comparing two nests from a file could take for ever."""
    if isinstance(value, list | tuple):
        # The length comes first, since every argument may be the same long list.
        is_flat = len(value) <= _MAX_LIST and not any(isinstance(item, list | tuple | dict) for item in value)
        return value if is_flat else Record("a long or nested list")
    return Record("a dict") if isinstance(value, dict) and value else value


def _by_name(item: tuple[Any, Any]) -> tuple[tuple[str, Shape | None], Any]:
    match item:
        case Record(state={"fqn": str(key)} as index), place if len(key) <= MAX_KEY:
            return (key, None if index.get("offset") is None else sizes(index["offset"])), place
    raise ValueError("the name of a chunk is malformed")


def _is_weight(key: Any, entry: Any) -> bool:
    """Entries of bytes are random states, the optimizer's and Transformer Engine's scales for FP8."""
    if not isinstance(key, str):
        raise ValueError(f"a key is no string of up to {MAX_KEY:,} characters")
    is_bytes = isinstance(entry, Record) and entry.name.endswith(".BytesStorageMetadata")
    return not is_bytes and not _OPTIMIZER.match(key)
