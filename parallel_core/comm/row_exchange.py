"""A differentiable all-to-all that leaves room for other work in both directions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from parallel_core.comm.collectives import all_to_all
from parallel_core.comm.group import Group
from parallel_core.comm.pending import Pending

_ALIGNMENT = 16  # Elements. Triton reads rows with wide loads only if this divides their stride.


class RowExchange:
    """Starts `all_to_all(x, group, send=send, receive=receive)`; `wait()` gives the rows that arrive.

    Backward sends the gradients the other way. Autograd runs what came last first, so whatever is computed
    before `wait()` has its backward while they travel.

    Every rank must run that backward, or none. A rank whose own graph may not call for it passes `after`: any
    tensor that requires a gradient, such as an earlier exchange's `link`. Backward then runs this exchange,
    and goes on to whatever made `after`.

    Under `torch.compile` the compiler places the waits, and backward runs only if `x` requires a gradient.

    A `payload` of shape `[rows, m]`, in a type at least as wide as that of `x`, travels in the same message, and so
    does its gradient.

    Attributes:
        link: After `wait()`, an empty tensor that depends on this exchange.
        payload: After `wait()`, the payload's rows that arrived.
    """

    def __init__(
        self,
        x: Tensor,
        group: Group,
        *,
        send: Sequence[int] | None = None,
        receive: Sequence[int] | None = None,
        after: Tensor | None = None,
        payload: Tensor | None = None,
    ) -> None:
        self.link, self.payload = after, payload
        self._transfer = _Transfer(group, send, receive)
        self._arrived = group.size == 1 or (torch.compiler.is_compiling() and payload is None)
        if not self._arrived:
            self._started = _Start.apply(x, payload, after, self._transfer)
        else:
            self._started = x if group.size == 1 else _Compiled.apply(x, group, send, receive)

    def wait(self) -> Tensor:
        """The rows from each rank in turn. Call it once."""
        if self._arrived:
            return self._started
        rows, self.payload, self.link = _Finish.apply(self._started, self._transfer)
        return rows


class _Transfer:
    """The all-to-all in flight between `_Start` and `_Finish`."""

    def __init__(self, group: Group, send: Sequence[int] | None, receive: Sequence[int] | None) -> None:
        self.group, self.send, self.receive = group, send, receive
        # The autograd graph keeps this object, so `finish` drops the handle and with it the rows.
        self._pending: list[Pending[tuple[Tensor, Tensor | None]]] = []

    def start(self, x: Tensor, payload: Tensor | None, *, back: bool = False) -> None:
        send, receive = (self.receive, self.send) if back else (self.send, self.receive)
        if payload is None:
            plain = all_to_all(x, self.group, send=send, receive=receive)
            self._pending.append(Pending(lambda: (plain.wait(), None)))
            return
        # The payload's bits pose as more columns. Autograd never sees them, since it might add them up.
        bits, dtype = _recast(payload, x.dtype), payload.dtype
        width, end = x.shape[1], x.shape[1] + bits.shape[1]
        padding = x.new_zeros(x.shape[0], -bits.shape[1] % _ALIGNMENT)
        sent = all_to_all(torch.cat([x, bits, padding], 1), self.group, send=send, receive=receive)
        self._pending.append(
            Pending(lambda: (sent.wait()[:, :width], _recast(sent.wait()[:, width:end], dtype)))
        )

    def finish(self) -> tuple[Tensor, Tensor | None]:
        return self._pending.pop().wait()


def _recast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bits in another type. The copy gives them that type's alignment."""
    return x.new_empty(x.shape).copy_(x).view(dtype)


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, send: Sequence[int], receive: Sequence[int]) -> Tensor:
        ctx.group, ctx.send, ctx.receive = group, send, receive
        return all_to_all(x, group, send=send, receive=receive).wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return all_to_all(grad, ctx.group, send=ctx.receive, receive=ctx.send).wait(), None, None, None


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, payload: Tensor | None, after: Tensor | None, transfer: _Transfer
    ) -> Tensor:
        ctx.transfer = transfer
        transfer.start(x, payload)
        return x.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.transfer.finish(), None, None


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, started: Tensor, transfer: _Transfer) -> tuple[Tensor | None, ...]:
        ctx.transfer = transfer
        return *transfer.finish(), started.new_empty(0)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, payload_grad: Tensor | None, _: Tensor) -> tuple[Tensor, None]:
        ctx.transfer.start(grad, payload_grad, back=True)
        return grad.new_empty(0), None
