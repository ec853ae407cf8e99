"""What a rank holds under a schedule, and the pass that bounds it by taking weight gradients sooner.

A waiting weight gradient holds its linear's input and output gradient: about as much as the layer would keep with
no recompute. So under recompute it is the waiting gradients, and not the forwards in flight, that fill a rank.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from parallel_core.errors import ConfigError
from parallel_core.pipeline_parallel.schedules.actions import Action, Cost, Order

# Waiting gradients may fill a rank up to this share of what it would keep with no recompute.
ROOM = 1 / 4
ROUNDING = 1e-9


class Footprint(NamedTuple):
    """What one microbatch holds on each stage, where 1 is a stage's activation with no recompute.

    Attributes:
        kept: From its forward to its input gradient.
        waiting: From then to its weight gradient.
    """

    kept: tuple[float, ...]
    waiting: tuple[float, ...]

    @classmethod
    def of(cls, stages: int, kept: Cost, waiting: Cost) -> Footprint:
        return cls(_per_stage("kept", kept, stages), _per_stage("waiting", waiting, stages))

    @property
    def grows(self) -> bool:
        """Whether some stage holds more after its input gradient than before."""
        return any(after > before for before, after in zip(self.kept, self.waiting, strict=True))

    def added_by(self, action: Action) -> float:
        kept, waiting = self.kept[action.stage], self.waiting[action.stage]
        return {"F": kept, "I": waiting - kept, "B": -kept, "W": -waiting}[action.kind]

    def peak(self, row: Iterable[Action]) -> float:
        return round(max(accumulate(map(self.added_by, row))), 9)


def _per_stage(name: str, given: Cost, stages: int) -> tuple[float, ...]:
    shares = tuple(given) if isinstance(given, Sequence) else (given,) * stages
    if len(shares) != stages or not all(isinstance(x, int | float) and 0 <= x < math.inf for x in shares):
        raise ConfigError(
            f"{name} must be a share of an activation, at least 0, or one for each of {stages} stages, but is "
            f"{given!r}."
        )
    return shares


def bound_waiting(order: Order, footprint: Footprint, cap: float) -> list[list[Action]]:
    """Move each weight gradient up only as far as keeps every rank under `cap` stage activations.

    A cap that no moving can meet is raised to the least that can be met. A weight gradient never moves ahead of
    its own input gradient, which so still leaves first.
    """
    cap = max(cap, *(footprint.peak(_bounded(row, footprint, -math.inf)) for row in order))
    return [_bounded(row, footprint, cap + ROUNDING) for row in order]


def _bounded(row: Sequence[Action], footprint: Footprint, cap: float) -> list[Action]:
    done: list[Action] = []
    pending: dict[Action, None] = {}  # Oldest first.
    held = 0.0

    def take(action: Action) -> None:
        nonlocal held
        held += footprint.added_by(action)
        done.append(action)
        pending.pop(action, None)

    for action in row:
        if action.kind == "W" and action not in pending:
            continue
        while action.kind != "W" and pending and held + footprint.added_by(action) > cap:
            take(next(iter(pending)))
        take(action)
        if action.kind == "I":
            pending[action._replace(kind="W")] = None
    return done
