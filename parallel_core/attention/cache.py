"""What the layers remember of earlier tokens, for generation."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import Tensor, nn

from parallel_core.errors import ConfigError

T = TypeVar("T")


class Cache:
    """The state of one call of `generate`, which a mixer finds as `sequences.cache`. Each mixer owns its entry.

    The first pass brings the prompts, with their padding on the left, and each later pass one token for each row.

    Attributes:
        rows: The size of the batch.
        capacity: The most tokens that a row will hold.
        length: How many it held before this pass.
        new: How many this pass brings.
    """

    def __init__(self, rows: int, capacity: int, valid: Tensor | None, new: int) -> None:
        self.rows, self.capacity, self.length, self.new = rows, capacity, 0, new
        self._valid = valid  # `[rows, capacity]` on the host, False at padding.
        self._entries: dict[nn.Module, Any] = {}
        self._extended: set[nn.Module] = set()
        self._reads = 0

    def entry(self, layer: nn.Module, make: Callable[[], T]) -> T:
        """What `make` returned in the layer's first pass. Change it in place to carry a state forward."""
        self._reads += 1
        if layer not in self._entries:
            self._entries[layer] = make()
        return self._entries[layer]

    def extend(self, layer: nn.Module, *tensors: Tensor) -> list[Tensor]:
        """Add this pass's `[tokens, ...]` keys and values, or the like. Returns the `[rows, capacity, ...]` buffers."""
        if layer in self._extended:
            raise ConfigError(
                f"One {type(layer).__name__} ran twice in a pass, so its second keys would overwrite its first. "
                "To generate, give each use a module of its own, and share their parameters."
            )
        self._extended.add(layer)
        buffers = self.entry(
            layer, lambda: [x.new_zeros(self.rows, self.capacity, *x.shape[1:]) for x in tensors]
        )
        for buffer, x in zip(buffers, tensors, strict=True):
            buffer.narrow(1, self.length, self.new).copy_(
                x[: self.rows * self.new].unflatten(0, (self.rows, -1))
            )
        return buffers

    @contextmanager
    def _required_by(self, mixer: nn.Module) -> Iterator[None]:
        before = self._reads
        yield
        if self._reads == before:
            raise ConfigError(
                f"{type(mixer).__name__} can't generate: it would forget the earlier tokens. Keep them in its "
                "forward, with sequences.cache.entry or sequences.cache.extend."
            )

    def _advance(self, new: int) -> None:
        self.length, self.new = self.length + self.new, new
        self._extended.clear()
