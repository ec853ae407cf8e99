"""The times of a real run, as a trace for Perfetto and as costs for the simulator."""

from __future__ import annotations

import json
import os
import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from parallel_core._devices import Timestamp, synchronize
from parallel_core._storage import refuse_url
from parallel_core.comm.group import Group
from parallel_core.comm.values import fail_together, gather_values
from parallel_core.errors import ConfigError
from parallel_core.pipeline_parallel.schedules.actions import Action, Pair
from parallel_core.pipeline_parallel.schedules.program import Step


class Recording:
    """What `Pipeline.record` yields. Read it after that context has closed."""

    def __init__(self, group: Group, device: torch.device) -> None:
        self._group, self._device = group, device
        self._marks: list[tuple[Action | Pair | Step, Timestamp, Timestamp]] = []
        self._rows: list[list[Any]] = []
        synchronize(device)
        gather_values(None, group)  # Clocks differ between hosts, so each rank counts from this meeting.
        self._origin = Timestamp(self._device)

    def costs(self) -> dict[str, list[float]]:
        """Each rank's median seconds for `forward`, `input_grad` and `weight_grad`, as `simulate` takes them.

        A whole backward counts as `input_grad`, so record a schedule that splits it. Pairs do not count.
        """
        columns = {"F": "forward", "B": "input_grad", "I": "input_grad", "W": "weight_grad"}
        costs = {column: [0.0] * self._group.size for column in columns.values()}
        for rank, row in enumerate(self._finished()):
            samples = defaultdict(list)
            for _, kind, stage, _, seconds in row:
                if kind in columns:
                    samples[columns[kind], stage].append(seconds)
            for (column, _), times in samples.items():
                costs[column][rank] += statistics.median(times)
        return costs

    def save(self, path: str | os.PathLike[str]) -> None:
        """Collective. The group's first rank writes a Chrome trace, which ui.perfetto.dev opens."""
        events: list[dict[str, Any]] = []
        for rank, row in zip(self._group.ranks, self._finished(), strict=True):
            track = {"pid": 0, "tid": rank}
            events.append({"ph": "M", "name": "thread_name", "args": {"name": f"rank {rank}"}, **track})
            events += [
                {"ph": "X", "name": name, "cat": kind, "ts": 1e6 * start, "dur": 1e6 * seconds, **track}
                for name, kind, _, start, seconds in row
            ]
        with fail_together(self._group):
            if self._group.rank == 0:
                refuse_url(path)
                Path(path).write_text(json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))

    @contextmanager
    def _span(self, step: Action | Pair | Step) -> Iterator[None]:
        """Time one step of a program."""
        start = Timestamp(self._device)
        yield
        self._marks.append((step, start, Timestamp(self._device)))

    def _close(self) -> None:
        """Collective. Share the times among the ranks."""
        row = []
        for step, start, end in self._marks:
            times = start.seconds_since(self._origin), end.seconds_since(start)
            if isinstance(step, Action):
                row.append([str(step), step.kind, step.stage, *times])
            elif isinstance(step, Pair):
                row.append([str(step), "pair", None, *times])
            else:
                row.append([f"{step.kind} {', '.join(map(str, step.messages))}", step.kind, None, *times])
        self._rows, self._marks = gather_values(row, self._group), []

    def _finished(self) -> list[list[Any]]:
        if not self._rows:
            raise ConfigError("The recording is still open. Read it after the `with` block.")
        return self._rows
