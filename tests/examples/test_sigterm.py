import json
import re
import sys

import torch

from examples.corpus import read_text
from parallel_core import dist_checkpointing as ckpt
from tests.harness.launch import finish, start, torchrun

STEPS = 16
TWICE = """
import runpy, sys
script, *options, folder = sys.argv[1:]
sys.path.insert(0, "examples")
for name in ("broken", "unbroken"):
    sys.argv = [script, *options, f"{folder}/{name}"]
    runpy.run_path(script, run_name="__main__")
"""


def test_sigterm_to_torchrun_leaves_a_checkpoint_from_which_the_run_goes_on_as_the_unbroken_one(tmp_path):
    (tmp_path / "text").write_text(read_text(None)[:30_000], encoding="utf-8")
    sizes = ("--steps", STEPS, "--length", 16, "--ramp", 12, "--workers", 1)
    example, env = (
        ("examples/t5.py", "--text", tmp_path / "text", *sizes, "--out"),
        {"CUDA_VISIBLE_DEVICES": ""},
    )

    job, said = start("--standalone", "--nproc-per-node=2", *example, tmp_path / "broken", env=env), ""
    for line in job.stdout:
        said += line
        if re.match(r"steps\D+4\b", line):
            break
    job.terminate()
    said += finish(job).stdout
    stopped = re.search(r"SIGTERM: saved after step (\d+)", said)
    assert stopped, said
    assert 4 < int(stopped[1]) < STEPS
    assert ckpt.latest(tmp_path / "broken").name == f"step-{stopped[1]}"

    both = ("--no-python", sys.executable, "-c", TWICE, *example, tmp_path)
    run = torchrun(2, *both, env=env)
    assert run.returncode == 0, run.stdout
    folders = tmp_path / "broken", tmp_path / "unbroken"
    reports = [map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()) for folder in folders]
    resumed, unbroken = (
        [(r["steps"], r["tokens"], r["loss"]) for r in each if "loss" in r] for each in reports
    )
    assert (len(resumed), resumed) == (STEPS, unbroken)
    resumed, unbroken = (ckpt.Checkpoint(folder / f"step-{STEPS}") for folder in folders)
    assert resumed.tensors.keys() == unbroken.tensors.keys()
    for name in unbroken.tensors.keys() - {"/state"}:  # That holds the run's times.
        assert torch.equal(resumed.read(name), unbroken.read(name)), name
