"""Which of one rank's queries meet which of another's keys, and under what mask."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from parallel_core.backends.matmul import compute_dtype
from parallel_core.context_parallel.split import Span, Split
from parallel_core.errors import InputError


class Block(NamedTuple):
    """One attention call: rows of this rank against rows of `source`, in each sequence of a span."""

    span: Span
    source: int
    queries: slice
    keys: slice
    causal: bool = False


class Visibility:
    """Who may attend to whom. Every rank has the masks of all tokens, so they never travel."""

    def __init__(
        self,
        split: Split,
        causal: bool,
        padding_mask: Tensor | None,
        prefix_lengths: Tensor | None,
        device: torch.device,
    ) -> None:
        if padding_mask is not None and (
            padding_mask.numel() != split.total or padding_mask.is_floating_point()
        ):
            raise InputError(
                f"padding_mask is {padding_mask.dtype} {list(padding_mask.shape)}. It needs a boolean or an "
                f"integer for each of the {split.total} tokens of all ranks: do not shard it."
            )
        if prefix_lengths is not None and not causal:
            raise InputError("prefix_lengths opens part of a causal mask, but this attention is not causal.")
        if prefix_lengths is not None and prefix_lengths.shape != (len(split.lengths),):
            raise InputError(
                f"prefix_lengths has shape {tuple(prefix_lengths.shape)}, but there are {len(split.lengths)} "
                "sequences."
            )
        self.split, self.causal, self.device = split, causal, device
        self.real = None if padding_mask is None else padding_mask.to(device).flatten() != 0
        self.prefixes = None if prefix_lengths is None else prefix_lengths.to(device)

    def blocks(self, source: int) -> Iterator[Block]:
        """All the work on the keys of `source`: at most one block a span."""
        rank = self.split.group.rank
        for span in self.split._spans:
            (early, late), (their_early, their_late) = (map(len, span.chunks[r]) for r in (rank, source))
            queries, keys = slice(0, early + late), slice(0, their_early + their_late)
            triangular = self.causal and self.prefixes is None
            if triangular and source < rank:  # Their late chunk lies after all of ours.
                keys = slice(0, their_early)
            if triangular and source > rank:  # Our early chunk lies before all of theirs.
                queries = slice(early, early + late)
            yield from _filled(Block(span, source, queries, keys, triangular and source == rank))

    def own_halves(self) -> tuple[list[Block], list[Block]]:
        """The work on this rank's own keys in two like parts, each of which can hide a transfer."""
        first: list[Block] = []
        second: list[Block] = []
        for block in self.blocks(self.split.group.rank):
            middle = len(block.span.chunks[block.source][0])
            early, late = slice(0, middle), slice(middle, block.queries.stop)
            if block.causal:
                first += _filled(*(block._replace(queries=part, keys=part) for part in (early, late)))
                second += _filled(block._replace(queries=late, keys=early, causal=False))
            else:
                first += _filled(block._replace(queries=early))
                second += _filled(block._replace(queries=late))
        return first, second

    def allowed(self, block: Block) -> Tensor | None:
        """The mask beside `block.causal`, as `[sequences, 1, queries or 1, keys]`."""
        if self.real is None and self.prefixes is None:
            return None
        span, allowed = block.span, None
        keys = span.positions(block.source, self.device)[block.keys]
        if self.real is not None:
            allowed = self.real[span.whole].view(-1, 1, 1, span.length).index_select(-1, keys)
        if self.prefixes is not None:
            queries = span.positions(self.split.group.rank, self.device)[block.queries]
            sees = (keys <= queries[:, None]) | (keys < self.prefixes[span.sequences, None, None, None])
            allowed = sees if allowed is None else sees & allowed
        return allowed


def _filled(*blocks: Block) -> list[Block]:
    return [b for b in blocks if b.queries.start < b.queries.stop and b.keys.start < b.keys.stop]


def checked(q: Tensor, k: Tensor, v: Tensor, split: Split) -> tuple[Tensor, Tensor, Tensor]:
    """The operands of attention, in the type that autocast would give them."""
    fits = q.ndim == k.ndim == 3 and k.shape == v.shape and q.shape[::2] == k.shape[::2]
    if not fits or q.shape[0] != split.tokens or 0 in q.shape[1:] + k.shape[1:] or q.shape[1] % k.shape[1]:
        raise InputError(
            f"q, k and v have shapes {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}. They must be "
            f"[{split.tokens}, heads, head_dim] for this rank's tokens, with a number of key/value heads that "
            "divides the number of query heads."
        )
    q, k, v = (x.to(compute_dtype(x)) for x in (q, k, v))
    if not q.is_floating_point() or not q.dtype == k.dtype == v.dtype:
        raise InputError(f"q, k and v need one floating type, but are {q.dtype}, {k.dtype} and {v.dtype}.")
    return q, k, v
