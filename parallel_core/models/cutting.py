"""How many of a model's layers each pipeline stage takes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise, product

import numpy as np

from parallel_core.errors import LayoutError


def cut(costs: Sequence[float], placement: Sequence[int], stage_layers: Sequence[int] | None) -> list[range]:
    """Each stage's units. The first and the last unit stay at the two ends; those between are layers.

    Args:
        costs: Each unit's.
        placement: Each stage's rank.
        stage_layers: Each stage's number of layers, or `None` to balance the costs.
    """
    layers = len(costs) - 2
    if stage_layers is None:
        return _ranges(_balance_ranks(_balance_stages(costs, len(placement)), costs, placement))
    counts = list(stage_layers) if isinstance(stage_layers, Sequence) else []
    if (
        len(counts) != len(placement)
        or any(type(n) is not int or n < 0 for n in counts)
        or sum(counts) != layers
    ):
        raise LayoutError(
            f"stage_layers is {stage_layers!r}. It needs a number of layers for each of {len(placement)} stages, "
            f"which add up to {layers}, such as {_balance_stages(costs, len(placement))}."
        )
    return _ranges(counts)


def _ranges(counts: Sequence[int]) -> list[range]:
    edges = [0, *(1 + total for total in accumulate(counts))]
    edges[-1] += 1
    return [range(start, stop) for start, stop in pairwise(edges)]


def _balance_stages(costs: Sequence[float], stages: int) -> list[int]:
    """The cut with the least sum of squared stage costs, by dynamic programming."""
    before = np.cumsum(costs[:-1], dtype=np.float64)  # The cost up to each possible cut.
    between = before[None] - before[:, None]
    squares = np.where(np.triu(np.ones_like(between, dtype=bool)), between**2, np.inf)
    best, choices = before**2, []
    for _ in range(stages - 2):
        totals = best[:, None] + squares
        best = totals.min(0)
        choices.append(totals.argmin(0))
    edges = [len(costs) - 2]
    if stages > 1:
        edges.append(int((best + (sum(costs) - before) ** 2).argmin()))
    for choice in reversed(choices):
        edges.append(int(choice[edges[-1]]))
    return [stop - start for start, stop in pairwise([0, *reversed(edges)])]


def _balance_ranks(counts: list[int], costs: Sequence[float], placement: Sequence[int]) -> list[int]:
    """The busiest rank sets the pace. Move layers from it to the idlest, for as long as that evens them out."""
    before = [0, *accumulate(costs)]

    def loads(counts: list[int]) -> tuple[list[float], list[float]]:
        stages = [before[units.stop] - before[units.start] for units in _ranges(counts)]
        ranks = [0.0] * (max(placement) + 1)
        for rank, cost in zip(placement, stages, strict=True):
            ranks[rank] += cost
        return ranks, stages

    def unevenness(counts: list[int]) -> list[float]:
        return [sum(cost**2 for cost in sorted(part)) for part in loads(counts)]

    while True:
        ranks, _ = loads(counts)
        givers = [s for s, rank in enumerate(placement) if ranks[rank] == max(ranks) and counts[s]]
        takers = [s for s, rank in enumerate(placement) if rank == ranks.index(min(ranks))]
        moved = [[n - (s == a) + (s == b) for s, n in enumerate(counts)] for a, b in product(givers, takers)]
        best = min([counts, *moved], key=unevenness)
        if best is counts:
            return counts
        counts = best
