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
    """A schedule for the attention core. At step t, rank r has the keys and values of rank r - t."""

    def __init__(self, blocks: RingBlocks) -> None:
        self.blocks, self.group = blocks, blocks.split.group

    def visit(self, k: Tensor, v: Tensor) -> Iterator[tuple[Block, Tensor, Tensor]]:
        warm_up(self.group, k.device)
        message = _packed(k, v)
        for step in range(self.group.size):
            sends, receives = self._pass_on(message, step)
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
            sends, receives = self._pass_on(message, step)
            arriving = owed is not None
            if owed is not None:
                sends.append((owed, self._peer(1 - step)))
                receives.append((torch.empty_like(owed), self._peer(step - 1)))
            flight = exchange(sends, receives, self.group)
            if step in (0, size):
                work(halves[bool(step)], k, v, mine)
            else:
                theirs = Gradient(k), Gradient(v)
                work(self.blocks.against(self._peer(-step)), *_unpacked(message, k, v), theirs)
                owed = _packed(*(total.result() for total in theirs))
            flight.wait()
            if arriving:
                for total, part in zip(mine, _unpacked(receives.pop()[0], k, v), strict=True):
                    total.add(Rows(0, 1, len(k), len(k)), part[None], overlaps=True)
            message = receives[0][0] if receives else message
        return [total.result() for total in (dq, *mine)]

    def _peer(self, distance: int) -> int:
        return (self.group.rank + distance) % self.group.size

    def _pass_on(self, message: Tensor, step: int) -> tuple[_Transfers, _Transfers]:
        if step + 1 >= self.group.size:
            return [], []
        return [(message, self._peer(1))], [(torch.empty_like(message), self._peer(-1))]


def _packed(k: Tensor, v: Tensor) -> Tensor:
    message = k.new_empty(k.numel() + v.numel())
    for part, x in zip(_unpacked(message, k, v), (k, v), strict=True):
        part.copy_(x)
    return message


def _unpacked(message: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """Views of a message, shaped as `k` and `v`."""
    return message[: k.numel()].view(k.shape), message[k.numel() :].view(v.shape)
