"""Places items in the data ranks' microbatches. It is arithmetic, and gives every rank the same answer."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Sequence
from heapq import heappop, heappush

Bins = list[list[list[int]]]
"""For each rank, for each of its microbatches, the indices of the items."""

_NEGLIGIBLE = 0.01  # The share of a step that is given up for microbatches of even size.


def place(sizes: Sequence[int], costs: Sequence[float], *, ranks: int, capacity: int, at_least: int) -> Bins:
    """The same number of bins for each rank: as few as best fit finds, with costs as equal as the room allows.

    Args:
        sizes: Each item's tokens, from 1 to `capacity`.
        costs: Each item's work.
        ranks: The number of data ranks.
        capacity: The most tokens in a bin.
        at_least: The fewest bins for a rank.
    """
    order = sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)
    count = max(at_least, -(-sum(sizes) // (ranks * capacity)))
    tight, tight_cost = _deal(order, sizes, costs, ranks, capacity, count, best_fit=True)
    # Best fit leaves a rank's last bins nearly empty. Even ones take less memory, and keep a pipeline busier.
    even, even_cost = _deal(order, sizes, costs, ranks, capacity, len(tight[0]), best_fit=False)
    as_good = len(even[0]) == len(tight[0]) and even_cost <= tight_cost * (1 + _NEGLIGIBLE)
    return [[sorted(items) for items in bins] for bins in (even if as_good else tight)]


def _deal(
    order: Sequence[int],
    sizes: Sequence[int],
    costs: Sequence[float],
    ranks: int,
    capacity: int,
    count: int,
    *,
    best_fit: bool,
) -> tuple[Bins, float]:
    """Give each item, largest first, to the cheapest rank that has room. Returns the dearest rank's cost too.

    The item goes into that rank's fullest bin that takes it, or else its emptiest. If no rank has room, all get
    one more bin.
    """
    bins: Bins = [[[] for _ in range(count)] for _ in range(ranks)]
    room = [[(capacity, index) for index in range(count)] for _ in range(ranks)]  # Sorted.
    spent = [0.0] * ranks
    cheapest = [(0.0, rank) for rank in range(ranks)]
    full: list[tuple[int, int]] = []  # The ranks that wait for smaller items, by their largest gap, negated.
    for item in order:
        size = sizes[item]
        while full and -full[0][0] >= size:
            rank = heappop(full)[1]
            heappush(cheapest, (spent[rank], rank))
        while cheapest and (gap := room[cheapest[0][1]][-1][0]) < size:
            heappush(full, (-gap, heappop(cheapest)[1]))
        if not cheapest:
            for rank in range(ranks):
                room[rank].append((capacity, len(bins[rank])))
                bins[rank].append([])
            cheapest, full = sorted(zip(spent, range(ranks), strict=True)), []
        rank = heappop(cheapest)[1]
        gap, index = room[rank].pop(bisect_left(room[rank], (size, 0)) if best_fit else -1)
        insort(room[rank], (gap - size, index))
        bins[rank][index].append(item)
        spent[rank] += costs[item]
        heappush(cheapest, (spent[rank], rank))
    return bins, max(spent)
