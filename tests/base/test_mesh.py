import copy
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import parallel_core as pc
from parallel_core import tensor_parallel as tp
from parallel_core.comm.side_groups import side_group
from parallel_core.comm.values import gather_values
from tests.harness.launch import ROOT
from tests.harness.resources import open_handles

AXES = ("tp", "cp", "dp", "pp", "dp_cp", "ep", "expert_tp", "expert_dp", "world")


def test_one_process_needs_no_launcher():
    mesh = pc.init_mesh(device="cpu")
    assert [getattr(mesh, axis).size for axis in AXES] == [1] * 9
    assert not dist.is_initialized()


def test_without_a_local_rank_the_global_rank_picks_the_gpu(monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    monkeypatch.setenv("RANK", "6")
    with mock.patch.multiple(
        torch.cuda, is_available=lambda: True, device_count=lambda: 4, set_device=mock.DEFAULT
    ):
        assert pc.init_mesh().device == torch.device("cuda", 2)


@pytest.mark.parametrize("crashes", [False, True])
def test_a_gpu_rank_that_crashes_exits_without_waiting_for_the_others(crashes):
    program = f"""
import os, torch, torch.distributed as dist, parallel_core as pc
os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
pc.init_mesh(device="cpu")
torch.cuda.is_initialized = lambda: True
dist.destroy_process_group = lambda: print("shut down")
1 / {int(not crashes)}
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=ROOT)
    assert ("ZeroDivisionError" in run.stderr, "shut down" in run.stdout) == (crashes, not crashes), (
        run.stderr
    )


def test_a_large_mesh_orders_ranks_tp_cp_dp_pp_and_folds_experts():
    program = """
import torch.distributed as dist, parallel_core as pc
from torch.testing._internal.distributed.fake_pg import FakeStore
dist.init_process_group("fake", rank=37, world_size=48, store=FakeStore())
mesh = pc.init_mesh(tp=2, cp=3, pp=2, ep=4, expert_tp=2, device="cpu")
print({axis: getattr(mesh, axis).ranks for axis in "tp cp dp pp dp_cp ep expert_tp expert_dp".split()})
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=ROOT)
    expected = {
        "tp": (36, 37),
        "cp": (37, 39, 41),
        "dp": (25, 31, 37, 43),
        "pp": (13, 37),
        "dp_cp": tuple(range(25, 48, 2)),
        "ep": (33, 35, 37, 39),
        "expert_tp": (36, 37),
        "expert_dp": (29, 37, 45),
    }
    assert run.stdout.strip() == str(expected), run.stderr


@pytest.mark.world(4)
def test_two_meshes_live_in_one_process(make_mesh):
    rank, first, second = dist.get_rank(), make_mesh(tp=2), make_mesh(pp=2)
    assert tp.sum_partials(torch.tensor(rank), first.tp) == [1, 1, 5, 5][rank]
    assert tp.sum_partials(torch.tensor(rank), second.pp) == [2, 4, 2, 4][rank]
    assert copy.deepcopy(first).tp is first.tp


@pytest.mark.world(2)
def test_an_axis_of_one_rank_has_a_process_group_of_its_own(mesh):
    # torch would take None for the whole world.
    assert dist.get_world_size(mesh.dp.process_group) == 1


@pytest.mark.world(4)
def test_a_device_mesh_gives_the_same_groups_in_any_order_of_dimensions():
    for names in (("dp", "tp"), ("tp", "pp")):
        device_mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=names)
        mesh = pc.Mesh.from_device_mesh(device_mesh)
        for name in names:
            assert list(getattr(mesh, name).ranks) == device_mesh[name].mesh.tolist()
            assert pc.Group.of(device_mesh[name]).rank == getattr(mesh, name).rank
    with pytest.raises(pc.LayoutError, match="Pick one"):
        pc.Group.of(device_mesh)
    with pytest.raises(pc.LayoutError, match="2 of the job's 4"):
        pc.Mesh.from_device_mesh(device_mesh["tp"])
    with pytest.raises(pc.LayoutError, match="replicate"):
        pc.Mesh.from_device_mesh(init_device_mesh("cpu", (4,), mesh_dim_names=("replicate",)))


@pytest.mark.world(2)
def test_every_form_of_a_group_is_accepted(mesh):
    for form in (mesh.tp, mesh.tp.process_group, init_device_mesh("cpu", (2,))):
        assert tp.sum_partials(torch.ones(1), form) == 2
    assert tp.sum_partials(torch.ones(1), None) == 1
    with pytest.raises(pc.LayoutError, match=r"mesh\.tp"):
        tp.sum_partials(torch.ones(1), mesh)


@pytest.mark.world(1, 3)
@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"tp": 2}, "does not divide the world size"),
        ({"ep": 2}, "ep=2"),
        ({"pp": 0}, "pp must be a positive integer"),
        ({"tp": 1.0}, "tp must be a positive integer"),
        ({"timeout": 0}, "timeout"),
        ({"device": "mps"}, "not available"),
    ],
)
def test_a_mesh_that_does_not_fit_is_refused(sizes, message):
    with pytest.raises(pc.ParallelCoreError, match=message):
        pc.init_mesh(**sizes)


@pytest.mark.world(2)
def test_ranks_that_ask_for_different_layouts_all_raise():
    with pytest.raises(pc.LayoutError, match="Ranks disagree"):
        pc.init_mesh(tp=1 + dist.get_rank(), device="cpu")


@pytest.mark.world(2)
@pytest.mark.lenient
def test_a_rank_that_never_arrives_is_an_error_after_the_timeout(mesh):
    tp.sum_partials(torch.ones(1), mesh.tp)
    hasty = pc.init_mesh(tp=2, timeout=3, device="cpu")
    if hasty.tp.rank == 0:
        with pytest.raises(pc.CommError, match=r"Rank 0 could not finish all_reduce.*\[0, 1\]"):
            tp.sum_partials(torch.ones(1), hasty.tp)
    tp.sum_partials(torch.ones(1), mesh.tp)


@pytest.mark.world(2)
@pytest.mark.lenient  # The refused call is never waited for.
def test_a_closed_mesh_gives_back_its_sockets_and_threads_and_says_so_when_used(mesh):
    def use_and_close():
        brief = pc.init_mesh(tp=2, device="cpu")
        assert gather_values(brief.tp.rank, side_group(brief.tp, "test")) == [0, 1]
        brief.close()
        brief.close()
        return brief

    use_and_close()
    before = open_handles()
    closed = [use_and_close() for _ in range(3)]
    assert open_handles() == before
    with pytest.raises(pc.CommError, match="was closed"):
        tp.sum_partials(torch.ones(1), closed[0].tp)
    assert tp.sum_partials(torch.ones(1), mesh.tp) == 2


@pytest.mark.world(2)
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's scheduler")
@pytest.mark.parametrize("refused", [False, True])
def test_gloos_threads_do_not_preempt_and_the_callers_policy_stays(monkeypatch, refused):
    def threads():
        return set(map(int, os.listdir("/proc/self/task")))

    if refused:
        monkeypatch.setattr(os, "sched_setscheduler", mock.Mock(side_effect=PermissionError))
    before, mine = threads(), os.sched_getscheduler(0)
    brief = pc.init_mesh(tp=2, device="cpu")
    side_group(brief.tp, "test")
    policies = {os.sched_getscheduler(thread) for thread in threads() - before}
    brief.close()
    assert policies == {os.SCHED_BATCH if mine == os.SCHED_OTHER and not refused else mine}
    assert os.sched_getscheduler(0) == mine
