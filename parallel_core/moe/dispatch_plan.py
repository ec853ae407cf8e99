"""Which ranks a token passes on the way to its experts, and the one exchange of counts that sizes every all-to-all."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from parallel_core._devices import start_copy_to_host, to_device
from parallel_core._geometry.partition import split_ranges
from parallel_core.comm.collectives import all_gather
from parallel_core.comm.group import Group
from parallel_core.errors import InputError
from parallel_core.moe.hops import Hop
from parallel_core.moe.slots import copies, once_to_each, reached
from parallel_kernels.checks import FLOATS
from parallel_kernels.routing import sort_choices


class RequiresGrad(NamedTuple):
    """What needs a gradient."""

    tokens: bool
    weights: bool
    experts: bool


class Splits(NamedTuple):
    """One chunk's all-to-alls, and the rows that each local expert gets."""

    hops: list[Hop]
    counts: list[int]


@lru_cache(16)
def _relays(nodes: tuple[int, ...]) -> np.ndarray:
    """`[source, target]`: the rank on the target's node that has the source's place on its own, and so its rail."""
    members = {node: np.flatnonzero(np.equal(nodes, node)) for node in set(nodes)}
    places = np.array([members[node].searchsorted(rank) for rank, node in enumerate(nodes)])
    return np.stack([members[node][places % len(members[node])] for node in nodes], 1)


class DispatchPlan:
    """Plans the all-to-alls of a dispatch. Each token goes once to every rank that holds any of its experts.

    With two levels it first goes once to each of those ranks' nodes. Last, it is copied over `expert_tp_group`.

    Args:
        top_k: The choices of each token. With one, a second level would save nothing.
    """

    def __init__(
        self, num_experts: int, top_k: int, group: Group, expert_tp_group: Group, device: torch.device
    ) -> None:
        self._group, self._expert_tp, self._top_k, self._device = group, expert_tp_group, top_k, device
        size, nodes = group.size, group._nodes
        held = split_ranges(num_experts, size)
        self._local = slice(held[group.rank].start, held[group.rank].stop)
        owners = np.repeat(np.arange(size), [len(experts) for experts in held])
        self._relays = _relays(nodes) if top_k > 1 and 1 < len(set(nodes)) < size else None
        # For each hop over `group`, the next rank on the way to each expert, or `size` if it is not ours to serve.
        targets, self._fan_outs, homes = [owners], [size], owners
        if self._relays is not None:
            relays = self._relays[group.rank, owners]
            targets = [relays, np.where(relays == group.rank, owners, size)]
            self._fan_outs, homes = [len(set(nodes)), nodes.count(nodes[group.rank])], self._relays[0, owners]
        # Each rank sends a row of counts: by target rank, by target node, and by expert. A node's column is that of
        # rank 0's relay on it. These are the three columns to which a choice of each expert adds.
        self._columns = np.stack([owners, size + homes, 2 * size + np.arange(num_experts)], 1)
        self._width = 2 * size + num_experts
        table = np.vstack(
            [np.column_stack([self._columns[:, :2], *targets]), [2 * size] * 2 + [size] * len(targets)]
        )
        self._table = to_device(torch.from_numpy(table), device)

    def slots(self, hop: int, ids: Tensor) -> Tensor:
        """The rows of that hop's message that tokens with these choices take."""
        if hop == len(self._fan_outs):
            return copies(len(ids), self._expert_tp.size, self._device)
        most = min(self._top_k, self._fan_outs[hop])
        return once_to_each(self._table[:, 2 + hop][ids], self._group.size, most)

    def exchange(
        self,
        chunks: Sequence[Tensor],
        tokens: Tensor,
        requires_grad: RequiresGrad,
        bad_ids: Tensor | None,
        kept: float,
    ) -> Callable[[], tuple[list[Splits], RequiresGrad]]:
        """Collective. Start to send the counts of these chunks of ids. Calling the result is the one host sync.

        Args:
            chunks: `[T, k]` each.
            tokens: Their width and dtype are compared.
            requires_grad: On this rank. The result tells what needs a gradient on any.
            bad_ids: How many ids were out of range.
            kept: On the meta device, the share of the choices that a capacity keeps.
        """
        # What else the ranks must agree on travels with the counts, and so costs nothing.
        metadata = torch.tensor(
            [tokens.shape[1], FLOATS.index(tokens.dtype), *requires_grad, 0], device="cpu"
        )
        if tokens.is_meta:
            message = [*(self._expected(len(ids), kept) for ids in chunks), metadata]
        else:
            message = [part for ids in chunks for part in self._counted(ids)]
            metadata = to_device(metadata, self._device)
            message += [metadata] if bad_ids is None else [metadata[:-1], bad_ids[None]]
        read = start_copy_to_host(gather_from_senders(torch.cat(message), self._group, self._expert_tp))
        return lambda: self._read_counts(read().numpy(), len(chunks))

    def _counted(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """A token counts once for a rank or a node, but twice for an expert that a user's router names twice."""
        places = reached(self._table[:, :2][ids].flatten(1), 2 * self._group.size)
        return places.sum(0), sort_choices(ids, len(self._columns))[1]

    def _expected(self, tokens: int, kept: float) -> Tensor:
        """The mean counts if all sets of experts are equally likely. They stand in for ids that have no values."""
        experts, held = len(self._columns), np.bincount(self._columns.ravel(), minlength=self._width)
        missed = np.prod([(1 - kept * held / (experts - turn)).clip(0) for turn in range(self._top_k)], 0)
        return torch.from_numpy(np.diff((tokens * (1 - missed)).cumsum().round(), prepend=0)).long()

    def _read_counts(self, table: np.ndarray, chunks: int) -> tuple[list[Splits], RequiresGrad]:
        widths, types, *requires_grad, bad_ids_by_rank = table[:, chunks * self._width :].T.tolist()
        if any(bad_ids_by_rank):
            raise InputError(describe_bad_ids(bad_ids_by_rank, len(self._columns), self._group))
        if len(set(widths)) > 1 or len(set(types)) > 1:
            kinds = dict.fromkeys(f"{w} wide in {FLOATS[t]}" for w, t in zip(widths, types, strict=True))
            raise InputError(
                f"The ranks' tokens are {' and '.join(kinds)}. All must pass one width and dtype, also with no tokens."
            )
        counts = table[:, : chunks * self._width].reshape(self._expert_tp.size, self._group.size, chunks, -1)
        splits = [self._splits(counts[:, :, chunk]) for chunk in range(chunks)]
        return splits, RequiresGrad(*map(any, requires_grad))

    def _splits(self, counts: np.ndarray) -> Splits:
        """One chunk's split sizes, from its counts `[expert_tp rank, source, column]`."""
        group, parts, me = self._group, self._expert_tp, self._group.rank
        by_rank, by_node, by_expert = np.split(counts, [group.size, 2 * group.size], 2)
        direct, relays = by_rank[parts.rank], self._relays
        if relays is None:
            sizes = [(direct[me], direct[:, me])]
        else:
            across = by_node[parts.rank][:, relays[0]] * (relays == np.arange(group.size))
            relayed = np.zeros_like(direct[me])
            np.add.at(relayed, relays[:, me], direct[:, me])
            sizes = [(across[me], across[:, me]), ((direct * (relays == me)).sum(0), relayed)]
        hops = [Hop(group, send.tolist(), receive.tolist()) for send, receive in sizes]
        if parts.size > 1:
            arrived = by_rank[:, :, me].sum(1).tolist()
            hops.append(Hop(parts, [arrived[parts.rank]] * parts.size, arrived))
        return Splits(hops, by_expert[:, :, self._local].sum((0, 1)).tolist())


def gather_from_senders(values: Tensor, group: Group, expert_tp_group: Group) -> Tensor:
    """Every rank's `values` as one row each, in the order in which their tokens arrive."""
    return all_gather(all_gather(values[None], group).wait(), expert_tp_group).wait()


def describe_bad_ids(bad_ids_by_rank: list[int], num_experts: int, group: Group) -> str:
    source, count = next((source, count) for source, count in enumerate(bad_ids_by_rank) if count)
    part, rank = divmod(source, group.size)
    where = f"rank {rank} of the group"
    if len(bad_ids_by_rank) > group.size:
        where += f" at expert_tp rank {part}"
    return (
        f"On {where}, expert_ids holds {count:,} id(s) out of range. Ids must be from 0 to "
        f"{num_experts - 1}; leave a token out with padding_mask."
    )
