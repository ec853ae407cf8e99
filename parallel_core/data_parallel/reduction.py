"""Sums the buckets over the data ranks, during the last backward or after it.

Each group's buckets go in one fixed order. A bucket that is complete waits for those before it, and whatever
has not gone when backward ends goes then. So data decides when a collective starts, never whether or in what
order. A round that has begun is finished even if a rank fails or throws its gradients away, and only `step` tells the
others of that. So the caller's own collectives between backward and `step` keep their place in the order too.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple
from weakref import WeakSet

import torch

from parallel_core._weights.boxes import Box
from parallel_core._weights.partial_grads import sum_partial_boxes
from parallel_core.comm.group import Group
from parallel_core.comm.values import agreeing
from parallel_core.data_parallel.agreement import FACTOR, advice_on
from parallel_core.data_parallel.buckets import Bucket, BucketView
from parallel_core.data_parallel.votes import Vote
from parallel_core.errors import CommError, InputError, ParallelCoreError

_live: WeakSet[Reducer] = WeakSet()


class Reduced(NamedTuple):
    """Whether the sums can be stepped with, and the error to raise if someone is to blame."""

    sound: bool
    error: Exception | None = None


class Reducer:
    """Owns the gradients of the buckets' parameters, from construction until `close`."""

    def __init__(self) -> None:
        self.buckets: list[Bucket] = []
        self._overlapping = False
        self._discarded: set[Group] = (
            set()
        )  # This rank has thrown their last round away, and has yet to say so.
        self._failed = False  # An error has ended `overlapping`, and `discard` has not been called since.
        self.add([])
        _live.add(self)

    def add(self, buckets: list[Bucket]) -> None:
        """Take these buckets' parameters too. All go in the order in which backward should complete them."""
        self.buckets = sorted(self.buckets + buckets, key=lambda bucket: (bucket.late, -bucket.position))
        self.views = [view for bucket in self.buckets for view in bucket.views]
        # Buckets may be cut differently on each tp rank, but names are in the same order on all.
        self._deferring = sorted((view for view in self.views if view.partial_boxes), key=lambda s: s.name)
        self._views_of: dict[Group, list[BucketView]] = {}
        for view in self.views:
            self._views_of.setdefault(view.bucket.group, []).append(view)
        for view in (view for bucket in buckets for view in bucket.views):
            view.attach()
            view.on_finish = self._finish
        self._rewind()

    @property
    def begun(self) -> bool:
        """Whether `overlapping` has been entered since the last step."""
        return self._overlapping or self._all_started or any(view.final for view in self.views)

    def _rewind(self, *, without: Collection[Group] = ()) -> None:
        self._queues: dict[Group, deque[Bucket]] = {}
        self._open = {bucket: len(bucket.views) for bucket in self.buckets}
        self._all_started = False
        for bucket in self.buckets:
            if bucket.group not in without:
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
        # Data would decide how two optimizers' buckets interleave on one group. These go in `step`, as they do
        # if this rank can't know yet whether the others will start another round.
        if self._discarded or any(other._overlapping and shared & other._queues.keys() for other in _live):
            yield
            return
        self._overlapping = True
        try:
            yield
            if self._overlapping:  # Else the step was taken inside the context.
                self._start_all()
        except Exception as error:
            if self._overlapping and shared and not isinstance(error, CommError):
                self._failed = True
                self._send_rest(shared)  # With no wait, which could keep the error from the caller.
            raise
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
            if bucket.reduction is None and bucket.group in self._queues:
                bucket.start_reduction()
        for queue in self._queues.values():
            queue.clear()

    def complete(self, digest: int, facts: Callable[[], Mapping[str, Any]]) -> Reduced:
        """Finish every sum, and learn which parameters have a gradient on any data rank.

        Args:
            digest: Stands for the settings on which the data ranks must agree.
            facts: Gives those settings by name. It is called only to explain a disagreement.
        """
        abandoned, failed = self._report_discarded()
        for view in self.views:
            view.sync_grad()  # It may refuse an edit, and the step can be taken again if nothing has been sent.
        self._start_all()
        votes = {}
        for group in self._queues:
            views = self._views_of[group]
            factors = [view.edits.factor if view.sync_grad() else None for view in views]
            objects = any(view.edits.refused for view in views)
            votes[group] = Vote(group, factors, stepping=True, objects=objects, digest=digest)
        self._wait()
        tallies = {group: vote.wait() for group, vote in votes.items()}
        sound, error = not abandoned and not failed, None
        for group, tally in tallies.items():
            for view, used in zip(self._views_of[group], tally.used, strict=True):
                view.used = used
                if not used:  # It may have been discarded after its reduction began.
                    view.shard_grad.zero_()
            if tally.discarding:
                sound = False
            elif tally.disputed:
                try:
                    self._explain(group, facts)
                except ParallelCoreError as found:
                    sound, error = False, error or found
        return Reduced(sound, error)

    def _report_discarded(self) -> tuple[set[Group], bool]:
        """The groups that are stepping with a round that this rank has discarded; and whether it has lost one."""
        if failed := self._failed:
            self.discard()
        if not self._discarded:
            return set(), failed
        groups = [group for group in self._views_of if group in self._discarded]
        votes = [Vote(group, [None] * len(self._views_of[group]), stepping=False) for group in groups]
        abandoned = {group for group, vote in zip(groups, votes, strict=True) if vote.wait().stepping}
        self._discarded = set()
        self._rewind(without=abandoned)
        return abandoned, failed

    def _explain(self, group: Group, facts: Callable[[], Mapping[str, Any]]) -> None:
        with agreeing(group, who="Data ranks", advice=advice_on) as stated:
            for view in (view for view in self._views_of[group] if view.sync_grad()):
                if view.edits.refused:
                    raise InputError(view.edits.refused)
                stated[f"{FACTOR} the .grad of {view.name}"] = view.edits.factor
            stated |= facts()

    def discard(self) -> None:
        """Forget all gradients. If some have left, finish the round, which the other ranks are in."""
        begun = {each.group for each in self.buckets if each.reduction is not None and each.group.size > 1}
        if begun:
            self._send_rest(begun)
            self._discarded |= begun
            self._overlapping = False
        self._failed = False
        self.clear()

    def _send_rest(self, groups: set[Group]) -> None:
        """Send zeros in place of the buckets that have not left."""
        self._all_started = True
        for bucket in self.buckets:
            if bucket.reduction is None and bucket.group in groups:
                for view in bucket.views:
                    view.clear()
                bucket.start_reduction()

    def clear(self) -> None:
        """Forget all gradients, at the end of a round."""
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
