"""Describes one rank's tokens under context parallelism."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeAlias, get_args

import torch
from torch import Tensor

from parallel_core.context_parallel import Split
from parallel_core.context_parallel.blocks import Visibility
from parallel_core.dropout import Dropout
from parallel_core.errors import InputError, require_choice
from parallel_core.group import GroupLike
from parallel_core.transformer.sequences import Run, Sequences

Method: TypeAlias = Literal["ring", "all_to_all"]


class SplitSequences(Sequences):
    """Takes the place of `Sequences` where each rank of a group holds part of every sequence.

    Hidden states are then `[split.tokens, hidden]`, from `split.shard`, and sequence parallelism divides those
    further. Positions, dropout keys and a token's sequence are those of `whole`, and follow the tokens.

    Args:
        whole: Describes all the tokens, in layout `thd` with `shape` or `cu_seqlens`.
        group: The context-parallel group.
        method: How attention reaches the other ranks' tokens. Only `"all_to_all"` takes a dense mask.
        multiple: As for `context_parallel.Split`; under sequence parallelism, the tensor-parallel size.

    Attributes:
        split: The `context_parallel.Split`, which shards inputs and gathers outputs.
    """

    def __init__(
        self, whole: Sequences, *, group: GroupLike, method: Method = "ring", multiple: int = 1
    ) -> None:
        require_choice("method", method, get_args(Method))
        if whole.shape is None and whole._bounds is None:
            raise InputError(
                "To be split, sequences must lie end to end and state their lengths. Pass Sequences('thd') with "
                "shape=(batch, seq), cu_seqlens or both."
            )
        if whole.position_bias is not None or whole._cache is not None:
            raise InputError("Context parallelism takes no position bias and no key/value cache. Use cp=1.")
        if whole.mask is not None and method == "ring":
            raise InputError(
                "The ring takes no dense mask. Use a padding mask, cu_seqlens or prefix_lengths, or attend by "
                "'all_to_all'."
            )
        super().__init__("thd")
        self.whole, self.method, self.positions = whole, method, whole.positions
        self._all = (whole.shape[0] * whole.shape[1] if whole.shape else (whole._bounds or [0])[-1],)
        lengths = [run.length for run in whole._runs(self._all) for _ in range(run.count)]
        self.split = Split(lengths, group=group, multiple=multiple)

    def _runs(self, tokens: Sequence[int]) -> list[Run]:
        """The whole sequences, after a check that `tokens` is the shape of this rank's part."""
        if tuple(tokens) != (self.split.tokens,):
            raise InputError(
                f"The hidden states' tokens have shape {tuple(tokens)}, but each rank holds {self.split.tokens}. "
                "Take them with sequences.split.shard."
            )
        return self.whole._runs(self._all)

    def _token_positions(self, tokens: Sequence[int], device: torch.device) -> Tensor:
        return self._mine(self.whole._token_positions(self._all, device), tokens)

    def _token_lengths(self, tokens: Sequence[int], device: torch.device) -> Tensor:
        return self._mine(self.whole._token_lengths(self._all, device), tokens)

    def _membership(self, tokens: Sequence[int], device: torch.device) -> tuple[Tensor, int, Tensor | None]:
        ids, count, real = self.whole._membership(self._all, device)
        if real is None and self.split.tokens * self.split.group.size > self.split.total:
            real = torch.ones_like(ids, dtype=torch.bool)
        return self._mine(ids, tokens), count, None if real is None else self._mine(real, tokens)

    def _keys_for(self, dropout: Dropout, tokens: Sequence[int], device: torch.device) -> Tensor:
        if self.whole.sample_ids is None:
            group = self.split.group
            behind = group.ranks[group.rank] - group.ranks[0]
            return self._mine(dropout._next_keys(0, self.split.total, device, behind=behind), tokens)
        return self._remember(
            ("keys", tokens, device),
            lambda: self._mine(self.whole._keys_for(dropout, self._all, device), tokens),
        )

    def _visibility(self, causal: bool, device: torch.device) -> Visibility:
        """The masks, as the ring takes them."""

        def derive() -> Visibility:
            real = self.whole.padding_mask
            if real is not None:
                real = self.whole._per_token("padding_mask", real.to(device) != 0, self._all)
            return Visibility(self.split, causal, real, self.whole.prefix_lengths, device)

        return self._remember(("visibility", causal, device), derive)

    def _mine(self, values: Tensor, tokens: Sequence[int]) -> Tensor:
        self._runs(tokens)
        return self.split.shard(values)
