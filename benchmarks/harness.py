"""What every benchmark shares: interleaved timing, ratios against the fastest peer, targets and the report.

A script runs in one process or under torchrun, where every rank makes the same calls:

    bench = Bench("topic", __doc__)           # reads --quick, --repeats, --only, --seconds, --results
    mesh = pc.init_mesh(tp=bench.world.size)  # any layout; tensors go on bench.device
    timing = bench.time("MLP", {
        "ours": Contender(step, setup=zero_grads),
        "a peer": peer(build_their_step),     # reported, not fatal, if it is missing or fails
        "floor": Contender(local_step, role="reference"),
    })
    bench.target("MLP: time over the fastest peer's", timing.ratio(), at_most=0.95)
    bench.record("Bytes sent", {"ours": 1024, "a peer": 2048}, unit="bytes")
    bench.finish()                            # writes <results>/topic.json and topic.md

A missed target is reported and does not change the exit status. A failure of our own code does.
"""

from __future__ import annotations

import argparse
import gc
import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import torch

import parallel_core as pc
from benchmarks.report import RESULTS, Report
from parallel_core.comm.values import gather_values

Work = Callable[[], object]
_HEAD_START_CYCLES = 4_000_000  # About 2 ms: longer than the host takes to queue one operation.


class UnavailableError(Exception):
    """Says, in the words for the table, why a peer can't take part."""


class Seconds(float):
    """What `Contender.run` returns if it has timed itself, as work in another process does."""


@dataclass(frozen=True)
class Contender:
    """One way to do the work.

    Attributes:
        run: The timed call.
        setup: An untimed call before each `run`.
        role: Ratios are taken against the fastest "peer". A "reference", such as a floor, is only shown.
        note: Printed beside the figure: settings, patches, or why `run` is None.
    """

    run: Work | None
    setup: Work | None = None
    role: Literal["ours", "peer", "reference"] = "ours"
    note: str = ""


def peer(build: Callable[[], Contender | Work], *, note: str = "") -> Contender:
    """The peer that `build` makes. If that raises, as when a package is missing, one that says why."""
    try:
        built = build()
    except Exception as error:
        return Contender(None, role="peer", note=excuse(error))
    built = built if isinstance(built, Contender) else Contender(built)
    return replace(built, role="peer", note=note or built.note)


def excuse(error: Exception) -> str:
    """One line on why a peer has no figure."""
    if isinstance(error, UnavailableError):
        return str(error)
    if isinstance(error, ModuleNotFoundError):
        return f"not installed: {error.name}"
    return f"failed: {type(error).__name__}: {' '.join(str(error).split())[:160]}"


@dataclass
class Timing:
    """Each contender's seconds in each repeat, on the slowest rank."""

    seconds: dict[str, list[float]] = field(default_factory=dict)
    ours: str | None = None
    fastest_peer: str | None = None

    def median(self, name: str | None = None) -> float | None:
        """The median seconds of a contender, by default our first; None if it did not run."""
        samples = self.seconds.get(name or self.ours or "")
        return statistics.median(samples) if samples else None

    def ratios(self, name: str | None = None, over: str | None = None) -> list[float]:
        """One time over another in the same repeat, which cancels the machine's drift."""
        first, second = name or self.ours, over or self.fastest_peer
        if first not in self.seconds or second not in self.seconds:
            return []
        return [a / b for a, b in zip(self.seconds[first], self.seconds[second], strict=True)]

    def ratio(self, name: str | None = None, over: str | None = None) -> float | None:
        """The median of `ratios`: by default ours over the fastest peer. None if either did not run."""
        ratios = self.ratios(name, over)
        return statistics.median(ratios) if ratios else None


class Bench:
    """One script's run. Pass a `parser` for options of its own, and read them from `args`."""

    def __init__(
        self, topic: str, description: str | None = None, parser: argparse.ArgumentParser | None = None
    ) -> None:
        parser = parser or argparse.ArgumentParser()
        parser.description = description
        parser.add_argument("--quick", action="store_true", help="tiny sizes and two repeats: a smoke test")
        parser.add_argument("--repeats", type=int, help="timed repeats of every case")
        parser.add_argument("--only", default="", help="run the cases whose title has this text")
        parser.add_argument("--seconds", type=float, default=math.inf, help="start no case after this long")
        parser.add_argument("--results", type=Path, default=RESULTS)
        parser.add_argument("--folder", help="where checkpoints go; on several nodes, one that all ranks see")
        parser.add_argument("--peak-tflops", type=float, help="the device's dense bf16 peak, for MFU")
        self.args = parser.parse_args()
        if self.args.repeats is not None and self.args.repeats < 1:
            parser.error(f"--repeats must be at least 1, but is {self.args.repeats}")
        self.quick: bool = self.args.quick
        self._deadline = time.monotonic() + self.args.seconds
        mesh = pc.init_mesh()
        self.device, self.world = mesh.device, mesh.world
        name = f"{topic}-quick" if self.quick else topic
        self._report = Report(self.args.results / name, self.device, self.world.size, self.world.rank == 0)

    def wants(self, title: str) -> bool:
        """Whether to build and run a case, given --only and --seconds. Every rank gets the same answer."""
        if self.args.only.lower() not in title.lower():
            return False
        if any(gather_values(time.monotonic() > self._deadline, self.world)):
            self._report.add(title, [{"note": f"not run: past --seconds {self.args.seconds:g}"}])
            return False
        return True

    def time(
        self,
        title: str,
        contenders: Mapping[str, Contender | Work],
        *,
        repeats: int = 15,
        warmup: int = 2,
        columns: Callable[[str, float], Mapping[str, float | None]] | None = None,
        device_only: bool = False,
    ) -> Timing:
        """Time each contender once in each repeat, in rotating order, and report the medians.

        Args:
            title: Names the case, with its sizes.
            contenders: A bare callable is one of ours.
            repeats: Timed rounds, unless --repeats or --quick says otherwise.
            warmup: Untimed calls first. A peer that raises in them, on all ranks alike, is left out.
            columns: More figures for a row, from a contender's name and its median seconds.
            device_only: On a GPU, leave out the host's time to launch, which a real model hides.
        """
        entries = {name: c if isinstance(c, Contender) else Contender(c) for name, c in contenders.items()}
        entries = {name: self._warm(c, 1 if self.quick else warmup) for name, c in entries.items()}
        names = [name for name, contender in entries.items() if contender.run]
        local: dict[str, list[float]] = {name: [] for name in names}
        gc.collect()
        gc.disable()  # A collection would land on whichever contender happens to be running.
        try:
            for repeat in range(self.args.repeats or (2 if self.quick else repeats)):
                first = repeat % max(len(names), 1)
                for name in names[first:] + names[:first]:
                    local[name].append(self._once(entries[name], device_only))
        finally:
            gc.enable()
        ranks = gather_values(local, self.world)
        timing = Timing({n: [max(t) for t in zip(*(r[n] for r in ranks), strict=True)] for n in names})
        timing.ours = next((name for name in names if entries[name].role == "ours"), None)
        peers = [name for name in names if entries[name].role == "peer"]
        # Medians can rank close peers differently from paired ratios. Take the one that flatters us least.
        timing.fastest_peer = max(
            peers, key=lambda name: timing.ratio(over=name) or -(timing.median(name) or 0), default=None
        )

        rows = []
        for name, contender in entries.items():
            row: dict[str, object] = {"contender": name}
            if median := timing.median(name):
                row["ms"] = 1e3 * median
                row["ms, quartiles"] = _quartiles([1e3 * t for t in timing.seconds[name]])
                row["over fastest peer"] = timing.ratio(name)
                row["ratio, quartiles"] = _quartiles(timing.ratios(name))
                row |= columns(name, median) if columns else {}
            rows.append(row | {"note": contender.note})
        self._report.add(title, rows, seconds=timing.seconds, roles={n: c.role for n, c in entries.items()})
        return timing

    def record(
        self,
        title: str,
        values: Mapping[str, float | None],
        *,
        unit: str,
        notes: Mapping[str, str] | None = None,
    ) -> None:
        """Report figures that are not times, such as bytes or bubbles, as rank 0 has them."""
        rows = [{"contender": n, unit: v, "note": (notes or {}).get(n, "")} for n, v in values.items()]
        self._report.add(title, rows)

    def target(
        self, title: str, value: float | None, *, at_most: float | None = None, at_least: float | None = None
    ) -> None:
        """Report a figure as met or missed. None, or any figure of a --quick run, is not judged."""
        if (at_most is None) == (at_least is None):
            raise ValueError("A target needs one of at_most and at_least.")
        if value is None or self.quick:
            verdict = "not measured" if value is None else "not judged (--quick)"
        else:
            verdict = "met" if (value <= at_most if at_least is None else value >= at_least) else "missed"
        goal = f"at most {at_most:g}" if at_least is None else f"at least {at_least:g}"
        self._report.add_target({"target": title, "goal": goal, "value": value, "verdict": verdict})

    def finish(self) -> None:
        """Print the targets and where the results are."""
        self._report.close()

    def _warm(self, contender: Contender, calls: int) -> Contender:
        def agree(failure: str | None) -> str | None:
            return next(filter(None, gather_values(failure, self.world)), None)

        failure = agree(None if contender.run else contender.note or "not run")
        if not failure:
            try:
                for _ in range(calls):
                    self._once(contender, device_only=False)
            except Exception as error:
                if contender.role != "peer":
                    raise
                failure = excuse(error)
            failure = agree(failure)
        return replace(contender, run=None, note=failure) if failure else contender

    def _once(self, contender: Contender, device_only: bool) -> float:
        if contender.setup:
            contender.setup()
        synchronize(self.device)
        gather_values(None, self.world)  # A barrier on the host, which leaves the GPU idle.
        if device_only and self.device.type == "cuda":
            begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda._sleep(_HEAD_START_CYCLES)
            begin.record()
            contender.run()
            end.record()
            end.synchronize()
            return begin.elapsed_time(end) / 1e3
        start = time.perf_counter()
        result = contender.run()
        synchronize(self.device)
        return float(result) if isinstance(result, Seconds) else time.perf_counter() - start


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _quartiles(samples: list[float]) -> list[float] | None:
    return statistics.quantiles(samples, n=4, method="inclusive")[::2] if len(samples) > 1 else None
