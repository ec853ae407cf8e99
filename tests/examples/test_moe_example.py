import re

import pytest

from tests.harness.launch import torchrun


def test_two_ranks_learn_and_show_the_loads_of_one_process():
    def run(ranks):
        done = torchrun(ranks, "examples/moe.py", "--steps=10", "--experts=3", "--batch=3", "--balance=bias")
        assert done.returncode == 0, done.stdout
        patterns = (r"loss (\d\.\d+)", r"expert +\d+ +([\d.]+)%")
        return [[float(value) for value in re.findall(pattern, done.stdout)] for pattern in patterns]

    (losses, shares), (expected_losses, expected_shares) = run(2), run(1)
    assert losses[-1] < losses[0] - 1
    assert (len(shares), sum(shares)) == (6, pytest.approx(200, abs=0.4))
    assert losses == pytest.approx(expected_losses, abs=2e-3)
    assert shares == pytest.approx(expected_shares, abs=0.3)
