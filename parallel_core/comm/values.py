"""Small values between ranks, as JSON on the host. Nothing is pickled."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_core import _torch, errors
from parallel_core._devices import host_list
from parallel_core.comm.collectives import all_gather
from parallel_core.comm.group import Group

_SHORT = 512  # Bytes. Values of up to this length take one round trip, and longer ones two.


def gather_bytes(data: Tensor, group: Group) -> list[Tensor]:
    """Every rank's flat `uint8` tensor, in rank order. Their lengths may differ."""
    sizes = host_list(all_gather(torch.tensor([len(data)], device="cpu"), group).wait())
    rows = all_gather(F.pad(data, (0, max(sizes) - len(data)))[None], group).wait()
    return [row[:size] for row, size in zip(rows, sizes, strict=True)]


def gather_values(value: Any, group: Group) -> list[Any]:
    """Every rank's value, in rank order, after a trip through JSON."""
    text = json.dumps(value).encode()
    if group.size == 1 or "fake" in group._backends.values():  # A simulated job has no other ranks to ask.
        return [json.loads(text) for _ in range(group.size)]
    texts = _gather_padded(text if len(text) <= _SHORT else b"#%d" % len(text), _SHORT, group)
    if lengths := [int(theirs[1:]) for theirs in texts if theirs.startswith(b"#")]:
        texts = _gather_padded(text, max(lengths), group)
    return [json.loads(theirs) for theirs in texts]


def _gather_padded(text: bytes, length: int, group: Group) -> list[bytes]:
    data = torch.frombuffer(bytearray(text.ljust(length)), dtype=torch.uint8)
    return [row.tobytes() for row in _torch.uncounted_numpy(all_gather(data[None], group).wait())]


@contextmanager
def fail_together(group: Group) -> Iterator[None]:
    """If the body, which must not communicate, raises on any rank, raise on all and name that rank."""
    try:
        yield
    except Exception as error:
        gather_values([type(error).__name__, str(error)], group)
        raise
    for rank, failure in zip(group.ranks, gather_values(None, group), strict=True):
        if failure:
            kind, message = failure
            if kind in errors.__all__:
                raise getattr(errors, kind)(f"On rank {rank}: {message}")
            raise errors.CommError(f"Rank {rank} raised {kind}: {message}")
