"""Runs a schedule on paper: when each action starts, and how many activations a rank keeps."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple, TypeAlias

from parallel_core.errors import ConfigError
from parallel_core.pipeline_parallel.schedules.pictures import draw
from parallel_core.pipeline_parallel.schedules.schedule import Action, Schedule

Cost: TypeAlias = float | Sequence[float]
Durations: TypeAlias = Sequence[dict[str, float]]
"""For each rank, how long an action of each kind takes on one of its stages."""

HELD = {"F": 1, "I": 0, "B": -1, "W": -1}  # An activation lives until its weight gradient is taken.


class Span(NamedTuple):
    """When an action runs."""

    action: Action
    start: float
    end: float


@dataclass(frozen=True)
class Simulation:
    """What `simulate` found. A notebook shows it as a picture.

    Attributes:
        makespan: The time of the whole step.
        idle: The time that the busiest rank spends waiting.
        peak_activations: The most that any rank keeps, in microbatches through all of its layers.
        peaks: The same for each rank.
        timeline: For each rank, an (action, start, end) for each of its actions.
    """

    makespan: float
    idle: float
    peak_activations: float
    peaks: tuple[float, ...]
    timeline: tuple[tuple[Span, ...], ...] = field(repr=False)

    @property
    def bubble(self) -> float:
        """`idle` as a share of `makespan`."""
        return self.idle / self.makespan if self.makespan else 0.0

    def svg(self, *, until: float | None = None) -> str:
        """The timeline as an SVG document. Give pictures the same `until` to put them on one time axis."""
        return draw(self.timeline, max(until or 0, self.makespan))

    def _repr_svg_(self) -> str:
        return self.svg()


def simulate(
    schedule: Schedule, *, forward: Cost = 1, input_grad: Cost = 1, weight_grad: Cost = 1, transfer: float = 0
) -> Simulation:
    """Start every action as early as its rank and its input allow.

    Args:
        schedule: The schedule.
        forward: The time of one microbatch through all the layers of a rank, which its stages share equally.
            One number, or one for each rank.
        input_grad: The same for the gradient of the input.
        weight_grad: The same for the gradients of the weights. A whole backward takes the sum of the two.
        transfer: The time from one rank to another. It occupies neither.
    """
    if not isinstance(schedule, Schedule):
        raise ConfigError(f"simulate needs a Schedule, as from build_schedule, but got {schedule!r}.")
    durations = stage_durations(schedule.placement, forward, input_grad, weight_grad)
    rows = timeline(schedule, durations, _per_rank("transfer", transfer, 1)[0])
    makespan = max(row[-1].end for row in rows)
    busiest = max(sum(span.end - span.start for span in row) for row in rows)
    peaks = tuple(
        max(accumulate(HELD[action.kind] for action in row)) / len(schedule.stage_ids(rank))
        for rank, row in enumerate(schedule.actions)
    )
    return Simulation(makespan, makespan - busiest, max(peaks), peaks, tuple(map(tuple, rows)))


def stage_durations(
    placement: Sequence[int], forward: Cost, input_grad: Cost, weight_grad: Cost
) -> Durations:
    ranks = max(placement) + 1
    named = {"forward": forward, "input_grad": input_grad, "weight_grad": weight_grad}
    costs = zip(*(_per_rank(name, cost, ranks) for name, cost in named.items()), strict=True)
    return [
        {kind: time / placement.count(rank) for kind, time in zip("FIWB", (f, i, w, i + w), strict=True)}
        for rank, (f, i, w) in enumerate(costs)
    ]


def _per_rank(name: str, cost: Cost, ranks: int) -> list[float]:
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


def timeline(schedule: Schedule, durations: Durations, transfer: float = 0) -> list[list[Span]]:
    """Each rank's spans. Raises `ConfigError`, naming the cycle, if actions wait for each other."""
    placement, last = schedule.placement, len(schedule.placement) - 1
    rows: list[list[Span]] = [[] for _ in schedule.actions]
    ends: dict[tuple[int, str, int], float] = {}
    sleepers: dict[tuple[int, str, int], list[int]] = {}
    awake = deque(range(schedule.ranks))
    while awake:
        rank = awake.popleft()
        row, actions = rows[rank], schedule.actions[rank]
        now = row[-1].end if row else 0
        for index in range(len(row), len(actions)):
            action = actions[index]
            if needed := prerequisite(action, last):
                if needed not in ends:
                    sleepers.setdefault(needed, []).append(rank)
                    break
                now = max(now, ends[needed] + (transfer if placement[needed[0]] != rank else 0))
            row.append(Span(action, now, now := now + durations[rank][action.kind]))
            made = (action.stage, "I", action.microbatch) if action.kind == "B" else action
            ends[made] = now
            awake += sleepers.pop(made, ())
    if sleepers:
        raise ConfigError(_cycle(schedule, rows, next(iter(sleepers.values()))[0]))
    return rows


def _cycle(schedule: Schedule, rows: list[list[Span]], rank: int) -> str:
    lines: dict[int, str] = {}
    while rank not in lines:
        action = schedule.actions[rank][len(rows[rank])]
        stage, kind, microbatch = prerequisite(action, len(schedule.placement) - 1) or action
        holder = schedule.placement[stage]
        kind = kind if (stage, kind, microbatch) in schedule.actions[holder] else "B"
        lines[rank] = f"rank {rank} is at {action}, which needs {stage}{kind}{microbatch} of rank {holder}"
        rank = holder
    cycle = list(lines.values())[list(lines).index(rank) :]
    return "\n  ".join(["The schedule deadlocks, because these actions wait for each other:", *cycle])
