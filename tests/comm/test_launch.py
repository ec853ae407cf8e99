"""Starting a job: under srun, and at sizes where a socket between every two ranks would be too many."""

import os
import resource
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch.distributed as dist

import parallel_core as pc
from parallel_core.comm import connections, slurm, startup
from tests.harness.launch import ROOT, finish, torchrun  # noqa: F401 (So these take turns with other launches.)

BATCH_SCRIPT = {
    "SLURM_JOB_ID": "4711",
    "SLURM_NTASKS": "7",
    "SLURM_PROCID": "0",
    "SLURM_LOCALID": "0",
    "SLURM_NODEID": "0",
    "SLURM_JOB_NODELIST": "localhost",
}
TASK = BATCH_SCRIPT | {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "7",
    "SLURM_STEP_NODELIST": "localhost",
    "SLURM_STEP_TASKS_PER_NODE": "2(x3),1",
}


@pytest.fixture
def environment():
    with mock.patch.dict(os.environ):
        yield os.environ


def free_port(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def test_the_tasks_of_srun_form_one_job():
    program = """
import os, torch, parallel_core as pc
from parallel_core import tensor_parallel as tp
mesh = pc.init_mesh(device="cpu", timeout=60)
total = tp.sum_partials(torch.tensor(10 ** mesh.dp.rank), mesh.dp)
print("result", mesh.dp.rank, total.item(), os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"])
"""
    step = TASK | {"SLURM_STEP_NUM_TASKS": "3", "SLURM_STEP_TASKS_PER_NODE": "2,1"}
    step["SLURM_STEP_NODELIST"] = "localhost,localhost"
    jobs = (step | {"SLURM_JOB_ID": str(os.getpid() + index)} for index in range(100))
    step = next(job for job in jobs if free_port(int(slurm.torchrun_variables(job)["MASTER_PORT"])))
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("MASTER_")}

    def task(rank):
        place = {"SLURM_PROCID": str(rank), "SLURM_NODEID": str(rank // 2), "SLURM_LOCALID": str(rank % 2)}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return finish(
            subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, env=inherited | step | place, **pipes)
        )

    with ThreadPoolExecutor(3) as pool:
        runs = list(pool.map(task, range(3)))
    for run, expected in zip(runs, ["0 111 0 2", "1 111 1 2", "2 111 0 1"], strict=True):
        assert run.returncode == 0, run.stdout
        assert f"result {expected}\n" in run.stdout


@pytest.mark.parametrize(
    "variables",
    [
        BATCH_SCRIPT,
        TASK | {"SLURM_PTY_PORT": "1"},
        TASK | {"SLURM_STEP_ID": "4294967290"},
        TASK | {"SLURM_STEP_NUM_TASKS": "1"},
    ],
    ids=["batch script", "srun --pty", "salloc", "one task"],
)
def test_a_lone_process_in_an_allocation_waits_for_no_others(environment, variables):
    environment.update(variables)
    assert pc.init_mesh(device="cpu", timeout=1).world.size == 1
    assert not dist.is_initialized()
    assert "RANK" not in environment


def test_under_srun_torchrun_the_variables_of_torchrun_win(environment):
    environment.update(TASK, RANK="5", WORLD_SIZE="56", LOCAL_RANK="5")
    before = dict(environment)
    assert startup.find_launcher()
    assert dict(environment) == before


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("n[007-009,012]", "n007"),
        ("a-1.b,c[1-2]", "a-1.b"),
        ("r[01,03]-n[08-11]x,z", "r01-n08x"),
        ("n[5]", "n5"),
    ],
)
def test_the_ranks_meet_on_the_first_node_of_the_step(nodes, first):
    assert slurm.torchrun_variables(TASK | {"SLURM_STEP_NODELIST": nodes})["MASTER_ADDR"] == first


def test_each_step_has_its_own_port_and_each_node_its_own_count_and_the_users_address_wins():
    def read(name, **changes):
        return slurm.torchrun_variables(TASK | changes)[name]

    ports = {
        read("MASTER_PORT", SLURM_JOB_ID=str(j), SLURM_STEP_ID=str(s)) for j in range(9) for s in range(9)
    }
    assert len(ports) == 81
    assert [read("LOCAL_WORLD_SIZE", SLURM_NODEID=node) for node in "0123"] == ["2", "2", "2", "1"]
    assert [read(name, **{name: "given"}) for name in ("MASTER_ADDR", "MASTER_PORT")] == ["given"] * 2


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("SLURM_STEP_NODELIST", nodes) for nodes in ("", "n[1-2", "n[]", "n" * 100_000 + "[")),
        *(("SLURM_STEP_TASKS_PER_NODE", counts) for counts in ("", "2(x)", "2(x0)")),
        *(("SLURM_PROCID", rank) for rank in ("", "-1", "7")),
    ],
    ids=lambda value: value[:25],
)
def test_a_variable_that_cannot_be_read_is_named(name, value):
    with pytest.raises(pc.ConfigError, match=f"{name} is"):
        slurm.torchrun_variables(TASK | {name: value})


def test_a_port_that_is_taken_is_named(environment):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        environment.update(TASK, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
        with pytest.raises(pc.CommError, match=f"port {port}.*MASTER_PORT"):
            pc.init_mesh(device="cpu", timeout=1)


@pytest.mark.world(2)
def test_a_group_that_cannot_connect_names_the_variable_for_the_interface(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "no-such-card")
    with pytest.raises(pc.CommError, match=r"set GLOO_SOCKET_IFNAME.*It is 'no-such-card'"):
        pc.init_mesh(device="cpu")


def test_the_file_limit_is_raised_for_a_large_job_or_the_job_refused(monkeypatch):
    _, hard = before = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (512, hard))
        connections.raise_file_limit(8)
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (512, hard)
        connections.raise_file_limit(48)
        assert resource.getrlimit(resource.RLIMIT_NOFILE) == (1024, hard)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 1024))
    with pytest.raises(pc.ConfigError, match=r"needs 2304 open files.*hard limit is 1024"):
        connections.raise_file_limit(1024)
