"""The norm of each logical tensor's gradient and update, for logs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from parallel_core._weights.optimizer_state import box_slices
from parallel_core.comm.collectives import all_reduce
from parallel_core.comm.mesh import Mesh
from parallel_core.data_parallel.buckets import Bucket, BucketView
from parallel_core.data_parallel.copies import gather_over_shards
from parallel_core.data_parallel.norms import sum_of_squares


class TensorNorms(NamedTuple):
    """The 2-norms of one logical tensor in one step. They are the same at every layout.

    Attributes:
        grad: That of its gradient, unscaled and before clipping.
        update: That of the change in its master weights, with the weight decay. It is 0 in a skipped step.
    """

    grad: float
    update: float


class NormMeter:
    """Made between the reduction and the update, which may overwrite the gradients. It copies the masters."""

    def __init__(self, buckets: Sequence[Bucket], mesh: Mesh, divisor: Tensor | float) -> None:
        self._buckets, self._mesh = buckets, mesh
        self._grads, self._before = [], []
        for bucket in buckets:
            bucket.refresh_masters()
            self._grads.append(self._squares(bucket, _share(bucket, bucket.owned_grads)) / divisor**2)
            self._before.append(_share(bucket, bucket.masters).clone())

    def finish(self) -> dict[str, TensorNorms]:
        """Collective, after the update. It waits for the device."""
        mesh, totals = self._mesh, dict[str, tuple[float, float]]()
        for expert, group in ((False, mesh.dp_cp), (True, mesh.expert_dp)):
            names, squares = [], [torch.zeros(0, 2, dtype=torch.float64, device=mesh.device)]
            for bucket, grads, before in zip(self._buckets, self._grads, self._before, strict=True):
                if bucket.views[0].placement.held.sharding.expert == expert:
                    names += [box.name for view in bucket.views for box in view.placement.counted]
                    changes = self._squares(bucket, before.sub_(_share(bucket, bucket.masters)))
                    squares.append(torch.stack([grads, changes], 1))
            rows = list(zip(names, all_reduce(torch.cat(squares), group).wait().tolist(), strict=True))
            for theirs in gather_over_shards(rows, mesh, expert=expert):
                for name, (grad, update) in theirs:
                    so_far = totals.get(name, (0.0, 0.0))
                    totals[name] = so_far[0] + grad, so_far[1] + update
        return {name: TensorNorms(*map(math.sqrt, squares)) for name, squares in totals.items()}

    def _squares(self, bucket: Bucket, share: Tensor) -> Tensor:
        """For each box that counts here, the sum of squares of what this rank's share has of it."""
        device = self._mesh.device
        sums = [
            sum_of_squares(parts, device) for view in bucket.views for parts in _parts_by_box(view, share)
        ]
        return torch.stack(sums) if sums else torch.zeros(0, dtype=torch.float64, device=device)


def _share(bucket: Bucket, owned: Tensor) -> Tensor:
    return owned[bucket.share.start - bucket.owned.start :][: len(bucket.share)]


def _parts_by_box(view: BucketView, share: Tensor) -> list[list[Tensor]]:
    mine = view.in_share
    flat, span = (
        share[mine.start - view.bucket.share.start :],
        range(mine.start - view.start, mine.stop - view.start),
    )
    return [
        [part.view(flat) for part in box_slices([box], view.grad.shape, span)]
        for box in view.placement.counted
    ]
