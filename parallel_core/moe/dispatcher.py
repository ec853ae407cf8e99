"""Sends tokens to the ranks that hold their experts and brings the results back (Lepikhin et al. 2020)."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

import parallel_kernels as kernels
from parallel_core import _torch
from parallel_core._devices import to_device
from parallel_core._geometry.partition import split_ranges
from parallel_core.comm.collectives import all_gather
from parallel_core.comm.group import Group, GroupLike
from parallel_core.comm.row_exchange import RowExchange
from parallel_core.errors import ConfigError, InputError, require_positive
from parallel_core.moe.placement import by_expert, place
from parallel_kernels.checks import check_floats, check_operand
from parallel_kernels.rows import wide_dtype

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class SplitSizes(NamedTuple):
    """The sizes of one call's all-to-alls, and which gradients return, as the ranks have agreed."""

    send: list[int]  # Rows for each rank of the group.
    receive: list[int]  # Rows from each.
    shares: list[int]  # All the rows that each rank of the expert_tp group receives.
    counts: list[int]  # Rows for each local expert, from all of those.
    blocks: Tensor  # On the device: the same by source, `[sources, local experts]`.
    tokens_train: bool  # On any rank.
    experts_train: bool
    weights_train: bool = False


@dataclass(frozen=True, eq=False)
class TokenRoute:
    """What `dispatch` did, for `combine` to undo.

    Attributes:
        tokens_per_expert: int64 `[num_experts]`: how many of this rank's tokens each expert took.
        dropped: An int64 scalar: how many of this rank's choices found their expert full.
    """

    tokens_per_expert: Tensor
    dropped: Tensor
    _slots: Tensor
    _regrouping: Tensor | None
    _splits: SplitSizes
    _link: Tensor | None
    _arrived_weights: Tensor | None  # Where whole tokens came, and are weighted beside their experts.


def check_capacity(capacity: int | None, capacity_factor: float | None) -> None:
    if capacity is not None and capacity_factor is not None:
        raise ConfigError(
            f"capacity={capacity} and capacity_factor={capacity_factor} are both set. Keep one."
        )
    if capacity is not None:
        require_positive(capacity=capacity)
    if capacity_factor is not None and not (
        isinstance(capacity_factor, int | float) and 0 < capacity_factor < math.inf
    ):
        raise ConfigError(f"capacity_factor must be a positive, finite number, but is {capacity_factor!r}.")


class TokenDispatcher:
    """The communication of a mixture of experts, for use with any experts.

    Every rank calls `dispatch`, runs its experts on the rows, and calls `combine`. The number of tokens may differ
    between ranks, and be 0. A rank's experts may skip empty inputs, or be frozen: backward still meets the others.

    |                          | forward                           | backward      | host syncs |
    |--------------------------|-----------------------------------|---------------|------------|
    | dropless, or by a factor | 1 count exchange, 2 all-to-alls   | 2 all-to-alls | 1          |
    | fixed `capacity`         | 1 check of the ids, 2 all-to-alls | 2 all-to-alls | 0          |

    Args:
        num_experts: The number of experts on all ranks together. The first ranks hold one more; some may hold none.
        group: The ranks that hold different experts.
        expert_tp_group: Ranks that hold different parts of the same experts, and bring different tokens. They all
            get the same rows, and `combine` adds up their results. It repeats each collective on that group.
        capacity: The most tokens that one expert takes from one rank in one call; later ones are dropped. Every
            expert gets exactly that many rows from each rank, padded with zeros, so no shape depends on the data.
        capacity_factor: The same limit as a multiple of the even share, tokens × k / experts, rounded up.
            Nothing is padded.

    Attributes:
        local_experts: The `range` of experts that this rank holds.
    """

    def __init__(
        self,
        num_experts: int,
        *,
        group: GroupLike,
        expert_tp_group: GroupLike = None,
        capacity: int | None = None,
        capacity_factor: float | None = None,
    ) -> None:
        require_positive(num_experts=num_experts)
        check_capacity(capacity, capacity_factor)
        self.num_experts, self.capacity, self.capacity_factor = num_experts, capacity, capacity_factor
        self.group, self.expert_tp_group = Group.of(group), Group.of(expert_tp_group)
        self._ranges = split_ranges(num_experts, self.group.size)
        self.local_experts = self._ranges[self.group.rank]

    def dispatch(
        self,
        tokens: Tensor,
        expert_ids: Tensor,
        *,
        padding_mask: Tensor | None = None,
        meanwhile: Callable[[], object] | None = None,
    ) -> tuple[Tensor, Tensor, TokenRoute]:
        """Collective. Send each token to its experts. An id out of range raises on every rank.

        Args:
            tokens: `[T, hidden]`, with one width and dtype on all ranks.
            expert_ids: int64 or int32 `[T, k]`.
            padding_mask: Boolean `[T]`, true at real tokens. The others go nowhere, and combine to zeros.
            meanwhile: Called while the rows travel. Its backward runs while their gradients do.

        Returns:
            The rows `[R, hidden]`, sorted by local expert; how many each local expert has, as int64 on the CPU;
            and the route.
        """
        check_floats(tokens, what="tokens")
        if tokens.ndim != 2 or expert_ids.ndim != 2 or expert_ids.shape[0] != tokens.shape[0]:
            raise InputError(
                f"tokens has shape {list(tokens.shape)} and expert_ids {list(expert_ids.shape)}. "
                "They must be [T, hidden] and [T, k]."
            )
        check_operand(
            expert_ids, expert_ids.shape, tokens, what="expert_ids", dtypes=(torch.int64, torch.int32)
        )
        check_operand(padding_mask, tokens.shape[:1], tokens, what="padding_mask", dtypes=(torch.bool,))
        return self._dispatch(tokens, expert_ids, padding_mask, meanwhile, trusted=False, experts_train=True)

    def _dispatch(
        self,
        tokens: Tensor,
        expert_ids: Tensor,
        mask: Tensor | None,
        meanwhile: Callable[[], object] | None,
        *,
        trusted: bool,
        experts_train: bool,
        weights: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, TokenRoute]:
        """`trusted` ids come from a top-k, and so are in range.

        Given the `weights` that `combine` will get, a token with more choices than there are ranks travels whole:
        once to each rank, with its weights and ids, and not once for each choice.
        """
        size, parts = self.group.size, self.expert_tp_group.size
        dropless = self.capacity is None and self.capacity_factor is None
        sent_weights = weights if dropless and size * parts > 1 and expert_ids.shape[1] > size else None
        routed, stray = None if mask is None else mask[:, None], None
        if not trusted:
            outside = (expert_ids < 0) | (expert_ids >= self.num_experts)
            stray = (outside if routed is None else outside & routed).sum()
            routed = ~outside if routed is None else ~outside & routed
        limit = self._limit(expert_ids, mask)
        slots, kept, dropped = place(expert_ids, routed, self.num_experts, limit=limit, stride=self.capacity)
        if self.capacity is None:
            told = (self._even_counts(expert_ids.shape), None) if kept.is_meta else (kept, stray)
            splits = self._exchange_counts(*told, tokens, sent_weights, experts_train)
        else:
            splits = self._fixed_splits(self.capacity, stray, tokens.device)

        routing_payload = None
        if sent_weights is not None:
            wide, ids = wide_dtype(tokens), expert_ids.where(slots >= 0, -1)
            routing_payload = torch.cat([sent_weights.to(wide), ids.to(wide)], 1).repeat(size, 1)
            slots = torch.arange(size * len(tokens), device=slots.device).view(size, len(tokens)).t()
        rows = kernels.permute(tokens, slots, sum(splits.send), gaps=self.capacity is not None)
        grads_return = splits.tokens_train or splits.weights_train
        anchor = _anchor(tokens, grads_return)
        exchange = RowExchange(
            rows, self.group, send=splits.send, receive=splits.receive, after=anchor, payload=routing_payload
        )
        try:
            if meanwhile is not None:
                meanwhile()
        finally:  # A recomputation ends by an exception, as soon as it has what it needs.
            rows = exchange.wait()
        if parts > 1:
            send = [rows.shape[0]] * parts
            exchange = RowExchange(
                rows.repeat(parts, 1),
                self.expert_tp_group,
                send=send,
                receive=splits.shares,
                after=exchange.link,
                payload=None if exchange.payload is None else exchange.payload.repeat(parts, 1),
            )
            rows = exchange.wait()
        regrouping, arrived_weights = self._regrouping(rows, exchange.payload, splits)
        if not splits.tokens_train:  # The routing weights alone may have put the rows in the graph.
            rows = rows.detach()
        if regrouping is not None:
            rows = kernels.permute(rows, regrouping, sum(splits.counts), gaps=False)
        link = exchange.link if grads_return else _anchor(tokens, splits.experts_train)
        counts = torch.tensor(splits.counts, dtype=torch.int64, device="cpu")
        return rows, counts, TokenRoute(kept, dropped, slots, regrouping, splits, link, arrived_weights)

    def _regrouping(
        self, rows: Tensor, routing_payload: Tensor | None, splits: SplitSizes
    ) -> tuple[Tensor | None, Tensor | None]:
        """The slots that sort what arrived by local expert, if it needs that; and the weights of whole tokens."""
        if routing_payload is not None:
            weights, ids = routing_payload.chunk(2, 1)
            ids, local = ids.detach().long() - self.local_experts.start, len(self.local_experts)
            return place(ids, (ids >= 0) & (ids < local), local).slots, weights
        if min(splits.blocks.shape) > 1:
            return by_expert(to_device(splits.blocks, rows.device), rows.shape[0]), None
        return None, None

    def combine(self, expert_rows: Tensor, weights: Tensor, route: TokenRoute) -> Tensor:
        """Collective. Return the results to their tokens, and add up each token's by weight.

        Args:
            expert_rows: `[R, width]`, in the order of the rows that `dispatch` gave. The width and the dtype
                must be the same on all ranks, also where R is 0.
            weights: `[T, k]`. A choice that was dropped adds nothing, and the others are not scaled up.
            route: From the matching `dispatch`.

        Returns:
            `[T, width]`, in the dtype of `expert_rows`.
        """
        splits, link, rows = route._splits, route._link, expert_rows
        if rows.ndim != 2 or rows.shape[0] != sum(splits.counts):
            raise InputError(
                f"expert_rows has shape {list(rows.shape)}, but dispatch gave {sum(splits.counts)} rows. "
                "Return one row for each, in the same order."
            )
        owed = weights if route._arrived_weights is None else None
        check_operand(owed, route._slots.shape, rows, what="weights")
        if route._regrouping is not None:
            rows = kernels.combine(rows, route._regrouping, route._arrived_weights, gaps=False)
        if (parts := self.expert_tp_group.size) > 1:
            mine = sum(splits.receive)
            exchange = RowExchange(
                rows, self.expert_tp_group, send=splits.shares, receive=[mine] * parts, after=link
            )
            rows = exchange.wait().unflatten(0, (parts, mine)).sum(0, dtype=rows.dtype)
            link = exchange.link
        rows = RowExchange(rows, self.group, send=splits.receive, receive=splits.send, after=link).wait()
        return kernels.combine(rows, route._slots, owed, gaps=self.capacity is not None)

    def _limit(self, expert_ids: Tensor, mask: Tensor | None) -> Tensor | int | None:
        if self.capacity_factor is None:
            return self.capacity
        tokens, top_k = expert_ids.shape
        real = expert_ids.new_full((), tokens) if mask is None else mask.sum()
        share = (real * top_k).double() * self.capacity_factor / self.num_experts
        return share.ceil().clamp(max=expert_ids.numel()).long()

    def _even_counts(self, shape: torch.Size) -> Tensor:
        """On the host, the counts of balanced routing. They stand in for meta ids, which have no values."""
        counts = (torch.arange(self.num_experts + 1, device="cpu") * shape.numel() // self.num_experts).diff()
        limit = self._limit(counts.new_empty(shape), None)
        return counts if limit is None else counts.clamp(max=limit)

    def _from_all(self, values: Tensor) -> Tensor:
        """Every rank's `values` as one row each, in the order in which their tokens arrive."""
        return all_gather(all_gather(values[None], self.group).wait(), self.expert_tp_group).wait()

    def _exchange_counts(
        self, kept: Tensor, stray: Tensor | None, tokens: Tensor, weights: Tensor | None, experts_train: bool
    ) -> SplitSizes:
        # What else the ranks must agree on travels with the counts, and so costs nothing.
        flags = tokens.requires_grad, experts_train, weights is not None and weights.requires_grad
        train = [flag and torch.is_grad_enabled() for flag in flags]
        notes = torch.tensor([*tokens.shape, _FLOATS.index(tokens.dtype), *train], device="cpu")
        stray = kept.new_zeros(()) if stray is None else stray
        table = self._from_all(torch.cat([kept, stray[None], to_device(notes, kept.device)]))
        blocks = table[:, self.local_experts.start : self.local_experts.stop]
        parts = [kept, blocks.sum(0), blocks.sum(1), *table[:, self.num_experts :].unbind(1)]
        read = iter(torch.cat(parts).tolist())
        mine, counts, arriving, strays, lengths, widths, types, *wanted = (
            list(islice(read, len(part))) for part in parts
        )
        if any(strays):
            raise self._stray_ids(strays)
        if len(set(widths)) > 1 or len(set(types)) > 1:
            kinds = dict.fromkeys(f"{w} wide in {_FLOATS[t]}" for w, t in zip(widths, types, strict=True))
            raise InputError(
                f"The ranks' tokens are {' and '.join(kinds)}. All must pass one width and dtype, also with no tokens."
            )
        size = self.group.size
        send = [sum(mine[held.start : held.stop]) for held in self._ranges]
        if weights is not None:  # They travel with whole tokens, of which every rank gets all.
            send, arriving = [tokens.shape[0]] * size, lengths
        by_part = [arriving[first : first + size] for first in range(0, len(arriving), size)]
        receive, shares = by_part[self.expert_tp_group.rank], list(map(sum, by_part))
        return SplitSizes(send, receive, shares, counts, blocks, *map(any, wanted))

    def _fixed_splits(self, capacity: int, stray: Tensor | None, device: torch.device) -> SplitSizes:
        if stray is not None:
            strays = self._from_all(stray)
            try:
                _torch.assert_async(~strays.any(), "expert_ids holds an id out of range")
            except RuntimeError:
                if not strays.is_cpu:
                    raise
                raise self._stray_ids(strays.tolist()) from None
        local, size, parts = len(self.local_experts), self.group.size, self.expert_tp_group.size
        return SplitSizes(
            send=[len(held) * capacity for held in self._ranges],
            receive=[local * capacity] * size,
            shares=[local * capacity * size] * parts,
            counts=[capacity * size * parts] * local,
            blocks=torch.full((size * parts, local), capacity, device=device),
            # With no sync, a rank can't learn that nobody wants a gradient.
            tokens_train=True,
            experts_train=True,
        )

    def _stray_ids(self, strays: list[int]) -> InputError:
        source, count = next((source, count) for source, count in enumerate(strays) if count)
        part, rank = divmod(source, self.group.size)
        where = f"rank {rank} of the group" + (
            f" at expert_tp rank {part}" if self.expert_tp_group.size > 1 else ""
        )
        return InputError(
            f"On {where}, expert_ids holds {count:,} id(s) out of range. Ids must be from 0 to "
            f"{self.num_experts - 1}; leave a token out with padding_mask."
        )


def _anchor(like: Tensor, wanted: bool) -> Tensor | None:
    """Puts an exchange into the graph of a rank that has no gradient of its own to send."""
    return like.new_empty(0).requires_grad_() if wanted else None
