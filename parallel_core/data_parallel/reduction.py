"""Sums the buckets over the data ranks, during the last backward or after it.

Each group's buckets go in one fixed order. A bucket that is complete waits for those before it, and whatever
has not gone when backward ends goes then. So data decides when a collective starts, never whether or in what
order.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakSet

import torch

from parallel_core._devices import host_list
from parallel_core._weights.sharding import Box, sum_partial_boxes
from parallel_core.comm.collectives import all_reduce
from parallel_core.comm.group import Group
from parallel_core.data_parallel.buckets import Bucket, BucketView
from parallel_core.errors import InputError

_live: WeakSet[Reducer] = WeakSet()


class Reducer:
    """Owns the gradients of the buckets' parameters, from construction until `close`."""

    def __init__(self, buckets: list[Bucket]) -> None:
        self.buckets = buckets
        self.views = [view for bucket in buckets for view in bucket.views]
        # Buckets may be cut differently on each tp rank, but names are in the same order on all.
        self._deferring = sorted((view for view in self.views if view.partial_boxes), key=lambda s: s.name)
        self._overlapping = False
        for view in self.views:
            view.attach()
            view.on_finish = self._finish
        self._rewind()
        _live.add(self)

    def _rewind(self) -> None:
        self._queues: dict[Group, deque[Bucket]] = {}
        self._open = {bucket: len(bucket.views) for bucket in self.buckets}
        self._all_started = False
        for bucket in self.buckets:
            self._queues.setdefault(bucket.group, deque()).append(bucket)
            bucket.reduction = None

    @contextmanager
    def overlapping(self) -> Iterator[None]:
        if self._overlapping or self._all_started:
            raise InputError(
                "last_backward() was entered twice in one step. Put only the last backward pass in it, and "
                "follow it with optimizer.step() or optimizer.zero_grad()."
            )
        shared = {group for group in self._queues if group.size > 1}
        if any(other._overlapping and shared & other._queues.keys() for other in _live):
            # Data would decide how two optimizers' buckets interleave on one group. These go in `step`.
            yield
            return
        self._overlapping = True
        try:
            yield
            if self._overlapping:  # Else the step was taken inside the context.
                self._start_all()
        finally:
            self._overlapping = False

    def _finish(self, view: BucketView) -> None:
        if not self._overlapping or view.final:
            return
        view.sync_grad()
        view.final = True
        self._open[view.bucket] -= 1
        queue = self._queues[view.bucket.group]
        while queue and not self._open[queue[0]] and not any(s.partial_boxes for s in queue[0].views):
            queue.popleft().start_reduction()

    def _start_all(self) -> None:
        if self._all_started:
            return
        self._all_started = True
        parts: list[tuple[Box, torch.Tensor]] = []
        for view in self._deferring:
            view.sync_grad()
            parts += zip(view.partial_boxes, view.partials(), strict=True)
        parts.sort(key=lambda part: -part[1].element_size())  # All are sent in the dtype of the first.
        sum_partial_boxes(parts)
        for bucket in self.buckets:
            if bucket.reduction is None:
                bucket.start_reduction()
        for queue in self._queues.values():
            queue.clear()

    def complete(self) -> None:
        """Finish every sum, and learn which parameters have a gradient on any data rank."""
        for view in self.views:
            view.sync_grad()  # It may refuse an edit, and the step can be taken again if nothing has been sent.
        self._start_all()
        votes = []
        for group in self._queues:
            views = [view for view in self.views if view.bucket.group == group]
            # The host knows these, so they travel between hosts and no device waits.
            flags = torch.tensor([view.sync_grad() for view in views], dtype=torch.uint8, device="cpu")
            votes.append((views, all_reduce(flags, group, op="max")))
        self._wait()
        for views, vote in votes:
            for view, used in zip(views, host_list(vote.wait()), strict=True):
                view.used = bool(used)
                if not used:  # It may have been discarded after its reduction began.
                    view.shard_grad.zero_()

    def clear(self) -> None:
        """Forget all gradients."""
        self._wait()
        self._overlapping = self._overlapping and not self._all_started
        for view in self.views:
            view.clear()
        self._rewind()

    def close(self) -> None:
        self._wait()
        for view in self.views:
            view.detach()
            view.on_finish = lambda view: None
        for bucket in self.buckets:
            bucket.views = []  # They refer back to it, and the memory should not wait for a collection.

    def _wait(self) -> None:
        for bucket in self.buckets:
            if bucket.reduction is not None:
                bucket.reduction.wait()
