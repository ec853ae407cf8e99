"""Collectives on plain tensors. Each starts at once and returns a handle; none is differentiable.

Tensors are split and joined on dimension 0. Under `torch.compile` all but `broadcast` become torch's functional
collectives, which the compiler keeps in order and overlaps by itself.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

from parallel_core import _torch
from parallel_core._geometry.partition import round_up
from parallel_core.comm.group import Group, is_large
from parallel_core.comm.pending import Pending, as_bytes, done, launch, payload, transport_device
from parallel_core.errors import LayoutError

_OPS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX, "min": dist.ReduceOp.MIN}
_ALL_TO_ALL_TAG = 1  # Keeps the messages of an all-to-all apart from sends and receives.
# torch 2.13 renamed these two, and warns on the old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def _traced(result: Tensor) -> Pending[Tensor]:
    return Pending(lambda: _torch.functional_collectives.wait_tensor(result))


def _on_gloo(x: Tensor, group: Group) -> bool:
    return group._backends.get(transport_device(x, group).type) == "gloo"


def _on_one_rank(x: Tensor, out: Tensor | None) -> Pending[Tensor]:
    return done(x if out is None else out.copy_(x))


def _all_to_all_bytes(group: Group, x: Tensor, out: Tensor, send: list[int], receive: list[int]) -> list[Any]:
    """An all-to-all of bytes."""
    pg = group.process_group
    if not (is_large(group.size) and _on_gloo(x, group)):
        return [dist.all_to_all_single(as_bytes(out), as_bytes(x), receive, send, group=pg, async_op=True)]
    # gloo's own sends empty messages too, and so would connect all ranks where each talks only to rank 0.
    leaving, arriving, works = as_bytes(x).split(send), as_bytes(out.data).split(receive), []
    for index, peer in enumerate(group.ranks):
        if index == group.rank:
            arriving[index].copy_(leaving[index])
            continue
        if receive[index]:
            works.append(dist.irecv(arriving[index], peer, pg, _ALL_TO_ALL_TAG))
        if send[index]:
            works.append(dist.isend(leaving[index], peer, pg, _ALL_TO_ALL_TAG))
    return works


def rows_per_rank(rows: int, group: Group) -> int:
    if rows % group.size:
        raise LayoutError(
            f"Dimension 0 has {rows} entries, which {group.size} ranks can't split evenly. "
            f"Pad it to {round_up(rows, group.size)}."
        )
    return rows // group.size


def all_reduce(x: Tensor, group: Group, *, op: Literal["sum", "max", "min"] = "sum") -> Pending[Tensor]:
    """Reduce over the group. `x` is given up: use only the result, which in eager mode is `x` itself."""
    if group.size == 1:
        return done(x)
    if torch.compiler.is_compiling():
        return _traced(_torch.functional_collectives.all_reduce(x, op, group._key))
    return launch(
        "all_reduce",
        group,
        [x],
        [x],
        lambda ins, _: [dist.all_reduce(ins[0], _OPS[op], group=group.process_group, async_op=True)],
        lambda: x,
        description=f"{op} of {payload(x)}",
        bytes_sent=2 * x.nbytes * (group.size - 1) // group.size,
    )


def all_gather(x: Tensor, group: Group, *, out: Tensor | None = None) -> Pending[Tensor]:
    """Join equal pieces: `[T, ...]` on each rank gives `[n T, ...]`. `x` may be this rank's part of `out`."""
    if group.size == 1:
        return _on_one_rank(x, out)
    x = x.contiguous()
    if torch.compiler.is_compiling():
        return _traced(_torch.functional_collectives.all_gather_into_tensor(x, group.size, group._key))
    whole = x.new_empty(group.size * x.shape[0], *x.shape[1:]) if out is None else out

    def post(ins: Sequence[Tensor], outs: Sequence[Tensor]) -> list[Any]:
        piece, target = as_bytes(ins[0]), as_bytes(outs[0])
        if is_large(group.size) or not _on_gloo(x, group):
            return [_all_gather(target, piece, group=group.process_group, async_op=True)]
        # gloo's all-gather takes more than twice as long as its all-to-all of the same bytes, but needs two sockets.
        sizes = [x.nbytes] * group.size
        if group.size > 2:
            return _all_to_all_bytes(group, piece.repeat(group.size), target, sizes, sizes)
        sizes[group.rank] = 0
        halves = target.view(2, x.nbytes)
        works = _all_to_all_bytes(group, piece, halves[1 - group.rank], sizes, sizes)
        halves.data[group.rank].copy_(piece)
        return works

    sent = x.nbytes * (group.size - 1)
    return launch(
        "all_gather", group, [x], [whole], post, lambda: whole, description=payload(x), bytes_sent=sent
    )


def reduce_scatter(x: Tensor, group: Group, *, out: Tensor | None = None) -> Pending[Tensor]:
    """Sum over the group and keep this rank's rows: `[n T, ...]` gives `[T, ...]`.

    `out` may be this rank's part of `x`.
    """
    if group.size == 1:
        return _on_one_rank(x, out)
    rows = rows_per_rank(x.shape[0], group)
    x = x.contiguous()
    if torch.compiler.is_compiling():
        return _traced(_torch.functional_collectives.reduce_scatter_tensor(x, "sum", group.size, group._key))
    piece_bytes = x.nbytes // group.size
    notes: dict[str, Any] = {"description": payload(x), "bytes_sent": x.nbytes - piece_bytes}
    pieces = x.detach().view(group.size, rows, *x.shape[1:])
    if not _on_gloo(x, group):
        mine = torch.empty_like(pieces[0]) if out is None else out

        def post(ins: Sequence[Tensor], outs: Sequence[Tensor]) -> list[Any]:
            return [_reduce_scatter(outs[0], ins[0], group=group.process_group, async_op=True)]

        return launch("reduce_scatter", group, [x], [mine], post, lambda: mine, **notes)

    # gloo's reduce-scatter is a whole all-reduce. An all-to-all and a local sum move half as much.
    sizes, pair = [piece_bytes] * group.size, group.size == 2
    if pair:
        sizes[group.rank] = 0
    leaving = pieces[1 - group.rank] if pair else pieces
    arrived = torch.empty_like(leaving)

    def add_up() -> Tensor:
        if pair:
            return torch.add(arrived, pieces[group.rank], out=arrived if out is None else out)
        return torch.sum(arrived, 0, dtype=x.dtype, out=out)

    def swap(ins: Sequence[Tensor], outs: Sequence[Tensor]) -> list[Any]:
        return _all_to_all_bytes(group, ins[0], outs[0], sizes, sizes)

    return launch("reduce_scatter", group, [leaving], [arrived], swap, add_up, **notes)


def all_to_all(
    x: Tensor, group: Group, *, send: Sequence[int] | None = None, receive: Sequence[int] | None = None
) -> Pending[Tensor]:
    """Give rank i the next `send[i]` rows and take `receive[i]` from it; equal shares by default."""
    if group.size == 1:
        return done(x)
    x = x.contiguous()
    even = send is None
    if send is None or receive is None:
        send = receive = [rows_per_rank(x.shape[0], group)] * group.size
    if torch.compiler.is_compiling():
        return _traced(
            _torch.functional_collectives.all_to_all_single(x, list(receive), list(send), group._key)
        )
    description = payload(x) if even else f"rows of {payload(x.new_empty(0, *x.shape[1:]))}"
    out = x.new_empty(sum(receive), *x.shape[1:])
    row_bytes = x.shape[1:].numel() * x.element_size()
    leaving, arriving = ([rows * row_bytes for rows in counts] for counts in (send, receive))
    return launch(
        "all_to_all",
        group,
        [x],
        [out],
        lambda ins, outs: _all_to_all_bytes(group, ins[0], outs[0], leaving, arriving),
        lambda: out,
        description=description,
        bytes_sent=x.nbytes - leaving[group.rank],
        bytes_to=leaving,
    )


def broadcast(x: Tensor, group: Group, *, source: int = 0) -> Pending[Tensor]:
    """Overwrite `x` with that of the group's rank `source`."""
    if group.size == 1:
        return done(x)
    sending = group.rank == source

    def post(ins: Sequence[Tensor], outs: Sequence[Tensor]) -> list[Any]:
        buffer = as_bytes((ins or outs)[0])
        return [dist.broadcast(buffer, group.ranks[source], group=group.process_group, async_op=True)]

    return launch(
        "broadcast",
        group,
        [x] if sending else [],
        [] if sending else [x],
        post,
        lambda: x,
        description=f"{payload(x)} from rank {group.ranks[source]}",
        bytes_sent=x.nbytes if (group.rank + 1) % group.size != source else 0,
    )
