"""Whole logical tensors out of a sharded module, one at a time."""

from __future__ import annotations

import json

import torch
from torch import Tensor, nn

from parallel_core._geometry.regions import Region
from parallel_core.comm.collectives import all_to_all
from parallel_core.comm.group import Group
from parallel_core.comm.pending import as_bytes
from parallel_core.comm.values import fail_together
from parallel_core.dist_checkpointing.coordinator import announce, to_root
from parallel_core.dist_checkpointing.entries import describe
from parallel_core.dist_checkpointing.manifest import Index
from parallel_core.dist_checkpointing.planning import plan

_KEY = "model"


class Gatherer:
    """Constructing one is collective. The plan of a save says which rank sends each element.

    Attributes:
        tensors: The type and shape of every logical tensor of the whole module.
    """

    def __init__(self, module: nn.Module, world: Group, device: torch.device) -> None:
        self._world, self._device = world, device
        with fail_together(world):
            self._contents = describe({_KEY: module}, world.rank)
        claims, text = to_root(self._contents.claim().text, world), ""
        with fail_together(world):
            if world.rank == 0:
                text = json.dumps(plan(claims)[0].to_json())
        self._index = Index.from_json(json.loads(announce(text, world)), world.size)
        self.tensors = {name.removeprefix(f"{_KEY}/"): info for name, info in self._index.tensors.items()}

    def gather(self, name: str, to: int, out: Tensor | None) -> None:
        """Collective. Copy a tensor into `out`, which only the rank `to` passes. It may have another type."""
        dtype, shape = self.tensors[name]
        name, rank = f"{_KEY}/{name}", self._world.rank
        pieces = sorted(self._index.pieces(name))
        leaving = [self._contents.view(name, region) for source, region in pieces if source == rank != to]
        send, receive = [0] * self._world.size, [0] * self._world.size
        send[to] = sum(view.nbytes for view in leaving)
        for source, region in pieces:
            receive[source] += region.numel * dtype.itemsize if rank == to != source else 0
        nothing = torch.empty(0, dtype=torch.uint8, device=self._device)
        data = torch.cat([nothing, *(as_bytes(view.to(self._device).contiguous()) for view in leaving)])
        arrived = all_to_all(data, self._world, send=send, receive=receive).wait()
        if out is None:
            return
        for source, region in pieces:
            if source == rank:
                values = self._contents.view(name, region)
            else:
                size = region.numel * dtype.itemsize
                values, arrived = arrived[:size].view(dtype).view(region.size), arrived[size:]
            out[region.within(Region.whole(shape))].copy_(values)
