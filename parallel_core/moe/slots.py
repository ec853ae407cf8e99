"""Index arithmetic: which row each of a token's choices takes. Nothing here communicates or syncs.

An id of -1 is a choice that goes nowhere. A table by expert has one more entry at its end, which that id finds.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_kernels.routing import sort_choices


def positions_in_expert(ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor]:
    """For each choice, how many earlier ones went to its expert, or -1; and each expert's count."""
    slots, counts = sort_choices(ids, num_experts)
    return slots - F.pad(counts.cumsum(0) - counts, (0, 1))[ids], counts


def reached(targets: Tensor, size: int) -> Tensor:
    """Boolean `[T, size]`: which of `range(size)` each row of `targets` names. It may also hold `size`, for none."""
    return targets.new_zeros(len(targets), size + 1, dtype=torch.bool).scatter_(1, targets, True)[:, :size]


def once_to_each(targets: Tensor, size: int, most: int) -> Tensor:
    """Slots that give a token one row for each of its different `targets`, of which it has no more than `most`."""
    ranks = torch.arange(size, device=targets.device).where(reached(targets, size), -1)
    return sort_choices(ranks if most >= size else ranks.topk(most, dim=1).values, size)[0]


def copies(rows: int, count: int, device: torch.device) -> Tensor:
    """The slots that repeat all the rows `count` times."""
    return torch.arange(count * rows, device=device).view(count, rows).t()


def by_expert(sources: int, experts: int, capacity: int, device: torch.device) -> Tensor:
    """The slots `[rows, 1]` that turn blocks of `capacity` rows from source order to expert order."""
    places = torch.arange(sources * experts * capacity, device=device)
    return places.view(experts, sources, capacity).transpose(0, 1).flatten()[:, None]
