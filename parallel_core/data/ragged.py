"""Checks samples of different lengths, and lays chosen ones end to end."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64

from parallel_core import _torch
from parallel_core._devices import host_list
from parallel_core.data.collation import PER_DOCUMENT, as_numbers
from parallel_core.data.objective import IGNORED
from parallel_core.data.targets import LOSS_MASKS, has_token_labels, masks_targets
from parallel_core.errors import InputError

_INPUTS = ("input_ids", "inputs_embeds")
_CHUNK = 256  # Samples that are read together: few copies from a device, and no copy of the whole batch.


class Ragged:
    """A global batch, by key.

    Args:
        items: Samples, or lists of samples that stay together.
        per_sample: The keys whose arrays have no entry for each token.
        origin: What an error calls the item of an index.

    Attributes:
        bounds: 0, and where each item ends among the samples.
        lengths: Each sample's tokens.
        key: The key that they were read from.
    """

    def __init__(
        self, items: Sequence[Any], per_sample: Collection[str], origin: Callable[[int], str] = str
    ) -> None:
        samples, self.bounds = _flattened(items, origin)
        self.origin = origin
        self._per_token: dict[str, list[Tensor]] = {}
        self._stacked: dict[str, list[Tensor]] = {}
        self._listed: dict[str, list[Any]] = {}
        self.key, self.lengths = _INPUTS[0], list[int]()
        if not samples:
            return
        self._check_keys(samples, per_sample)
        self.key = next(key for key in _INPUTS if key in samples[0])
        for key in sorted(samples[0], key=lambda key: key != self.key):
            self._add(key, [sample[key] for sample in samples], key in per_sample)
        if "position_ids" in self._per_token and "attention_mask" not in self._per_token:
            self._check_positions()

    def name(self, index: int) -> str:
        """What an error calls a sample."""
        item = int(np.searchsorted(self.bounds, index, side="right")) - 1
        start, stop = self.bounds[item : item + 2]
        return (
            f"Sample {self.origin(item)}"
            if stop - start == 1
            else f"Sample {index - start} in group {self.origin(item)}"
        )

    def microbatch(self, indices: Sequence[int]) -> dict[str, Any]:
        """One row of these samples; with none, no row."""
        batch: dict[str, Any] = {}
        for key, rows in self._per_token.items():
            batch[key] = torch.cat([rows[i] for i in indices])[None] if indices else rows[0][None, :1][:0]
        for key, rows in self._stacked.items():
            batch[key] = torch.stack([rows[i] for i in indices]) if indices else rows[0][None][:0]
        batch |= {key: [values[i] for i in indices] for key, values in self._listed.items()}
        bounds = np.cumsum([0, *(self.lengths[i] for i in indices)], dtype=np.int32)
        return batch | {"cu_seqlens": torch.from_numpy(bounds)}

    def counts(self) -> tuple[int, int, int]:
        """The fields of `Targets`, and the real tokens."""
        targets, tokens = self._count("targets", IGNORED), self._count("attention_mask", 0)
        return (
            len(self.lengths) if targets is None else targets,
            self._defines_other_targets(),
            sum(self.lengths) if tokens is None else tokens,
        )

    def digests(self) -> dict[str, int]:
        """A checksum for each key. It covers numbers and strings, and no other objects."""
        found = {}
        for key, rows in (self._per_token | self._stacked).items():
            digest = xxh3_64(str(rows[0].dtype).encode())
            for chunk in _chunks(rows):
                digest.update(_bytes(chunk))
            found[key] = digest.intdigest()
        for key, values in self._listed.items():
            digest = xxh3_64(ascii([value for value in values if isinstance(value, str)]).encode())
            for value in values:
                if (row := _tensor(key, value)) is not None:
                    digest.update(_bytes(row.detach().flatten().cpu()))
            found[key] = digest.intdigest()
        return found

    def _count(self, key: str, unless: int) -> int | None:
        if (rows := self._per_token.get(key) or self._stacked.get(key)) is None:
            return None
        return sum(host_list((chunk != unless).sum()) for chunk in _chunks(rows))

    def _defines_other_targets(self) -> bool:
        columns = self._per_token | self._stacked
        if "targets" not in columns:
            return has_token_labels({key: max(rows, key=Tensor.numel) for key, rows in columns.items()})
        keys = [key for key in ("targets", *LOSS_MASKS) if key in self._per_token]
        chunks = zip(*(_chunks(columns[key]) for key in keys), strict=True)
        return len(keys) > 1 and any(masks_targets(dict(zip(keys, each, strict=True))) for each in chunks)

    def _check_keys(self, samples: Sequence[Mapping[str, Any]], per_sample: Collection[str]) -> None:
        keys = samples[0].keys()
        for index, sample in enumerate(samples):
            if sample.keys() != keys:
                raise InputError(
                    f"{self.name(index)} has the keys {list(sample)}, and another {list(keys)}. Give all the same."
                )
        if not keys & set(_INPUTS):
            raise InputError(f"Samples need input_ids or inputs_embeds, but have the keys {list(keys)}.")
        if refused := keys & {"cu_seqlens", "decoder_input_ids"}:
            raise InputError(
                f"Samples have {min(refused)}, but one that is packed must be a single sequence. Give each document "
                "as a sample; or batch rows of one length, with a Loader that has no max_tokens."
            )
        if wrong := [key for key in per_sample if key not in keys or key in _INPUTS]:
            raise InputError(
                f"per_sample names {wrong[0]!r}. Name only keys that the samples have beside their tokens: "
                f"{[key for key in keys if key not in _INPUTS]}."
            )

    def _add(self, key: str, values: list[Any], per_sample: bool) -> None:
        found = [_tensor(key, value) for value in values]
        rows = [row for row in found if row is not None]
        if len(rows) < len(found) or (per_sample and len({row.shape for row in rows}) > 1):
            self._listed[key] = values
            return
        if len(places := {row.device for row in rows}) > 1:
            raise InputError(f"The samples' {key} are on {sorted(map(str, places))}. Put them on one device.")
        if len(dtypes := {row.dtype for row in rows}) > 1:  # Or the type would follow a microbatch's samples.
            dtype = reduce(torch.promote_types, dtypes)
            rows = [row.to(dtype) for row in rows]
        if key in PER_DOCUMENT:
            rows = [row.squeeze() for row in rows]
        if key == self.key:
            self._read_lengths(rows)
        if per_sample or not any(row.ndim for row in rows):
            self._stacked[key] = rows
            return
        trailing = rows[0].shape[1:]
        for index, (row, length) in enumerate(zip(rows, self.lengths, strict=True)):
            if row.shape != (length, *trailing):
                raise InputError(
                    f"{self.name(index)} has {length} tokens, so its {key} needs the shape {[length, *trailing]}, but "
                    f"has {list(row.shape)}. If {key} has no entry for each token, name it in per_sample."
                )
        self._per_token[key] = rows

    def _read_lengths(self, rows: list[Tensor]) -> None:
        ndim, wanted = (1, "[tokens]") if self.key == "input_ids" else (2, "[tokens, hidden]")
        for index, row in enumerate(rows):
            if row.ndim != ndim or not row.shape[0]:
                raise InputError(
                    f"{self.name(index)} has {self.key} of shape {list(row.shape)}. It needs {wanted}, with a token "
                    "or more."
                )
        self.lengths = [row.shape[0] for row in rows]

    def _check_positions(self) -> None:
        """In a row of its own, a jump in the positions would begin a document. Beside `cu_seqlens` it does not."""
        positions = _torch.uncounted_numpy(torch.cat(self._per_token["position_ids"]).cpu())
        ends = np.cumsum(self.lengths)
        if positions.ndim == 1 and len(
            jumps := np.setdiff1d(np.flatnonzero(np.diff(positions) != 1) + 1, ends)
        ):
            index = int(np.searchsorted(ends, jumps[0], side="right"))
            raise InputError(
                f"{self.name(index)} has position_ids that jump or restart, which marks documents. Give each as a "
                "sample; or, for one sequence, add an attention_mask of ones."
            )


def _flattened(
    items: Sequence[Any], origin: Callable[[int], str]
) -> tuple[list[Mapping[str, Any]], list[int]]:
    samples, bounds = list[Mapping[str, Any]](), [0]
    for index, item in enumerate(items):
        members = item if isinstance(item, list | tuple) else [item]
        if not members or not all(isinstance(member, Mapping) for member in members):
            raise InputError(
                f"A sample must be a dict of the model's arguments, or a list of such dicts that stay together, but "
                f"number {origin(index)} is {item!r:.60}."
            )
        samples += members
        bounds.append(len(samples))
    return samples, bounds


def _tensor(key: str, value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        return value
    if (array := as_numbers(key, value)) is None:
        return None
    # Token files hold uint16, with which torch can do little, and are mapped read-only.
    wide = array.dtype.kind == "u" and (array.itemsize > 1 or key in ("input_ids", "targets"))
    return torch.from_numpy(np.require(array, np.int64 if wide else None, ["C", "W"]))


def _bytes(flat: Tensor) -> bytes:
    return _torch.uncounted_numpy(flat.contiguous().view(torch.uint8)).tobytes() if len(flat) else b""


def _chunks(rows: list[Tensor]) -> Iterator[Tensor]:
    """All the values, flat and on the host."""
    join = torch.cat if rows[0].ndim else torch.stack
    for start in range(0, len(rows), _CHUNK):
        yield join(rows[start : start + _CHUNK]).detach().flatten().cpu()
