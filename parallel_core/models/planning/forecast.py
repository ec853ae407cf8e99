"""A whole step's time, and each pipeline rank's memory, from its schedule and the profiles of its stages."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from torch import nn

from parallel_core._weights.logical import held_tensors
from parallel_core.models.planning.clock import MEMORY_EFFICIENCY
from parallel_core.models.planning.hardware import Hardware, direct_seconds, ring_seconds
from parallel_core.models.planning.profiles import Pass, Profile, total_seconds
from parallel_core.pipeline_parallel import Schedule, Simulation, simulate
from parallel_core.pipeline_parallel.schedules.actions import halves
from parallel_core.pipeline_parallel.schedules.program import Plan, Step

PARTS = ("matmul", "experts", "attention", "elementwise", "launch", "tp", "cp", "ep", "pp", "dp", "optimizer")
_EVENTS = ("F", "B", "I", "W", "arriving", "sent")
_ADAM_BYTES = 36  # What the norm and the one-pass step read and write for each parameter.
_FSDP_COPY_BYTES = (
    14  # For each parameter and microbatch: two copies out of a gather, and one into a reduction.
)


class Weights(NamedTuple):
    """Numbers of parameters on one rank. `outer` are those of `dense` that lie in no layer."""

    dense: float
    experts: float
    outer: float = 0

    @classmethod
    def of(cls, module: nn.Module, outer: int = 0) -> Weights:
        held = [each for each in held_tensors(module) if isinstance(each.tensor, nn.Parameter)]
        counts = [
            sum(each.tensor.numel() for each in held if each.sharding.expert == kind) for kind in (0, 1)
        ]
        return cls(counts[0], counts[1], outer)


class Job(NamedTuple):
    """What a forecast needs beside the stages.

    Attributes:
        sizes: As in `DryRun`.
        itemsize: The bytes of a weight, as it computes.
        regathers: Full sharding gathers the weights for each pass, and reduces each microbatch's gradients.
    """

    hardware: Hardware
    sizes: Mapping[str, int]
    microbatches: int
    itemsize: int
    regathers: bool = False

    def data_ranks(self) -> tuple[range, range]:
        """The first `dp_cp` and `expert_dp` groups."""
        stage, sizes = self.sizes["world"] // self.sizes["pp"], self.sizes
        return range(0, stage, sizes["tp"]), range(0, stage, sizes["ep"] * sizes["expert_tp"])

    def shard(self, weights: Weights) -> float:
        """How many of them this rank updates."""
        return sum(count / len(ranks) for count, ranks in zip(weights, self.data_ranks(), strict=False))

    def state_bytes(self, weights: Weights) -> float:
        """Weights, gradients, master weights and moments, under a `DistributedOptimizer` with AdamW."""
        wide = max(4, self.itemsize)
        whole = (weights.dense + weights.experts) * (self.itemsize + wide)
        return whole + self.shard(weights) * wide * (3 if self.itemsize < wide else 2)

    def data_seconds(self, weights: Weights, forward: float, backward: float) -> dict[str, float]:
        """What the data axis and the update add to a rank's step, given its time for one microbatch."""
        card, wide = self.hardware, max(4, self.itemsize)
        gather, reduce = (
            sum(
                ring_seconds(card, ranks, size * count * (1 - 1 / len(ranks)))
                for count, ranks in zip(weights, self.data_ranks(), strict=False)
                if count
            )
            for size in (self.itemsize, wide)
        )
        rate, count = card.memory_bandwidth * MEMORY_EFFICIENCY, weights.dense + weights.experts
        if self.regathers:
            waits = max(0, gather - forward) + max(0, gather + reduce - backward)
            exposed = self.microbatches * (waits + _FSDP_COPY_BYTES * count / rate)
            exposed += (gather + reduce) * weights.outer / max(count, 1)
        else:  # The reduction overlaps the last backward.
            exposed = gather + max(0, reduce - backward)
        return {"dp": exposed, "optimizer": _ADAM_BYTES * self.shard(weights) / rate}


def by_rank(stages: Sequence[Profile], placement: Sequence[int]) -> list[list[Profile]]:
    return [
        [stage for stage, holder in zip(stages, placement, strict=True) if holder == rank]
        for rank in range(max(placement) + 1)
    ]


def flop_bubble(schedule: Schedule, stages: Sequence[Profile]) -> float:
    costs = [_costs(own, lambda each: each.flops) for own in by_rank(stages, schedule.placement)]
    forward, input_grad, weight_grad = zip(*costs, strict=True)
    return simulate(schedule, forward=forward, input_grad=input_grad, weight_grad=weight_grad).bubble


def _costs(stages: Iterable[Profile], cost: Callable[[Pass], float]) -> list[float]:
    passes = [(stage.forward, stage.input_grad, stage.weight_grad) for stage in stages]
    return [sum(map(cost, kind)) for kind in zip(*passes, strict=True)]


def step_seconds(
    job: Job, schedules: Sequence[Schedule], stages: Sequence[Profile], weights: Sequence[Weights]
) -> dict[str, float]:
    """The time of a step, by part, on the busiest rank.

    Args:
        job: The job.
        schedules: The step's own, or two with fewer microbatches, from which its time is extrapolated.
        stages: Each stage's profile.
        weights: Those of each pipeline rank.
    """
    ranks = by_rank(stages, schedules[0].placement)
    costs = [_costs(own, lambda each: each.time) for own in ranks]
    swaps = [min(_costs(own, lambda each: each.seconds.get("ep", 0))[:2]) for own in ranks]
    message = max((stage.output_bytes for stage in stages[:-1]), default=0)
    far = message * (job.sizes["world"] > job.hardware.node_size)

    def run(schedule: Schedule) -> Simulation:
        return simulate(
            schedule,
            forward=[max(0, own[0] - swap) for own, swap in zip(costs, swaps, strict=True)],
            input_grad=[max(0, own[1] - swap) for own, swap in zip(costs, swaps, strict=True)],
            weight_grad=[own[2] for own in costs],
            all_to_all=swaps,
            transfer=direct_seconds(job.hardware, message - far, far),
        )

    *shorter, last = map(run, schedules)
    makespan, idle = last.makespan, last.idle
    for first in shorter:
        counts = [schedule.microbatches for schedule in schedules]
        times = (job.microbatches - counts[1]) / (counts[1] - counts[0])
        busy = makespan - idle + times * (last.makespan - last.idle - first.makespan + first.idle)
        idle += times * max(0, last.idle - first.idle)
        makespan = busy + idle
    busiest = max(range(len(ranks)), key=lambda rank: sum(costs[rank]))
    passes = [
        each for stage in ranks[busiest] for each in (stage.forward, stage.input_grad, stage.weight_grad)
    ]
    parts = {part: job.microbatches * seconds for part, seconds in total_seconds(passes).items()}
    parts["launch"] = job.microbatches * sum(costs[busiest]) - sum(parts.values())
    if "ep" in parts:  # Paired passes hide some of it.
        parts["ep"] -= sum(parts.values()) - (makespan - idle)
    ends = [job.data_seconds(held, own[0], own[1] + own[2]) for held, own in zip(weights, costs, strict=True)]
    for part, seconds in {"pp": idle, **max(ends, key=lambda end: sum(end.values()))}.items():
        parts[part] = parts.get(part, 0) + seconds
    return {part: parts[part] for part in PARTS if parts.get(part, 0) > 1e-9}


def activation_peaks(schedule: Schedule, stages: Sequence[Profile]) -> list[int]:
    """The most that each rank holds as it follows its program, with the messages that are on their way."""
    sizes, effects = [*(stage.output_bytes for stage in stages[:-1]), 0], []
    for index, stage in enumerate(stages):
        below, above, kept = sizes[index - 1], sizes[index], stage.forward.left
        # For each of `_EVENTS`: how far the rank's memory rises during it, and how it has changed after it.
        effects += [
            (stage.forward.peak - below, kept + above - below),
            (stage.backward.peak - kept - above, below - kept - above),
            (stage.input_grad.peak - kept - above, stage.input_grad.left + below - kept - above),
            (stage.weight_grad.peak - stage.input_grad.left, -stage.input_grad.left),
            (above, above),
            (0, -above),
        ]
    rises, changes = np.array(effects, dtype=np.int64).T
    overlaps = any("ep" in stage.forward.seconds for stage in stages)
    return [
        int((changes[row].cumsum() - changes[row] + rises[row]).max()) for row in _events(schedule, overlaps)
    ]


@lru_cache(64)
def _events(schedule: Schedule, overlaps: bool) -> list[np.ndarray]:
    """Each rank's program, as indices into a table with `_EVENTS` for each stage. A message is its earlier stage's."""
    plan, rows = Plan(schedule), []
    for rank in range(schedule.ranks):
        row: list[tuple[int, str]] = []
        for step in plan.program(rank, batched=False, headers=True):
            if not isinstance(step, Step):
                # With no all-to-all to take turns at, a pair's backward is done before its forward.
                row += [action[:2] for action in halves(step)[:: 1 if overlaps else -1]]
            elif step.kind == ("wait" if step.messages[0].source == rank else "post"):
                row.append((step.messages[0].boundary, "sent" if step.kind == "wait" else "arriving"))
        rows.append(np.array([stage * len(_EVENTS) + _EVENTS.index(kind) for stage, kind in row]))
    return rows


def sharded_peak(job: Job, units: Sequence[Profile], weights: Sequence[Weights]) -> float:
    """All the memory of a fully sharded rank with no pipeline, from the buffers that `CountedSharding` takes.

    Args:
        job: The job.
        units: The embedding's profile, each layer's and the head's. Backward leaves their gradients.
        weights: Those of each layer, then those of multi-token prediction, and last the others.
    """
    size, wide, again = job.itemsize, max(4, job.itemsize), job.microbatches > 1
    *layers, further, root = weights
    shards = [wide * job.shard(layer) for layer in layers]
    dense_ranks, expert_ranks = job.data_ranks()
    # Experts that lie on other ranks than their layer are a unit of their own, which backward passes first.
    inner = [layer.experts * (dense_ranks != expert_ranks) for layer in layers]
    outer = [layer.dense + layer.experts - count for layer, count in zip(layers, inner, strict=True)]
    shared = len(expert_ranks) > 1
    messages = [size * (own if own and shared else rest) for own, rest in zip(inner, outer, strict=True)]
    first, *middle, head = units
    shards.append(wide * job.shard(further))

    held = (size + wide * again) * root.dense + again * sum(shards) + first.forward.left
    reduction, peaks = again * wide * outer[0], []
    for index, unit in enumerate(middle):
        peaks.append(
            held + reduction + unit.forward.peak + size * (inner[index] + outer[index]) + messages[index]
        )
        held += unit.forward.left
    peaks.append(
        held + reduction + max(head.forward.peak + messages[-1], head.backward.peak + size * outer[-1])
    )
    predictors = further.dense + further.experts  # They are units too, which the head runs.
    held += head.backward.left - size * predictors + (not again) * wide * job.shard(further)
    for index, unit in reversed(list(enumerate(middle))):
        own, gathered = inner[index], size * (outer[index] + (outer[index - 1] if index else 0))
        held -= unit.forward.left
        peaks.append(held + reduction + gathered + size * own + unit.backward.peak)
        # While the experts' gradients are copied for their reduction, the mixer still has its activations.
        copying = own * (wide + (size if shared else 2 * wide))
        peaks.append(held + gathered + copying + unit.forward.left / 2)
        reduction = wide * outer[index]
        peaks.append(held + reduction + gathered + unit.output_bytes)
        held += (not again) * shards[index]
    peaks.append(held + reduction + first.backward.peak)
    # The root's gradients are widened into its sums, and at the end those are copied for their reduction.
    peaks.append(sum(shards) + reduction + (size + wide) * root.dense + first.backward.left)
    peaks.append(sum(shards) + 2 * wide * root.dense)
    return 3 * (sum(shards) + wide * job.shard(root)) + max(peaks)
