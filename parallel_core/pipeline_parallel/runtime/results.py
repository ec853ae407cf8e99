"""How the last stage's results reach the other ranks: their structure as JSON, and their tensors by broadcast."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from parallel_core.comm.collectives import broadcast
from parallel_core.errors import InputError
from parallel_core.pipeline_parallel.runtime import boundary
from parallel_core.pipeline_parallel.runtime.mailbox import Mailbox


def describe(value: Any, tensors: list[Tensor]) -> Any:
    """`value` as JSON can hold it, less the contents of its tensors, which are appended to `tensors`."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, Tensor):
        tensors.append(value)
        return ["tensor", boundary.to_json(boundary.flatten(value, training=False)[0]), value.is_cpu]
    if isinstance(value, Mapping):
        return ["dict", [describe(item, tensors) for item in value.items()], None]
    if isinstance(value, list | tuple):
        names = [type(value).__name__, value._fields] if hasattr(value, "_fields") else None
        return ["list" if isinstance(value, list) else "tuple", [describe(v, tensors) for v in value], names]
    raise InputError(
        f"The last stage gave a {type(value).__name__}, which can't be sent to the other ranks. Return tensors, "
        "numbers and strings, alone or in dicts, lists and tuples; or use evaluate(broadcast=False)."
    )


def _rebuild(description: Any, receive: Callable[[Tensor], Tensor], device: torch.device) -> Any:
    """The inverse of `describe`. `receive` fills each tensor in turn, which is on the host if the original was."""
    if not isinstance(description, list):
        return description
    kind, parts, detail = description
    if kind == "tensor":
        return receive(
            *boundary.allocate(boundary.from_json(parts), torch.device("cpu") if detail else device)
        )
    items = [_rebuild(part, receive, device) for part in parts]
    if detail:
        return namedtuple(*detail)(*items)
    return {"dict": dict, "list": list, "tuple": tuple}[kind](items)


def share(descriptions: list[Any], values: list[Any], mail: Mailbox, *, source: int) -> list[Any]:
    """Collective. The `values` of the rank `source`, of which all have the `descriptions`."""
    device, pending = mail.device, []

    def move(tensor: Tensor) -> Tensor:
        group = mail.group if tensor.device.type == device.type else mail.side
        pending.append(broadcast(tensor, group, source=source))
        return tensor

    if mail.group.rank == source:
        tensors: list[Tensor] = []
        describe(values, tensors)
        for tensor in tensors:
            move(tensor.to(tensor.device if tensor.is_cpu else device).contiguous())
    else:
        values = [_rebuild(description, move, device) for description in descriptions]
    for each in pending:
        each.wait()
    return values
