"""Blocks: the unit of work that every kernel takes. A block pairs ranges of queries with ranges of keys."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from parallel_core._devices import host_list, on_host

T = TypeVar("T")


class Band(NamedTuple):
    """How many keys before and after its own a query sees; `None` for all.

    A query's own key is found by lining the two ranges up at their ends, as flash attention does.
    """

    left: int | None = None
    right: int | None = None


FULL, CAUSAL = Band(), Band(None, 0)


class Rows(NamedTuple):
    """`batch` ranges of `length` tokens, whose starts are `stride` apart."""

    start: int
    batch: int
    stride: int
    length: int

    def of(self, x: Tensor) -> Tensor:
        """A view of `[tokens, ...]` as `[batch, length, ...]`."""
        step, *inner = x.stride()
        shape, offset = (self.batch, self.length, *x.shape[1:]), x.storage_offset() + self.start * step
        return x.as_strided(shape, (self.stride * step, step, *inner), offset)

    def heads_first(self, x: Tensor) -> Tensor:
        """`of(x).transpose(1, 2)`, in one call."""
        (_, heads, *width), (step, head_step, *inner) = x.shape, x.stride()
        shape, strides = (
            (self.batch, heads, self.length, *width),
            (self.stride * step, head_step, step, *inner),
        )
        return x.as_strided(shape, strides, x.storage_offset() + self.start * step if self.start else None)

    def are_all(self, tokens: int) -> bool:
        return self.batch * self.length == tokens

    def part(self, batch: range, rows: range) -> Rows:
        return Rows(self.start + batch.start * self.stride + rows.start, len(batch), self.stride, len(rows))


class Run(NamedTuple):
    """Consecutive sequences of a block that have one shape, so that a batched kernel takes them in one call.

    Attributes:
        first: The index of the first sequence.
        queries: Their queries.
        keys: Their keys.
        query_offset: The place of the first of these queries among those of its sequence.
        key_offset: The same for the keys.
        shift: The own key of query i is key i + shift.
    """

    first: int
    queries: Rows
    keys: Rows
    query_offset: int
    key_offset: int
    shift: int

    def part(self, batch: range, queries: range, keys: range) -> Run:
        return Run(
            self.first + batch.start,
            self.queries.part(batch, queries),
            self.keys.part(batch, keys),
            self.query_offset + queries.start,
            self.key_offset + keys.start,
            self.shift + queries.start - keys.start,
        )

    def of(self, dense: Tensor) -> Tensor:
        """This run's part of a tensor that broadcasts to `[sequences, heads, queries, keys]`."""
        parts = (
            (0, self.first, self.queries.batch),
            (2, self.query_offset, self.queries.length),
            (3, self.key_offset, self.keys.length),
        )
        for dim, start, length in parts:
            dense = dense if dense.shape[dim] == 1 else dense.narrow(dim, start, length)
        return dense


@dataclass(eq=False)
class Block:
    """For each sequence, a range of queries that attends to a range of keys.

    Attributes:
        ranges: `[sequences, 6]`, on the host or the device: the start, stop and offset (as in `Run`) of the
            queries, and then of the keys. On either side, ranges ascend and do not overlap.
        band: Which keys of its range a query sees.
        square: Each sequence has as many queries as keys.
        longest: At least the length of the longest range of queries, and of keys.
        gapless: It is known, with no look at `ranges`, that they are those of self-attention over every token.
        key_mask: Boolean `[keys]`, False at keys that no query sees.
        allowed: A caller's boolean mask, which broadcasts to `[sequences, heads, queries, keys]`.
        generating: The call is one of generation, so its shape will not come again and no backward follows.
        decoding: It is known that each sequence has one query, that these follow each other, and that all have keys.
        name: Tells the block from the others of a call, on this rank and on others, for dropout.
    """

    ranges: Tensor
    band: Band
    square: bool
    longest: tuple[int, int]
    gapless: bool = False
    key_mask: Tensor | None = None
    allowed: Tensor | None = None
    generating: bool = False
    decoding: bool = False
    name: str = ""
    _derived: dict[Any, Any] = field(default_factory=dict)

    def remember(self, key: Any, compute: Callable[[], T]) -> T:
        """Compute what a kernel needs once, for all the layers and both directions."""
        if key not in self._derived:
            self._derived[key] = compute()
        return self._derived[key]

    @property
    def on_host(self) -> bool:
        return on_host(self.ranges)

    @cached_property
    def runs(self) -> list[Run]:
        """The sequences that have both queries and keys. If the ranges are on a device, this waits for it."""
        runs: list[Run] = []
        for index, (q, q_stop, q_offset, k, k_stop, k_offset) in enumerate(host_list(self.ranges)):
            queries, keys = Rows(q, 1, q_stop - q, q_stop - q), Rows(k, 1, k_stop - k, k_stop - k)
            if not queries.length or not keys.length:
                continue
            run = Run(index, queries, keys, q_offset, k_offset, keys.length - queries.length)
            joined = _joined(runs[-1], run) if runs else None
            runs[len(runs) - (joined is not None) :] = [joined or run]
        return runs

    def hidden(self, run: Run, band: Band, device: torch.device) -> Tensor | None:
        """True where a query of the run may not see a key. It broadcasts to `[batch, heads, queries, keys]`."""
        masks = [] if self.allowed is None else [~run.of(self.allowed)]
        if self.key_mask is not None:
            masks.append(~run.keys.of(self.key_mask)[:, None, None])
        shape = (1, 1, run.queries.length, run.keys.length)
        if band.right is not None and run.shift + band.right < shape[3] - 1:
            masks.append(torch.ones(shape, dtype=torch.bool, device=device).triu_(run.shift + band.right + 1))
        if band.left is not None and band.left - run.shift < shape[2] - 1:
            masks.append(torch.ones(shape, dtype=torch.bool, device=device).tril_(run.shift - band.left - 1))
        for mask in masks[1:]:
            masks[0] = masks[0] | mask
        return masks[0] if masks else None


def _joined(run: Run, following: Run) -> Run | None:
    """`run` with one more sequence, if that has the same shape and lies one stride further on."""
    if following.first != run.first + run.queries.batch or following[3:] != run[3:]:
        return None
    sides = []
    for rows, more in ((run.queries, following.queries), (run.keys, following.keys)):
        stride = more.start - rows.start if rows.batch == 1 else rows.stride
        if more.length != rows.length or more.start != rows.start + rows.batch * stride:
            return None
        sides.append(Rows(rows.start, rows.batch + 1, stride, rows.length))
    return run._replace(queries=sides[0], keys=sides[1])
