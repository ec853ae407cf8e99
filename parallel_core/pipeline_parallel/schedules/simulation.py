"""Runs a schedule on paper: when each action starts, and how many activations a rank keeps."""

from __future__ import annotations

from dataclasses import dataclass, field

from parallel_core.errors import ConfigError
from parallel_core.pipeline_parallel.schedules.actions import (
    Cost,
    Span,
    joined,
    kind_of,
    per_rank,
    stage_durations,
    timeline,
)
from parallel_core.pipeline_parallel.schedules.memory import Footprint
from parallel_core.pipeline_parallel.schedules.pictures import draw
from parallel_core.pipeline_parallel.schedules.schedule import Schedule


@dataclass(frozen=True)
class Simulation:
    """What `simulate` found. A notebook shows it as a picture.

    Attributes:
        makespan: The time of the whole step.
        idle: The time that the busiest rank spends waiting.
        peak_activations: The most that any rank keeps, in microbatches through all of its layers with no
            recompute. It counts what waiting weight gradients hold.
        peaks: The same for each rank.
        timeline: For each rank, an (action, start, end) for each of its actions. The two of a pair have the
            same times.
        exposed: The most time that any rank spends on all-to-alls that no computing hides. It is no part of `idle`.
    """

    makespan: float
    idle: float
    peak_activations: float
    peaks: tuple[float, ...]
    timeline: tuple[tuple[Span, ...], ...] = field(repr=False)
    exposed: float = 0.0

    @property
    def bubble(self) -> float:
        """`idle` as a share of `makespan`."""
        return self.idle / self.makespan if self.makespan else 0.0

    def svg(self, *, until: float | None = None) -> str:
        """The timeline as an SVG document. Give pictures the same `until` to put them on one time axis."""
        return draw(self.timeline, until or 0)

    def _repr_svg_(self) -> str:
        return self.svg()


def simulate(
    schedule: Schedule,
    *,
    forward: Cost = 1,
    input_grad: Cost = 1,
    weight_grad: Cost = 1,
    transfer: float = 0,
    all_to_all: Cost = 0,
    kept: Cost = 1,
    waiting: Cost = 1,
) -> Simulation:
    """Start every action as early as its rank and its input allow.

    Args:
        schedule: The schedule.
        forward: The time of one microbatch through all the layers of a rank, which its stages share equally.
            One number, or one for each rank.
        input_grad: The same for the gradient of the input.
        weight_grad: The same for the gradients of the weights. A whole backward takes the sum of the two.
        transfer: The time from one rank to another. It occupies neither.
        all_to_all: The time of all the all-to-alls of that forward, which `forward` leaves out. Those of the input's
            gradient take as long again. A pass waits for them, unless it is paired: then the other half computes
            meanwhile, and its computing is taken to be spread evenly between them.
        kept: The share of its activation that a stage keeps from forward to backward: about 2/3 with selective
            recompute, and 1/16 with full. One number, or one for each stage.
        waiting: The share that it holds from the input's gradient to the weights': that of its layers which
            defer, recomputed or not.
    """
    if not isinstance(schedule, Schedule):
        raise ConfigError(f"simulate needs a Schedule, as from build_schedule, but got {schedule!r}.")
    placement, pairs = schedule.placement, schedule.pairs
    durations = stage_durations(placement, forward, input_grad, weight_grad, all_to_all)
    computing = stage_durations(placement, forward, input_grad, weight_grad)
    rows = timeline(schedule.actions, placement, durations, per_rank("transfer", transfer, 1)[0], pairs)
    makespan = max(row[-1].end for row in rows)
    busiest = max(sum(end - start for action, start, end in row if action not in pairs) for row in rows)
    exposed = max(
        sum(slowed[kind] - plain[kind] for kind in map(kind_of, joined(row, pairs)))
        for row, slowed, plain in zip(schedule.actions, durations, computing, strict=True)
    )
    footprint = Footprint.of(len(schedule.placement), kept, waiting)
    peaks = tuple(
        footprint.peak(row) / len(schedule.stage_ids(rank)) for rank, row in enumerate(schedule.actions)
    )
    return Simulation(makespan, makespan - busiest, max(peaks), peaks, tuple(map(tuple, rows)), exposed)
