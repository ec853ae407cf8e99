"""Runs one rank's program, and sees that a failure in one stage hangs no other rank."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from torch import Tensor

from parallel_core import _devices as devices
from parallel_core._autograd.grad_owners import release_grads
from parallel_core.comm.values import gather_values
from parallel_core.errors import CommError
from parallel_core.pipeline_parallel.runtime.interrupts import Interrupts
from parallel_core.pipeline_parallel.runtime.passes import Passes
from parallel_core.pipeline_parallel.runtime.recording import Recording
from parallel_core.pipeline_parallel.runtime.results import describe
from parallel_core.pipeline_parallel.schedules.actions import Action, Pair, halves
from parallel_core.pipeline_parallel.schedules.program import Program, Step

_GRACE = 20.0  # Seconds that a failed rank spends on letting the others finish.


def execute(
    program: Program,
    passes: Passes,
    *,
    check: Callable[[], None],
    interrupts: Interrupts,
    final: Mapping[Action, Sequence[Tensor]],
    share: bool,
    recording: Recording | None,
) -> list[Any]:
    """Run the program. If any rank fails, all raise.

    Args:
        program: This rank's.
        passes: Does the computing, and has the mailbox.
        check: Runs first, and may fail as an action may.
        interrupts: Lets a Ctrl-C through during actions.
        final: The parameters whose gradients are final after each action.
        share: Return a description of each of the last stage's results, on every rank.
        recording: Takes the time of each step.
    """
    mail, steps = passes.mailbox, iter(program)
    rank = mail.group.ranks[mail.group.rank]
    try:
        check()
        passes.gather_weights()
    except BaseException as error:
        _fail(error, rank, "before its first pass", steps, passes)
        raise
    for step in steps:
        with recording._span(step) if recording else nullcontext():
            if isinstance(step, Step):
                _communicate(step, passes)
            elif not mail.broken:
                try:
                    with interrupts.allowed():
                        passes.run(step)
                    for action in halves(step):
                        release_grads(final.get(action, ()))
                except BaseException as error:  # This rank may outlive a KeyboardInterrupt.
                    _fail(error, rank, _describe(passes.culprit(step)), steps, passes)
                    raise
    try:
        results = passes.results() if share and not mail.broken else []
        summary = [describe(value, []) if mail.group.size > 1 else None for value in results]
    except BaseException as error:
        _fail(error, rank, "while sharing the outputs of the last stage", steps, passes)
        raise
    reports = gather_values([None, summary], mail.side)
    if failures := [failure for failure, _ in reports if failure]:
        raise CommError("\n".join(failures))
    return [description for _, theirs in reports for description in theirs]


def _describe(action: Action) -> str:
    names = {"F": "forward", "B": "backward", "I": "input-gradient", "W": "weight-gradient"}
    return f"in the {names[action.kind]} pass of stage {action.stage}, microbatch {action.microbatch}"


def _communicate(step: Step, passes: Passes) -> None:
    try:
        getattr(passes.mailbox, step.kind)(step.messages)
    except CommError as error:
        group = passes.mailbox.group
        moves = [f"{m}, from rank {group.ranks[m.source]} to {group.ranks[m.target]}" for m in step.messages]
        raise CommError(f"The pipeline could not pass {'; '.join(moves)}. {error}") from error


def _fail(
    error: BaseException, rank: int, where: str, rest: Iterator[Action | Pair | Step], passes: Passes
) -> None:
    """Go through the rest of the communication with no computing, and then tell the others what happened.

    That takes moments, unless the error has left some rank stuck on another axis. It is done on a thread
    that can be left behind, so that the error is not hidden until that rank times out.
    """
    error.add_note(f"Raised on rank {rank}, {where}.")
    mail = passes.mailbox
    mail.broken = True
    passes.forget()
    report = f"Rank {rank} raised {type(error).__name__} {where}: {str(error)[:2000]}"

    def wind_down() -> None:
        try:
            with devices.made_current(mail.device):
                for step in rest:
                    if isinstance(step, Step):
                        _communicate(step, passes)
                reports = gather_values([report, None], mail.side)
            # This error may only be a result of the zeros that another failed rank sent.
            for theirs, _ in reports:
                if theirs and theirs != report:
                    error.add_note(f"Also: {theirs}")
        except CommError as second:
            error.add_note(f"The other ranks could not be told: {second}")

    thread = threading.Thread(target=wind_down, daemon=True)
    thread.start()
    thread.join(_GRACE)
    if thread.is_alive():
        error.add_note("Other ranks are still in this step, so the job can't go on.")
