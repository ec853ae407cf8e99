"""The pass that adds sends and receives to a schedule.

NCCL runs a group's operations one at a time and matches them by order, so all ranks must agree on an order.
The schedule is simulated with equal costs, and each message is stamped with the time at which it is made.
Every rank posts its messages in the order of the stamps, and waits for one only after it has posted all
those with that stamp or an earlier one. The earliest unfinished message is then running at both ends,
whatever the real costs are, and so nothing can deadlock.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from itertools import groupby
from typing import Literal, NamedTuple

from parallel_core.pipeline_parallel.schedules.actions import Action, Pair, halves, joined, timeline
from parallel_core.pipeline_parallel.schedules.schedule import Schedule

_TICKS = {"F": 1.0, "I": 1.0, "W": 1.0, "B": 2.0, "F&I": 2.0, "F&B": 3.0}


class Message(NamedTuple):
    """Activations or gradients between two ranks. Its fields are in the order by which messages are posted.

    Within one stamp, gradients go first because they need no header. Then messages go in the order in which
    they flow, so that a rank's receive does not queue behind its send, and can run beside its action.
    """

    stamp: float
    forward: bool
    turn: int
    source: int
    target: int
    boundary: int  # It crosses between this stage and the next.
    microbatch: int

    def __str__(self) -> str:
        what = "output" if self.forward else "output gradient"
        return f"the {what} of stage {self.boundary} for microbatch {self.microbatch}"


class Step(NamedTuple):
    """Communication. `announce` posts a message's header, `post` its tensors, and `wait` ends both."""

    kind: Literal["announce", "post", "wait"]
    messages: tuple[Message, ...]


Program = list[Action | Pair | Step]


class Plan:
    """The messages of a schedule, from which each rank's program follows."""

    def __init__(self, schedule: Schedule) -> None:
        self.spans = timeline(
            schedule.actions, schedule.placement, [_TICKS] * schedule.ranks, pairs=schedule.pairs
        )
        self._pairs = schedule.pairs
        # How long after its stamp a send is waited for: at least the longest action or pair.
        self._slack = _TICKS["F&B" if schedule.pairs else "B"]
        self.messages: list[list[Message]] = [[] for _ in self.spans]
        placement = schedule.placement
        for source, row in enumerate(self.spans):
            for (stage, kind, microbatch), _, end in row:
                onward = stage + 1 if kind == "F" else stage - 1
                if kind != "W" and 0 <= onward < len(placement) and placement[onward] != source:
                    ends = stage if kind == "F" else -stage, source, placement[onward]
                    message = Message(end, kind == "F", *ends, min(stage, onward), microbatch)
                    self.messages[source].append(message)
                    self.messages[message.target].append(message)

    def program(self, rank: int, *, batched: bool, headers: bool) -> Program:
        """A rank's actions and pairs, with communication in the gaps between them."""
        work = joined((span.action for span in self.spans[rank]), self._pairs)
        spans = [span for span in self.spans[rank] if span.action not in self._pairs]  # One for each.
        starts, ends = [span.start for span in spans], [span.end for span in spans]
        readers = _readers(work)
        announces: list[list[Step]] = [[] for _ in range(len(spans) + 1)]
        posts: list[list[Step]] = [[] for _ in announces]
        waits: list[list[Step]] = [[] for _ in announces]
        announced = posted = 0
        for batch in _batches(sorted(self.messages[rank]), batched):
            # A receive goes before the action during which its message is made: no sooner, or the message
            # might depend on that action. One that must read a header first would hold the action back.
            early, late = bisect_left(ends, batch[0].stamp), bisect_left(starts, batch[0].stamp)
            # By this gap the receiver has surely posted, so waiting for a send, to free it, costs nothing.
            needed = bisect_left(starts, batch[0].stamp + self._slack)
            for message in batch:
                sending, header = message.source == rank, headers and message.forward
                if header:
                    announced = max(announced, late if sending else early)
                    announces[announced].append(Step("announce", (message,)))
                posted = max(posted, late if sending or header else early)
                if not sending:
                    needed = min(needed, readers[message.forward, message.boundary, message.microbatch])
            posts[posted].append(Step("post", batch))
            waits[needed].append(Step("wait", batch))
        program: Program = []
        for gap, steps in enumerate(zip(announces, posts, waits, strict=True)):
            program += [*steps[0], *steps[1], *steps[2], *work[gap : gap + 1]]
        return program


def _readers(work: list[Action | Pair]) -> dict[tuple[bool, int, int], int]:
    """The index of the action or pair that reads each (forward, boundary, microbatch)."""
    return {
        (kind == "F", stage - (kind == "F"), microbatch): index
        for index, each in enumerate(work)
        for stage, kind, microbatch in halves(each)
        if kind != "W"
    }


def _batches(messages: list[Message], batched: bool) -> Iterator[tuple[Message, ...]]:
    if not batched:
        return ((message,) for message in messages)
    return (tuple(batch) for _, batch in groupby(messages, key=lambda message: message.stamp))
