"""Schedules from a building block, after Qi et al. 2024, "Pipeline Parallelism with Controllable Memory".

A block gives the times at which one microbatch passes through the stages. Repeating it orders each rank's
forwards and input gradients, and how far it is stretched sets the memory. `pack` then closes the gaps.
"""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from parallel_core.pipeline_parallel.schedules.actions import Action, Durations, prerequisite

Block = Mapping[tuple[int, Any], float]


def v_block(ranks: int, stretch: float, turn: float = 1) -> Block:
    """Twice down the ranks and back, in units of one action. A hop down takes twice as long as one back."""
    there_and_back = [2 * stretch] * (ranks - 1) + [turn] + [stretch] * (ranks - 1)
    return block_of([*there_and_back, turn, *there_and_back])


def block_of(hops: Sequence[float]) -> Block:
    """The block with these positive times between a microbatch's passes, forward and then backward."""
    stages = range((len(hops) + 1) // 2)
    passes = [*((stage, "F") for stage in stages), *((stage, "I") for stage in reversed(stages))]
    return dict(zip(passes, accumulate(hops, initial=0), strict=True))


def repeat_block(
    block: Block, placement: Sequence[int], microbatches: int, period: float | None = None
) -> list[list[Action]]:
    """Each rank's order, if a microbatch enters every `period`: by default, a rank's work on one."""
    rows: list[list[tuple[float, int, Action]]] = [[] for _ in range(max(placement) + 1)]
    period = period or 3 * len(placement) / len(rows)
    for (stage, kind), time in block.items():
        rows[placement[stage]] += [
            (time + period * i, i, Action(stage, kind, i)) for i in range(microbatches)
        ]
    return [[action for _, _, action in sorted(row)] for row in rows]


def least_cap(order: Sequence[Sequence[Action]]) -> int:
    """The fewest stage activations a rank with which `pack` can follow this order."""
    return max(max(accumulate(1 if action.kind == "F" else -1 for action in row)) for row in order)


def pack(
    order: Sequence[Sequence[Action]],
    placement: Sequence[int],
    durations: Durations,
    cap: int,
    transfer: float = 0,
) -> list[list[Action]]:
    """Add the weight gradients to an order of F and I, keeping at most `cap` stage activations on a rank.

    A free rank takes the first action in its order whose input is there, and a weight gradient when there is
    none, or when it needs the memory. A forward may overtake others only if they still fit under the cap
    afterwards, so the order can always be finished.
    """
    last = len(placement) - 1
    ranks = [_Rank(row, cap, last) for row in order]
    events: list[tuple[float, int, Any]] = [(0, rank, ()) for rank in range(len(ranks))]
    while events:
        now, woken = events[0][0], []
        while events and events[0][0] == now:
            _, rank, arrived = heapq.heappop(events)
            if arrived:
                ranks[rank].ready.add(arrived)
            woken.append(rank)
        for rank in woken:
            state = ranks[rank]
            if state.busy_until > now or not (action := state.choose()):
                continue
            state.busy_until = end = now + durations[rank][action.kind]
            heapq.heappush(events, (end, rank, ()))
            stage, kind, microbatch = action
            if kind == "F" or (kind == "I" and stage):
                stage, kind = (stage, "I") if (stage, kind) == (last, "F") else (stage + _ONWARD[kind], kind)
                delay = transfer if placement[stage] != rank else 0
                heapq.heappush(events, (end + delay, placement[stage], (stage, kind, microbatch)))
    return [state.done for state in ranks]


_ONWARD = {"F": 1, "I": -1}


class _Rank:
    def __init__(self, order: Sequence[Action], cap: int, last: int) -> None:
        self.todo, self.cap = deque(order), cap
        self.ready: set[Any] = {action for action in order if not prerequisite(action, last)}
        self.done: list[Action] = []
        self.deferred: deque[Action] = deque()
        self.in_flight = 0
        self.busy_until = 0.0

    def choose(self) -> Action | None:
        index = self._first_possible()
        full = self.in_flight + len(self.deferred) >= self.cap
        if index is not None and not (full and self.todo[index].kind == "F"):
            action = self.todo[index]
            del self.todo[index]
            self.ready.remove(action)
            self.in_flight += _ONWARD[action.kind]
            if action.kind == "I":
                self.deferred.append(Action(action.stage, "W", action.microbatch))
        elif self.deferred:
            action = self.deferred.popleft()
        else:
            return None
        self.done.append(action)
        return action

    def _first_possible(self) -> int | None:
        if not self.ready:
            return None
        held, room = self.in_flight, self.in_flight < self.cap
        for index, action in enumerate(self.todo):
            if action in self.ready and (room or action.kind == "I"):
                return index
            held += _ONWARD[action.kind]
            room = room and held < self.cap
            if not room and index > 4 * self.cap:  # Whatever is in flight comes back sooner than this.
                break
        return None
