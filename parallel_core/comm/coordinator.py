"""Text to and from rank 0, so that no other rank receives anything that grows with the square of the job."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from parallel_core import _torch
from parallel_core._devices import host_list
from parallel_core.comm.collectives import all_gather, all_to_all, broadcast
from parallel_core.comm.group import Group


def _pack(text: str) -> bytes:
    return zlib.compress(text.encode(), 1)


def _unpack(data: Tensor) -> str:
    return zlib.decompress(_torch.uncounted_numpy(data).data).decode()


def _tensor(data: bytes) -> Tensor:
    if not data:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _only_first(count: int, group: Group) -> list[int]:
    return [count] + [0] * (group.size - 1)


def to_root(text: str, group: Group) -> Iterator[str]:
    """On rank 0, each rank's text in order, unpacked as it is asked for. Elsewhere, nothing."""
    data = _tensor(_pack(text))
    sizes = host_list(all_gather(torch.tensor([len(data)], device="cpu"), group).wait())
    receive = [0] * group.size if group.rank else sizes
    arrived = all_to_all(data, group, send=_only_first(len(data), group), receive=receive).wait()
    return map(_unpack, () if group.rank else arrived.split(sizes))


def from_root(texts: Sequence[str], group: Group) -> str:
    """This rank's text, of those that rank 0 passes. The other ranks pass none."""
    packed = [_pack(text) for text in texts]
    send = [len(data) for data in packed] or [0] * group.size
    size = host_list(broadcast(torch.tensor(send, device="cpu"), group).wait())[group.rank]
    data = _tensor(b"".join(packed))
    return _unpack(all_to_all(data, group, send=send, receive=_only_first(size, group)).wait())


def announce(text: str, group: Group) -> str:
    """Rank 0's text."""
    data = _tensor(_pack(text))
    (size,) = host_list(broadcast(torch.tensor([len(data)], device="cpu"), group).wait())
    return _unpack(broadcast(data.new_empty(size) if group.rank else data, group).wait())
