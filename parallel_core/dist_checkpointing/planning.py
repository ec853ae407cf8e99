"""Decides which rank writes each element, from what every rank holds. Nothing here communicates.

Only rank 0 plans. A rank describes together the tensors that it holds alike, such as one weight of every layer,
and the planner treats those as one. So its work grows with ranks × kinds of tensor, not with ranks × tensors.
"""

from __future__ import annotations

import heapq
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from parallel_core._geometry.regions import Region, make_disjoint, tiling_fault
from parallel_core.dist_checkpointing.manifest import DTYPE_NAMES, DTYPES, Index, Piece, TensorInfo
from parallel_core.errors import CheckpointError

_GRAINS = 16  # Work is handed out in about this many parts for each rank.
_SMALLEST_CUT = 1 << 20  # Bytes. Smaller boxes are not cut, since every piece costs its readers a seek.


class Holding(NamedTuple):
    """What a rank has of one tensor. With `may_overlap`, other ranks' copies may be cut elsewhere.

    With `may_differ`, copies need not be equal, so their first holder writes all of it.
    """

    info: TensorInfo
    regions: tuple[Region, ...]
    may_overlap: bool = False
    may_differ: bool = False


class Claim:
    """One rank's holdings, as the text that it sends, and the key to the answer."""

    def __init__(self, holdings: Mapping[str, Holding]) -> None:
        alike: dict[Holding, list[str]] = defaultdict(list)
        for name, holding in holdings.items():
            alike[holding].append(name)
        self._names = list(alike.values())
        self.text = "\n".join(
            f"{json.dumps([DTYPE_NAMES[dtype], shape, may_overlap, may_differ, names])}\t{json.dumps(regions)}"
            for ((dtype, shape), regions, may_overlap, may_differ), names in alike.items()
        )

    def share(self, answer: str) -> Iterator[tuple[str, Region]]:
        """What this rank is to write."""
        for line, mask, start, size in json.loads(answer):
            region, chosen = Region(tuple(start), tuple(size)), int(mask, 16)
            yield from ((name, region) for bit, name in enumerate(self._names[line]) if chosen >> bit & 1)


@dataclass(eq=False)
class _TensorList:
    """A list of tensors that some ranks claim, with the line of each rank's claim that does so."""

    info: TensorInfo
    may_overlap: bool
    may_differ: bool
    bits: dict[str, int]
    holders: dict[Region, list[int]] = field(default_factory=lambda: defaultdict(list))
    lines: dict[int, int] = field(default_factory=dict)


@dataclass(eq=False)
class _Batch:
    """Tensors that get one tiling."""

    names: list[str]
    lists: tuple[_TensorList, ...]
    pieces: list[Piece]


class _Task(NamedTuple):
    """A box that several ranks could write, in `parts` parts of `cost` bytes."""

    cost: int
    parts: int
    batch: _Batch
    region: Region
    ranks: tuple[int, ...]


def plan(claims: Iterable[str]) -> tuple[Index, list[str]]:
    """From each rank's `Claim.text`: the index, in which file i is rank i's, and the answer for each rank."""
    lists, ranks = _collect(claims)
    lists_of: dict[str, list[_TensorList]] = defaultdict(list)
    for listed in lists:
        for name in listed.bits:
            lists_of[name].append(listed)
    kinds: dict[tuple[_TensorList, ...], list[str]] = defaultdict(list)
    for name, by in lists_of.items():
        kinds[tuple(by)].append(name)

    total = sum(
        len(names) * math.prod(s[0].info.shape) * s[0].info.dtype.itemsize for s, names in kinds.items()
    )
    grain = max(1, total // (ranks * _GRAINS))
    load, batches, tasks = [0] * ranks, [], []
    for kind, names in kinds.items():
        holders, itemsize = _holders(names[0], kind), kind[0].info.dtype.itemsize
        sole = [Piece(held[0], region) for region, held in holders.items() if len(held) == 1]
        copied = {region: held for region, held in holders.items() if len(held) > 1}
        for rank, region in sole:
            load[rank] += len(names) * region.numel * itemsize
        step = max(1, grain // (max(r.numel for r in copied) * itemsize)) if copied else len(names)
        for first in range(0, len(names), step):
            batch = _Batch(names[first : first + step], kind, list(sole))
            batches.append(batch)
            for region, held in copied.items():
                size = region.numel * itemsize
                parts = min(-(-size // max(grain, _SMALLEST_CUT)), _rows(region)[1])
                tasks.append(_Task(len(batch.names) * size // parts, parts, batch, region, held))
    _balance(tasks, load)
    return _index(batches), _answers(batches, ranks)


def _collect(claims: Iterable[str]) -> tuple[list[_TensorList], int]:
    """Text that many ranks repeat is parsed once."""
    lists: dict[str, _TensorList] = {}
    parsed: dict[str, list[Region]] = {}
    ranks = 0
    for rank, claim in enumerate(claims):
        ranks += 1
        for line, text in enumerate(claim.split("\n") if claim else ()):
            head, _, regions = text.rpartition("\t")
            if (listed := lists.get(head)) is None:
                dtype, shape, may_overlap, may_differ, names = json.loads(head)
                bits = {name: bit for bit, name in enumerate(names)}
                listed = _TensorList(TensorInfo(DTYPES[dtype], tuple(shape)), may_overlap, may_differ, bits)
                lists[head] = listed
            if regions not in parsed:
                parsed[regions] = [Region(tuple(start), tuple(size)) for start, size in json.loads(regions)]
            listed.lines[rank] = line
            for region in parsed[regions]:
                listed.holders[region].append(rank)
    return list(lists.values()), ranks


def _holders(name: str, lists: tuple[_TensorList, ...]) -> dict[Region, tuple[int, ...]]:
    """Regions that tile the tensor, with the ranks that hold each."""
    first = lists[0]
    merged: dict[Region, list[int]] = defaultdict(list)
    for listed in lists:
        if listed.info != first.info:
            one, other = (
                f"{s.info.dtype} of shape {list(s.info.shape)} on rank {min(s.lines)}"
                for s in (first, listed)
            )
            raise CheckpointError(
                f"{name} is {one}, but {other}. A tensor that is split must declare its Sharding."
            )
        for region, ranks in listed.holders.items():
            merged[region] += ranks
    holders = {
        region: (min(ranks),) if first.may_differ else tuple(ranks) for region, ranks in merged.items()
    }
    fault = tiling_fault(first.info.shape, list(holders))
    if fault and first.may_overlap:
        holders = {part: holders[region] for part, region in make_disjoint(holders)}
        fault = tiling_fault(first.info.shape, list(holders))
    if fault:
        raise CheckpointError(
            f"The ranks do not hold each element of {name} exactly once: {fault}. Check its Sharding, and "
            "that mesh= is the mesh that the model was built on."
        )
    return holders


def _rows(region: Region) -> tuple[int, int]:
    """The outermost dimension along which a region can be cut, and its extent."""
    return next(((dim, count) for dim, count in enumerate(region.size) if count > 1), (0, 1))


def _balance(tasks: list[_Task], load: list[int]) -> None:
    """Give each part, largest first, to the holder that has least to write so far."""
    heaps: dict[tuple[int, ...], list[tuple[int, int]]] = {}
    # Hashing thousands of ranks for each task would be slow.
    by_identity: dict[int, list[tuple[int, int]]] = {}
    for cost, parts, batch, region, ranks in sorted(tasks, key=lambda task: -task.cost):
        if id(ranks) not in by_identity:
            by_identity[id(ranks)] = heaps.setdefault(ranks, sorted((load[rank], rank) for rank in ranks))
        heap = by_identity[id(ranks)]
        taken: Counter[int] = Counter()
        for _ in range(parts):
            while heap[0][0] != load[rank := heap[0][1]]:
                heapq.heapreplace(heap, (load[rank], rank))
            load[rank] += cost
            taken[rank] += 1
        (dim, rows), done = _rows(region), 0
        for rank, count in taken.items():
            low, high = rows * done // parts, rows * (done + count) // parts
            part = region if count == parts else region.cut(dim, region.start[dim] + low, high - low)
            batch.pieces.append(Piece(rank, part))
            done += count


def _index(batches: list[_Batch]) -> Index:
    numbers: dict[tuple[Piece, ...], int] = {}
    found: dict[str, tuple[TensorInfo, int]] = {}
    for batch in batches:
        number = numbers.setdefault(tuple(sorted(batch.pieces, key=lambda piece: piece.region)), len(numbers))
        found |= dict.fromkeys(batch.names, (batch.lists[0].info, number))
    names = sorted(found)
    return Index({n: found[n][0] for n in names}, {n: found[n][1] for n in names}, list(numbers))


def _answers(batches: list[_Batch], ranks: int) -> list[str]:
    """Names go back as a mask over a line of the rank's own claim."""
    answers: list[list[object]] = [[] for _ in range(ranks)]
    lists_by_rank: dict[tuple[_TensorList, ...], dict[int, _TensorList]] = {}
    for batch in batches:
        if batch.lists not in lists_by_rank:
            lists_by_rank[batch.lists] = {rank: s for s in batch.lists for rank in s.lines}
        list_of = lists_by_rank[batch.lists]
        masks: dict[_TensorList, str] = {}
        for rank, region in batch.pieces:
            listed = list_of[rank]
            if listed not in masks:
                masks[listed] = f"{sum(1 << listed.bits[name] for name in batch.names):x}"
            answers[rank].append((listed.lines[rank], masks[listed], *region))
    return [json.dumps(answer) for answer in answers]
