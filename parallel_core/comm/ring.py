"""An all-gather and a reduce-scatter as rings of chunks, after Wang et al. 2023.

Each transfer is posted before the matmul of one chunk and waited for after it. That order of calls is all that
the overlap rests on. A rank sends the bytes that the whole collective would. Chunks are named by their rows
among those of all ranks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from parallel_core.comm.group import Group
from parallel_core.comm.pending import Pending
from parallel_core.comm.point_to_point import exchange, warm_up


def _pass_on(leaving: Tensor, arriving: Tensor, group: Group) -> Pending[None]:
    warm_up(group, leaving.device)
    after, before = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    return exchange([(leaving, after)], [(arriving, before)], group)


def _parts(rows: int, group: Group) -> list[slice]:
    """The transfers of one rank's rows.

    The matmul of one transfer's rows has nothing in flight beside it. For two ranks that would be half of all
    the work, so they send halves.
    """
    return [slice(0, rows // 2), slice(rows // 2, rows)] if group.size == 2 and rows > 1 else [slice(0, rows)]


def _place(part: slice, behind: int, rows: int, group: Group) -> slice:
    """Among all rows, a part of those of the rank that is so far behind this one."""
    first = (group.rank - behind) % group.size * rows
    return slice(first + part.start, first + part.stop)


def gathering(x: Tensor, group: Group, whole: Tensor | None = None) -> Iterator[tuple[slice, Tensor]]:
    """The chunks of every rank's `x`, this one's first. The next is on its way while the caller works on one.

    They arrive in `whole`, if that is given. Otherwise no more than two ranks' are held at a time.
    """
    rows = x.shape[0]
    parts, every = _parts(rows, group), slice(0, rows)
    chunk = x.contiguous() if whole is None else whole[_place(every, 0, rows, group)].copy_(x)
    for step in range(1, group.size):
        arriving = torch.empty_like(chunk) if whole is None else whole[_place(every, step, rows, group)]
        transfers = [_pass_on(chunk[part], arriving[part], group) for part in parts]
        yield _place(every, step - 1, rows, group), chunk
        for part, transfer in zip(parts, transfers, strict=True):
            transfer.wait()
            if step == group.size - 1:
                yield _place(part, step, rows, group), arriving[part]
        chunk = arriving


def scattered_sum(product: Callable[[slice, bool], Tensor], tokens: int, group: Group) -> Tensor:
    """This rank's rows of the sum over the ranks of `product(rows, whether they are this rank's)`.

    A partial sum travels while the next term is computed.
    """
    rows = tokens // group.size
    parts = _parts(rows, group)

    def send(total: Tensor) -> tuple[Pending[None], Tensor]:
        arriving = torch.empty_like(total)
        return _pass_on(total, arriving, group), arriving

    flights = [send(product(_place(part, 1, rows, group), False)) for part in parts]
    for step in range(2, group.size + 1):
        total = product(_place(slice(0, rows), step, rows, group), step == group.size)
        for part, (transfer, arriving) in zip(parts, flights, strict=True):
            transfer.wait()
            total[part].add_(arriving)
        if step < group.size:
            flights = [send(total[part]) for part in parts]
    return total
