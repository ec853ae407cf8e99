"""How an optimizer takes over a parameter's gradient, and how the rest of the library cooperates with it.

An owner is found by the identity of the parameter. So a copy of a module has none, tied weights have one,
and nothing is stored on the `Parameter`.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Protocol

from torch import Tensor


class GradOwner(Protocol):
    """Keeps one parameter's gradient. It must unregister when its optimizer is dropped."""

    def buffer(self) -> Tensor:
        """The gradient so far, shaped as the parameter, for the caller to add to in place."""

    def claim(self) -> Tensor | None:
        """If there is no gradient yet, the buffer as it is, which the caller must overwrite whole. Else `None`."""

    def hold(self) -> None:
        """Several backward passes follow, so the end of one does not mean that the gradient is final."""

    def release(self) -> None:
        """The passes announced by `hold` have all delivered."""

    def partial_buffers(self, places: Sequence[Hashable]) -> Sequence[Tensor] | None:
        """Where to add this rank's part of each partial box, or `None` unless the owner sums exactly these boxes."""

    def read(self, *, to_sum: bool) -> Tensor:
        """Collective. A copy of the gradient so far, with its partial boxes summed.

        With `to_sum`, only its sum over the data ranks has to be right.
        """


# By `id`, since every layer looks its weights up, and torch's weak dictionary makes three Python calls for each.
# The reference removes the entry when the parameter is freed, before its id can be used again.
_owners: dict[int, tuple[GradOwner, weakref.ref[Tensor]]] = {}


def set_owner(parameter: Tensor, owner: GradOwner | None) -> None:
    key, forget = id(parameter), _owners.pop
    if owner is None:
        forget(key, None)
    else:
        _owners[key] = owner, weakref.ref(parameter, lambda _: forget(key, None))


def owner_of(parameter: Tensor) -> GradOwner | None:
    entry = _owners.get(id(parameter))
    return None if entry is None else entry[0]


def accumulated_grad(parameter: Tensor) -> Tensor | None:
    """The tensor in which this parameter's gradient is being summed, wherever that is."""
    owner = owner_of(parameter)
    return parameter.grad if owner is None else owner.buffer()


def hold_grads(parameters: Iterable[Tensor]) -> None:
    """Say that several backward passes follow, as in a pipeline step."""
    for owner in filter(None, map(owner_of, parameters)):
        owner.hold()


def release_grads(parameters: Iterable[Tensor]) -> None:
    """Say that these gradients are final, so that their reduction may start."""
    for owner in filter(None, map(owner_of, parameters)):
        owner.release()
