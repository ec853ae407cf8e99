"""The example under torchrun's other modes: several nodes, and restarts."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import parallel_core as pc
from parallel_core import dist_checkpointing as ckpt
from parallel_core.comm.startup import name_attempt
from tests.examples.test_finetune import TINY, losses
from tests.harness.launch import finish, start, torchrun

EXAMPLE = ("examples/finetune.py", *TINY, "--tp", 2, "--save-every", 2, "--checkpoints")


def steps_in(output):
    return [(int(step), float(loss)) for step, loss in re.findall(r"step +(\d+) +loss (\S+)", output)]


@pytest.fixture(scope="module")
def two_nodes(tmp_path_factory):
    """An unbroken run, with one rank on each of two nodes: its steps, and its last checkpoint."""
    folder = tmp_path_factory.mktemp("nodes")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = ("--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}")
    nodes = [
        start(*meeting, f"--node-rank={node}", "--nproc-per-node=1", *EXAMPLE, folder) for node in (0, 1)
    ]
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(finish, nodes)
    assert first.returncode == second.returncode == 0, first.stdout + second.stdout
    return steps_in(first.stdout), ckpt.Checkpoint(ckpt.latest(folder))


def test_two_nodes_train_as_one_process_does(two_nodes):
    assert [loss for _, loss in two_nodes[0]] == pytest.approx(losses(1, *TINY)[0], abs=2e-4)


def test_a_job_with_a_killed_worker_restarts_from_its_checkpoint_and_repeats_the_unbroken_run(
    two_nodes, tmp_path
):
    run = torchrun(
        2, "--max-restarts=1", "tests/together/killed.py", tmp_path / "mark", *EXAMPLE, tmp_path / "run"
    )
    assert run.returncode == 0, run.stdout
    before, after = map(steps_in, run.stdout.split("resumed from"))
    unbroken, expected = two_nodes
    assert before in (unbroken[:5], unbroken[:6])  # The surviving rank may finish the sixth step.
    assert after in (
        unbroken[4:],
        unbroken[2:],
    )  # The save after step 4 may still have been in the background.
    stored = ckpt.Checkpoint(ckpt.latest(tmp_path / "run"))
    assert stored.tensors.keys() == expected.tensors.keys()
    for name in expected.tensors:
        assert torch.equal(stored.read(name), expected.read(name)), name


def test_each_attempt_on_one_store_gets_a_name_of_its_own():
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def join(rank, seconds=20):
        return name_attempt(
            dist.TCPStore("127.0.0.1", server.port, timeout=timedelta(seconds=seconds)), rank, 3
        )

    with ThreadPoolExecutor(3) as pool:
        first, second = (set(pool.map(join, range(3))) for _ in range(2))
    assert len(first) == len(second) == 1
    assert first != second
    with pytest.raises(pc.CommError, match="Rank 0 gave up waiting for all 3 ranks"):
        join(0, seconds=0.2)
