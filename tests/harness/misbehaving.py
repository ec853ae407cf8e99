"""Tests that go wrong on purpose, for test_ranks.py. pytest does not collect this file by itself."""

import time

import pytest
import torch

from parallel_core.comm.collectives import all_reduce

pytestmark = pytest.mark.world(2)


@pytest.mark.lenient
def test_one_rank_fails(mesh):
    assert mesh.tp.rank == 0


def test_the_next_one_still_runs(mesh):
    assert all_reduce(torch.ones(1), mesh.tp).wait() == 2


@pytest.mark.lenient
@pytest.mark.deadline(3)
def test_one_rank_hangs(mesh):
    time.sleep(100 * mesh.tp.rank)
