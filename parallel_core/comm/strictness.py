"""A mode for tests that holds gloo to NCCL's rules, so that a CPU run finds what would break on GPUs."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch.distributed as dist

from parallel_core.comm.group import Group, GroupLike, job_group
from parallel_core.comm.replay import describe, mismatch, replay
from parallel_core.comm.tracing import Event, Transfer
from parallel_core.errors import CommError


class Checker:
    """Compares this rank's operations with the other ranks', through the job's key-value store."""

    def __init__(self, store: dist.Store, rank: int) -> None:
        self.rank = rank
        self.store = dist.PrefixStore(f"strict/{store.add(f'strict/entered/{rank}', 1)}", store)
        self.events: list[Event] = []
        self.unwaited: dict[int, Event] = {}
        self.posted: Counter[str] = Counter()

    def start(self, event: Event) -> None:
        """Check an operation before it is posted, since gloo aborts the process on some mismatches."""
        channel = f"{event.channel}/{event.ranks[0]}"
        for transfer in event.transfers:
            ends = (self.rank, transfer.peer) if transfer.sending else (transfer.peer, self.rank)
            self._compare(f"{channel}/{ends[0]}>{ends[1]}", event, describe(event, transfer))
        if not event.transfers:
            self._compare(channel, event, describe(event))
        self.events.append(event)
        self.unwaited[event.handle] = event

    def wait(self, event: Event) -> None:
        self.events.append(event)
        self.unwaited.pop(event.handle, None)

    def _compare(self, stream: str, event: Event, mine: str) -> None:
        self.posted[stream] += 1
        first = self.store.compare_set(f"{stream}/{self.posted[stream]}", "", f"{self.rank} {mine}")
        other, _, theirs = first.decode().partition(" ")
        if theirs != mine:
            raise mismatch(event, self.rank, mine, int(other), theirs)

    def publish(self, failure: str | None) -> None:
        self.store.set(f"trace/{self.rank}", json.dumps([failure, list(map(vars, self.events))]))

    def judge(self, ranks: Sequence[int]) -> None:
        """The first rank to get here replays the traces for all, since ranks under test often share cores."""
        if self.store.add("judges", 1) == 1:
            verdict = None
            try:
                self._replay(ranks)
            except CommError as error:
                verdict = str(error)
            self.store.set("verdict", json.dumps(verdict))
        if verdict := json.loads(self.store.get("verdict")):
            raise CommError(verdict)

    def _replay(self, ranks: Sequence[int]) -> None:
        programs = {}
        for rank in ranks:
            failure, rows = json.loads(self.store.get(f"trace/{rank}"))
            if failure:
                raise CommError(f"Rank {rank} {failure}")
            for row in rows:  # JSON has made lists of the tuples.
                row.update(ranks=tuple(row["ranks"]), transfers=tuple(map(Transfer._make, row["transfers"])))
            programs[rank] = [Event(**row) for row in rows]
        replay(programs)


open_checkers: list[Checker] = []


@contextmanager
def strict(*, among: GroupLike = None) -> Iterator[None]:
    """Raise `CommError` on communication that gloo forgives and NCCL does not. All ranks enter together.

    While it is open, ranks must agree on the order, kind, shape and dtype of their operations, and on
    whether a transfer is batched. Results read as NaN until they are waited for, and an input that
    changes before then is an error. On leaving, every handle must have been waited for, and the
    operations of all ranks are replayed under NCCL's blocking rules to find deadlocks. It copies every
    message, so keep it to tests. Collectives inside a compiled graph are not checked.

    Args:
        among: The ranks that enter, such as `mesh.world`, if they are not the whole job. They must talk to no others.
    """
    group = job_group() if among is None else Group.of(among)
    world = group.process_group
    if world is None or open_checkers:
        yield
        return
    checker = Checker(world.get_group_store(), group.ranks[group.rank])
    open_checkers.append(checker)
    try:
        yield
    except BaseException as error:
        checker.publish(f"raised {type(error).__name__}: {error}")
        raise
    finally:
        open_checkers.clear()
    forgotten = next(iter(checker.unwaited.values()), None)
    checker.publish(None if forgotten is None else f"never waited for {forgotten}.")
    checker.judge(group.ranks)
