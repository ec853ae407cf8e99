"""Sends tokens to the ranks that hold their experts and brings the results back (Lepikhin et al. 2020)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

import parallel_kernels as kernels
from parallel_core._geometry.partition import split_ranges
from parallel_core.comm.group import Group, GroupLike
from parallel_core.comm.values import agreeing
from parallel_core.errors import ConfigError, InputError, require_positive
from parallel_core.moe.dispatch_plan import (
    DispatchPlan,
    RequiresGrad,
    Splits,
    describe_bad_ids,
    gather_from_senders,
)
from parallel_core.moe.hops import Hop, RoundTrip, Steps, run_staggered
from parallel_core.moe.slots import by_expert, copies, positions_in_expert
from parallel_kernels.checks import check_floats, check_number, check_operand, check_values
from parallel_kernels.routing import sort_choices
from parallel_kernels.rows import wide_dtype

# The rows, the counts of the local experts, and what `TokenRoute` keeps.
_Dispatched: TypeAlias = tuple[Tensor, list[int], RoundTrip | None, Tensor | None]
Meanwhile: TypeAlias = Callable[[], object] | None
# Takes tokens, their slots, the local experts' counts, the weights and a bound on the rows. Gives each token's sum.
RunExperts: TypeAlias = Callable[[Tensor, Tensor, Tensor, Tensor, int], Tensor]


@dataclass(frozen=True, eq=False)
class TokenRoute:
    """What `dispatch` did, for `combine` to undo.

    Attributes:
        tokens_per_expert: int64 `[num_experts]`: how many of this rank's tokens each expert took.
        dropped: An int64 scalar: how many of this rank's choices found their expert full.
    """

    tokens_per_expert: Tensor
    dropped: Tensor
    _choices: tuple[int, ...]
    _rows: int
    _trip: RoundTrip | None
    _slots: Tensor | None  # The slots that sorted the received rows by local expert, if any did.


def check_capacity(capacity: int | None, capacity_factor: float | None) -> None:
    if capacity is not None and capacity_factor is not None:
        raise ConfigError(
            f"capacity={capacity} and capacity_factor={capacity_factor} are both set. Keep one."
        )
    if capacity is not None:
        require_positive(capacity=capacity)
    if capacity_factor is not None:
        check_number(capacity_factor, what="capacity_factor")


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
        self._alone = self.group.size * self.expert_tp_group.size == 1
        self._plans: dict[tuple[int, torch.device], DispatchPlan] = {}
        self._agreed_chunks = 0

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
        outside = (expert_ids < 0) | (expert_ids >= self.num_experts)
        bad_ids = (outside if padding_mask is None else outside & padding_mask[:, None]).sum()
        return self._dispatch(tokens, expert_ids.long().where(~outside, -1), padding_mask, meanwhile, bad_ids)

    def _dispatch(
        self,
        tokens: Tensor,
        ids: Tensor,
        mask: Tensor | None,
        meanwhile: Meanwhile,
        bad_ids: Tensor | None = None,
        on_device: bool = False,
    ) -> tuple[Tensor, Tensor, TokenRoute]:
        """Send a row for each choice, since the weights are not known until `combine`.

        With a fixed capacity the counts can be made `on_device`, where a CUDA graph can hold them.
        """
        ids, dropped = self._admit(ids, mask)
        position, kept = positions_in_expert(ids, self.num_experts)
        if self.capacity is None:
            ((rows, counts, trip, slots),) = run_staggered(
                [self._counted_rows(tokens, ids, bad_ids)], meanwhile
            )
        else:
            self._assert_ids_in_range(bad_ids)
            places = (ids * self.capacity + position).where(ids >= 0, -1)
            rows, counts, trip, slots = self._padded_rows(tokens, places, self.capacity, meanwhile)
        route = TokenRoute(kept, dropped, tuple(ids.shape), rows.shape[0], trip, slots)
        if on_device:
            return rows, ids.new_full((len(counts),), counts[0] if counts else 0), route
        return rows, torch.tensor(counts, dtype=torch.int64, device="cpu"), route

    def _counted_rows(self, tokens: Tensor, ids: Tensor, bad_ids: Tensor | None) -> Steps[_Dispatched]:
        """Dispatch with sizes from an exchange of counts. Each choice is sent as a token with top-1 would be."""
        plan, singles = self._plan(1, ids.device), ids.reshape(-1, 1)
        wait_for_counts = plan.exchange(
            [singles], tokens, _requires_grad(tokens, None, True), bad_ids, self._kept_share()
        )
        first = None if self._alone else plan.slots(0, singles).view(ids.shape)
        (splits,), requires_grad = wait_for_counts()
        trip = None
        if first is not None:
            trip = RoundTrip(_grad_anchor(tokens, requires_grad.tokens))
            tokens, ids, _ = yield from _send_out(
                trip, plan, splits, requires_grad, tokens, first, singles, None
            )
        slots, _ = self._sort_locally(ids)
        return kernels.permute(tokens, slots, sum(splits.counts), gaps=False), splits.counts, trip, slots

    def _padded_rows(self, tokens: Tensor, slots: Tensor, capacity: int, meanwhile: Meanwhile) -> _Dispatched:
        """Dispatch with a fixed capacity, which gives every size beforehand.

        Backward's all-to-alls always run: only a sync could tell a rank that no other needs a gradient.
        """
        local, size, parts = len(self.local_experts), self.group.size, self.expert_tp_group.size
        trip = RoundTrip(_grad_anchor(tokens, not torch.compiler.is_compiling()))
        hop = Hop(self.group, [len(held) * capacity for held in self._ranges], [local * capacity] * size)
        trip.send(hop, tokens, slots, gaps=True)
        rows = trip.wait(meanwhile)
        if parts > 1:
            hop = Hop(self.expert_tp_group, [rows.shape[0]] * parts, [rows.shape[0]] * parts)
            trip.send(hop, rows, copies(rows.shape[0], parts, rows.device))
            rows = trip.wait()
        order = (
            by_expert(size * parts, local, capacity, rows.device) if min(size * parts, local) > 1 else None
        )
        rows = rows if order is None else kernels.permute(rows, order, rows.shape[0], gaps=False)
        return rows, [capacity * size * parts] * local, trip, order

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
        rows, trip = expert_rows, route._trip
        if rows.ndim != 2 or rows.shape[0] != route._rows:
            raise InputError(
                f"expert_rows has shape {list(rows.shape)}, but dispatch gave {route._rows} rows. "
                "Return one row for each, in the same order."
            )
        check_operand(weights, route._choices, rows, what="weights")
        if route._slots is not None:
            rows = kernels.combine(rows, route._slots, weights if trip is None else None, gaps=False)
        return rows if trip is None else trip.back(rows, weights)

    def _apply(
        self,
        run: RunExperts,
        tokens: Tensor,
        ids: Tensor,
        weights: Tensor,
        mask: Tensor | None,
        meanwhile: Callable[[], object],
        *,
        chunks: int,
        experts_train: bool,
    ) -> tuple[Tensor, Tensor]:
        """Dispatch, `run` and combine at once, which lets whole tokens travel. Also gives the number dropped."""
        ids, dropped = self._admit(ids, mask)
        if self._alone:
            meanwhile()
            rows = (
                ids.numel() if self.capacity is None else min(ids.numel(), self.capacity * self.num_experts)
            )
            if ids.is_meta:
                rows = round(rows * self._kept_share())
            return run(tokens, *sort_choices(ids, self.num_experts), weights, rows), dropped

        self._agree_on(chunks)
        plan = self._plan(ids.shape[1], ids.device)
        pieces = [
            (x,) if chunks == 1 else x.split(_even_sizes(len(x), chunks)) for x in (tokens, ids, weights)
        ]
        wanted = _requires_grad(tokens, weights, experts_train)
        wait_for_counts = plan.exchange(pieces[1], tokens, wanted, None, self._kept_share())
        # Queued before the host waits, so that the device has work until the first all-to-all is posted.
        first_slots = [plan.slots(0, some) for some in pieces[1]]
        all_splits, requires_grad = wait_for_counts()

        def round_trip(
            splits: Splits, first: Tensor, x: Tensor, ids: Tensor, weights: Tensor
        ) -> Steps[Tensor]:
            trip = RoundTrip(_grad_anchor(x, requires_grad.tokens or requires_grad.weights))
            x, ids, weights = yield from _send_out(trip, plan, splits, requires_grad, x, first, ids, weights)
            back = trip.back_in_steps(run(x, *self._sort_locally(ids), weights, sum(splits.counts)))
            del x, ids, weights  # This frame would hold the received rows while other chunks run.
            return (yield from back)

        outputs = run_staggered(
            [round_trip(*chunk) for chunk in zip(all_splits, first_slots, *pieces, strict=True)], meanwhile
        )
        return outputs[0] if chunks == 1 else torch.cat(outputs), dropped

    def _agree_on(self, chunks: int) -> None:
        """Collective, the first time. The number can't travel with the counts, since it sizes their message."""
        if chunks != self._agreed_chunks:
            with agreeing(self.group, self.expert_tp_group, error=ConfigError) as facts:
                facts["the chunks of an MoE"] = int(chunks)
            self._agreed_chunks = chunks

    def _admit(self, ids: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """The ids with -1 for padding and for choices that find their expert full; and the number of those."""
        ids = ids if mask is None else ids.where(mask[:, None], -1)
        limit: Tensor | int | None = self.capacity
        if self.capacity_factor is not None:
            real = ids.new_full((), ids.shape[0]) if mask is None else mask.sum()
            share = (real * ids.shape[1]).double() * self.capacity_factor / self.num_experts
            limit = share.ceil().clamp(max=ids.numel()).long()
        if limit is None:
            return ids, ids.new_zeros(())
        late = positions_in_expert(ids, self.num_experts)[0] >= limit
        return ids.masked_fill(late, -1), late.sum()

    def _kept_share(self) -> float:
        """The share of the choices that `capacity_factor` keeps under an even load."""
        return min(1.0, self.capacity_factor or 1.0)

    def _sort_locally(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        return sort_choices(ids - self.local_experts.start, len(self.local_experts))

    def _plan(self, top_k: int, device: torch.device) -> DispatchPlan:
        if (top_k, device) not in self._plans:
            self._plans[top_k, device] = DispatchPlan(
                self.num_experts, top_k, self.group, self.expert_tp_group, device
            )
        return self._plans[top_k, device]

    def _assert_ids_in_range(self, bad_ids: Tensor | None) -> None:
        if bad_ids is None:
            return
        bad_ids_by_rank = gather_from_senders(bad_ids, self.group, self.expert_tp_group)
        check_values(
            ~bad_ids_by_rank.any(),
            "expert_ids holds an id out of range",
            lambda: describe_bad_ids(bad_ids_by_rank.tolist(), self.num_experts, self.group),
        )


def _send_out(
    trip: RoundTrip,
    plan: DispatchPlan,
    splits: Splits,
    requires_grad: RequiresGrad,
    rows: Tensor,
    slots: Tensor,
    ids: Tensor,
    weights: Tensor | None,
) -> Steps[tuple[Tensor, Tensor, Tensor]]:
    """Make all the hops out. The ids and any weights go along, and tell each rank where to pass a row on to."""
    top_k, wide = ids.shape[1], wide_dtype(rows)
    payload = ids.to(wide) if weights is None else torch.cat([ids.to(wide), weights.to(wide)], 1)
    for index, hop in enumerate(splits.hops):
        trip.send(hop, rows, plan.slots(index, ids) if index else slots, payload)
        rows = yield from trip.wait_later()
        payload = trip.payload
        ids = payload.detach()[:, :top_k].long()
    if not (requires_grad.tokens or requires_grad.weights):
        trip.link = _grad_anchor(rows, requires_grad.experts)
    # An exchange puts all that it carries into the graph, if any of it is there.
    weights = payload[:, top_k:]
    return (
        rows if requires_grad.tokens else rows.detach(),
        ids,
        weights if requires_grad.weights else weights.detach(),
    )


def _even_sizes(count: int, chunks: int) -> list[int]:
    return [len(part) for part in split_ranges(count, chunks)]


def _requires_grad(tokens: Tensor, weights: Tensor | None, experts: bool) -> RequiresGrad:
    flags = tokens.requires_grad, weights is not None and weights.requires_grad, experts
    return RequiresGrad(*(flag and torch.is_grad_enabled() for flag in flags))


def _grad_anchor(like: Tensor, wanted: bool) -> Tensor | None:
    """Puts an exchange into the graph of a rank that has no gradient of its own to send."""
    return like.new_empty(0).requires_grad_() if wanted else None
