"""Ring attention (Liu et al. 2023): queries stay, and keys and values pass from rank to rank."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from parallel_core.attention.blocks import Block, Rows
from parallel_core.attention.call import Call, Saved
from parallel_core.attention.sums import Gradient, add_gradients
from parallel_core.comm.point_to_point import exchange, warm_up
from parallel_core.context_parallel.blocks import RingBlocks

_Transfers = list[tuple[Tensor, int]]


class Ring:
    """A schedule for the attention core. At step t, rank r has the keys and values of rank r - t.

    They come by way of the ranks between. Under a window or chunks, only those that it sees come, straight from
    their owner.
    """

    def __init__(self, blocks: RingBlocks) -> None:
        self.blocks, self.group = blocks, blocks.split.group

    def visit(self, k: Tensor, v: Tensor) -> Iterator[tuple[Block, Tensor, Tensor]]:
        warm_up(self.group, k.device)
        message = _packed(k, v)
        for step in range(self.group.size):
            sends, receives = self._pass_on(message, k, v, step)
            flight = exchange(sends, receives, self.group)
            for block in self.blocks.against(self._peer(-step)):
                yield block, *_unpacked(message, k, v)
            flight.wait()
            message = receives[0][0] if receives else message

    def backward(self, saved: Saved, call: Call, bias_grad: Tensor | None) -> list[Tensor]:
        """Each step's key/value gradients go straight to their owner, during the next step.

        A running sum passed round the ring would have to travel in fp32, or be rounded at every hop.
        """
        k, v, size = saved.k, saved.v, self.group.size
        dq, mine = Gradient(saved.q), (Gradient(k), Gradient(v))

        def work(
            blocks: Iterable[Block], keys: Tensor, values: Tensor, totals: tuple[Gradient, Gradient]
        ) -> None:
            for block in blocks:
                add_gradients((dq, *totals), saved._replace(k=keys, v=values), block, call)

        # Half of the work on this rank's own keys hides the first transfer, and half the last.
        halves, message, owed = self.blocks.own_halves(), _packed(k, v), None
        for step in range(size + 1):
            sends, receives = self._pass_on(message, k, v, step)
            if owed is not None:
                sends.append((owed, self._peer(1 - step)))
            lent = self._wanted(step - 1, 0) if step > 1 else None
            arriving = step > 1 and (lent is None or len(lent) > 0)
            if arriving:
                receives.append((_empty(k, v, len(k if lent is None else lent)), self._peer(step - 1)))
            flight, owed = exchange(sends, receives, self.group), None
            if step in (0, size):
                work(halves[bool(step)], k, v, mine)
            elif (blocks := self.blocks.against(self._peer(-step))) or not self.blocks.limited:
                keys, values = _unpacked(message, k, v)
                theirs = Gradient(keys), Gradient(values)
                work(blocks, keys, values, theirs)
                owed = _packed(*(total.result() for total in theirs))
            flight.wait()
            if arriving:
                for total, part in zip(mine, _unpacked(receives.pop()[0], k, v), strict=True):
                    if lent is not None:
                        part = part.new_zeros(len(k), *part.shape[1:]).index_copy_(0, lent, part)
                    total.add(Rows(0, 1, len(k), len(k)), part[None], overlaps=True)
            message = receives[0][0] if receives else message
        return [total.result() for total in (dq, *mine)]

    def _peer(self, distance: int) -> int:
        return (self.group.rank + distance) % self.group.size

    def _wanted(self, reader: int, owner: int) -> Tensor | None:
        """The rows that one peer needs of another's keys, or `None` for all."""
        return self.blocks.wanted(self._peer(reader), self._peer(owner)) if self.blocks.limited else None

    def _pass_on(self, message: Tensor, k: Tensor, v: Tensor, step: int) -> tuple[_Transfers, _Transfers]:
        """The transfers that bring the next step's keys and values."""
        if step + 1 >= self.group.size:
            return [], []
        leaving, coming = self._wanted(step + 1, 0), self._wanted(0, -step - 1)
        if leaving is None or coming is None:
            return [(message, self._peer(1))], [(torch.empty_like(message), self._peer(-1))]
        return (
            [(_packed(k[leaving], v[leaving]), self._peer(step + 1))] if len(leaving) else [],
            [(_empty(k, v, len(coming)), self._peer(-step - 1))] if len(coming) else [],
        )


def _empty(k: Tensor, v: Tensor, rows: int) -> Tensor:
    """A message for so many rows of keys and values like these."""
    return k.new_empty(rows * k.shape[1] * (k.shape[2] + v.shape[2]))


def _packed(k: Tensor, v: Tensor) -> Tensor:
    message = _empty(k, v, len(k))
    for part, x in zip(_unpacked(message, k, v), (k, v), strict=True):
        part.copy_(x)
    return message


def _unpacked(message: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Views of a message, with the heads and widths of `k` and `v`."""
    (_, heads, width), value_width = k.shape, v.shape[2]
    rows = len(message) // (heads * (width + value_width))
    keys, values = message.split([rows * heads * width, rows * heads * value_width])
    return keys.view(rows, heads, width), values.view(rows, heads, value_width)
