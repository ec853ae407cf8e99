"""Named timers that never make the host wait for the device, until they are read."""

from __future__ import annotations

import itertools
import math
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple

import torch

from parallel_core._devices import Timestamp, default_device
from parallel_core.comm.group import Group, GroupLike
from parallel_core.comm.values import gather_values, vote
from parallel_core.errors import ConfigError

_DISABLED = nullcontext()


class Timing(NamedTuple):
    """One timer's total seconds, over the ranks that used it.

    Attributes:
        min: On the fastest rank.
        max: On the slowest.
        mean: On average.
        slowest_rank: The global rank of the slowest.
        calls: How many times that rank timed it.
    """

    min: float
    max: float
    mean: float
    slowest_rank: int
    calls: int


class Stopwatch:
    """Adds up the time inside `with` blocks: between events on a GPU's current stream, or by the host's clock."""

    def __init__(self, name: str, device: torch.device) -> None:
        self._name, self._device = name, device
        self._began: Any = None
        self._pending: deque[tuple[Timestamp, Timestamp]] = deque()
        self._seconds, self._calls = 0.0, 0

    def __enter__(self) -> None:
        if self._began is not None:
            raise ConfigError(
                f"The timer {self._name!r} is already running. Give the inner block another name."
            )
        self._began = Timestamp(self._device)

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        began, self._began = self._began, None
        if kind is not None:
            return
        self._calls += 1
        self._pending.append((began, Timestamp(self._device)))
        # Finished blocks are added now, so that their events do not pile up until the next read.
        while self._pending and self._pending[0][1].reached():
            self._add_oldest()

    def take(self) -> tuple[float, int]:
        """The seconds and the number of the blocks that have ended since the last call. It waits for them."""
        while self._pending:
            self._add_oldest()
        result, self._seconds, self._calls = (self._seconds, self._calls), 0.0, 0
        return result

    def _add_oldest(self) -> None:
        began, ended = self._pending.popleft()
        self._seconds += ended.seconds_since(began)


class Timers:
    """Times blocks by name, as in `with timers("forward", level=1):`.

    A timer above the chosen level reads no clock, records nothing and allocates nothing. The others neither
    communicate nor wait for the device until `report`. A block that raises is not counted.

    Args:
        group: The ranks that `report` compares, usually `mesh.world`.
        level: The highest level that is timed. It may be changed at any time; -1 turns all off.
        device: Whose time to take: by default the current GPU's, or the host's where there is none.
    """

    def __init__(self, *, group: GroupLike, level: int = 0, device: torch.device | str | None = None) -> None:
        self.level, self._group = level, Group.of(group)
        self._device = torch.device(device or default_device())
        self._watches: dict[str, Stopwatch] = {}
        self._names: list[str] = []  # Those that any rank has reported, in one order on all.

    def __call__(self, name: str, *, level: int = 0) -> AbstractContextManager[None]:
        """A context that adds its time to the timer `name`, if `level` is on."""
        if level > self.level:
            return _DISABLED
        if name not in self._watches:
            self._watches[name] = Stopwatch(name, self._device)
        return self._watches[name]

    def report(self) -> dict[str, Timing]:
        """Collective. The timers that any rank has used since the last report, which start again from 0."""
        group = self._group
        mine = {name: taken for name, watch in self._watches.items() if (taken := watch.take())[1]}
        # Names travel only when one is new, so that what a rank sends does not grow with the job.
        if vote([not mine.keys() <= set(self._names)], group, torch.uint8).wait()[0]:
            gathered = gather_values(list(mine), group)
            self._names = list(dict.fromkeys(itertools.chain(self._names, *gathered)))
        if not self._names:
            return {}

        def reduced(values: dict[str, float], op: Literal["max", "sum"] = "max") -> dict[str, float]:
            numbers = [values.get(name, 0 if op == "sum" else -math.inf) for name in self._names]
            return dict(zip(self._names, vote(numbers, group, torch.float64, op).wait(), strict=True))

        seconds, rank = {name: taken[0] for name, taken in mine.items()}, group.ranks[group.rank]
        most, least = reduced(seconds), reduced({name: -value for name, value in seconds.items()})
        total, users = reduced(seconds, "sum"), reduced(dict.fromkeys(mine, 1), "sum")
        slowest = reduced({name: rank for name in mine if seconds[name] == most[name]})
        calls = reduced({name: mine[name][1] for name in mine if slowest[name] == rank})
        return {
            name: Timing(
                -least[name], most[name], total[name] / users[name], int(slowest[name]), int(calls[name])
            )
            for name in self._names
            if users[name]
        }
