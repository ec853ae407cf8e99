"""The keys and values of earlier tokens, for generation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn

T = TypeVar("T")


class Cache:
    """One buffer for each attention layer, allocated once, with this rank's heads only.

    Attributes:
        rows: The size of the batch.
        capacity: The most tokens that a row will hold.
        length: How many it holds. The caller advances it after each pass through all the layers.
        real: `[rows, capacity]` on the host, False at padding; `None` if there is none.
    """

    def __init__(self, rows: int, capacity: int, real: Tensor | None) -> None:
        self.rows, self.capacity, self.real, self.length = rows, capacity, real, 0
        self._layers: dict[nn.Module, Any] = {}

    def extend(self, layer: nn.Module, k: Tensor, v: Tensor, new: int) -> list[Tensor]:
        """Add `new` keys and values to each row, and return the whole `[rows, capacity, heads, width]` buffers."""
        buffers = self.once(
            layer, lambda: [x.new_zeros(self.rows, self.capacity, *x.shape[1:]) for x in (k, v)]
        )
        for buffer, x in zip(buffers, (k, v), strict=True):
            buffer.narrow(1, self.length, new).copy_(x[: self.rows * new].unflatten(0, (self.rows, new)))
        return buffers

    def once(self, layer: nn.Module, compute: Callable[[], T]) -> T:
        """What stays the same at every step, such as the keys and values of cross attention."""
        if layer not in self._layers:
            self._layers[layer] = compute()
        return self._layers[layer]
