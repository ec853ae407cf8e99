"""The all-to-alls that take rows to their experts and back, and the order in which chunks of tokens make them."""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from torch import Tensor

import parallel_kernels as kernels
from parallel_core.comm.group import Group
from parallel_core.comm.row_exchange import RowExchange

T = TypeVar("T")
Steps: TypeAlias = Generator[None, None, T]  # It yields whenever it has started an all-to-all.


class Hop(NamedTuple):
    """One all-to-all: the rows for each rank of the group, and from each."""

    group: Group
    send: list[int]
    receive: list[int]


class RoundTrip:
    """The hops that some rows have made. Before each a row is copied to its slots, and on the way back they are added.

    One all-to-all is in flight at a time, from `send` or `_send_back` to `wait`.

    Attributes:
        link: What the next exchange comes `after`, as for `RowExchange`.
        payload: What arrived beside the rows.
    """

    payload: Any

    def __init__(self, link: Tensor | None) -> None:
        self.link = link
        self._made: list[tuple[Hop, Tensor, bool]] = []
        self._in_flight: list[RowExchange] = []

    def send(
        self, hop: Hop, rows: Tensor, slots: Tensor, payload: Tensor | None = None, *, gaps: bool = False
    ) -> None:
        """Copy `rows` to their slots and start the hop. `payload` has a row for each of them, or for each slot."""
        self._made.append((hop, slots, gaps))
        if payload is not None:
            own = slots if len(payload) == len(slots) else slots.reshape(-1, 1)
            payload = kernels.permute(payload, own, sum(hop.send), gaps=gaps)
        self._start(hop, kernels.permute(rows, slots, sum(hop.send), gaps=gaps), payload)

    def wait(self, meanwhile: Callable[[], object] | None = None) -> Tensor:
        try:
            if meanwhile is not None:
                meanwhile()
        finally:  # A recomputation ends by an exception, as soon as it has what it needs.
            exchange = self._in_flight.pop()
            rows = exchange.wait()
        self.link, self.payload = exchange.link, exchange.payload
        return rows

    def wait_later(self) -> Steps[Tensor]:
        try:
            yield
        finally:
            rows = self.wait()
        return rows

    def back(self, rows: Tensor, weights: Tensor) -> Tensor:
        """Undo the hops. The `weights` are for the slots of the first. Unlike `run_staggered`, it compiles."""
        for index in reversed(range(len(self._made))):
            hop, slots, gaps = self._made[index]
            self._send_back(hop, rows)
            rows = kernels.combine(self.wait(), slots, None if index else weights, gaps=gaps)
        return rows

    def back_in_steps(self, rows: Tensor) -> Steps[Tensor]:
        """`back` for rows that are already weighted. It yields while each all-to-all is in flight."""
        for hop, slots, gaps in reversed(self._made):
            self._send_back(hop, rows)
            rows = kernels.combine((yield from self.wait_later()), slots, gaps=gaps)
        return rows

    def _send_back(self, hop: Hop, rows: Tensor) -> None:
        self._start(Hop(hop.group, hop.receive, hop.send), rows, None)

    def _start(self, hop: Hop, rows: Tensor, payload: Tensor | None) -> None:
        self._in_flight.append(
            RowExchange(rows, hop.group, send=hop.send, receive=hop.receive, after=self.link, payload=payload)
        )


def run_staggered(chunks: Sequence[Steps[T]], meanwhile: Callable[[], object] | None = None) -> list[T]:
    """Run each chunk one step behind the one before, and `meanwhile` during the first all-to-all.

    Later chunks move first in each round, so their rows are under way before an earlier chunk's experts begin.
    Autograd runs what came last first, and so backward overlaps in the same way.
    """
    results: dict[int, T] = {}
    begun = 0
    try:
        while len(results) < len(chunks):
            begun = min(begun + 1, len(chunks))
            for index in reversed(range(len(results), begun)):
                try:
                    next(chunks[index])
                except StopIteration as end:
                    results[index] = end.value
            if meanwhile is not None:
                meanwhile()
                meanwhile = None
    finally:
        for steps in chunks:
            steps.close()
    return [results[index] for index in range(len(chunks))]
