"""One rank's messages during one step: what is waiting to leave, in flight, or has arrived."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from parallel_core.comm.group import Group
from parallel_core.comm.pending import Pending
from parallel_core.comm.point_to_point import exchange, recv, send
from parallel_core.pipeline_parallel.runtime import boundary
from parallel_core.pipeline_parallel.runtime.boundary import Layout
from parallel_core.pipeline_parallel.schedules.program import Message

Place: TypeAlias = tuple[int, int]
"""A boundary, named by the stage before it, and a microbatch."""


class Mailbox:
    """Carries out a program's communication.

    A message that a failed rank never made still leaves, so that no peer hangs: as a header that says so, or
    as zeros where the peer already knows the shapes.

    Attributes:
        layouts: What goes forward over each place, once that is known.
        tensors: By (forward, *place): the tensors to send, or those that have arrived.
        broken: Whether this rank has failed, or has heard that another has.
    """

    def __init__(
        self, group: Group, side: Group, device: torch.device, batched: bool, declared: Mapping[Place, Layout]
    ) -> None:
        self.group, self.side, self.device, self.batched = group, side, device, batched
        self.layouts = dict(declared)
        self.tensors: dict[tuple[bool, int, int], list[Tensor]] = {}
        self.broken = False
        self.headers_to_send: dict[Place, Tensor] = {}
        self._headers: dict[Message, Pending[Any]] = {}
        self._in_flight: dict[Message, list[Pending[Any]]] = {}

    def announce(self, messages: tuple[Message, ...]) -> None:
        (message,) = messages
        if message.source == self.group.rank:
            header = self.headers_to_send.pop((message.boundary, message.microbatch), None)
            header = boundary.write_header(None) if header is None else header
            self._headers[message] = send(header, message.target, self.side)
        else:
            header = torch.empty(boundary.HEADER_BYTES, dtype=torch.uint8, device="cpu")
            self._headers[message] = recv(header, message.source, self.side)

    def post(self, messages: tuple[Message, ...]) -> None:
        sends: list[tuple[Tensor, int]] = []
        receives: list[tuple[Tensor, int]] = []
        for message in messages:
            key, layout = (message.forward, message.boundary, message.microbatch), self._layout(message)
            if message.source == self.group.rank:
                tensors = self.tensors.pop(key, None) or boundary.allocate(layout, self.device, torch.zeros)
                sends += [(tensor, message.target) for tensor in tensors]
            else:
                self.tensors[key] = boundary.allocate(layout, self.device)
                receives += [(tensor, message.source) for tensor in self.tensors[key]]
        if self.batched:
            self._in_flight[messages[0]] = [exchange(sends, receives, self.group)]
        else:
            self._in_flight[messages[0]] = [send(*one, self.group) for one in sends]
            self._in_flight[messages[0]] += [recv(*one, self.group) for one in receives]

    def wait(self, messages: tuple[Message, ...]) -> None:
        for message in messages:
            if message in self._headers:
                self._headers.pop(message).wait()
        for pending in self._in_flight.pop(messages[0]):
            pending.wait()

    def _layout(self, message: Message) -> Layout:
        place = message.boundary, message.microbatch
        if message.target == self.group.rank and message in self._headers:
            layout = boundary.read_header(self._headers.pop(message).wait())
            self.broken |= layout is None
            self.layouts[place] = layout or ()
        layout = self.layouts.get(place, ())
        return layout if message.forward else boundary.gradients_of(layout)
