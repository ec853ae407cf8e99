"""Detects FSDP2, and reads a `DTensor`, such as one of its parameters, as boxes of a plain local tensor."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from parallel_core import _torch
from parallel_core._devices import default_device, host_list
from parallel_core._weights.boxes import Box
from parallel_core._weights.sharding import Sharding
from parallel_core.comm.group import Group
from parallel_core.errors import LayoutError


def is_dtensor(tensor: Tensor) -> bool:
    """That package is slow to import, and no instance can exist until someone has."""
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def under_fsdp(module: nn.Module) -> bool:
    """Whether FSDP2 manages any part of the module. It holds in forward too, where parameters look plain."""
    return any(map(is_fsdp_managed, module.modules()))


def is_fsdp_managed(module: nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def fsdp_groups(module: nn.Module) -> list[Group]:
    """The groups that shard and replicate the module's first `DTensor` parameter, if it has one.

    It first frees any weights that a forward left gathered, which are no `DTensor`s and may be out of date.
    """
    reshard(module)
    first: Any = next(filter(is_dtensor, module.parameters()), None)
    return [] if first is None else [Group(group) for group in first.device_mesh.get_all_groups()]


def holders(tensor: Any) -> list[int]:
    """The global ranks over which a `DTensor` is sharded or replicated, in ascending order."""
    known = vars(
        tensor.device_mesh
    )  # torch works `mesh` out anew each time, and each clipping asks for all weights.
    if "_holders" not in known:
        known["_holders"] = sorted(host_list(tensor.device_mesh.mesh.flatten()))
    return known["_holders"]


def is_first_replica(tensor: Any) -> bool:
    """Whether no earlier rank holds the same shard of a `DTensor`."""
    places = zip(tensor.device_mesh.get_coordinate(), tensor.placements, strict=True)
    return not any(at for at, placement in places if placement.is_replicate())


def local_part(tensor: Tensor) -> Tensor:
    """The plain tensor in this rank's memory, detached. Writing to it changes `tensor`."""
    return (tensor._local_tensor if is_dtensor(tensor) else tensor).detach()  # type: ignore[attr-defined]


def compute_device(tensor: Any) -> torch.device:
    """Where a parameter is when it is used. FSDP2 may keep its shards on the host until then."""
    offloaded = is_dtensor(tensor) and tensor.is_cpu and tensor.device_mesh.device_type != "cpu"
    return default_device() if offloaded else tensor.device


def reshard(module: nn.Module) -> None:
    """After a forward with no backward, FSDP2 leaves gathered copies in place of the real parameters."""
    for part in _torch.modules_run_by(module):
        if _torch.is_fsdp_unit(part):
            part.reshard()  # type: ignore[operator]


def shard_of(name: str, tensor: Any) -> tuple[list[range], tuple[Group, ...]]:
    """The indices that this rank holds along each dimension of a `DTensor`, and the groups that split it."""
    held, groups = [range(size) for size in tensor.shape], []
    for axis, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            continue
        if type(placement).__name__ != "Shard":
            raise LayoutError(
                f"{name} is a DTensor placed as {placement!r}, but only Shard and Replicate can be read. "
                "Redistribute it to one of those."
            )
        group = Group(tensor.device_mesh.get_group(axis), name="dtensor")
        chunk = -(-len(held[placement.dim]) // group.size)
        held[placement.dim] = held[placement.dim][group.rank * chunk : (group.rank + 1) * chunk]
        groups.append(group)
    return held, tuple(groups)


def narrow(name: str, tensor: Tensor, record: Sharding) -> Sharding:
    """From a record of `tensor`, the record of `local_part(tensor)`. They differ only for a `DTensor`."""
    if not is_dtensor(tensor):
        return record
    held, groups = shard_of(name, tensor)
    for group in () if record.expert else record.split_over:
        if len(shared := sorted(set(group.ranks).intersection(holders(tensor)))) > 1:
            raise LayoutError(
                f"FSDP2 takes ranks {shared[0]} and {shared[1]} for copies, but they hold different parts of {name}. "
                "Build the model again, and shard it with data_parallel.fully_shard."
            )
    boxes = [part for box in record.boxes if (part := _clip(box, held)) is not None]
    return replace(record, boxes=tuple(boxes), split_over=(*groups, *record.split_over))


def _clip(box: Box, held: list[range]) -> Box | None:
    """What lies in `held` of a box. It may be empty, but a stacked box that lies outside has no place at all."""
    origin = box._local_region.start
    stacked = len(origin) - len(box.size)
    if any(at not in mine for at, mine in zip(origin[:stacked], held, strict=False)):
        return None
    local = [at - mine.start for at, mine in zip(origin[:stacked], held, strict=False)]
    start, size = [], []
    for first, extent, at, mine in zip(box.start, box.size, origin[stacked:], held[stacked:], strict=True):
        low, high = max(at, mine.start), min(at + extent, mine.stop)
        start.append(first + low - at if high > low else first)
        local.append(low - mine.start if high > low else 0)
        size.append(max(high - low, 0))
    return replace(box, start=tuple(start), size=tuple(size), local_start=tuple(local))
