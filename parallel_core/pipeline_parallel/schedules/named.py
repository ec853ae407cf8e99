"""The schedules that have names, for any number of microbatches."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from parallel_core._geometry.partition import split_ranges
from parallel_core.errors import ConfigError, require_choice, require_positive
from parallel_core.pipeline_parallel.schedules.actions import Action, Cost, Pair, joined, stage_durations
from parallel_core.pipeline_parallel.schedules.memory import ROOM, Footprint, bound_waiting
from parallel_core.pipeline_parallel.schedules.packing import pack, repeat_block, v_block
from parallel_core.pipeline_parallel.schedules.schedule import Schedule

Rows = list[list[Action]]


def _gpipe(ranks: int, microbatches: int, chunks: int) -> Rows:
    """All forwards, then all backwards (Huang et al. 2019)."""
    held = [range(rank, ranks * chunks, ranks) for rank in range(ranks)]
    return [
        [Action(stage, "F", index) for stage in stages for index in range(microbatches)]
        + [Action(stage, "B", index) for stage in reversed(stages) for index in range(microbatches)]
        for stages in held
    ]


def _interleaved(ranks: int, microbatches: int, chunks: int) -> Rows:
    """After a warm-up, one forward and one backward in turn (Narayanan et al. 2021). One chunk gives 1F1B.

    Microbatches pass through the chunks in rounds. A short last round could starve the ring, so the
    remainder is spread over the other rounds.
    """
    rounds = split_ranges(microbatches, max(1, microbatches // ranks))
    order = [(chunk, index) for indices in rounds for chunk in range(chunks) for index in indices]
    rows = []
    for rank in range(ranks):
        forwards = [Action(chunk * ranks + rank, "F", index) for chunk, index in order]
        backwards = [Action((chunks - 1 - chunk) * ranks + rank, "B", index) for chunk, index in order]
        warm_up = (chunks - 1) * len(rounds[0]) + min(chunks, 2) * (ranks - 1 - rank)
        steady = [action for pair in zip(forwards[warm_up:], backwards, strict=False) for action in pair]
        rows.append(forwards[:warm_up] + steady + backwards[len(steady) // 2 :])
    return rows


def _zero_bubble(ranks: int, microbatches: int, chunks: int) -> Rows:
    """ZB-H1 (Qi et al. 2023): 1F1B, in which rank r takes each weight gradient r backward passes late."""
    rows: Rows = [[] for _ in range(ranks)]
    for rank, actions in enumerate(_interleaved(ranks, microbatches, chunks)):
        deferred: list[Action] = []
        for action in actions:
            rows[rank].append(action._replace(kind="I") if action.kind == "B" else action)
            if action.kind == "B":
                deferred.append(action._replace(kind="W"))
            if len(deferred) > rank:
                rows[rank].append(deferred.pop(0))
        rows[rank] += deferred
    return rows


def _v(ranks: int, microbatches: int, chunks: int, *, half: bool) -> Rows:
    """ZB-V and V-Half (Qi et al. 2024). Stages go down the ranks and back, so all ranks keep equally much."""
    held = v_placement(ranks)
    order = repeat_block(v_block(ranks, 1 if half else 2), held, microbatches)
    cap = 2 * min(ranks, (ranks + 1) // 2 + 1 if half else ranks)
    return pack(order, held, stage_durations(held, 1, 1, 1), cap)


def _dual_pipe_v(ranks: int, microbatches: int, chunks: int) -> list[list[Action | Pair]]:
    """DualPipeV (DeepSeek-AI 2024; cut in half by Qi et al. 2025): a V whose two stages pair their passes.

    Its order needs two microbatches for each rank. With fewer, the passes of those that are missing are left out.
    """
    rows = []
    for rank in range(ranks):
        # Each word is a pass or a pair: small letters for the rank's first stage, capitals for its second.
        later, so_far = ranks - 1 - rank, rank + 1
        fill = ["f"] * 2 * later + ["f", "F"] * so_far + ["I", "W", "F"] * later
        steady = ["fB", "Fb"] * (max(microbatches - 2 * ranks, 0) + so_far)
        if rank and not later:  # As a pair, the forward would wait for the first gradient to come back.
            steady[:1] = ["f", "B"]
        drain = ["B", "Fb"] * later + (["B", "b"] * so_far)[:so_far] + (["I", "i"] * so_far)[so_far:]
        words = fill + steady + drain + ["W", "i"] * later + ["W"] * so_far
        rows.append(_numbered(words, (rank, 2 * ranks - 1 - rank), microbatches))
    return rows


def _numbered(words: Sequence[str], stages: tuple[int, int], microbatches: int) -> list[Action | Pair]:
    """Each stage takes the microbatches in order, in both directions. A `W` is the oldest that waits."""
    row: list[Action | Pair] = []
    taken, deferred = Counter[tuple[int, bool]](), deque[Action]()

    def take(letter: Any) -> Action:
        if letter == "W":
            return deferred.popleft()
        stage, kind = stages[letter.isupper()], letter.upper()
        action = Action(stage, kind, taken[stage, kind == "F"])
        taken[stage, kind == "F"] += 1
        if kind == "I":
            deferred.append(action._replace(kind="W"))
        return action

    for word in words:
        actions = [action for action in map(take, word) if action.microbatch < microbatches]
        row += [Pair(*actions)] if len(actions) == 2 else actions
    return row


def v_placement(ranks: int) -> tuple[int, ...]:
    return (*range(ranks), *reversed(range(ranks)))


BUILDERS: dict[str, Callable[[int, int, int], Sequence[Sequence[Action | Pair]]]] = {
    "gpipe": _gpipe,
    "1f1b": _interleaved,
    "interleaved": _interleaved,
    "zero_bubble": _zero_bubble,
    "zero_bubble_v": partial(_v, half=False),
    "v_half": partial(_v, half=True),
    "dual_pipe_v": _dual_pipe_v,
}
SPLIT = ("zero_bubble", "zero_bubble_v", "v_half", "dual_pipe_v")  # Those that split backward.
FIXED_CHUNKS = {"1f1b": 1, "zero_bubble_v": 2, "v_half": 2, "dual_pipe_v": 2}


def placement_of(schedule: str | Schedule, ranks: int, chunks: int | None = None) -> tuple[int, ...]:
    """For each stage, the rank that holds it."""
    require_positive(ranks=ranks, chunks=1 if chunks is None else chunks)
    if isinstance(schedule, Schedule):
        if schedule.ranks != ranks or chunks is not None:
            raise ConfigError(
                f"{schedule!r} needs {schedule.ranks} ranks and no chunks=; got {ranks} and {chunks}."
            )
        return schedule.placement
    require_choice("schedule", schedule, tuple(BUILDERS))
    fixed = FIXED_CHUNKS.get(schedule)
    if fixed and chunks not in (None, fixed):
        raise ConfigError(
            f"{schedule} puts {fixed} stage{'s' * (fixed - 1)} on a rank, not {chunks}. For any number of "
            "chunks, use interleaved, zero_bubble or gpipe."
        )
    if fixed == 2:
        return v_placement(ranks)
    return tuple(range(ranks)) * (chunks or (2 if schedule == "interleaved" else 1))


def build_schedule(
    name: str, *, ranks: int, microbatches: int, chunks: int | None = None, kept: Cost = 1, waiting: Cost = 1
) -> Schedule:
    """Build a named schedule.

    Args:
        name: `gpipe`, `1f1b`, `interleaved`, `zero_bubble`, `zero_bubble_v`, `v_half` or `dual_pipe_v`.
        ranks: The pipeline's size.
        microbatches: Any number from 1, fewer than the ranks too.
        chunks: Stages on each rank. By default 2 for `interleaved` and the three Vs, else 1. `1f1b` and the Vs
            take no other number.
        kept: As for `simulate`. Where it is below `waiting`, weight gradients are taken sooner, so that no rank
            holds more than a quarter of what it would with no recompute, or else as little as the order allows.
        waiting: As for `simulate`.
    """
    require_choice("name", name, tuple(BUILDERS))
    require_positive(microbatches=microbatches)
    stages = len(placement_of(name, ranks, chunks))
    footprint, chunks = Footprint.of(stages, kept, waiting), stages // ranks
    plain = Schedule(BUILDERS[name](ranks, microbatches, chunks))
    if not footprint.grows or name not in SPLIT:
        return plain
    rows, cap = plain.actions, ROOM * min(ranks, microbatches) * chunks
    if name != "v_half":  # A whole backward adds nothing, so no weight gradient is moved into a pair.
        return Schedule(joined(row, plain.pairs) for row in bound_waiting(rows, footprint, cap))
    # V-Half has too few forwards in flight to spare its late weight gradients: moving them stalls every
    # microbatch. Forwards that keep little are better not halved, and ZB-V places its stages alike.
    most = max(map(footprint.peak, rows))
    whole = bound_waiting(_v(ranks, microbatches, chunks, half=False), footprint, min(cap, most))
    return Schedule(whole) if max(map(footprint.peak, whole)) <= most else plain


def stage_ids(name: str, *, ranks: int, rank: int, chunks: int | None = None) -> list[int]:
    """The stages that `rank` holds under a named schedule, in ascending order."""
    held = placement_of(name, ranks, chunks)
    if rank not in range(ranks):
        raise ConfigError(f"rank must be from 0 to {ranks - 1}, but is {rank!r}.")
    return [stage for stage, holder in enumerate(held) if holder == rank]


def forward_only(placement: Sequence[int], microbatches: int) -> Schedule:
    """Forward passes alone. A microbatch enters as often as the ranks can take one."""
    ranks = max(placement) + 1
    block = {(stage, "F"): stage for stage in range(len(placement))}
    return Schedule(repeat_block(block, placement, microbatches, period=len(placement) / ranks))
