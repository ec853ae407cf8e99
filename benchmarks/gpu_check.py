"""Runs the tests marked `gpu` and then the GPU benchmarks, within a time limit and with no download."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

_TESTS = ("-m", "pytest", "-q", "--tb=short", "-m", "gpu and not download")
_TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
_STOP_SECONDS = 10


@dataclass(frozen=True)
class Stage:
    """Python's arguments, and the stage's weight in sharing out the time that is left when it starts.

    A benchmark is told its time, so that it leaves its last cases out and still reports.
    """

    name: str
    arguments: Sequence[str]
    weight: float
    benchmark: bool = False


STAGES = (
    Stage("tests in one process", _TESTS, 3),
    Stage("tests on 2 ranks", (*_TORCHRUN, *_TESTS), 1.5),
    Stage("linear_loss", ("-m", "benchmarks.linear_loss"), 1, benchmark=True),
    Stage("fp8", ("-m", "benchmarks.fp8"), 0.7, benchmark=True),
    Stage("llama_step", ("-m", "benchmarks.llama_step"), 2.5, benchmark=True),
    Stage("kernel_speed", ("-m", "benchmarks.kernel_speed"), 2, benchmark=True),
)


def run_stage(stage: Stage, seconds: float) -> str:
    """The word "passed", or what went wrong."""
    command = [sys.executable, *stage.arguments]
    if stage.benchmark:
        command.append(f"--seconds={max(seconds - 30, seconds / 2):.0f}")
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(command, cwd=Path(__file__).parents[1], env=environment) as process:
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            process.terminate()  # Not kill at once: torchrun must get to end its workers.
            try:
                process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
            return f"stopped after {seconds:.0f} s; allow more with ARGS=--seconds=N"
    return f"failed with status {status}" if status else "passed"


def run_stages(stages: Sequence[Stage], seconds: float) -> dict[str, str]:
    """Each stage's outcome. One that fails or overruns does not stop the rest."""
    deadline, outcomes = time.monotonic() + seconds, {}
    for index, stage in enumerate(stages):
        share = (deadline - time.monotonic()) * stage.weight / sum(later.weight for later in stages[index:])
        print(f"\n=== {stage.name}: up to {share:.0f} s", flush=True)
        outcomes[stage.name] = run_stage(stage, share)
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=570, help="the limit for all stages together")
    seconds = parser.parse_args().seconds
    if not torch.cuda.is_available():
        sys.exit(
            f"gpu-check needs a GPU, and torch {torch.__version__} sees none. On a GPU machine, name a Python "
            "with a GPU build of torch: make gpu-check PY=python3. On a CPU, use make test and make bench."
        )
    outcomes = run_stages(STAGES, seconds)
    print("", *(f"{name}: {outcome}" for name, outcome in outcomes.items()), sep="\n")
    sys.exit(any(outcome != "passed" for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
