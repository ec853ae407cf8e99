"""Whole training jobs that the first release saved."""

import json

import pytest

from parallel_core import dist_checkpointing as ckpt
from tests.dist_checkpointing.released_jobs import FOLDER, JOBS, start, train


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("name", JOBS)
def test_a_released_job_goes_on_with_the_steps_that_the_release_took(mesh, name):
    state = start(name, mesh, seed=1)  # The weights and dropout streams must come from the checkpoint.
    ckpt.load(FOLDER / name, state, mesh=mesh)
    expected = json.loads((FOLDER / "next-steps.json").read_text())[name]
    assert [step["steps"] for step in expected] == [3, 4, 5]
    assert list(train(state, mesh)) == [pytest.approx(step, rel=1e-10) for step in expected]
