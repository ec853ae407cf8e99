"""Describes one rank's tokens under context parallelism."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeAlias, get_args

import torch
from torch import Tensor

from parallel_core import _torch
from parallel_core._devices import host_list
from parallel_core._weights.dropout import Dropout
from parallel_core.attention import Sequences
from parallel_core.attention.call import Call
from parallel_core.attention.core import describe, route
from parallel_core.attention.dense import dense_parts
from parallel_core.attention.function import Attend
from parallel_core.attention.mask import Packing
from parallel_core.backends.native import Backend
from parallel_core.comm.group import Group, GroupLike
from parallel_core.context_parallel.blocks import RingBlocks
from parallel_core.context_parallel.heads import over_heads
from parallel_core.context_parallel.ring import Ring
from parallel_core.context_parallel.split import Split
from parallel_core.errors import InputError, require_choice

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
        whole: As given.
    """

    _is_split = True

    def __init__(
        self,
        whole: Sequences,
        *,
        group: GroupLike,
        method: Method = "ring",
        multiple: int = 1,
        _split: Split | None = None,
    ) -> None:
        require_choice("method", method, get_args(Method))
        if whole.shape is None and whole._cu_seqlens is None:
            raise InputError(
                "To be split, sequences must lie end to end and state their lengths. Pass Sequences('thd') with "
                "shape=(batch, seq), cu_seqlens or both."
            )
        if whole.position_bias is not None or whole.cache is not None:
            raise InputError("Context parallelism takes no position bias and no key/value cache. Use cp=1.")
        if whole.mask is not None and method == "ring":
            raise InputError(
                "The ring takes no dense mask. Use a padding mask, cu_seqlens or prefix_lengths, or attend by "
                "'all_to_all'."
            )
        if whole._cu_seqlens is not None:
            lengths = host_list(whole._cu_seqlens.diff())
        elif whole.shape is not None:
            lengths = [whole.shape[1]] * whole.shape[0]
        self.whole, self.method = whole, method
        self.split = _split or Split(lengths, group=group, multiple=multiple)
        self._all = (self.split.total,)
        super().__init__("thd", positions=whole.positions, sample_ids=whole.sample_ids)

    @_torch.disable_dynamo
    def _attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        call: Call,
        causal: bool,
        window: int | None,
        chunk: int | None,
        heads: tuple[Group, int, int],
        backend: Backend,
    ) -> Tensor:
        """What `attention` does with these sequences. `heads` are its `group`, `first_head` and `total_heads`."""
        for x in (q, k):
            self._check_mine(x.shape[:-2])
        whole, dropout, (group, first_head, total_heads) = self.whole, call.dropout, heads
        if self.method == "ring":
            mask = describe(whole, None, self._all, self._all, causal, window, chunk, None)
            key = (causal, window, chunk, dropout is None, q.dtype, q.device)
            blocks = self._remember(key, lambda: RingBlocks(self.split, mask, call, q.device))
            return Attend.apply(q, k, v, None, call.sinks, Ring(blocks), call)
        if dropout is not None and dropout.token_keys is not None:
            dropout = dropout._replace(token_keys=self.split.gather(dropout.token_keys))

        def attend(q: Tensor, k: Tensor, v: Tensor, mine: range) -> Tensor:
            allowed, bias = dense_parts(whole, None, q, group, first_head + mine.start, total_heads)
            share = call._replace(
                dropout=dropout and dropout._replace(first_head=first_head + mine.start),
                bias=bias,
                bias_grad=bias is not None and bias.requires_grad,
                sinks=None if call.sinks is None else call.sinks[mine.start : mine.stop],
                max_logits=None if call.max_logits is None else call.max_logits[mine.start : mine.stop],
            )
            mask = describe(whole, None, self._all, self._all, causal, window, chunk, allowed)
            function, rest = route(q, k, v, whole, whole, mask, share, backend)
            return function(q, k, v, *rest)

        return over_heads(attend, q, k, v, self.split)

    def _check_unchanged(self) -> None:
        self.whole._check_unchanged()

    def _packing(self, tokens: Sequence[int]) -> Packing:
        raise InputError(
            "Each rank holds parts of the sequences, so they have no offsets here. Read `whole` and `split`."
        )

    def _check_mine(self, tokens: Sequence[int]) -> None:
        if tuple(tokens) != (self.split.tokens,):
            raise InputError(
                f"The tokens have shape {tuple(tokens)}, but each rank holds {self.split.tokens}. Take them with "
                "split.shard."
            )

    def _token_positions(self, tokens: Sequence[int], device: torch.device) -> Tensor:
        return self._mine(self.whole._token_positions(self._all, device), tokens)

    def _token_lengths(self, tokens: Sequence[int], device: torch.device) -> Tensor:
        return self._mine(self.whole._token_lengths(self._all, device), tokens)

    def _token_extents(self, tokens: Sequence[int], device: torch.device) -> Tensor:
        return self._mine(self.whole._token_extents(self._all, device), tokens)

    def _membership(self, tokens: Sequence[int], device: torch.device) -> tuple[Tensor, int, Tensor | None]:
        ids, count, real = self.whole._membership(self._all, device)
        if real is None and self.split.tokens * self.split.group.size > self.split.total:
            real = torch.ones_like(ids, dtype=torch.bool)
        return self._mine(ids, tokens), count, None if real is None else self._mine(real, tokens)

    def _target_mask(self, tokens: Sequence[int], device: torch.device) -> Tensor | None:
        mask = self.whole._target_mask(self._all, device)
        return None if mask is None else self._mine(mask, tokens)

    def _keys_for(self, dropout: Dropout, tokens: Sequence[int], device: torch.device) -> Tensor:
        if self.whole.sample_ids is None:
            group = self.split.group
            behind = group._mesh_ranks[group.rank] - group._mesh_ranks[0]
            return self._mine(dropout._next_keys(0, self.split.total, device, behind=behind), tokens)
        return self._remember(
            ("keys", tokens, device),
            lambda: self._mine(self.whole._keys_for(dropout, self._all, device), tokens),
        )

    def _mine(self, values: Tensor, tokens: Sequence[int]) -> Tensor:
        self._check_mine(tokens)
        return self.split.shard(values)
