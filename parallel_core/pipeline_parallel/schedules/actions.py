"""The actions of a schedule: what each waits for, and so when it can run."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from parallel_core.errors import ConfigError

Order: TypeAlias = Sequence[Sequence["Action"]]
Cost: TypeAlias = float | Sequence[float]
Durations: TypeAlias = Sequence[dict[str, float]]
"""For each rank, how long an action of each kind takes on one of its stages, and a pair, as `F&B` or `F&I`."""
Pairs: TypeAlias = Mapping["Action", "Action"]
"""For each forward that is paired, the backward that follows it in its rank's order."""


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


class Pair(NamedTuple):
    """A forward and a backward of two stages, which run in turns. Its text form is `0F5&3B2`.

    It starts when both inputs are there, and both results leave at its end.
    """

    forward: Action
    backward: Action

    def __str__(self) -> str:
        return f"{self.forward}&{self.backward}"


def halves(work: Action | Pair) -> tuple[Action, ...]:
    return work if isinstance(work, Pair) else (work,)


def kind_of(work: Action | Pair) -> str:
    return f"F&{work.backward.kind}" if isinstance(work, Pair) else work.kind


def joined(row: Iterable[Action], pairs: Pairs) -> list[Action | Pair]:
    """A rank's order, with each pair as one item."""
    actions = iter(row)
    return [Pair(action, next(actions)) if action in pairs else action for action in actions]


class Span(NamedTuple):
    """When an action runs."""

    action: Action
    start: float
    end: float


def stage_durations(
    placement: Sequence[int], forward: Cost, input_grad: Cost, weight_grad: Cost, all_to_all: Cost = 0
) -> Durations:
    ranks = max(placement) + 1
    named = {
        "forward": forward,
        "input_grad": input_grad,
        "weight_grad": weight_grad,
        "all_to_all": all_to_all,
    }
    costs = zip(*(per_rank(name, cost, ranks) for name, cost in named.items()), strict=True)
    return [
        {kind: time / placement.count(rank) for kind, time in _times(*theirs).items()}
        for rank, theirs in enumerate(costs)
    ]


def _times(forward: float, input_grad: float, weight_grad: float, all_to_all: float) -> dict[str, float]:
    """A pair is bound by the device, by the link, or by a half that computes and waits in turn."""
    times = {"F": forward + all_to_all, "W": weight_grad}
    for kind, backward in (("I", input_grad), ("B", input_grad + weight_grad)):
        times[kind] = backward + all_to_all
        times[f"F&{kind}"] = max(forward, all_to_all) + max(backward, all_to_all)
    return times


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
    order: Order,
    placement: Sequence[int],
    durations: Durations,
    transfer: float = 0,
    pairs: Pairs | None = None,
) -> list[list[Span]]:
    """Each rank's spans, two for a pair. Raises `ConfigError`, naming the cycle, if actions wait for each other."""
    last, pairs = len(placement) - 1, pairs or {}
    rows: list[list[Span]] = [[] for _ in order]
    ends: dict[tuple[int, str, int], float] = {}
    blocked: dict[tuple[int, str, int], list[int]] = {}
    stuck_at: dict[int, Action] = {}
    runnable = deque(range(len(order)))
    while runnable:
        rank = runnable.popleft()
        row, actions = rows[rank], order[rank]
        while len(row) < len(actions):
            first, start = actions[len(row)], row[-1].end if row else 0
            together = (first, pairs[first]) if first in pairs else (first,)
            for action in together:
                if needed := prerequisite(action, last):
                    if needed not in ends:
                        blocked.setdefault(needed, []).append(rank)
                        stuck_at[rank] = action
                        break
                    start = max(start, ends[needed] + (transfer if placement[needed[0]] != rank else 0))
            else:
                end = start + durations[rank][action.kind if action is first else f"F&{action.kind}"]
                for action in together:
                    row.append(Span(action, start, end))
                    made = (action.stage, "I", action.microbatch) if action.kind == "B" else action
                    ends[made] = end
                    runnable += blocked.pop(made, ())
                continue
            break
    if blocked:
        raise ConfigError(_cycle(order, placement, pairs, stuck_at, next(iter(blocked.values()))[0]))
    return rows


def _cycle(
    order: Order, placement: Sequence[int], pairs: Pairs, stuck_at: Mapping[int, Action], rank: int
) -> str:
    lines: dict[int, str] = {}
    while rank not in lines:
        action = stuck_at[rank]
        work = next((pair for pair in map(Pair._make, pairs.items()) if action in pair), action)
        stage, kind, microbatch = prerequisite(action, len(placement) - 1) or action
        holder = placement[stage]
        kind = kind if (stage, kind, microbatch) in order[holder] else "B"
        lines[rank] = f"rank {rank} is at {work}, which needs {stage}{kind}{microbatch} of rank {holder}"
        rank = holder
    cycle = list(lines.values())[list(lines).index(rank) :]
    return "\n  ".join(["The schedule deadlocks, because these actions wait for each other:", *cycle])
