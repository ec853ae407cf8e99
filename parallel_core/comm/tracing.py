"""A record of what this rank sent, in order."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple


class Transfer(NamedTuple):
    """One send or receive. `peer` is a global rank; `payload` describes the tensor."""

    sending: bool
    peer: int
    payload: str


@dataclass(frozen=True)
class Event:
    """The start of an operation, or the wait for it.

    Attributes:
        kind: `all_reduce`, `all_gather`, `reduce_scatter`, `all_to_all`, `broadcast`, `send`, `recv`,
            `exchange` (a batch of sends and receives) or `wait`.
        axis: The group's name.
        ranks: The group's global ranks.
        bytes_sent: What this rank must send at the least; for a collective, what a ring sends.
        vote: The hosts only agree on something. It carries none of the model's tensors.
    """

    kind: str
    handle: int  # Shared by an operation and its wait.
    axis: str = ""
    ranks: tuple[int, ...] = ()
    channel: str = ""  # Tells apart groups that have the same ranks.
    payload: str = ""  # What all ranks must agree on, such as float32[4, 8].
    bytes_sent: int = 0
    transfers: tuple[Transfer, ...] = ()  # The sends and receives of a point-to-point operation.
    vote: bool = False
    _bytes_to: Sequence[int] = field(default=(), repr=False, compare=False)  # An all-to-all's, for each rank.

    def __str__(self) -> str:
        parts = [f"{'to' if t.sending else 'from'} rank {t.peer}: {t.payload}" for t in self.transfers]
        return f"{self.kind}({'; '.join(parts) or self.payload}) on {self.axis}"


@dataclass(eq=False)
class Trace:
    """The events of one rank, oldest first. Groups of one rank send nothing and leave none."""

    events: list[Event] = field(default_factory=list)
    votes: bool = False

    def count(self, kind: str, *, axis: str | None = None) -> int:
        """How many operations of a kind were started, on one axis or on all."""
        return sum(event.kind == kind and axis in (None, event.axis) for event in self.events)

    def bytes_sent(self, *, axis: str | None = None) -> int:
        """How many bytes this rank sent, on one axis or on all."""
        return sum(event.bytes_sent for event in self.events if axis in (None, event.axis))


# Not thread-local: on a GPU, backward runs on another thread than the code that opened the trace.
open_traces: list[Trace] = []
_thread = threading.local()


@contextmanager
def trace(*, votes: bool = False) -> Iterator[Trace]:
    """Record this process's communication. Collectives inside a compiled graph are not seen.

    Args:
        votes: Also record the small collectives by which the hosts agree, as on which gradients exist.
    """
    recorded = Trace(votes=votes)
    open_traces.append(recorded)
    try:
        yield recorded
    finally:
        open_traces.remove(recorded)


@contextmanager
def voting() -> Iterator[None]:
    """Mark what this thread starts as votes."""
    before, _thread.voting = is_voting(), True
    try:
        yield
    finally:
        _thread.voting = before


def is_voting() -> bool:
    return getattr(_thread, "voting", False)


def record(event: Event) -> None:
    for recorded in open_traces:
        if recorded.votes or not event.vote:
            recorded.events.append(event)
