"""Runs the programs of all ranks on paper under NCCL's rules, and explains any that would hang.

The rules: a rank's operations on one group run one at a time, in the order of posting. A collective ends
when it is running on every member. A send ends only when its receive is running, and they pair up in
order, with no tags. A batch ends when all of it has matched. A wait holds back all that the rank does next.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from parallel_core.comm.tracing import Event, Transfer
from parallel_core.errors import CommError

_Channel = tuple[str, tuple[int, ...]]


@dataclass
class _Posted:
    event: Event
    unmatched: list[Transfer]


def describe(event: Event, transfer: Transfer | None = None) -> str:
    """The text that must be the same at both ends of a transfer, or on all members of a collective."""
    if transfer is None:
        return f"{event.kind}({event.payload})"
    return f"a {'batched' if event.kind == 'exchange' else 'single'} transfer of {transfer.payload}"


def mismatch(event: Event, rank: int, mine: str, other: int, theirs: str) -> CommError:
    first, second = (f"rank {who} posts {what}" for who, what in sorted([(rank, mine), (other, theirs)]))
    return CommError(f"On {event.axis}, {first} where {second}.")


class _Replay:
    def __init__(self, programs: Mapping[int, Sequence[Event]]) -> None:
        self.programs = {rank: deque(events) for rank, events in programs.items()}
        self.queues: dict[tuple[int, _Channel], deque[_Posted]] = defaultdict(deque)
        self.unfinished: dict[int, dict[int, Event]] = {rank: {} for rank in programs}
        self.ranks_to_run = deque(programs)
        self.heads_to_try: deque[tuple[int, _Channel]] = deque()

    def run(self) -> None:
        while self.ranks_to_run or self.heads_to_try:
            if self.heads_to_try:
                self._try_head(*self.heads_to_try.popleft())
            else:
                self._advance(self.ranks_to_run.popleft())
        for rank, unfinished in self.unfinished.items():
            if unfinished:
                raise CommError(self._explain(rank))

    def _advance(self, rank: int) -> None:
        program = self.programs[rank]
        while program and not (program[0].kind == "wait" and program[0].handle in self.unfinished[rank]):
            event = program.popleft()
            if event.kind != "wait":
                self.unfinished[rank][event.handle] = event
                queue = self.queues[rank, (event.channel, event.ranks)]
                queue.append(_Posted(event, list(event.transfers)))
                if len(queue) == 1:
                    self.heads_to_try.append((rank, (event.channel, event.ranks)))

    def _head(self, rank: int, channel: _Channel) -> _Posted | None:
        queue = self.queues[rank, channel]
        return queue[0] if queue else None

    def _finish(self, rank: int, channel: _Channel) -> None:
        del self.unfinished[rank][self.queues[rank, channel].popleft().event.handle]
        self.heads_to_try.append((rank, channel))
        self.ranks_to_run.append(rank)

    def _try_head(self, rank: int, channel: _Channel) -> None:
        head = self._head(rank, channel)
        if head is None:
            return
        if head.event.transfers:
            self._match_transfers(rank, channel, head)
        elif not self._absent(channel):
            for member in head.event.ranks:
                theirs = describe(self.queues[member, channel][0].event)
                if theirs != describe(head.event):
                    raise mismatch(head.event, rank, describe(head.event), member, theirs)
            for member in head.event.ranks:
                self._finish(member, channel)

    def _absent(self, channel: _Channel) -> list[int]:
        """The members that are not running a collective on this channel."""
        heads = ((member, self._head(member, channel)) for member in channel[1])
        return [member for member, head in heads if head is None or head.event.transfers]

    def _match_transfers(self, rank: int, channel: _Channel, head: _Posted) -> None:
        for mine in list(head.unmatched):
            other = self._head(mine.peer, channel)
            if other is None:
                continue
            theirs = next((t for t in other.unmatched if t.peer == rank and t.sending != mine.sending), None)
            if theirs is None:
                continue
            ours, other_end = describe(head.event, mine), describe(other.event, theirs)
            if ours != other_end:
                raise mismatch(head.event, rank, ours, mine.peer, other_end)
            head.unmatched.remove(mine)
            other.unmatched.remove(theirs)
            if not other.unmatched:
                self._finish(mine.peer, channel)
        if not head.unmatched:
            self._finish(rank, channel)

    def _explain(self, rank: int) -> str:
        """Follow who waits for whom, until the chain closes or reaches a rank that has nothing left."""
        lines: dict[int, str] = {}
        while rank not in lines:
            unfinished, program = self.unfinished.get(rank), self.programs.get(rank)
            if not unfinished:
                return "\n  ".join(
                    ["An operation is never matched:", *lines.values(), f"rank {rank} has ended"]
                )
            event = unfinished[program[0].handle] if program else next(iter(unfinished.values()))
            channel = (event.channel, event.ranks)
            head = self.queues[rank, channel][0]
            needed = head.unmatched[0].peer if head.unmatched else self._absent(channel)[0]
            lines[rank] = f"rank {rank} is in {head.event}, which needs rank {needed}"
            rank = needed
        cycle = list(lines.values())[list(lines).index(rank) :]
        return "\n  ".join(["These operations deadlock under NCCL's rules:", *cycle])


def replay(programs: Mapping[int, Sequence[Event]]) -> None:
    """Raise `CommError`, naming the cycle or the mismatch, unless every rank's events run to their end."""
    _Replay(programs).run()
