"""A schedule as plain data: what each rank computes, in order."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable

from parallel_core.errors import ConfigError
from parallel_core.pipeline_parallel.schedules.actions import (
    Action,
    Pair,
    halves,
    joined,
    stage_durations,
    timeline,
)
from parallel_core.pipeline_parallel.schedules.pictures import draw


class Schedule:
    """The actions of every rank, in order. A stage lies on the rank that runs it.

    Constructing one checks that it is complete: every microbatch passes through every stage once in each
    direction. A schedule with no backward at all is complete too. `verify` checks that it can run.

    Args:
        actions: For each rank, its `Action`s, or their text, as in `"0F0 0F1 0B0 0B1"`. A forward and a
            backward (`B` or `I`) of two stages may be paired, as `"0F2&1B0"` or as a tuple of the two. They then
            run in turns, each during the other's all-to-alls.

    Attributes:
        actions: For each rank, a tuple of `Action`s. A pair is there as its forward and then its backward.
        pairs: The backward of each forward that is paired.
        placement: For each stage, the rank that holds it.
        ranks: The number of ranks.
        microbatches: The number of microbatches.
    """

    def __init__(self, actions: Iterable[str | Iterable[Action | tuple[Action, Action]]]) -> None:
        if isinstance(actions, str):
            actions = actions.strip().splitlines()
        rows = [_parse(row) for row in actions]
        self.actions = tuple(tuple(action for work in row for action in halves(work)) for row in rows)
        self.pairs = {work.forward: work.backward for row in rows for work in row if isinstance(work, Pair)}
        self.ranks = len(self.actions)
        self.placement = _place(self.actions)
        self.microbatches = 1 + max(action.microbatch for row in self.actions for action in row)
        _check_complete(self)

    def stage_ids(self, rank: int) -> list[int]:
        """The stages that a rank holds."""
        return [stage for stage, holder in enumerate(self.placement) if holder == rank]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and (self.actions, self.pairs) == (other.actions, other.pairs)

    def __hash__(self) -> int:
        return hash(self.actions)

    def __str__(self) -> str:
        return "\n".join(" ".join(map(str, joined(row, self.pairs))) for row in self.actions)

    def __repr__(self) -> str:
        return f"Schedule(ranks={self.ranks}, stages={len(self.placement)}, microbatches={self.microbatches})"

    def _repr_svg_(self) -> str:
        durations = stage_durations(self.placement, 1, 1, 1)
        return draw(timeline(self.actions, self.placement, durations, pairs=self.pairs))


def _parse(row: str | Iterable[Action | tuple[Action, Action]]) -> list[Action | Pair]:
    if isinstance(row, str):
        words = ([*map(_read, word.split("&", 1))] for word in row.split())
        return [_pair(*actions) if len(actions) == 2 else actions[0] for actions in words]
    return [
        _pair(*map(_checked, work)) if isinstance(work, tuple) and len(work) == 2 else _checked(work)
        for work in row
    ]


def _checked(action: object) -> Action:
    if not (
        isinstance(action, Action)
        and action.kind in ("F", "B", "I", "W")
        and type(action.stage) is type(action.microbatch) is int
        and action.stage >= 0 <= action.microbatch
    ):
        raise ConfigError(f"{action!r} is no Action(stage, kind, microbatch) of kind F, B, I or W.")
    return action


def _pair(forward: Action, backward: Action) -> Pair:
    # A layer may keep notes on the call that it is in, so it can't be in two at once.
    if forward.kind != "F" or backward.kind not in "BI" or forward.stage == backward.stage:
        raise ConfigError(
            f"{forward}&{backward} is no pair. Write a forward, and then a B or an I of another stage: 0F2&1B0."
        )
    return Pair(forward, backward)


def _read(word: str) -> Action:
    match = re.fullmatch(r"(\d{1,9})([FBIW])(\d{1,9})", word)
    if not match:
        raise ConfigError(f"{word[:40]!r} is no action. Write stage, kind (F, B, I, W) and microbatch: 2F5.")
    return Action(int(match[1]), match[2], int(match[3]))  # type: ignore[arg-type]


def _place(rows: tuple[tuple[Action, ...], ...]) -> tuple[int, ...]:
    if not rows or not all(rows):
        raise ConfigError("A schedule needs at least one rank, and at least one action on every rank.")
    holders: dict[int, int] = {}
    for rank, row in enumerate(rows):
        for stage in {action.stage for action in row}:
            if holders.setdefault(stage, rank) != rank:
                raise ConfigError(f"Stage {stage} runs on ranks {holders[stage]} and {rank}. Keep it on one.")
    for stage in range(len(holders)):
        if stage not in holders:
            raise ConfigError(f"No rank runs stage {stage}. Number the stages from 0, with no gap.")
    return tuple(holders[stage] for stage in range(len(holders)))


def _check_complete(schedule: Schedule) -> None:
    counts = Counter(action for row in schedule.actions for action in row)
    repeated = next((action for action, count in counts.items() if count > 1), None)
    if repeated:
        raise ConfigError(f"The schedule runs {repeated} {counts[repeated]} times. Run each action once.")
    allowed = ("FB", "FIW") if any(action.kind != "F" for action in counts) else ("F",)
    for stage in range(len(schedule.placement)):
        for microbatch in range(schedule.microbatches):
            kinds = "".join([kind for kind in "FBIW" if (stage, kind, microbatch) in counts])
            if kinds not in allowed:
                raise ConfigError(
                    f"Microbatch {microbatch} has {', '.join(kinds) or 'no action'} on stage {stage}. It needs "
                    "F, and then either B, or I and W."
                )
