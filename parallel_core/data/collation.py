"""Joins samples into a microbatch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parallel_core._geometry.partition import round_up
from parallel_core.data.objective import IGNORED
from parallel_core.errors import InputError, require_positive

Arrays = dict[str, Any]
"""Arrays, and lists of what is no number."""
PER_DOCUMENT = ("prefix_lengths", "pair_targets")
_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_OF_THE_MODEL = (
    *_PER_TOKEN,
    *PER_DOCUMENT,
    "targets",
    "cu_seqlens",
    "inputs_embeds",
    "expert_ids",
    "sample_ids",
)


def collate(samples: Sequence[Mapping[str, Any]], *, trim: int | None = None) -> dict[str, Any]:
    """A model's keyword arguments from some samples. It can be the `collate_fn` of a plain `DataLoader`.

    Rows are stacked, `cu_seqlens` are counted on through the rows, and per-document values are joined. An
    attention mask that hides nothing is left out, which lets attention take its fastest path. Values that are no
    numbers, such as strings, come as a list.

    Args:
        samples: Dicts of arrays or tensors.
        trim: Cut off the padding that all rows share, leaving a multiple of this many tokens. It cuts the
            ids, masks, positions, token types and `targets`, and no key of your own. Padding with a target stays.
    """
    if trim is not None:
        require_positive(trim=trim)
    return as_tensors(join(samples, trim))


def as_tensors(batch: Arrays) -> dict[str, Any]:
    return {
        key: value if isinstance(value, list) else torch.from_numpy(value) for key, value in batch.items()
    }


def join(samples: Sequence[Mapping[str, Any]], trim: int | None) -> Arrays:
    """`collate`, as arrays."""
    for sample in samples:
        if not isinstance(sample, Mapping):
            raise InputError(
                f"A sample must be a dict of the model's arguments, but is a {type(sample).__name__}. Wrap a "
                "TokenFile in an objective, such as CausalLM. Samples that stay together need a Loader's max_tokens."
            )
        if sample.keys() != samples[0].keys():
            raise InputError(
                f"One sample has the keys {sorted(samples[0])} and another {sorted(sample)}. Blend only datasets "
                "of one architecture and packing."
            )
    columns: Arrays = {key: [as_numbers(key, sample[key]) for sample in samples] for key in samples[0]}
    others = [key for key, rows in columns.items() if any(row is None for row in rows)]
    columns = {key: rows for key, rows in columns.items() if key not in others}
    batch = {key: _joined(key, rows) for key, rows in columns.items() if not key.endswith("cu_seqlens")}
    for prefix in ("", "decoder_"):
        mask, ids, bounds = (f"{prefix}{name}" for name in ("attention_mask", "input_ids", "cu_seqlens"))
        if trim and mask in batch and batch[mask].ndim == 2:
            needed = batch[mask] != 0
            has_targets = bool(prefix) or "decoder_input_ids" not in batch
            if has_targets and "targets" in batch and batch["targets"].shape == needed.shape:
                needed |= batch["targets"] != IGNORED  # Or the loss would depend on which rows are together.
            used = int(needed.nonzero()[1].max(initial=0)) + 1
            for key in batch.keys() & {*(prefix + name for name in _PER_TOKEN), *["targets"] * has_targets}:
                batch[key] = np.ascontiguousarray(batch[key][:, : round_up(used, trim)])
        if bounds in columns:
            width = batch[ids].shape[1]
            starts = [row[:-1] + index * width for index, row in enumerate(columns[bounds])]
            batch[bounds] = np.concatenate([*starts, [len(samples) * width]]).astype(np.int32)
        if mask in batch and batch[mask].all():
            del batch[mask]
    return batch | {key: [sample[key] for sample in samples] for key in others}


def emptied(batch: Arrays) -> Arrays:
    """A microbatch of no rows, with the widths of `batch`."""
    return {key: value[:0] for key, value in batch.items() if not key.endswith("cu_seqlens")}


def as_numbers(key: str, value: Any) -> np.ndarray | None:
    """`value` as an array, or `None` if it is some other object that only the user's own code will read."""
    with suppress(TypeError, ValueError, RuntimeError):
        if (array := np.asarray(value)).dtype.kind in "biuf":
            return array
    if not isinstance(value, Tensor) and str(key).removeprefix("decoder_") not in _OF_THE_MODEL:
        return None
    raise InputError(
        f"A sample's {key} is {value!r:.60}. It must hold numbers that NumPy can read, on the CPU: convert it, "
        "or leave it out."
    )


def _joined(key: str, rows: list[np.ndarray]) -> np.ndarray:
    if key in PER_DOCUMENT:
        return np.concatenate([row.reshape(-1) for row in rows])
    if len(shapes := {row.shape for row in rows}) > 1:
        raise InputError(
            f"{key} has the shapes {sorted(shapes)} in one microbatch. Pad samples to one length, or pack them: "
            "give the Loader max_tokens."
        )
    return np.stack(rows)
