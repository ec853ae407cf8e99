"""The progress and speed of a whole run, across resumes."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, SupportsFloat

import torch
from torch import Tensor

from parallel_core import _devices as devices
from parallel_core.comm.mesh import Mesh, check_mesh
from parallel_core.comm.values import agreeing, fail_together, vote
from parallel_core.errors import CheckpointError, ConfigError, require_positive
from parallel_core.metrics.timers import Stopwatch, Timers
from parallel_kernels.hardware import capabilities

Figures = dict[str, Any]
_WORK = ("steps", "samples", "tokens", "flops")


class RunMetrics:
    """Counts and times a run. Every rank makes the same calls, with the counts of the whole global batch.

    Steps neither communicate nor wait for the device. `report` and `checkpoint` do both: there the ranks
    agree on the slowest one's times, so that `state_dict()` is equal on all of them.

    Args:
        mesh: The layout, or `None` for one process.
        planned_steps: The steps of the whole run, such as `len(loader)`.
        planned_samples: Its samples.
        planned_tokens: Its tokens. By default they are projected from `planned_samples` and the run so far.
        peak_flops: The FLOP/s of one device, for MFU. By default the nominal bf16 figure of a known GPU.
        timers: Their report joins the figures, as `timers/<name>/max` and so on.
        sinks: Callables that get each report, on rank 0.
    """

    def __init__(
        self,
        *,
        mesh: Mesh | None,
        planned_steps: int | None = None,
        planned_samples: int | None = None,
        planned_tokens: int | None = None,
        peak_flops: float | None = None,
        timers: Timers | None = None,
        sinks: Iterable[Callable[[Figures], object]] = (),
    ) -> None:
        self._mesh = check_mesh(mesh or Mesh.single(devices.default_device()))
        self._planned = {"steps": planned_steps, "samples": planned_samples, "tokens": planned_tokens}
        require_positive(**{f"planned_{name}": n for name, n in self._planned.items() if n is not None})
        if peak_flops is not None and not 0 < peak_flops < math.inf:
            raise ConfigError(f"peak_flops is one device's FLOP/s, such as 989e12, but is {peak_flops!r}.")
        if not isinstance(sinks, Iterable):
            raise ConfigError(f"sinks is a list of callables, but is {sinks!r}. Put it in brackets.")
        self._peak_flops = peak_flops or capabilities(self._mesh.device).peak_flops
        self._timers, self._sinks = timers, list(sinks)
        if wrong := [sink for sink in self._sinks if not callable(sink)]:
            raise ConfigError(f"A sink is a callable, such as JsonLinesSink(path), but one is {wrong[0]!r}.")
        self._watches = {phase: Stopwatch(phase, self._mesh.device) for phase in ("train", "validation")}
        self._watches["checkpoint"] = Stopwatch("checkpoint", torch.device("cpu"))
        self._totals: Counter[str] = Counter()  # Equal on all ranks at all times.
        self._restart()

    @contextmanager
    def train_step(self, *, samples: int, tokens: int, flops: float = 0) -> Iterator[None]:
        """Time a training step and count its work, which is that of all ranks. `flops` is `model.flops(...)`."""
        with self._watches["train"]:
            yield
        self._totals.update(dict(zip(_WORK, (1, int(samples), int(tokens), int(flops)), strict=True)))

    def validation_step(self) -> AbstractContextManager[None]:
        """Time one batch of validation."""
        return self._watches["validation"]

    @contextmanager
    def checkpoint(self) -> Iterator[None]:
        """Collective. Time a save. A state that is saved inside has every time but that of this save itself."""
        self._reduce_times({})
        with self._watches["checkpoint"]:
            yield

    def report(self, *, sums: Mapping[str, SupportsFloat] | None = None, **values: Any) -> Figures:
        """Collective. Return the figures as a flat dict, and hand them to the sinks. Unknown ones are `None`.

        Args:
            sums: Numbers or scalar tensors to add up over the data ranks, such as `{"loss": result.loss}`.
            **values: More figures, taken as they are, such as `lr=1e-4`.
        """
        extra = self._reduce_times({name: float(_plain(value)) for name, value in (sums or {}).items()})
        extra |= {name: _plain(value) for name, value in values.items()}
        figures = self._figures()
        if taken := sorted(figures.keys() & extra.keys()):
            raise ConfigError(f"{taken[0]!r} is already one of the figures. Report yours under another name.")
        figures |= extra
        for name, timing in (self._timers.report() if self._timers else {}).items():
            figures |= {f"timers/{name}/{field}": value for field, value in timing._asdict().items()}
        self._reported = self._totals.copy()
        if self._sinks:
            with fail_together(self._mesh.world):
                for sink in self._sinks if self._mesh.world.rank == 0 else ():
                    sink(dict(figures))
        return figures

    def state_dict(self) -> dict[str, Any]:
        """Plain numbers, equal on all ranks: the counts until now, and the times as last agreed."""
        return {"totals": dict(self._totals)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state, at any layout. The time between the save and now is not counted."""
        totals = state.get("totals")
        if not isinstance(totals, Mapping) or not all(isinstance(n, int | float) for n in totals.values()):
            raise CheckpointError(
                f"The state of RunMetrics has numbers under 'totals', but is {state!r:.200}."
            )
        self._totals = Counter(totals)
        self._restart()

    def _restart(self) -> None:
        for watch in self._watches.values():
            watch.take()
        self._agreed, self._reported = self._totals.copy(), self._totals.copy()
        self._since = time.perf_counter()

    def _reduce_times(self, sums: dict[str, float]) -> dict[str, Any]:
        """Move what each rank has timed into the totals, and add `sums` up over the data ranks."""
        mesh, totals = self._mesh, self._totals
        phases = {phase: watch.take() for phase, watch in self._watches.items()}
        now = time.perf_counter()
        mine = {"elapsed": now - self._since, "memory": devices.peak_memory(mesh.device)}
        for phase, (seconds, calls) in phases.items():
            mine |= {f"{phase}_seconds": seconds, f"{phase}_calls": calls}
        with agreeing(mesh.world, advice="Give every rank the global counts.", error=ConfigError) as facts:
            facts |= {f"the count of {name}": totals[name] for name in _WORK}
            facts["the names in sums"] = sorted(sums)
        names = sorted(sums)
        summed = vote([sums[name] for name in names], mesh.dp_cp, torch.float64, "sum").wait() if sums else []
        added = dict(zip(mine, vote(list(mine.values()), mesh.world, torch.float64).wait(), strict=True))
        added |= {f"{phase}_calls": int(added[f"{phase}_calls"]) for phase in phases}
        totals["peak_memory"] = max(totals["peak_memory"], int(added.pop("memory")))
        self._since = now
        # Rates divide only the work whose time is known: a state may be saved between two agreements.
        added |= {f"timed_{name}": totals[name] - self._agreed[name] for name in _WORK}
        added["device_seconds"] = added["train_seconds"] * mesh.world.size
        totals.update(added)
        self._agreed = totals.copy()
        return {name: summed[names.index(name)] for name in sums}

    def _figures(self) -> Figures:
        totals, planned = self._totals, dict(self._planned)
        recent = totals - self._reported
        if planned["tokens"] is None and planned["samples"] and totals["samples"]:
            planned["tokens"] = totals["tokens"] * planned["samples"] // totals["samples"]
        figures: Figures = {}
        for name, count in planned.items():
            figures |= {name: totals[name], f"planned_{name}": count}
        flops = _ratio(totals["timed_flops"], totals["device_seconds"]) or None
        unit = "samples" if planned["samples"] else "steps"
        pace, goal = _ratio(totals["elapsed"], totals[f"timed_{unit}"]), planned[unit]
        return figures | {
            "train_step_seconds": _ratio(totals["train_seconds"], totals["train_calls"]),
            "validation_step_seconds": _ratio(totals["validation_seconds"], totals["validation_calls"]),
            "checkpoints": totals["checkpoint_calls"],
            "checkpoint_seconds": float(totals["checkpoint_seconds"]),
            "elapsed_seconds": float(totals["elapsed"]),
            "remaining_seconds": pace * max(goal - totals[unit], 0) if pace and goal else None,
            "tokens_per_second": _ratio(totals["timed_tokens"], totals["train_seconds"]),
            "recent_tokens_per_second": _ratio(recent["timed_tokens"], recent["train_seconds"]),
            "overall_tokens_per_second": _ratio(totals["timed_tokens"], totals["elapsed"]),
            "flops_per_device_second": flops,
            "mfu": flops / self._peak_flops if flops and self._peak_flops else None,
            "peak_memory_bytes": totals["peak_memory"],
        }


def _ratio(amount: float, per: float) -> float | None:
    return amount / per if per else None


def _plain(value: Any) -> Any:
    value = value.detach() if isinstance(value, Tensor) else value
    return value.tolist() if hasattr(value, "tolist") else value
