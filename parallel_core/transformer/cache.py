"""The keys and values of earlier tokens, for generation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn

T = TypeVar("T")


class Cache:
    """One buffer for each attention layer, allocated once, with this rank's heads only.

    Attributes:
        capacity: The most tokens that a row will hold.
        length: How many it holds. The caller advances it after each pass through all the layers.
        real: `[batch, capacity]`, False at padding; `None` if there is none.
    """

    def __init__(self, capacity: int, real: Tensor | None) -> None:
        self.capacity, self.real, self.length = capacity, real, 0
        self._layers: dict[nn.Module, Any] = {}

    def extend(self, layer: nn.Module, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Add `[batch, heads, new, head_dim]` keys and values, and return all so far."""
        if layer not in self._layers:
            shape = (*k.shape[:2], self.capacity, k.shape[3])
            self._layers[layer] = k.new_empty(shape), v.new_empty(shape)
        keys, values = self._layers[layer]
        new = k.shape[2]
        keys.narrow(2, self.length, new).copy_(k)
        values.narrow(2, self.length, new).copy_(v)
        return keys.narrow(2, 0, self.length + new), values.narrow(2, 0, self.length + new)

    def once(self, layer: nn.Module, compute: Callable[[], T]) -> T:
        """What stays the same at every step, such as the keys and values of cross attention."""
        if layer not in self._layers:
            self._layers[layer] = compute()
        return self._layers[layer]
