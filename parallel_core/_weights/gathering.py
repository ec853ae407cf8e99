"""Whole logical tensors out of the boxes that ranks hold, one tensor at a time."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from parallel_core._geometry.regions import Region, Shape, tiling_fault
from parallel_core._weights.logical import ShardedTensorInfo
from parallel_core.comm.collectives import all_to_all, broadcast
from parallel_core.comm.coordinator import announce, to_root
from parallel_core.comm.group import Group
from parallel_core.comm.pending import as_bytes, dtype_named
from parallel_core.errors import CheckpointError, LayoutError


class Part(NamedTuple):
    """The values at `start` of the logical tensor `name`, whose whole shape is `shape`."""

    name: str
    shape: Shape
    start: Shape
    values: Tensor


def require_values(held: Iterable[ShardedTensorInfo]) -> None:
    if name := next((entry.name for entry in held if entry.tensor.is_meta), None):
        raise CheckpointError(f"{name} is on the meta device. Call pc.initialize(module, seed=...) first.")


def parts_of(entry: ShardedTensorInfo, local: Tensor) -> list[Part]:
    """Views of the boxes in `local`, which is `entry.local` or is laid out like it, as its gradient is."""
    return [Part(box.name, box.shape, box.start, box.view(local)) for box in entry.sharding.boxes]


class Gatherer:
    """Constructing one is collective over `groups`, whose ranks between them hold the whole tensors.

    Parts are shared at once over all the groups but the last, and over the last as each tensor is asked for.
    A part that several ranks hold comes from the first.

    Attributes:
        shapes: The shape of every logical tensor that any rank has a part of, in the same order on all.
        dtypes: Their types.
    """

    def __init__(self, parts: Iterable[Part], groups: Sequence[Group], device: torch.device) -> None:
        *earlier, self._group = [group for group in groups if group.size > 1] or [Group()]
        if earlier:
            inner = Gatherer(parts, earlier, device)
            parts = [part for name in inner.shapes for part in inner._exchange(name, None)]
        self._device = device
        self._held = {(part.name, Region(part.start, tuple(part.values.shape))): part for part in parts}
        self.shapes: dict[str, Shape] = {}
        self.dtypes: dict[str, torch.dtype] = {}
        self._sources: dict[str, dict[Region, int]] = defaultdict(dict)
        for inventory, rank in self._inventories().items():
            for name, shape, kind, start, size in json.loads(inventory):
                theirs = tuple(shape), dtype_named(kind)
                first = self.shapes.setdefault(name, theirs[0]), self.dtypes.setdefault(name, theirs[1])
                if theirs != first:
                    raise LayoutError(
                        f"{name} is {first} on one rank and {theirs} on another. Declare its Sharding."
                    )
                self._sources[name].setdefault(Region(tuple(start), tuple(size)), rank)

    def _inventories(self) -> dict[str, int]:
        """Each distinct list of parts as JSON, with the first rank that has it. Data replicas add nothing."""
        mine = [
            [name, part.shape, str(part.values.dtype), *region] for (name, region), part in self._held.items()
        ]
        distinct: dict[str, int] = {}
        for rank, inventory in enumerate(to_root(json.dumps(mine), self._group)):
            distinct.setdefault(inventory, rank)
        return json.loads(announce(json.dumps(distinct), self._group))

    def gather(self, name: str, out: Tensor | None, *, to: int | None = None) -> None:
        """Collective. Copy a tensor into `out`, of any type. Only the rank `to` passes one; by default all do."""
        if fault := tiling_fault(
            self.shapes[name], [region for region in self._sources[name] if region.numel]
        ):
            raise LayoutError(
                f"The ranks do not hold each element of {name} exactly once: {fault}. Check its Sharding, and "
                "that split_over names every group that splits it."
            )
        parts = self._exchange(name, to)
        if out is not None:
            for _, shape, start, values in parts:
                out[Region(start, values.shape).within(Region.whole(shape))].copy_(values)

    def _exchange(self, name: str, to: int | None) -> list[Part]:
        """All the parts of a tensor, on the rank `to`. With `None`, rank 0 collects them and broadcasts them."""
        group, root, dtype = self._group, to or 0, self.dtypes[name]
        keeper = 0 if group.size == 1 else to  # A sole receiver uses its own parts where they lie.
        moving = {region: rank for region, rank in self._sources[name].items() if rank != keeper}
        send, sizes = [0] * group.size, [0] * group.size
        for region, rank in moving.items():
            sizes[rank] += region.numel * dtype.itemsize
        send[root] = sizes[group.rank]
        leaving = [self._held[name, region].values for region, rank in moving.items() if rank == group.rank]
        nothing = torch.empty(0, dtype=torch.uint8, device=self._device)
        data = torch.cat([nothing, *(as_bytes(values.to(self._device).contiguous()) for values in leaving)])
        data = all_to_all(
            data, group, send=send, receive=sizes if group.rank == root else [0] * group.size
        ).wait()
        if to is None:
            data = broadcast(data if group.rank == root else data.new_empty(sum(sizes)), group).wait()
        elif group.rank != to:
            return []
        parts = [self._held[name, region] for region in self._sources[name] if region not in moving]
        for region in moving:
            size = region.numel * dtype.itemsize
            values = (
                data[:size].view(dtype).view(region.size)
                if size
                else data.new_empty(region.size, dtype=dtype)
            )
            parts.append(Part(name, self.shapes[name], region.start, values))
            data = data[size:]
        return parts
