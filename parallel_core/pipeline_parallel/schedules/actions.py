"""The actions of a schedule: what each waits for, and so when it can run."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

from parallel_core.errors import ConfigError

Order: TypeAlias = Sequence[Sequence["Action"]]
Cost: TypeAlias = float | Sequence[float]
Durations: TypeAlias = Sequence[dict[str, float]]
"""For each rank, how long an action of each kind takes on one of its stages."""


class Action(NamedTuple):
    """One pass of one microbatch through one stage. Its text form is `2F5`: stage, kind, microbatch.

    Attributes:
        stage: The stage's id; they count from 0 in the order of the forward pass.
        kind: `F` is forward and `B` a whole backward. A split backward is `I`, for the input's gradient,
            and later `W`, for the weights'.
        microbatch: The microbatch's index.
    """

    stage: int
    kind: Literal["F", "B", "I", "W"]
    microbatch: int

    def __str__(self) -> str:
        return f"{self.stage}{self.kind}{self.microbatch}"


class Span(NamedTuple):
    """When an action runs."""

    action: Action
    start: float
    end: float


def stage_durations(
    placement: Sequence[int], forward: Cost, input_grad: Cost, weight_grad: Cost
) -> Durations:
    ranks = max(placement) + 1
    named = {"forward": forward, "input_grad": input_grad, "weight_grad": weight_grad}
    costs = zip(*(per_rank(name, cost, ranks) for name, cost in named.items()), strict=True)
    return [
        {kind: time / placement.count(rank) for kind, time in zip("FIWB", (f, i, w, i + w), strict=True)}
        for rank, (f, i, w) in enumerate(costs)
    ]


def per_rank(name: str, cost: Cost, ranks: int) -> list[float]:
    times = list(cost) if isinstance(cost, Sequence) else [cost] * ranks
    if len(times) != ranks or not all(isinstance(t, int | float) and 0 <= t < math.inf for t in times):
        each = f", or one for each of {ranks} ranks" if ranks > 1 else ""
        raise ConfigError(f"{name} must be a finite time of at least 0{each}, but is {cost!r}.")
    return times


def prerequisite(action: Action, last_stage: int) -> tuple[int, str, int] | None:
    """The action whose result this one reads. A whole backward goes by the name of its first half, `I`."""
    stage, kind, microbatch = action
    if kind == "F":
        return (stage - 1, "F", microbatch) if stage else None
    if kind == "W":
        return stage, "I", microbatch
    return (stage, "F", microbatch) if stage == last_stage else (stage + 1, "I", microbatch)


def timeline(
    order: Order, placement: Sequence[int], durations: Durations, transfer: float = 0
) -> list[list[Span]]:
    """Each rank's spans. Raises `ConfigError`, naming the cycle, if actions wait for each other."""
    last = len(placement) - 1
    rows: list[list[Span]] = [[] for _ in order]
    ends: dict[tuple[int, str, int], float] = {}
    blocked: dict[tuple[int, str, int], list[int]] = {}
    runnable = deque(range(len(order)))
    while runnable:
        rank = runnable.popleft()
        row, actions = rows[rank], order[rank]
        now = row[-1].end if row else 0
        for index in range(len(row), len(actions)):
            action = actions[index]
            if needed := prerequisite(action, last):
                if needed not in ends:
                    blocked.setdefault(needed, []).append(rank)
                    break
                now = max(now, ends[needed] + (transfer if placement[needed[0]] != rank else 0))
            row.append(Span(action, now, now := now + durations[rank][action.kind]))
            made = (action.stage, "I", action.microbatch) if action.kind == "B" else action
            ends[made] = now
            runnable += blocked.pop(made, ())
    if blocked:
        raise ConfigError(_cycle(order, placement, rows, next(iter(blocked.values()))[0]))
    return rows


def _cycle(order: Order, placement: Sequence[int], rows: list[list[Span]], rank: int) -> str:
    lines: dict[int, str] = {}
    while rank not in lines:
        action = order[rank][len(rows[rank])]
        stage, kind, microbatch = prerequisite(action, len(placement) - 1) or action
        holder = placement[stage]
        kind = kind if (stage, kind, microbatch) in order[holder] else "B"
        lines[rank] = f"rank {rank} is at {action}, which needs {stage}{kind}{microbatch} of rank {holder}"
        rank = holder
    cycle = list(lines.values())[list(lines).index(rank) :]
    return "\n  ".join(["The schedule deadlocks, because these actions wait for each other:", *cycle])
