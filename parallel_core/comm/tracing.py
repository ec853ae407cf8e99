"""A record of what this rank sent, in order."""

from __future__ import annotations

from collections.abc import Iterator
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
    """

    kind: str
    handle: int  # Shared by an operation and its wait.
    axis: str = ""
    ranks: tuple[int, ...] = ()
    channel: str = ""  # Tells apart groups that have the same ranks.
    payload: str = ""  # What all ranks must agree on, such as float32[4, 8].
    bytes_sent: int = 0
    transfers: tuple[Transfer, ...] = ()  # The sends and receives of a point-to-point operation.

    def __str__(self) -> str:
        parts = [f"{'to' if t.sending else 'from'} rank {t.peer}: {t.payload}" for t in self.transfers]
        return f"{self.kind}({'; '.join(parts) or self.payload}) on {self.axis}"


@dataclass(eq=False)
class Trace:
    """The events of one rank, oldest first. Groups of one rank send nothing and leave none."""

    events: list[Event] = field(default_factory=list)

    def count(self, kind: str, *, axis: str | None = None) -> int:
        """How many operations of a kind were started, on one axis or on all."""
        return sum(event.kind == kind and axis in (None, event.axis) for event in self.events)

    def bytes_sent(self, *, axis: str | None = None) -> int:
        """How many bytes this rank sent, on one axis or on all."""
        return sum(event.bytes_sent for event in self.events if axis in (None, event.axis))


# Not thread-local: on a GPU, backward runs on another thread than the code that opened the trace.
open_traces: list[Trace] = []


@contextmanager
def trace() -> Iterator[Trace]:
    """Record this process's communication. Collectives inside a compiled graph are not seen."""
    recorded = Trace()
    open_traces.append(recorded)
    try:
        yield recorded
    finally:
        open_traces.remove(recorded)


def record(event: Event) -> None:
    for recorded in open_traces:
        recorded.events.append(event)
