"""Flat buffers of parameters and gradients, each reduced and gathered by one collective."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from parallel_core.comm.collectives import all_gather, all_reduce, reduce_scatter
from parallel_core.comm.pending import Pending, done
from parallel_core.data_parallel.copies import Placement
from parallel_core.data_parallel.slots import Slot

_ALIGNMENT = 16  # Elements. GPU matmuls and fused optimizers leave their fast paths on unaligned addresses.


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class Bucket:
    """Parameters of one dtype, device and data group, side by side. Each rank of the group has an equal share.

    Attributes:
        values: The parameters' own memory.
        grads: Their gradients, in at least fp32. After the reduction only `owned` is meaningful.
        share: This rank's 1/n of the elements.
        owned: The elements that this rank steps: its share, or all of them if the state is not sharded.
        masters: Their weights in at least fp32: a copy, or part of `values` if those are wide enough.
        position: The index in the model of its first parameter, which is about when forward needs it.
        late: Its gradients are not complete until the last backward has ended.
    """

    def __init__(self, placements: Sequence[Placement], position: int, *, sharded: bool) -> None:
        like, self.group = placements[0].held.tensor, placements[0].data_group
        self.position, self.sharded = position, sharded
        rooms, size = [], 0
        for each in placements:
            rooms.append(range(size, size + each.extent))
            size = _round_up(rooms[-1].stop, _ALIGNMENT)
        length = _round_up(size, _ALIGNMENT * self.group.size) // self.group.size
        self.values = torch.zeros(length * self.group.size, dtype=like.dtype, device=like.device)
        self.grads = torch.zeros_like(self.values, dtype=_wide(like.dtype))
        self.share = range(self.group.rank * length, (self.group.rank + 1) * length)
        self.owned = self.share if sharded else range(len(self.values))
        self._owned_values = self.values[self.owned.start : self.owned.stop]
        self.owned_grads = self.grads[self.owned.start : self.owned.stop]
        self.masters = self._owned_values.to(self.grads.dtype)
        self.has_masters = self.masters is not self._owned_values
        self.slots = [Slot(each, self, room) for each, room in zip(placements, rooms, strict=True)]
        self.late = any(slot.partial_boxes or slot.placement.tied for slot in self.slots)
        self.reduction: Pending[Tensor] | None = None
        self.gather: Pending[Tensor] | None = None
        self.compiled = False

    @staticmethod
    def clip(elements: range, bounds: range) -> range:
        """The part of `elements` inside `bounds`. If there is none, an empty range that lies inside them."""
        start = min(max(elements.start, bounds.start), bounds.stop)
        return range(start, max(start, min(elements.stop, bounds.stop)))

    def start_reduction(self) -> None:
        for slot in self.slots:
            slot.seal()
        if self.group.size == 1:
            self.reduction = done(self.grads)
        elif self.sharded:
            self.reduction = reduce_scatter(self.grads, self.group, out=self.owned_grads)
        else:
            self.reduction = all_reduce(self.grads, self.group)

    def refresh_masters(self) -> None:
        """Adopt weights that were changed from outside. Values are compared, as `.data` leaves no other trace."""
        if self.has_masters:
            unchanged = self.masters.to(self.values.dtype) == self._owned_values
            torch.where(unchanged, self.masters, self._owned_values, out=self.masters)

    def start_gather(self) -> None:
        """Send the stepped weights to the other ranks."""
        if self.sharded and self.group.size > 1:
            self.gather = all_gather(self._owned_values, self.group, out=self.values)


def make_buckets(placements: Sequence[Placement], *, limit: int, sharded: bool) -> list[Bucket]:
    """Buckets of about `limit` bytes of gradients, in the order in which backward should complete them."""
    filling: dict[object, list[int]] = {}
    room: dict[object, int] = {}
    full = []
    for index, each in reversed(list(enumerate(placements))):
        tensor, record = each.held.tensor, each.held.sharding
        kind = (record.expert, tensor.dtype, tensor.device, bool(record._partial_boxes), *each.sharers)
        filling.setdefault(kind, []).insert(0, index)
        room[kind] = room.get(kind, limit) - each.extent * _wide(tensor.dtype).itemsize
        if room[kind] <= 0:
            full.append(filling.pop(kind))
            del room[kind]
    buckets = [
        Bucket([placements[index] for index in members], members[0], sharded=sharded)
        for members in (*full, *filling.values())
    ]
    return sorted(buckets, key=lambda bucket: (bucket.late, -bucket.position))
