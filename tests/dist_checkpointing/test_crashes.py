import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from parallel_core import dist_checkpointing as ckpt
from tests.dist_checkpointing.crashes import state
from tests.dist_checkpointing.runs import assert_same
from tests.harness.launch import ROOT


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    command = [sys.executable, "-m", "tests.dist_checkpointing.crashes", tmp_path_factory.mktemp("crashes")]
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "kernels")])}
    run = subprocess.run(command, capture_output=True, text=True, timeout=240, env=env, check=False)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout.splitlines()[-1])


@pytest.fixture
def cases(outcomes):
    return outcomes["cases"]


def test_a_program_that_ends_waits_for_a_slow_rank_and_not_for_a_dead_one(outcomes):
    assert outcomes["dead"] == [0, 0]  # Rank 0's exit code, and the files that are left.
    assert outcomes["slow"] == [0, 3]


def test_a_second_job_is_refused_while_the_first_lives_and_no_longer(outcomes):
    refusal, *rest = outcomes["rivals"]
    assert refusal.startswith("Another job is saving to")
    assert rest == [1, "saved", 2]


def latest_step(case):
    values = ckpt.load(ckpt.latest(case["root"]), {}, mesh=None)
    assert_same(dict(values), state(values["step"]))
    return values["step"]


def test_a_kill_at_any_step_leaves_the_old_checkpoint_or_the_new(cases):
    for name in ("step-1", "step-2"):
        for victim in (0, 1):
            *killed, spared = [
                c for c in cases if (c["harm"], c["name"], c["victim"]) == ("die_at", name, victim)
            ]
            assert spared["outcomes"] == ["saved", "saved"]
            assert latest_step(spared) == 2
            assert len(killed) >= (5 if victim else 12)
            steps = [latest_step(case) for case in killed]
            for case, step in zip(killed, steps, strict=True):
                outcome = case["outcomes"][1 - victim]
                # The last kills may come when the victim has already said that the save is committed.
                over = case in killed[-2:] and (outcome, step) == ("saved", 2)
                assert over or outcome.startswith("CommError"), case
            assert steps[:4] == [1] * 4
            assert victim or steps[-1] == 2


def test_a_full_disk_raises_on_every_rank_and_costs_nothing(cases):
    full = [case for case in cases if case["harm"] == "fill_disk"]
    assert len(full) == 4
    for case in full:
        for outcome in case["outcomes"]:
            assert outcome.startswith("CheckpointError"), case
            assert f"rank-0000{case['victim']}" in outcome
            assert "could not be written" in outcome
        assert latest_step(case) == 1
        assert len([path for path in Path(case["root"]).rglob("*") if path.is_file()]) == 2


def test_the_next_save_works_and_clears_what_was_left(cases):
    for case in cases:
        folder = Path(case["root"], case["name"])
        ckpt.save(folder, state(3), mesh=None, keep=1)
        assert latest_step(case) == 3
        assert [path.parent for path in Path(case["root"]).rglob("*") if path.is_file()] == [folder] * 2
