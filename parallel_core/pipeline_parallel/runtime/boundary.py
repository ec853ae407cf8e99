"""What passes between two stages: its description, its header, and its two ends in the autograd graph."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from parallel_core import _torch
from parallel_core._weights.dtensors import is_dtensor
from parallel_core.comm.pending import dtype_named, payload
from parallel_core.errors import InputError

Value: TypeAlias = Tensor | Mapping[str, Tensor]
HEADER_BYTES = 4096


class Entry(NamedTuple):
    """One tensor. A lone tensor, outside any dict, has no name."""

    name: str | None
    dtype: torch.dtype
    shape: tuple[int, ...]
    needs_grad: bool

    def __str__(self) -> str:
        tensor = payload(torch.empty(self.shape, dtype=self.dtype, device="meta"))
        return (
            f"{'' if self.name is None else f'{self.name}: '}{tensor}{' with a gradient' * self.needs_grad}"
        )


Layout: TypeAlias = tuple[Entry, ...]


def flatten(value: object, *, training: bool, what: str = "A stage") -> tuple[Layout, list[Tensor]]:
    """Describe a tensor or a dict of tensors, and list them."""
    items: list[tuple[Any, Any]] = list(value.items()) if isinstance(value, Mapping) else [(None, value)]
    for name, tensor in items:
        if not isinstance(tensor, Tensor) or (isinstance(value, Mapping) and not isinstance(name, str)):
            given = type(tensor).__name__ + (f" under the key {name!r}" if isinstance(value, Mapping) else "")
            raise InputError(f"{what} must return a tensor, or a dict of tensors by name, but gave {given}.")
        if tensor.layout != torch.strided or tensor.is_nested or is_dtensor(tensor):
            raise InputError(f"{what} must return plain, dense tensors. Use to_dense() or to_local().")
    layout = tuple([Entry(name, t.dtype, tuple(t.shape), training and t.requires_grad) for name, t in items])
    return layout, [tensor for _, tensor in items]


def unflatten(layout: Layout, tensors: Sequence[Tensor]) -> Any:
    if layout and layout[0].name is None:
        return tensors[0]
    return {entry.name: tensor for entry, tensor in zip(layout, tensors, strict=True)}


def gradients_of(layout: Layout) -> Layout:
    """What comes back for a message with this layout."""
    return tuple([entry for entry in layout if entry.needs_grad])


def allocate(layout: Layout, device: torch.device, make: Any = torch.empty) -> list[Tensor]:
    return [make(entry.shape, dtype=entry.dtype, device=device) for entry in layout]


def meet_claim(claim: Layout, layout: Layout, tensors: list[Tensor]) -> list[Tensor]:
    """The tensors in the declared order. A gradient that is declared and not needed is only wasted."""
    made = {entry.name: (entry, tensor) for entry, tensor in zip(layout, tensors, strict=True)}
    if len(made) != len(claim) or not all(
        entry.name in made and made[entry.name][0] in (entry, entry._replace(needs_grad=False))
        for entry in claim
    ):
        raise InputError(
            f"The stage returned {', '.join(map(str, layout))}, but shapes= declares "
            f"{', '.join(map(str, claim))}. Correct it, or leave shapes= out."
        )
    return [made[entry.name][1] for entry in claim]


def to_json(layout: Layout) -> list[Any]:
    return [[name, str(dtype).removeprefix("torch."), shape, grad] for name, dtype, shape, grad in layout]


def from_json(rows: list[Any]) -> Layout:
    return tuple([Entry(name, dtype_named(dtype), tuple(shape), grad) for name, dtype, shape, grad in rows])


def write_header(layout: Layout | None) -> Tensor:
    """JSON in a CPU tensor of fixed size. `None` says that the step has failed, and nothing follows."""
    text = json.dumps(None if layout is None else to_json(layout)).encode()
    if len(text) > HEADER_BYTES:
        raise InputError(
            f"The names and shapes of the stage's output take {len(text)} bytes, and a header has "
            f"{HEADER_BYTES}. Pass fewer tensors, or declare them with shapes=."
        )
    return torch.frombuffer(bytearray(text.ljust(HEADER_BYTES)), dtype=torch.uint8)


def read_header(header: Tensor) -> Layout | None:
    rows = json.loads(_torch.uncounted_numpy(header).tobytes())
    return None if rows is None else from_json(rows)


class _Enter(torch.autograd.Function):
    """Unlike leaves, its results may be changed in place, and are freed unless the stage saves them."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensors: list[Tensor], grads: list[Tensor]) -> tuple[Tensor, ...]:
        ctx.grads = grads
        return tuple(tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, None, None]:
        ctx.grads += grads
        return None, None, None


def enter(layout: Layout, tensors: list[Tensor]) -> tuple[Any, list[Tensor]]:
    """A stage's input, and the list in which backward will leave its gradients."""
    grads: list[Tensor] = []
    wanted = [tensor for entry, tensor in zip(layout, tensors, strict=True) if entry.needs_grad]
    if wanted:
        attached = iter(_Enter.apply(torch.empty(0, device="cpu", requires_grad=True), wanted, grads))
        tensors = [next(attached) if e.needs_grad else t for e, t in zip(layout, tensors, strict=True)]
    return unflatten(layout, tensors), grads
