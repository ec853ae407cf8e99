"""Sends and receives. There are no tags: the messages between two ranks pair up in the order of posting.

Peers are ranks within the group. Both ends must use the same form, `send` with `recv` or `exchange` with
`exchange`, because NCCL may carry the two forms on different communicators.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from parallel_core.comm.collectives import all_reduce
from parallel_core.comm.group import Group
from parallel_core.comm.pending import Pending, T, as_bytes, done, launch, payload
from parallel_core.comm.tracing import Transfer
from parallel_core.errors import CommError

Transfers = Sequence[tuple[Tensor, int]]  # Each tensor with its peer.
# A group may have gloo for the host's tensors and NCCL for a GPU's. Each has its own first operation.
_warm: WeakKeyDictionary[Any, set[bool]] = WeakKeyDictionary()


def warm_up(group: Group, device: torch.device) -> None:
    """Collective the first time. Call it before an `exchange`: under NCCL a group's first needs all its ranks."""
    over_gloo = group._backends.get(device.type) == "gloo"
    if group.size > 1 and over_gloo not in _warm.get(group.process_group, ()):
        all_reduce(torch.zeros(1, device=device), group).wait()
        _warm.setdefault(group.process_group, set()).add(over_gloo)


def send(x: Tensor, peer: int, group: Group) -> Pending[None]:
    """Send `x`. This may not finish until the peer receives it."""
    return _transfer("send", [(x, peer)], [], group, None)


def recv(out: Tensor, peer: int, group: Group) -> Pending[Tensor]:
    """Receive into `out`."""
    return _transfer("recv", [], [(out, peer)], group, out)


def exchange(sends: Transfers, receives: Transfers, group: Group) -> Pending[None]:
    """Run (tensor, peer) sends and receives as one batch, which has one handle and ends as a whole."""
    if not sends and not receives:
        return done(None)
    if group.process_group not in _warm:
        raise CommError(f"A batch of transfers on {group.name} needs warm_up() on all its ranks first.")
    return _transfer("exchange", sends, receives, group, None)


def _transfer(kind: str, sends: Transfers, receives: Transfers, group: Group, result: T) -> Pending[T]:
    for _, peer in (*sends, *receives):
        if peer == group.rank or not 0 <= peer < group.size:
            raise CommError(f"A peer must be another rank of {group}, but is {peer}.")
    transfers = (
        *(Transfer(False, group.ranks[peer], payload(tensor)) for tensor, peer in receives),
        *(Transfer(True, group.ranks[peer], payload(tensor)) for tensor, peer in sends),
    )

    def post(ins: Sequence[Tensor], outs: Sequence[Tensor]) -> list[Any]:
        ops: list[tuple[Any, Tensor, int]] = [
            (dist.isend if transfer.sending else dist.irecv, as_bytes(tensor), transfer.peer)
            for transfer, tensor in zip(transfers, (*outs, *ins), strict=True)
        ]
        if kind == "exchange":
            return dist.batch_isend_irecv([dist.P2POp(*op, group.process_group) for op in ops])
        return [call(tensor, peer, group.process_group) for call, tensor, peer in ops]

    inputs = [tensor.contiguous() for tensor, _ in sends]
    outputs = [tensor for tensor, _ in receives]
    sent = sum(tensor.nbytes for tensor in inputs)
    return launch(kind, group, inputs, outputs, post, lambda: result, bytes_sent=sent, transfers=transfers)
