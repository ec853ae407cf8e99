"""Rare comparisons between ranks, through the job's key-value store.

A collective would hang if one rank stayed away, as a data rank with no batch or one that evaluates alone may. Here the
first rank to arrive leaves its report, and each later one compares its own with that. So what a rank sends does not
depend on the size of the job, and it waits for the others only to learn their verdict.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from parallel_core import _torch
from parallel_core.comm.group import Group
from parallel_core.comm.values import disagreement
from parallel_core.errors import CommError

_AGREED, _EXPIRED = "agreed", "expired"


def is_due(count: int) -> bool:
    """Whether the step or call of this number is checked: 1, 2, 3, 16, 64, 256 and so on."""
    return 0 < count <= 3 or (count >= 16 and count.bit_count() == 1 and count.bit_length() % 2 == 1)


@contextmanager
def unobserved() -> Iterator[None]:
    """The checks are no part of a steady step, so counts of operations and of host syncs leave them out."""
    with _torch.disable_current_modes(), torch.no_grad():
        yield


class Report(NamedTuple):
    """What one rank says on one topic.

    Attributes:
        values: JSON values by name.
        judge: Given the values of two ranks by global rank, it returns what is wrong, or `None`.
    """

    values: Mapping[str, Any]
    judge: Callable[[dict[int, Mapping[str, Any]]], str | None]


def facts(values: Mapping[str, Any], who: str, advice: str) -> Report:
    """A report of facts, each under a phrase that names it. Ranks that state the same fact must agree on it."""
    return Report(values, lambda ranks: disagreement(ranks, who, advice))


class Checks:
    """One object's comparisons with its counterparts on other ranks of `world`."""

    def __init__(self, world: Group) -> None:
        self._world, self._rank = world, world.ranks[world.rank]
        self.enabled = world.size > 1 and not world._simulated
        self._older_alarm = ""
        if self.enabled:
            with suppress(dist.DistError):
                self._older_alarm = _read(self._store(), "alarm")

    def number(self, kind: str) -> int:
        """Count one more event of a kind on this rank. Ranks in step get the same number."""
        with suppress(dist.DistError):
            return self._store().add(f"{kind}/{self._rank}", 1)
        return 0

    def compare(
        self, name: str, reports: Mapping[str, Report], *, ranks: int, patience: float, era: object = None
    ) -> None:
        """Raise `CommError` on all that take part if two reports on one topic do not fit.

        Args:
            name: The same on the ranks that take part, and never used again.
            reports: This rank's, by topic.
            ranks: How many take part.
            patience: The seconds to wait for them. Ranks that come later still compare, and raise alone.
            era: A JSON value. A rank that comes late compares only with a report of its own era, since it may be at
                another point of its program.
        """
        # The store may have ended with a rank that is done. A rank that has failed shows in the next collective.
        with suppress(dist.DistError):
            job = self._store()
            store = dist.PrefixStore(name, job)
            left = []
            for topic, (values, judge) in reports.items():
                mine = json.dumps([self._rank, era, values])
                first, their_era, theirs = json.loads(store.compare_set(f"topic/{topic}", "", mine))
                _, own_era, ours = json.loads(mine)
                if first == self._rank:
                    left.append(f"topic/{topic}")
                elif (fault := judge({first: theirs, self._rank: ours})) and (
                    own_era == their_era or _read(store, "verdict") != _EXPIRED
                ):
                    self._fail(job, store, json.dumps([name, self._rank, fault]))
            if store.add("arrived", 1) == ranks:
                store.compare_set("verdict", "", _AGREED)
            if self._await_verdict(job, store, patience) == _AGREED:
                for key in left:
                    store.delete_key(key)

    def _fail(self, job: dist.Store, store: dist.Store, alarm: str) -> None:
        """The alarm is for the ranks that will wait for this one in another comparison."""
        first = store.compare_set("verdict", "", alarm).decode()
        if first in (alarm, _EXPIRED):
            job.set("alarm", first := alarm)
        self._raise(first)

    def _await_verdict(self, job: dist.Store, store: dist.Store, patience: float) -> str:
        # `Store.wait` would hold the connection that other threads share, and log its timeout.
        start = time.monotonic()
        while not (verdict := _read(store, "verdict")):
            waited = time.monotonic() - start
            if waited > patience:
                store.compare_set("verdict", "", _EXPIRED)
            elif waited > 1 and (alarm := self._new_alarm(job)):
                self._raise(alarm)
            time.sleep(min(1e-4 + waited / 4, 0.25))
        if verdict not in (_AGREED, _EXPIRED):
            self._raise(verdict)
        return verdict

    def _new_alarm(self, job: dist.Store) -> str:
        alarm = _read(job, "alarm")
        return "" if alarm == self._older_alarm or job.check([f"raised/{self._rank}/{alarm}"]) else alarm

    def _raise(self, alarm: str) -> None:
        # The user may catch the error and mend its cause. No other object's checks may then raise it again.
        with suppress(dist.DistError):
            self._store().set(f"raised/{self._rank}/{alarm}", "1")
        raise CommError(json.loads(alarm)[-1])

    def _store(self) -> dist.Store:
        group: Any = self._world.process_group
        return dist.PrefixStore("checks", group.get_group_store())


def _read(store: dist.Store, key: str) -> str:
    return store.get(key).decode() if store.check([key]) else ""
