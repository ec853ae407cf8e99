"""The QK clip (Kimi K2, 2025): after a step, each attention head's weights shrink until its logits fit a bound.

A mixer takes part through `heads`, `qk_clip_rows()` and an attribute `max_logits`, which it hands to `attention`.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from parallel_core._devices import to_device
from parallel_core._geometry.regions import regions_of_span
from parallel_core.comm.collectives import all_reduce
from parallel_core.comm.mesh import Mesh
from parallel_core.comm.values import fail_together, gather_values
from parallel_core.data_parallel.shards import ShardedState
from parallel_core.data_parallel.update import Shard
from parallel_core.errors import ConfigError


class QKClip:
    """Making one is collective, and changes nothing in the model until `attach`."""

    def __init__(self, model: nn.Module, sharded: ShardedState, mesh: Mesh, limit: float) -> None:
        self._mesh, self._limit = mesh, limit
        mixers: list[Any] = [part for part in model.modules() if hasattr(type(part), "qk_clip_rows")]
        counts = [mixer.heads for mixer in mixers]
        self._peaks = torch.zeros(sum(counts), dtype=torch.float64, device=mesh.device)
        self._watched = dict(zip(mixers, self._peaks.split(counts or 1), strict=False))
        self._shards: list[Shard] = []
        self._blocks: list[Tensor] = []
        # For each row of the blocks: its place in the peaks, and its power.
        self._rows: list[tuple[int, float]] = []
        with fail_together(mesh.world):
            for mixer, peaks in self._watched.items():
                self._add(mixer.qk_clip_rows(), int(peaks.storage_offset()), sharded)
        if not any(gather_values(bool(self._shards), mesh.pp)):
            raise ConfigError(
                "qk_clip found no attention layer whose query or key weights are trained. It serves Attention, "
                "LatentAttention and mixers with qk_clip_rows(). Leave it out."
            )
        table = to_device(
            torch.tensor(self._rows, dtype=torch.float64, device="cpu").view(-1, 2), mesh.device
        )
        self._heads, self._powers, self._rows = table[:, 0].long(), table[:, 1], []

    def _add(
        self, rows: Mapping[Tensor, list[tuple[int, float]]], first_head: int, sharded: ShardedState
    ) -> None:
        for parameter in (parameter for parameter in rows if parameter in sharded.views):
            view, mine = sharded.views[parameter], rows[parameter]
            if view.placement.tied or len(mine) != len(parameter):
                raise ConfigError(
                    f"qk_clip needs a head and a power for each of the {len(parameter)} rows of {view.name}, and "
                    f"no copy of it on another pipeline stage. qk_clip_rows() gave {len(mine)}."
                )
            self._shards.append(sharded.shards[parameter])
            regions = regions_of_span(tuple(parameter.shape), view.span.start, view.span.stop)
            blocks = view.unpadded(view.shard).split([region.numel for region in regions] or 1)
            for (start, size), block in zip(regions, blocks, strict=False):
                self._blocks.append(block.view(size[0], -1))
                self._rows += [
                    (first_head + head, power) for head, power in mine[start[0] : start[0] + size[0]]
                ]

    def attach(self) -> None:
        for mixer, peaks in self._watched.items():
            mixer.max_logits = peaks

    def detach(self) -> None:
        for mixer, peaks in self._watched.items():
            if mixer.max_logits is peaks:
                mixer.max_logits = None

    def reset(self) -> None:
        """Forget the logits, with the gradients that they came with."""
        self._peaks.zero_()

    def apply(self, skip: Tensor) -> None:
        """Collective over a pipeline stage. Shrink this rank's shards of the masters and the weights."""
        if not self._watched:
            return
        peaks = all_reduce(self._peaks, self._mesh.tp, op="max").wait()
        peaks = all_reduce(peaks, self._mesh.dp_cp, op="max").wait()
        shrink = torch.where((peaks > self._limit) & ~skip, self._limit / peaks, 1)
        factors = (shrink[self._heads] ** self._powers).split([len(block) for block in self._blocks] or 1)
        narrow = [shard for shard in self._shards if shard.weight is not shard.master]
        for _, master, _, weight in narrow:  # A step that passed a weight by has not adopted an edit of it.
            torch.where(master.to(weight.dtype) == weight, master, weight, out=master)
        for block, factor in zip(self._blocks, factors, strict=False):
            block.mul_(factor[:, None].to(block.dtype))
        for shard in narrow:
            shard.weight.copy_(shard.master)
