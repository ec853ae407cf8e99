"""Checks the library on a GPU, the most valuable things first, within a time limit and with no download.

Each stage's output and outcome are saved as they come, so a run that is cut short keeps what it has found.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from benchmarks.harness import RESULTS

_PYTEST = ("-m", "pytest", "-q", "--tb=short")
_TESTS = (*_PYTEST, "-m", "gpu and not download")
_STOP_SECONDS, _SHOWN_LINES = 10, 40
# NCCL refuses two ranks on one card of one host. With these, and a host name for each rank that tests/conftest.py
# makes up, it takes them for two machines and talks over loopback sockets.
_SHARED_CARD = {
    "NCCL_ON_A_SHARED_CARD": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    **{f"NCCL_{transport}_DISABLE": "1" for transport in ("P2P", "SHM", "IB")},
}


@dataclass(frozen=True)
class Stage:
    """Python's arguments, and the stage's weight in sharing out the time that is left when it starts.

    A benchmark is told its time, so that it leaves its last cases out and still reports.
    """

    name: str
    arguments: Sequence[str]
    weight: float
    benchmark: bool = False
    environment: Mapping[str, str] = field(default_factory=dict)


def _ranks(count: int, *arguments: str) -> tuple[str, ...]:
    return "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={count}", *arguments


def stages(gpus: int, scratch: str) -> list[Stage]:
    # prefix_lm.py and chat_lora.py are left out, since they start from models that have to be downloaded.
    examples = {
        "moe": [],
        "bert": [],
        "decoder": [f"--out={scratch}/tokens"],
        "dpo": [],
        "grpo": [],
        "t5": [f"--out={scratch}/t5"],
        "llama": ["--model=tiny", "--tp=1", f"--out={scratch}/llama"],
    }
    sweep = {"SWEEP_DEVICE": "cuda", "SWEEP_WORLD": "4", "SWEEP_SEEDS": "0:4"} | (
        _SHARED_CARD if gpus < 4 else {}
    )
    finetune = ("examples/finetune.py", "--model=tiny", "--batch=16", "--length=1024")
    # Compiling the peers of three more models would take all the time.
    families = ("-m", "benchmarks.family_step", "--repeats=3", "--peers=eager")
    return [
        Stage("check_device", ("-c", "from parallel_core import testing; testing.check_device()"), 2),
        Stage("example finetune", _ranks(1, *finetune), 1),
        Stage("tests of models and attention", (*_TESTS, "--ignore=tests/kernels"), 2.5),
        Stage(
            "llama_step 1B", ("-m", "benchmarks.llama_step", "--only=1B", "--repeats=3"), 3.5, benchmark=True
        ),
        Stage("sweep over NCCL", _ranks(4, *_PYTEST, "tests/together/test_sweep.py"), 2, environment=sweep),
        Stage(
            "llama_step 8B", ("-m", "benchmarks.llama_step", "--only=8B", "--repeats=3"), 2, benchmark=True
        ),
        Stage("moe_step", ("-m", "benchmarks.moe_step", "--repeats=3"), 2.5, benchmark=True),
        Stage("family_step", families, 1.5, benchmark=True),
        Stage("generation", ("-m", "benchmarks.generation", "--only=eager"), 0.8, benchmark=True),
        Stage("tests on 2 ranks", _ranks(2, *_TESTS), 1.5),
        Stage("tests of kernels", (*_TESTS, "tests/kernels"), 2),
        *(
            Stage(f"example {name}", _ranks(1, f"examples/{name}.py", *more, "--steps=3"), 0.4)
            for name, more in examples.items()
        ),
        Stage("linear_loss", ("-m", "benchmarks.linear_loss"), 1, benchmark=True),
        Stage("fp8", ("-m", "benchmarks.fp8"), 2, benchmark=True),
        Stage("kernel_speed", ("-m", "benchmarks.kernel_speed"), 1.5, benchmark=True),
    ]


def run_stage(stage: Stage, seconds: float, log: Path) -> str:
    """The word "passed", or what went wrong."""
    command = [sys.executable, *stage.arguments]
    if stage.benchmark:
        command += [f"--seconds={max(seconds - 30, seconds / 2):.0f}", f"--results={log.parents[1]}"]
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", **stage.environment}
    with (
        log.open("w") as file,
        subprocess.Popen(
            command, cwd=Path(__file__).parents[1], env=environment, stdout=file, stderr=file
        ) as process,
    ):
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            process.terminate()  # Not kill at once: torchrun must get to end its workers.
            try:
                process.wait(_STOP_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
            return f"stopped after {seconds:.0f} s; allow more with ARGS='--only=\"{stage.name}\"'"
    return f"failed with status {status}" if status else "passed"


def run_stages(stages: Sequence[Stage], seconds: float, folder: Path) -> dict[str, str]:
    """Each stage's outcome. One that fails or overruns does not stop the rest."""
    folder.mkdir(parents=True, exist_ok=True)
    deadline, outcomes = time.monotonic() + seconds, {}
    for index, stage in enumerate(stages):
        # An early stage is worth more than a late one, so it may take twice its share.
        share = min(1, 2 * stage.weight / sum(later.weight for later in stages[index:]))
        allowed, log = (deadline - time.monotonic()) * share, folder / f"{stage.name.replace(' ', '-')}.log"
        print(f"\n=== {stage.name}: up to {allowed:.0f} s, into {log}", flush=True)
        outcomes[stage.name] = run_stage(stage, allowed, log)
        print(*log.read_text(errors="replace").splitlines()[-_SHOWN_LINES:], sep="\n", flush=True)
        (folder / "outcomes.json").write_text(json.dumps(outcomes, indent=1))
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=570, help="the limit for all stages together")
    parser.add_argument("--only", default="", help="run the stages whose name has this text")
    parser.add_argument("--results", type=Path, default=RESULTS, help="the logs go into gpu-check/ in here")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(
            f"gpu-check needs a GPU, and torch {torch.__version__} sees none. On a GPU machine, name a Python "
            "with a GPU build of torch: make gpu-check PY=python3. On a CPU, use make test and make bench."
        )
    with tempfile.TemporaryDirectory() as scratch:
        every = stages(torch.cuda.device_count(), scratch)
        if not (chosen := [stage for stage in every if args.only in stage.name]):
            parser.error(f"--only fits none of: {', '.join(stage.name for stage in every)}")
        outcomes = run_stages(chosen, args.seconds, args.results.resolve() / "gpu-check")
    print("", *(f"{name}: {outcome}" for name, outcome in outcomes.items()), sep="\n")
    sys.exit(any(outcome != "passed" for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
