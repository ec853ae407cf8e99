"""Plain Python values to JSON and back. What JSON lacks becomes an object with one key, which names its type."""

from __future__ import annotations

import base64
import json
import math
from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64

from parallel_core._weights.dtensors import is_dtensor, local_part, shard_of
from parallel_core.dist_checkpointing.contents import Contents, canonical
from parallel_core.dist_checkpointing.manifest import DTYPE_NAMES, DTYPES
from parallel_core.dist_checkpointing.per_rank import PerRank
from parallel_core.dist_checkpointing.shard_writer import byte_chunks
from parallel_core.errors import CheckpointError

MAX_DEPTH = 64
_SEQUENCES = {"tuple": tuple, "set": set, "frozenset": frozenset}


def own_name(path: str, rank: int) -> str:
    """The name of the text that holds one rank's part of a `PerRank`."""
    return f"{path}/rank.{rank}"


def _free(name: str, taken: Container[str]) -> str:
    """Keys such as 1 and "1" give one path."""
    while name in taken:
        name += "'"
    return name


class Encoder:
    """Encodes the values of the entry `key`, and hands the tensors in them to `contents`."""

    def __init__(self, contents: Contents, key: str) -> None:
        self._contents, self._key = contents, key
        self._own: list[str] | None = None  # Within a PerRank: the digests of its tensors.

    def encode(self, value: Any, path: str, depth: int = 0) -> Any:
        def inner(part: Any, step: object) -> Any:
            return self.encode(part, f"{path}/{step}", depth + 1)

        if depth > MAX_DEPTH:
            raise CheckpointError(f"{path:.200} is nested more than {MAX_DEPTH} deep, or contains itself.")
        if isinstance(value, np.generic) and value.dtype.kind in "biufU":
            value = value.item()
        kind = type(value)
        if kind is int and value.bit_length() > 4096:
            raise CheckpointError(f"{path} is an integer of more than 4,096 bits. Save it as bytes.")
        if value is None or kind in (bool, int, str):
            return value
        if kind is float:
            return value if math.isfinite(value) else {"float": str(value)}
        if kind is list:
            return [inner(part, index) for index, part in enumerate(value)]
        if kind in (tuple, torch.Size):
            return {"tuple": [inner(part, index) for index, part in enumerate(value)]}
        if kind in (set, frozenset):
            return {kind.__name__: sorted([inner(part, "member") for part in value], key=json.dumps)}
        if isinstance(value, dict):
            pairs = [[inner(key, "key"), inner(part, key)] for key, part in value.items()]
            return {"counter" if kind is Counter else "dict": pairs}
        if kind is bytes:
            return {"bytes": base64.b64encode(value).decode()}
        if kind is torch.dtype and value in DTYPE_NAMES:
            return {"dtype": DTYPE_NAMES[value]}
        if isinstance(value, Tensor):
            return {"tensor": self._tensor(value, path)}
        if kind is np.ndarray and value.dtype.kind in "biuf" and value.dtype.itemsize <= 8:
            copy = value.astype(value.dtype.newbyteorder("="), order="C")
            return {"array": self._tensor(torch.from_numpy(copy), path)}
        if isinstance(value, PerRank) and self._own is None:
            return {"per_rank": self._per_rank(value.value, path, depth)}
        stateful = hasattr(value, "state_dict") or isinstance(value, torch.Generator)
        raise CheckpointError(
            f"{path} is a {kind.__module__}.{kind.__qualname__}, which can't be saved without pickle. "
            + (
                "Give it a key of its own, at the top of the state."
                if stateful
                else "Convert it to numbers, strings, bytes, tensors, arrays, lists, tuples, sets or dicts."
            )
        )

    def _tensor(self, tensor: Tensor, path: str) -> str:
        name, local = _free(path, self._contents), local_part(tensor)
        if is_dtensor(tensor) and self._own is None:
            start = tuple(part.start for part in shard_of(name, tensor)[0])
            self._contents.add(name, tensor.shape, start, local)
            return name
        self._contents.add_whole(name, tensor.detach())
        digest = xxh3_64(f"{local.dtype}{local.shape}".encode())
        for chunk in byte_chunks(local):
            digest.update(chunk)
        if self._own is None:
            self._contents.note_digest(self._key, name, digest.hexdigest())
        else:
            self._own.append(digest.hexdigest())
        return name

    def _per_rank(self, value: Any, path: str, depth: int) -> str:
        path = _free(path, self._contents.own_digests)
        name, self._own = own_name(path, self._contents.rank), []
        node = self.encode(value, f"{name}/value", depth + 1)
        self._contents.add_text(name, json.dumps(node))
        anonymous = canonical(node).replace(json.dumps(name)[:-1], '"')
        self._contents.own_digests[path] = xxh3_64("".join([anonymous, *self._own]).encode()).hexdigest()
        self._own = None
        return path


def tensors_in(value: Any, path: str, depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """The tensors of a plain value, with their paths."""
    value = value.value if isinstance(value, PerRank) else value
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, Mapping | list | tuple) and depth <= MAX_DEPTH:
        for step, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from tensors_in(part, f"{path}/{step}", depth + 1)


def decode(
    node: Any,
    fetch: Callable[[str, Any], Tensor],
    own: Callable[[str], Any] | None,
    like: Any = None,
    depth: int = 0,
) -> Any:
    """The inverse of `Encoder.encode`. It raises `ValueError` or `TypeError` on what no encoder wrote.

    Args:
        node: The JSON.
        fetch: Gives the tensor of a name, which may be filled later. It is told what `like` has in that place.
        own: Gives the JSON of this rank's part of a `PerRank`.
        like: The value that this one will replace.
        depth: How far down `node` lies.
    """
    like = like.value if isinstance(like, PerRank) else like

    def inner(part: Any, step: Any = None) -> Any:
        counterpart = None
        if isinstance(like, Mapping):
            counterpart = like.get(step)
        elif isinstance(like, list | tuple) and isinstance(step, int) and 0 <= step < len(like):
            counterpart = like[step]
        return decode(part, fetch, own, counterpart, depth + 1)

    if depth > MAX_DEPTH:
        raise ValueError(f"values are nested more than {MAX_DEPTH} deep")
    if isinstance(node, list):
        return [inner(part, index) for index, part in enumerate(node)]
    if not isinstance(node, dict):
        return node
    match list(node.items()):
        case [("float", "inf" | "-inf" | "nan" as text)]:
            return float(text)
        case [(tag, list(parts))] if tag in _SEQUENCES:
            return _SEQUENCES[tag](inner(part, index) for index, part in enumerate(parts))
        case [("dict" | "counter" as tag, list(pairs))]:
            items = {(decoded := inner(key)): inner(part, decoded) for key, part in pairs}
            return Counter(items) if tag == "counter" else items
        case [("bytes", str(text))]:
            return base64.b64decode(text, validate=True)
        case [("dtype", str(name))] if name in DTYPES:
            return DTYPES[name]
        case [("tensor", str(name))]:
            return fetch(name, like)
        case [("array", str(name))]:
            return fetch(name, None).numpy()
        case [("per_rank", str(path))] if own is not None:
            return decode(own(path), fetch, None, like, depth + 1)
    raise ValueError(f"{json.dumps(node):.80} is no known kind of value")
