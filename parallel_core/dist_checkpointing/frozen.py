"""Fingerprints of the parameters that `trainable_only` leaves out, so that a load can tell another base model.

A fingerprint is the same at every layout. It has the sum of the elements' bit patterns, which notices a single
changed element, and a grid of samples, which notice reordering and can be compared across types.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from parallel_core._devices import host_list
from parallel_core._weights.boxes import Box
from parallel_core._weights.logical import ShardedTensorInfo
from parallel_core.dist_checkpointing.manifest import DTYPE_NAMES, DTYPES

# By name: a "dtype", a "shape", "samples" by their place in the grid, and [elements, sum] by box in "sums".
Fingerprints: TypeAlias = dict[str, dict[str, Any]]
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_GRIDS = {1: (16,), 2: (4, 4)}
_known_sums: WeakKeyDictionary[nn.Module, dict[tuple[str, Any], tuple[Any, int]]] = WeakKeyDictionary()


def fingerprints(parts: Iterable[tuple[str, ShardedTensorInfo, Box]], *, reuse: bool) -> Fingerprints:
    """This rank's parts of them, computed where the tensors lie.

    With `reuse`, a box is read in full only if it shows a change, so that repeated saves cost no pass.
    """
    held = [(name, entry, box, box.view(entry.local)) for name, entry, box in parts if math.prod(box.size)]
    grids = [_grid(box) for _, _, box, _ in held]
    picked = [view[index].flatten() for (*_, view), (index, _) in zip(held, grids, strict=True)]
    samples = _to_host([(values.real if values.is_complex() else values) for values in picked])
    found: Fingerprints = {}
    slots, unknown = [], []
    for (name, entry, box, view), (_, places), values in zip(held, grids, samples, strict=True):
        blank = {"dtype": DTYPE_NAMES[view.dtype], "shape": list(box.shape), "samples": {}, "sums": {}}
        finite = [value if math.isfinite(value) else 0 for value in values]
        found.setdefault(name, blank)["samples"].update(zip(places, finite, strict=True))
        owner, attribute = entry.places[0]
        known, key = _known_sums.setdefault(owner, {}), (attribute, (box.start, box.local_start))
        # A write through `.data` leaves the version as it was, but hardly the samples.
        stamp = None if view.is_inference() else (view.data_ptr(), entry.tensor._version, finite)
        if not reuse or stamp is None or known.get(key, (None, 0))[0] != stamp:
            bits = _INTEGERS[view.itemsize]
            unknown.append((known, key, stamp, view.view(bits).sum(dtype=bits)[None]))
        slots.append((found[name]["sums"], str(box.start), view.numel(), known, key))
    for (known, key, stamp, _), (total,) in zip(unknown, _to_host([u[-1] for u in unknown]), strict=True):
        known[key] = stamp, total
    for sums, start, count, known, key in slots:
        sums[start] = [count, known[key][1]]
    return found


def _grid(box: Box) -> tuple[tuple[slice, ...], list[str]]:
    """The index of the samples that lie in a box, and their places in the whole tensor's grid."""
    counts = (*_GRIDS.get(len(box.shape), (2, 2, 2, 2)), *[1] * len(box.shape))
    index, spans = [], []
    for whole, start, size, count in zip(box.shape, box.start, box.size, counts, strict=False):
        step = -(-whole // count)
        first = (step // 2 - start) % step
        index.append(slice(first, size, step))
        spans.append([str(at // step) for at in range(start + first, start + size, step)])
    return tuple(index), [",".join(place) for place in itertools.product(*spans)]


def _to_host(rows: list[Tensor]) -> list[list[Any]]:
    """With one wait for each device and type, and not one for each row."""
    alike = defaultdict(list)
    for row in rows:
        alike[row.device, row.dtype].append(row)
    flat = {kind: iter(host_list(torch.cat(members))) for kind, members in alike.items()}
    return [list(itertools.islice(flat[row.device, row.dtype], len(row))) for row in rows]


def merge_into(merged: Fingerprints, theirs: Fingerprints) -> None:
    """Add another rank's parts. Of a box that both hold, the first rank's stays."""
    for name, part in theirs.items():
        known = merged.setdefault(name, part)
        for table in ("samples", "sums"):
            for place, value in part[table].items():
                known[table].setdefault(place, value)


def finished(part: Mapping[str, Any]) -> dict[str, Any]:
    """What is stored, from the parts of all ranks. The sum is `None` if they do not hold the whole tensor."""
    count, total = map(sum, zip(*part["sums"].values(), strict=True))
    total %= 1 << 8 * DTYPES[part["dtype"]].itemsize
    known = {key: part[key] for key in ("dtype", "shape", "samples")}
    return known | {"sum": f"{total:x}" if count == math.prod(part["shape"]) else None}


def differing(stored: Mapping[str, Any], parts: Fingerprints) -> Iterator[str]:
    """The names whose parts do not belong to the stored fingerprints."""
    for name, part in parts.items():
        old, new = stored[name], finished(part)
        kinds = [DTYPES[old["dtype"]], DTYPES[new["dtype"]]]
        limits = [torch.finfo(kind) for kind in kinds if kind.is_floating_point and kinds[0] != kinds[1]]
        relative = max((limit.eps for limit in limits), default=0)
        absolute = max((limit.eps * limit.tiny for limit in limits), default=0)
        if (
            old["shape"] != new["shape"]
            or (kinds[0] == kinds[1] and None not in (old["sum"], new["sum"]) and old["sum"] != new["sum"])
            or not all(
                math.isclose(old["samples"].get(place, value), value, rel_tol=relative, abs_tol=absolute)
                for place, value in new["samples"].items()
            )
        ):
            yield name
