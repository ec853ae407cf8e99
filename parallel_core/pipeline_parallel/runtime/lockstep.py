"""Frees the ranks that a failed run has left waiting on another axis, such as tp, cp or ep."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from parallel_core.comm.group import Group
from parallel_core.errors import CommError

_PATIENCE = 5.0  # Seconds in which the other ranks may fail too, as they do on bad input that they share.
_UNUSED_TAG = 2**20


class Lockstep:
    """The groups whose ranks run a stage's collectives together. A run that succeeds costs nothing here.

    If all ranks of a group fail, their collectives still pair up, and they can go on. Otherwise this rank's next
    collective would be paired with one that it has skipped, so the group must not be used again.
    """

    def __init__(self, groups: Iterable[Group]) -> None:
        self._groups = [group for group in dict.fromkeys(groups) if group.size > 1 and not group._simulated]
        self._fault = ""

    def check(self) -> None:
        """Refuse to run after a failure that some rank did not share."""
        if self._fault:
            raise CommError(self._fault)

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """The context of a run."""
        try:
            yield
        except BaseException as error:
            if not self._fault and (left := self._left_behind()):
                ranks = sorted({rank for group in left for rank in group.ranks})
                self._fault = (
                    f"A run failed on only some of the ranks {ranks}, which compute a stage together, so their "
                    "collectives no longer pair up. Restart the job from a checkpoint."
                )
                error.add_note(self._fault)
                for group in left:
                    _disconnect(group)
            raise

    def _left_behind(self) -> list[Group]:
        """The groups in which some rank has not failed. They meet in the store, since the groups may be blocked."""
        deadline, waiting = time.monotonic() + _PATIENCE, dict[Group, tuple[dist.Store, str]]()
        with suppress(dist.DistError, CommError):  # The store or the mesh may have ended.
            for group in self._groups:
                process_group: Any = group.process_group
                store = dist.PrefixStore("pipeline failures", process_group.get_group_store())
                key = str(store.add(f"rank {group.rank}", 1))
                store.add(key, 1)
                waiting[group] = store, key
            while waiting := {g: (s, key) for g, (s, key) in waiting.items() if s.add(key, 0) < g.size}:
                if time.monotonic() > deadline:
                    break
                time.sleep(0.01)
        return list(waiting)


def _disconnect(group: Group) -> None:
    """gloo closes all of a group's connections when a receive times out, and ranks that wait on them then raise."""
    process_group: Any = group.process_group
    if group._backends.get("cpu") == "gloo":
        with suppress(RuntimeError):
            peer = (group.rank + 1) % group.size
            process_group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(
                timedelta(milliseconds=1)
            )
