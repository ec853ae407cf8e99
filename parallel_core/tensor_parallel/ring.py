"""An all-gather and a reduce-scatter as rings of chunks, after Wang et al. 2023.

Each transfer is posted before the matmul of one chunk and waited for after it. That order of calls is all that
the overlap rests on. A rank sends the bytes that the whole collective would.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from parallel_core.comm import point_to_point
from parallel_core.comm.pending import Pending
from parallel_core.group import Group


def _pass_on(leaving: Tensor, arriving: Tensor, group: Group) -> Pending[None]:
    if group.process_group not in point_to_point._warm:
        point_to_point.warm_up(group, leaving.device)
    after, before = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    return point_to_point.exchange([(leaving, after)], [(arriving, before)], group)


def chunks(x: Tensor, group: Group) -> tuple[Tensor, ...]:
    """Each rank's rows."""
    return x.tensor_split(group.size)


def gathering(x: Tensor, group: Group, whole: Tensor | None = None) -> Iterator[tuple[int, Tensor]]:
    """Every rank and its `x`, this one first. The next is on its way while the caller works on one.

    They arrive in `whole`, if that is given. Otherwise no more than two are held at a time.
    """
    places = None if whole is None else chunks(whole, group)
    chunk = x.contiguous() if places is None else places[group.rank].copy_(x)
    for step in range(group.size - 1):
        owner = (group.rank - step) % group.size
        arriving = torch.empty_like(chunk) if places is None else places[owner - 1]
        transfer = _pass_on(chunk, arriving, group)
        yield owner, chunk
        transfer.wait()
        chunk = arriving
    yield (group.rank + 1) % group.size, chunk


def scattered_sum(product: Callable[[int], Tensor], group: Group) -> Tensor:
    """The sum over the ranks of `product(this rank)`. A partial sum travels while the next term is computed."""
    total = product((group.rank - 1) % group.size)
    for step in range(2, group.size + 1):
        arriving = torch.empty_like(total)
        transfer = _pass_on(total, arriving, group)
        term = product((group.rank - step) % group.size)
        transfer.wait()
        total = term.add_(arriving)
    return total
