"""A differentiable all-to-all that leaves room for other work in both directions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from parallel_core.comm.collectives import all_to_all
from parallel_core.comm.pending import Pending
from parallel_core.group import Group


class RowExchange:
    """Starts `all_to_all(x, group, send=send, receive=receive)`; `wait()` gives the rows that arrive.

    Backward sends the gradients the other way. Autograd runs what came last first, so whatever is computed
    before `wait()` has its backward while they travel.

    Every rank must run that backward, or none. A rank whose own graph may not call for it passes `after`: any
    tensor that requires a gradient, such as an earlier exchange's `link`. Backward then runs this exchange,
    and goes on to whatever made `after`.

    Attributes:
        link: After `wait()`, an empty tensor that depends on this exchange.
    """

    def __init__(
        self,
        x: Tensor,
        group: Group,
        *,
        send: Sequence[int] | None = None,
        receive: Sequence[int] | None = None,
        after: Tensor | None = None,
    ) -> None:
        self.link = after
        self._flight = _Flight(group, send, receive)
        self._ticket = x if group.size == 1 else _Start.apply(x, after, self._flight)

    def wait(self) -> Tensor:
        """The rows from each rank in turn. Call it once."""
        if self._flight.group.size == 1:
            return self._ticket
        rows, self.link = _Finish.apply(self._ticket, self._flight)
        return rows


class _Flight:
    """What the two halves share."""

    def __init__(self, group: Group, send: Sequence[int] | None, receive: Sequence[int] | None) -> None:
        self.group, self.send, self.receive = group, send, receive
        self.pending: list[
            Pending[Tensor]
        ] = []  # Emptied on arrival, or the graph would keep the rows alive.


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, after: Tensor | None, flight: _Flight) -> Tensor:
        ctx.flight = flight
        flight.pending.append(all_to_all(x, flight.group, send=flight.send, receive=flight.receive))
        return x.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None, None]:
        return ctx.flight.pending.pop().wait(), None, None


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ticket: Tensor, flight: _Flight) -> tuple[Tensor, Tensor]:
        ctx.flight = flight
        return flight.pending.pop().wait(), ticket.new_empty(0)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None]:
        flight = ctx.flight
        flight.pending.append(all_to_all(grad, flight.group, send=flight.receive, receive=flight.send))
        return grad.new_empty(0), None
