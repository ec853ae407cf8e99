"""Carries the master weights of an earlier optimizer over to the one that takes its parameters."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import compress

import torch
from torch import Tensor

from parallel_core._autograd.grad_owners import owner_of
from parallel_core.comm.collectives import all_reduce
from parallel_core.comm.values import vote
from parallel_core.data_parallel.buckets import Bucket, BucketView
from parallel_core.data_parallel.param_gather import wait_param_gather


def close_earlier(parameters: Iterable[Tensor]) -> dict[Tensor, BucketView]:
    """Close the optimizers that have these parameters, and return their views of those with master weights."""
    views = [view for view in map(owner_of, parameters) if isinstance(view, BucketView)]
    for view in views:
        view.close_optimizer()
    for bucket in {view.bucket for view in views}:
        bucket.refresh_masters()
    return {view.parameter: view for view in views if view.bucket.has_masters}


def carry_masters(earlier: dict[Tensor, BucketView], buckets: Sequence[Bucket]) -> None:
    """Collective. Add to the new masters, which equal the weights, what rounding took off the earlier ones.

    The shares of the two optimizers need not line up. So each rank writes the remainders that it has into the
    idle gradient buffer, and a sum over the ranks brings each to its new owner. Both steps are exact.
    """
    pairs = {
        bucket: [
            (view, old)
            for view in bucket.views
            if (old := earlier.get(view.parameter)) is not None
            and (old.bucket.group.ranks, old.values.shape) == (bucket.group.ranks, view.values.shape)
        ]
        for bucket in buckets
    }
    wanted: list[Bucket] = []
    for group in dict.fromkeys(bucket.group for bucket in buckets):
        # An optimizer that was dropped may have been collected on some ranks only.
        members = [bucket for bucket in buckets if bucket.group == group]
        wanted += compress(members, vote([bool(pairs[each]) for each in members], group, torch.uint8).wait())
    for bucket in wanted:
        for view, old in pairs[bucket]:
            _write_remainders(view, old)
        all_reduce(bucket.grads, bucket.group).wait()
        bucket.masters.add_(bucket.owned_grads)
        bucket.grads.zero_()
        if not bucket.has_masters:  # The model was cast to fp32, so the weights themselves have changed.
            bucket.start_gather()
            wait_param_gather(bucket)


def _write_remainders(view: BucketView, old: BucketView) -> None:
    source, device, mine = old.bucket, view.values.device, old.in_share
    if not mine:
        return
    masters = source.masters[mine.start - source.owned.start : mine.stop - source.owned.start].to(device)
    rounded = source.values[mine.start : mine.stop].to(device)
    span = slice(mine.start - old.start, mine.stop - old.start)
    kept = (view.values.view(-1)[span] == rounded) & rounded.isfinite()
    view.grad.view(-1)[span] = torch.where(kept, masters - rounded, 0)
