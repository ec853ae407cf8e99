import re

import torch

from examples.corpus import read_text
from parallel_core import dist_checkpointing as ckpt
from tests.harness.launch import finish, start, torchrun

STEPS = 24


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

    ends = []
    for folder, first in (("broken", int(stopped[1])), ("unbroken", 0)):
        run = torchrun(2, *example, tmp_path / folder, env=env)
        assert run.returncode == 0, run.stdout
        assert int(re.search(r"^steps\D+(\d+)", run.stdout, re.MULTILINE)[1]) == first
        ends.append(ckpt.Checkpoint(tmp_path / folder / f"step-{STEPS}"))
    resumed, unbroken = ends
    assert resumed.tensors.keys() == unbroken.tensors.keys()
    for name in unbroken.tensors:
        assert torch.equal(resumed.read(name), unbroken.read(name)), name
