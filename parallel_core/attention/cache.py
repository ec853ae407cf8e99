"""What the layers remember of earlier tokens, for generation."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from parallel_core._devices import HOST, host_list, to_device
from parallel_core.errors import ConfigError, InputError, require_positive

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

    def __init__(
        self, rows: int, capacity: int, valid: Tensor | None, new: int, device: torch.device = HOST
    ) -> None:
        self.rows, self.capacity, self.length, self.new = rows, capacity, 0, new
        # A decoding step finds `length` and each row's padding on the device, so that a CUDA graph can repeat it.
        self._position = torch.zeros(1, dtype=torch.int64, device=device)
        self._host_padding = (
            torch.zeros(rows, dtype=torch.int64, device=HOST) if valid is None else (~valid).sum(1)
        )
        self._padding = (
            self._position.new_zeros(rows) if valid is None else to_device(self._host_padding, device)
        )
        # From this length on, each row's keys are one range, which ends at the newest.
        self._one_range_from = 1 if valid is None else _past_padding(valid)
        self._rolls = self._one_range_from <= new  # A rolling buffer has no place for padding between tokens.
        self._host_reads = 0  # How often attention has had to take the lengths from the host instead.
        self._valid = valid  # `[rows, capacity]` on the host, False at padding.
        self._entries: dict[nn.Module, Any] = {}
        self._extended: set[nn.Module] = set()
        self._newest_slots: dict[int, Tensor] = {}
        self._reads = 0

    def entry(self, layer: nn.Module, make: Callable[[], T]) -> T:
        """What `make` returned in the layer's first pass. Change it in place to carry a state forward."""
        self._reads += 1
        if layer not in self._entries:
            self._entries[layer] = make()
        return self._entries[layer]

    def extend(self, layer: nn.Module, *tensors: Tensor, last: int | None = None) -> list[Tensor]:
        """Add this pass's `[tokens, ...]` keys and values, or the like. Returns the `[rows, capacity, ...]` buffers.

        With `last`, the size of a window or a chunk, it may keep only so many tokens of each row: real token i is
        in slot `i % last`. The first pass then gets its own tensors back. `attention` takes either form.
        """
        if layer in self._extended:
            raise ConfigError(
                f"One {type(layer).__name__} ran twice in a pass, so its second keys would overwrite its first. "
                "To generate, give each use a module of its own, and share their parameters."
            )
        self._extended.add(layer)
        slots, count = self._slots(last), self.rows * self.new
        buffers = self.entry(layer, lambda: [x.new_zeros(self.rows, slots, *x.shape[1:]) for x in tensors])
        added = [
            (x if x.shape[0] == count else x[:count]).view((self.rows, self.new, *x.shape[1:]))
            for x in tensors
        ]
        if slots < self.capacity:
            return self._roll(buffers, added, slots)
        for buffer, new in zip(buffers, added, strict=True):
            if self.new == 1:
                buffer.index_copy_(1, self._position, new)
            else:
                buffer.narrow(1, self.length, self.new).copy_(new)
        return buffers

    def _slots(self, last: int | None) -> int:
        """How many tokens of each row a buffer holds."""
        if last is None:
            return self.capacity
        require_positive(last=last)
        return min(last, self.capacity) if self._rolls else self.capacity

    def _roll(self, buffers: list[Tensor], added: list[Tensor], slots: int) -> list[Tensor]:
        """Each row counts from its own first real token, so the slots in use are always its first ones."""
        device = self._position.device
        if not self.length:
            rows, newest = torch.arange(self.rows, device=device)[:, None], self.new - 1
            ages = (newest - self._padding[:, None] - torch.arange(slots, device=device)) % slots
            columns = (newest - ages).clamp(min=0)
            for buffer, new in zip(buffers, added, strict=True):
                buffer.copy_(new[rows, columns])
            return added
        if self.new > 1:
            raise InputError(
                f"After the prompts, a rolling buffer takes one token at a time, but got {self.new}."
            )
        if slots not in self._newest_slots:
            origins = torch.arange(0, self.rows * slots, slots, device=device)
            self._newest_slots[slots] = origins + (self._position - self._padding) % slots
        for buffer, new in zip(buffers, added, strict=True):
            buffer.flatten(0, 1).index_copy_(0, self._newest_slots[slots], new[:, 0])
        return buffers

    @contextmanager
    def _required_by(self, mixer: nn.Module) -> Iterator[None]:
        before = self._reads
        yield
        if self._reads == before:
            raise ConfigError(
                f"{type(mixer).__name__} can't generate: it would forget the earlier tokens. Keep them in its "
                "forward, with sequences.cache.entry or sequences.cache.extend; or pass use_cache=False."
            )

    def _advance(self, new: int) -> None:
        self._position.add_(self.new)
        self.length, self.new = self.length + self.new, new
        self._begin_pass()

    def _begin_pass(self) -> None:
        self._extended.clear()
        self._newest_slots.clear()


def _past_padding(valid: Tensor) -> float:
    on_the_left = host_list((valid[:, 1:] >= valid[:, :-1]).all())
    return max([1, *host_list((~valid).sum(1))]) if on_the_left else math.inf
