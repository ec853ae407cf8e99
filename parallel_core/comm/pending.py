"""Starts one operation and hands back its handle. Tracing, checking and staging all happen here."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from parallel_core import _devices as devices
from parallel_core._torch import disable_current_modes
from parallel_core.comm.group import Group
from parallel_core.comm.strictness import open_checkers
from parallel_core.comm.tracing import Event, Transfer, is_voting, open_traces, record
from parallel_core.comm.turns import overlapped
from parallel_core.errors import CommError

T = TypeVar("T")
_handles = itertools.count()


class Pending(Generic[T]):
    """An operation in flight. Its inputs must not change, and its result does not exist, until `wait()`."""

    def __init__(self, finish: Callable[[], T]) -> None:
        self._finish: Callable[[], T] | None = finish

    def wait(self) -> T:
        """Return the result. On a GPU this orders the streams and does not stall the host."""
        if self._finish is not None:
            self._result = self._finish()
            self._finish = None
        return self._result


class _Done(Pending[T]):
    def __init__(self, result: T) -> None:
        self._finish, self._result = None, result


def done(result: T) -> Pending[T]:
    """The handle of an operation that needed no communication."""
    return _Done(result)


def payload(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def dtype_named(name: str) -> torch.dtype:
    return getattr(torch, name.removeprefix("torch."))


def as_bytes(tensor: Tensor) -> Tensor:
    """A flat view of a contiguous tensor's bytes. Moving bytes works for every dtype on every back end."""
    if tensor.numel() == 0:
        return tensor.new_empty(0, dtype=torch.uint8)
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def transport_device(tensor: Tensor, group: Group) -> torch.device:
    """The device whose memory the group's back end will read and write."""
    if tensor.device.type == "cpu":
        return tensor.device if "cpu" in group._backends else devices.default_device()
    return torch.device("cpu") if group._backends.get(tensor.device.type) == "gloo" else tensor.device


def launch(
    kind: str,
    group: Group,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    post: Callable[[Sequence[Tensor], Sequence[Tensor]], Sequence[Any]],
    result: Callable[[], T],
    *,
    description: str = "",
    bytes_sent: int = 0,
    transfers: tuple[Transfer, ...] = (),
    bytes_to: Sequence[int] = (),
) -> Pending[T]:
    """Call `post(inputs, outputs)`, which returns torch's handles, on these tensors or on staged copies.

    Copies are used when the back end can't reach a tensor's device, and in strict mode. A tensor that
    is updated in place appears in both lists.
    """
    for tensor in (*inputs, *outputs):
        if not tensor.is_contiguous():
            raise CommError(f"{kind} needs contiguous buffers, but one has strides {tensor.stride()}.")
    event = Event(
        kind,
        next(_handles),
        group.name,
        group.ranks,
        group._key,
        description,
        bytes_sent,
        transfers,
        is_voting(),
        bytes_to,
    )
    checker = open_checkers[0] if open_checkers else None
    if checker:
        checker.start(event)
    record(event)

    staged: dict[int, Tensor] = {}
    for tensor in (*inputs, *outputs):
        device = transport_device(tensor, group)
        if id(tensor) not in staged and (checker or device != tensor.device):
            is_input = any(tensor is other for other in inputs)
            staged[id(tensor)] = (
                tensor.detach().to(device, copy=True) if is_input else torch.empty_like(tensor, device=device)
            )
    snapshots = []
    if checker:
        for tensor in outputs:
            as_bytes(tensor.data).fill_(0xFF)  # NaN in every float type.
        snapshots = [as_bytes(tensor).clone() for tensor in inputs]
    try:
        buffers = ([staged.get(id(t), t) for t in tensors] for tensors in (inputs, outputs))
        works = group._post(event, post, *buffers)
    except RuntimeError as error:
        raise _failure(event, error) from error

    def finish() -> T:
        if checker or open_traces:
            waited = Event("wait", event.handle, group.name, vote=event.vote)
            record(waited)
            if checker:
                checker.wait(waited)
        try:
            for work in works:
                work.wait()
        except RuntimeError as error:
            raise _failure(event, error) from error
        if snapshots:
            with disable_current_modes():  # This check is no host sync of the code under test.
                if not all(map(torch.equal, map(as_bytes, inputs), snapshots)):
                    raise CommError(f"On rank {dist.get_rank()}, an input of {event} changed before wait().")
        for tensor in outputs:
            if id(tensor) in staged:
                tensor.data.copy_(staged[id(tensor)])
        return result()

    return Pending(overlapped(finish) if kind == "all_to_all" else finish)


def _failure(event: Event, error: RuntimeError) -> CommError:
    return CommError(
        f"Rank {dist.get_rank()} could not finish {event} with ranks {list(event.ranks)}. One of them has "
        f"failed, or is doing something else; look for an earlier error there. The back end said: {error}"
    )
