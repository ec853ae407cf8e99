"""Proves that a schedule, with its sends and receives, runs to its end under NCCL's rules."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Sequence

from parallel_core.comm.replay import replay
from parallel_core.comm.tracing import Event, Transfer
from parallel_core.errors import ConfigError
from parallel_core.pipeline_parallel.schedules.program import Message, Plan, Program, Step
from parallel_core.pipeline_parallel.schedules.schedule import Schedule


def verify(schedule: Schedule, *, batched: bool = False, headers: bool = True) -> None:
    """Raise, naming the cycle, unless the schedule is free of deadlock.

    It first checks that no actions wait for each other; a pair needs both its inputs before either half runs.
    Then it adds the communication, as `Pipeline` does, and replays all ranks: sends block until they are
    received, a group's operations run in order, and there are no tags. That a schedule is complete is
    checked when it is made.

    Args:
        schedule: The schedule.
        batched: As for `Pipeline`.
        headers: Whether shapes travel as headers, as they do unless `Pipeline` is given `shapes`.
    """
    if not isinstance(schedule, Schedule):
        raise ConfigError(f"verify needs a Schedule, as from build_schedule, but got {schedule!r}.")
    # Millions of small objects, none in a cycle: the collector would scan them again and again for nothing.
    collecting = gc.isenabled()
    gc.disable()
    try:
        plan = Plan(schedule)
        programs = [plan.program(rank, batched=batched, headers=headers) for rank in range(schedule.ranks)]
        replay_programs(programs, batched=batched)
    finally:
        if collecting:
            gc.enable()


def replay_programs(programs: Sequence[Program], *, batched: bool) -> None:
    waits = [Event("wait", handle) for handle in range(max(map(len, programs)))]  # One set serves all ranks.
    replay({rank: list(_events(program, rank, batched, waits)) for rank, program in enumerate(programs)})


def _events(program: Program, rank: int, batched: bool, waits: Sequence[Event]) -> Iterator[Event]:
    """What the executor would post and wait for. A payload names its message, so a mix-up is a mismatch."""
    headers: dict[Message, int] = {}
    posted: dict[tuple[Message, ...], int] = {}

    def start(handle: int, channel: str, messages: tuple[Message, ...], batch: bool) -> Event:
        moves = tuple([Transfer(m.source == rank, m.source + m.target - rank, str(m)) for m in messages])
        kind = "exchange" if batch else "send" if moves[0].sending else "recv"
        return Event(kind, handle, channel, (), channel, "", 0, moves)

    for handle, step in enumerate(program):
        if not isinstance(step, Step):
            continue
        if step.kind == "announce":
            headers[step.messages[0]] = handle
            yield start(handle, "headers", step.messages, False)
            continue
        for message in step.messages:
            if message in headers and (message.target == rank or step.kind == "wait"):
                yield waits[headers.pop(message)]
        if step.kind == "post":
            posted[step.messages] = handle
            yield start(handle, "pp", step.messages, batched)
        else:
            yield waits[posted.pop(step.messages)]
