"""Which tokens of each sequence a rank holds."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from parallel_core._devices import to_device
from parallel_core._geometry.packing import bounds_of_positions, read_bounds
from parallel_core._geometry.partition import round_up, split_ranges
from parallel_core.comm.differentiable import gather_tokens
from parallel_core.comm.group import Group, GroupLike
from parallel_core.errors import InputError, require_positive


class Span(NamedTuple):
    """Consecutive sequences of one length.

    Attributes:
        whole: Their tokens, among those of all ranks.
        local: Their rows, which are the same on every rank.
        length: Of each sequence.
        width: The rows of each: its early chunk, its late chunk, and at most one row of alignment padding.
        chunks: For each rank, the positions of its two chunks.
    """

    whole: slice
    local: slice
    length: int
    width: int
    chunks: tuple[tuple[range, range], ...]


class Split:
    """Divides sequences, laid end to end, among the n ranks of a group. Every rank builds the same one.

    Each sequence is cut into 2n chunks, and rank r holds chunks r and 2n - 1 - r. An early chunk sees few keys
    and a late one many, so causal work is balanced. Every rank has `ceil(length / n)` rows for a sequence; a
    row that gets no token is alignment padding, which attention leaves out.

    Args:
        lengths: The length of each row of the batch, or of each packed document.
        group: The ranks that share the sequences.
        multiple: Add alignment padding until a rank's rows divide by this, as sequence parallelism needs.

    Attributes:
        group: As given, as a `Group`.
        lengths: As given, as a tuple.
        total: The number of tokens in all the sequences.
        tokens: The number of rows on each rank, alignment padding included.
    """

    def __init__(self, lengths: Sequence[int], *, group: GroupLike, multiple: int = 1) -> None:
        require_positive(multiple=multiple)
        if not isinstance(lengths, Sequence) or not all(hasattr(n, "__index__") and n >= 0 for n in lengths):
            raise InputError(f"lengths must be a list of integers from 0 up, but is {lengths!r}.")
        self.group, self.lengths = Group.of(group), tuple(map(int, lengths))
        self._spans: list[Span] = []
        ranks, total, rows = self.group.size, 0, 0
        for length, same in groupby(self.lengths):
            count, width, cuts = len(list(same)), -(-length // ranks), split_ranges(length, 2 * ranks)
            starts = total, rows
            total, rows = total + count * length, rows + count * width
            if length:
                whole, local = map(slice, starts, (total, rows))
                chunks = tuple(zip(cuts[:ranks], cuts[::-1], strict=False))
                self._spans.append(Span(whole, local, length, width, chunks))
        self.total, self.tokens = total, round_up(rows, multiple)
        self._indices: dict[torch.device, tuple[Tensor, Tensor, Tensor]] = {}

    def shard(self, x: Tensor, *, fill: float = 0) -> Tensor:
        """This rank's rows of `[total, ...]`, as `[tokens, ...]` with `fill` in the alignment padding.

        Nothing is sent. The gradient of `x` covers this rank's tokens and adds up over the group, as those of
        the weights do.
        """
        _check_rows(x, self.total, "all the sequences have")
        _, sources, padding = self._index(x.device)
        return x.index_select(0, sources).masked_fill_(padding.view(-1, *[1] * (x.ndim - 1)), fill)

    def gather(self, x: Tensor) -> Tensor:
        """Collective. The inverse of `shard`: `[tokens, ...]` gives `[total, ...]`, on every rank.

        Backward keeps this rank's rows. So a loss that every rank computes alike from the result counts once,
        when gradients are summed over the group.
        """
        _check_rows(x, self.tokens, "each rank holds")
        return gather_tokens(x, self.group).index_select(0, self._index(x.device)[0])

    def _index(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Each token's place in the rows of all ranks; and for this rank's rows, their token and if they have none."""
        if device not in self._indices:
            places = np.empty(self.total, dtype=np.int64)
            for span in self._spans:
                within = np.empty(span.length, dtype=np.int64)
                for rank, (early, late) in enumerate(span.chunks):
                    rows = rank * self.tokens + np.arange(len(early) + len(late))
                    within[early.start : early.stop] = rows[: len(early)]
                    within[late.start : late.stop] = rows[len(early) :]
                starts = np.arange(span.local.start, span.local.stop, span.width)
                places[span.whole] = (starts[:, None] + within).ravel()
            sources = np.full((self.group.size, self.tokens), -1, dtype=np.int64)
            sources.ravel()[places] = np.arange(self.total)
            mine = sources[self.group.rank]
            with torch.inference_mode(False):  # A later backward may have to save them.
                found = [torch.from_numpy(part) for part in (places, mine.clip(min=0), mine < 0)]
                there = [to_device(part, device) for part in found]
            self._indices[device] = there[0], there[1], there[2]
        return self._indices[device]


def _check_rows(x: Tensor, rows: int, whose: str) -> None:
    if x.shape[:1] != (rows,):
        raise InputError(
            f"The tensor has shape {tuple(x.shape)}, but {whose} {rows} tokens. Put those on dimension 0."
        )


class ShardedBatch(NamedTuple):
    """One rank's part of a batch. The tensors are `[split.tokens]`.

    Attributes:
        input_ids: 0 in the alignment padding.
        positions: Where each token stands in its row or document, for rotary or learned positions.
        targets: `ignore_index` in the alignment padding, or `None` if none were given.
        split: What attention needs, and the means to shard or gather anything else.
    """

    input_ids: Tensor
    positions: Tensor
    targets: Tensor | None
    split: Split


def shard_batch(
    input_ids: Tensor,
    targets: Tensor | None = None,
    *,
    group: GroupLike,
    position_ids: Tensor | None = None,
    cu_seqlens: Tensor | Sequence[int] | None = None,
    multiple: int = 1,
    ignore_index: int = -100,
) -> ShardedBatch:
    """Take this rank's tokens from a batch that is whole on every rank. Nothing is sent.

    Args:
        input_ids: `[batch, seq]`, of any size.
        targets: `[batch, seq]`, already shifted: a token's successor may be on another rank.
        group: The ranks that share the sequences.
        position_ids: `[batch, seq]`. By default each row, or each packed document, counts from 0. With no
            `cu_seqlens`, a document begins wherever a position is not one more than the last.
        cu_seqlens: For packed rows: 0, and where each document ends, counting through the rows in turn.
        multiple: As for `Split`.
        ignore_index: The target of the alignment padding.
    """
    for name, given in {"input_ids": input_ids, "targets": targets, "position_ids": position_ids}.items():
        if given is not None and (given.ndim != 2 or given.shape != input_ids.shape):
            raise InputError(
                f"{name} has shape {tuple(given.shape)}. input_ids, targets and position_ids must all be the "
                "same [batch, seq]."
            )
    rows, length = input_ids.shape
    lengths = [length] * rows
    if cu_seqlens is None and position_ids is not None:
        cu_seqlens = bounds_of_positions(position_ids)
    if cu_seqlens is not None:
        lengths = [end - start for start, end in pairwise(read_bounds(cu_seqlens, (rows, length)))]
    split = Split(lengths, group=group, multiple=multiple)
    if position_ids is None:
        counted = np.arange(split.total) - np.repeat(np.cumsum([0, *lengths])[:-1], split.lengths)
        position_ids = to_device(torch.from_numpy(counted), input_ids.device)
    return ShardedBatch(
        split.shard(input_ids.flatten()),
        split.shard(position_ids.flatten()),
        None if targets is None else split.shard(targets.flatten(), fill=ignore_index),
        split,
    )
