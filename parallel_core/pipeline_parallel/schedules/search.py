"""The fastest schedule that can be found for measured costs and a cap on memory."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

from parallel_core.errors import ConfigError, require_positive
from parallel_core.pipeline_parallel.schedules.actions import Cost, Order, halves, stage_durations
from parallel_core.pipeline_parallel.schedules.memory import Footprint, bound_waiting
from parallel_core.pipeline_parallel.schedules.named import BUILDERS, FIXED_CHUNKS, v_placement
from parallel_core.pipeline_parallel.schedules.packing import (
    Block,
    block_of,
    least_cap,
    pack,
    repeat_block,
    v_block,
)
from parallel_core.pipeline_parallel.schedules.schedule import Schedule
from parallel_core.pipeline_parallel.schedules.simulation import simulate

_STRETCHES = (1e-6, 0.125, 0.25, 0.5, 0.75, 1, 1.25, 1.5, 1.75, 2, 3)  # The first admits one microbatch.


def search_schedule(
    *,
    ranks: int,
    microbatches: int,
    max_activations: float,
    forward: Cost = 1,
    input_grad: Cost = 1,
    weight_grad: Cost = 1,
    transfer: float = 0,
    chunks: int | None = None,
    kept: float = 1,
) -> Schedule:
    """Return the schedule with the least makespan among those tried; of equals, the one with least memory.

    It tries every named schedule, and some sixty more that it packs for these costs. The result's
    `stage_ids(rank)` says which stages a rank must hold. It knows of no all-to-alls, and so pairs no passes.

    Args:
        ranks: The pipeline's size.
        microbatches: Their number.
        max_activations: The cap on `Simulation.peak_activations`, at least 1.
        forward: As for `simulate`.
        input_grad: As for `simulate`.
        weight_grad: As for `simulate`.
        transfer: As for `simulate`.
        chunks: Stages on each rank. By default it tries 1 and 2.
        kept: As for `simulate`, but one number, above 0 and at most 1.
    """
    require_positive(ranks=ranks, microbatches=microbatches, chunks=1 if chunks is None else chunks)
    if not max_activations >= 1:
        raise ConfigError(f"max_activations is {max_activations}, but one microbatch alone needs 1.")
    if not (isinstance(kept, int | float) and 0 < kept <= 1):
        raise ConfigError(f"kept must be one number, above 0 and at most 1, but is {kept!r}.")
    costs: dict[str, Any] = {"forward": forward, "input_grad": input_grad, "weight_grad": weight_grad}

    def orders(chunks: int) -> Iterator[Order]:
        for name, builder in BUILDERS.items():
            if FIXED_CHUNKS.get(name, chunks) == chunks:
                rows = builder(ranks, microbatches, chunks)
                yield [[action for work in row for action in halves(work)] for row in rows]
        cap = math.floor(min(max_activations / kept, microbatches) * chunks)
        for placement, block in _blocks(ranks, chunks):
            order = repeat_block(block, placement, microbatches)
            if least_cap(order) <= cap:
                yield pack(order, placement, stage_durations(placement, **costs), cap, transfer)

    def candidates(chunks: int) -> Iterator[Schedule]:
        footprint = Footprint.of(ranks * chunks, kept, 1)
        for order in orders(chunks):
            yield Schedule(
                bound_waiting(order, footprint, max_activations * chunks) if footprint.grows else order
            )

    def score(schedule: Schedule) -> tuple[bool, float, float]:
        run = simulate(schedule, transfer=transfer, kept=kept, **costs)
        return run.peak_activations > max_activations, run.makespan, run.peak_activations

    return min((s for count in ([chunks] if chunks else [1, 2]) for s in candidates(count)), key=score)


def _blocks(ranks: int, chunks: int) -> Iterator[tuple[tuple[int, ...], Block]]:
    for stretch in _STRETCHES:
        yield tuple(range(ranks)) * chunks, block_of([stretch] * (2 * ranks * chunks - 1))
    if chunks == 2:
        for stretch, turn in product(_STRETCHES, (0.5, 1, 1.5, 2)):
            yield v_placement(ranks), v_block(ranks, stretch, turn * min(1, 2 * stretch))
