import re
import runpy
import sys

import pytest
import torch.distributed as dist

import parallel_core as pc
from tests.harness.launch import ROOT

STEPS = 5


@pytest.mark.world(2)
@pytest.mark.lenient  # The example also calls torch.distributed itself.
def test_the_reward_rises_and_every_layout_has_the_losses_of_one_process(monkeypatch, capsys):
    def run(*options):
        monkeypatch.setattr(sys, "argv", ["grpo.py", f"--steps={STEPS}", *options])
        names = runpy.run_path(str(ROOT / "examples/grpo.py"))
        for mesh in filter(None, (names["trainers"], names["generators"])):
            mesh.close()
        text = capsys.readouterr().out
        return [[float(value) for value in re.findall(rf"{name} (\S+)", text)] for name in ("reward", "loss")]

    layouts = [run("--tp=2"), run("--pp=2", "--rollout-tp=2"), run("--rollout-ranks=1")]
    if dist.get_rank() == 0:
        monkeypatch.setattr(pc, "init_mesh", lambda **_: pc.Mesh.single())
        monkeypatch.setattr(dist, "is_initialized", lambda: False)
        rewards, losses = run()
        assert len(rewards) == STEPS
        assert rewards[-1] > rewards[0] + 0.1
        for theirs in layouts:
            assert theirs == [rewards, pytest.approx(losses, abs=1e-5)]
