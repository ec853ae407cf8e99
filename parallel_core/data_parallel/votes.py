"""What the hosts of a data group tell each other after each reduction, in one small all-reduce."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from parallel_core.comm.group import Group
from parallel_core.comm.values import vote


class Tally(NamedTuple):
    """Each field is equal on all ranks of the group.

    Attributes:
        used: For each parameter, whether some rank has a gradient.
        stepping: Some rank voted in `step`.
        discarding: Some rank voted in `zero_grad`, so the sums hold what it has thrown away.
        disputed: Some rank objects, or two have different numbers.
    """

    used: list[bool]
    stepping: bool
    discarding: bool
    disputed: bool


class Vote:
    """Collective. It travels between hosts, so no device waits.

    Args:
        group: The data ranks.
        factors: For each parameter, what the caller has scaled its gradient by, or `None` if there is none.
        stepping: Whether this rank is in `step`, and not in `zero_grad`.
        objects: This rank has an error to raise.
        digest: Stands for all else that the ranks must agree on.
    """

    def __init__(
        self,
        group: Group,
        factors: Sequence[float | None],
        *,
        stepping: bool,
        objects: bool = False,
        digest: int = 0,
    ) -> None:
        # A maximum of each number and of its negative gives both bounds. fp32 holds 24 bits of an integer.
        numbers = [digest % 2**24, *factors]
        highs = [-math.inf if x is None else x if abs(x) < 1e38 else 1e38 for x in numbers]
        lows = [x if x == -math.inf else -x for x in highs]
        self._pending = vote([stepping, not stepping, objects, *highs, *lows], group, torch.float32)

    def wait(self) -> Tally:
        stepping, discarding, objects, *bounds = self._pending.wait()
        highs, lows = bounds[: len(bounds) // 2], bounds[len(bounds) // 2 :]
        differ = any(high > -low for high, low in zip(highs, lows, strict=True))
        used = [high > -math.inf for high in highs[1:]]
        return Tally(used, bool(stepping), bool(discarding), bool(objects) or differ)
