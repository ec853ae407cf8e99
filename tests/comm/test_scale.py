"""What a large job costs the hosts. A count for each group is checked on real sockets, and then summed."""

import gc
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

import parallel_core as pc
from parallel_core import comm, data, data_parallel, metrics, models
from parallel_core import dist_checkpointing as ckpt
from parallel_core.comm import connections, coordinator
from parallel_core.comm import group as groups
from parallel_core.comm import mesh as meshes
from parallel_core.comm.collectives import all_gather, all_to_all, broadcast
from parallel_core.comm.values import agreeing, fail_together
from parallel_core.errors import require_positive
from tests.harness.compare import assert_exact
from tests.harness.configs import GPT2
from tests.harness.launch import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def cost(size):
    """A rank's sockets and reads of the store, for one gloo group. One socket listens."""
    if not groups.is_large(size):
        return np.array([size, size])
    peers = {sign * 2**bit % size for bit in range((size - 1).bit_length()) for sign in (1, -1)}
    return np.array([len(peers) + 1, len(peers)])


def sockets():
    gc.collect()
    count = 0
    for name in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            count += os.readlink(f"/proc/self/fd/{name}").startswith("socket:")
    return count


@pytest.fixture
def all_groups_large(monkeypatch):
    monkeypatch.setattr(groups, "_SMALL", 1)


class CountingStore(dist.Store):
    def __init__(self):
        super().__init__()
        self.inner, self.reads = dist.HashStore(), []

    def set(self, key, value):
        self.inner.set(key, value)

    def get(self, key):
        self.reads.append(key)
        return self.inner.get(key)

    def wait(self, keys, *timeout):
        self.inner.wait(keys, *timeout)


@pytest.mark.parametrize(("size", "small"), [(6, 64), (19, 1)])
def test_the_count_for_a_group_is_that_of_real_sockets_and_reads(monkeypatch, size, small):
    """Each rank is a thread."""
    monkeypatch.setattr(groups, "_SMALL", small)
    store, before = CountingStore(), sockets()

    def rank(index):
        gloo = dist.ProcessGroupGloo(store, index, size, timedelta(seconds=20))
        gloo.barrier().wait()
        total, everyones = torch.ones(1), torch.empty(size)
        gloo.allreduce([total]).wait()
        gloo._allgather_base(everyones, total).wait()
        for root in (0, size // 2):
            gloo.broadcast(everyones, root).wait()
        assert everyones.tolist() == [size] * size
        return gloo

    with connections._on_first_use(groups.is_large(size)), ThreadPoolExecutor(size) as pool:
        made = list(pool.map(rank, range(size)))
    assert [sockets() - before, len(store.reads)] == (len(made) * cost(size)).tolist()


@pytest.mark.world(4)
@pytest.mark.parametrize(("sizes", "made"), [({}, [4, 4]), ({"tp": 2}, [2, 2, 4, 4])])
@pytest.mark.parametrize("small", [1, 64])
def test_a_mesh_opens_the_sockets_of_its_groups_and_none_for_an_axis_of_one(monkeypatch, sizes, made, small):
    monkeypatch.setattr(groups, "_SMALL", small)
    before = sockets()
    mesh = pc.init_mesh(**sizes, device="cpu")
    opened = sockets() - before
    mesh.close()
    assert opened == sum(map(cost, made))[0]


def test_the_sockets_and_reads_of_large_jobs_are_those_of_the_manual():
    program = """
import json, torch.distributed as dist, parallel_core as pc
from torch.testing._internal.distributed.fake_pg import FakeStore
for world in (1024, 16384):
    for sizes in ({}, {"tp": 8}, {"tp": 8, "pp": 8}, {"tp": 8, "pp": 8, "cp": 2, "ep": 8}):
        dist.init_process_group("fake", rank=world - 3, world_size=world, store=FakeStore())
        pc.init_mesh(**sizes, device="cpu")
        print(json.dumps([world, sizes, [group.size() for group in dist.distributed_c10d._world.pg_map]]))
        dist.destroy_process_group()
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=ROOT)
    assert run.returncode == 0, run.stderr
    rows = {}
    for world, sizes, made in map(json.loads, run.stdout.splitlines()):
        assert min(made) > 1
        held, reads = sum(map(cost, made))
        # The store takes a socket. A group that is gone again has compared the layouts, and one key names the attempt.
        figures = [len(made), held + 1, reads + cost(world)[1] + 1]
        rows.setdefault(", ".join(f"{axis}={n}" for axis, n in sizes.items()) or "dp alone", []).append(
            figures
        )
    table = [f"| {name} | {' | '.join(map(str, small + large))} |" for name, (small, large) in rows.items()]
    assert len(table) == 4
    assert "\n".join(table) in (ROOT / "docs/cluster.md").read_text(), "\n".join(table)


@pytest.mark.world(4)
@pytest.mark.usefixtures("all_groups_large")
def test_the_hosts_of_a_large_group_exchange_and_agree_as_those_of_a_small_one():
    mesh = pc.init_mesh(device="cpu")
    world, rank = mesh.world, mesh.world.rank
    assert all_gather(torch.tensor([rank]), world).wait().tolist() == [0, 1, 2, 3]
    assert broadcast(torch.tensor([rank]), world, source=3).wait() == 3
    counts = [(rank + other) % 3 for other in range(4)]
    mine = torch.tensor([10 * rank + other for other in range(4) for _ in range(counts[other])])
    expected = [10 * other + rank for other in range(4) for _ in range(counts[other])]
    assert all_to_all(mine, world, send=counts, receive=counts).wait().tolist() == expected
    with mock.patch.object(dist, "isend", wraps=dist.isend) as isend:
        assert list(coordinator.to_root(str(rank), world)) == ([] if rank else list("0123"))
    assert [call.args[1] for call in isend.call_args_list] == ([0] if rank else [])
    with pytest.raises(pc.CommError, match="rank 0 has False, and rank 2 has True"), agreeing(world) as facts:
        facts["being rank 2"] = rank == 2
    for failing in ([1], range(4)):
        with pytest.raises(pc.ConfigError, match="size must be"), fail_together(world):
            require_positive(size=int(rank not in failing))
    with agreeing(world) as facts:
        facts[f"what only rank {rank} states"] = rank
    mesh.close()


@pytest.mark.world(4)
@pytest.mark.usefixtures("all_groups_large")
@pytest.mark.parametrize(
    ("sizes", "sharded"), [({}, False), ({"tp": 2}, False), ({"pp": 2}, False), ({}, True)]
)
def test_in_a_steady_step_the_hosts_of_a_large_job_only_reduce_a_few_numbers(shared_path, sizes, sharded):
    """The model's own tensors are float64 here, and what the hosts tell each other never is."""
    mesh = pc.init_mesh(**sizes, device="cpu")
    rows = torch.randint(37, (16, 9), generator=torch.Generator().manual_seed(0))
    samples = [{"input_ids": row[:-1], "targets": row[1:]} for row in rows]

    def train(mesh):
        model = models.build(GPT2, mesh=mesh, dtype=torch.float64)
        if sharded:
            optimizer = torch.optim.SGD(data_parallel.fully_shard(model, mesh=mesh).parameters(), lr=0.1)
        else:
            optimizer = data_parallel.DistributedOptimizer(
                model, torch.optim.SGD, mesh=mesh, lr=0.1, max_grad_norm=1.0
            )
        pipeline, batches = model.pipeline(), iter(data.Loader(samples, group=mesh.dp, batch_size=4))
        with pc.StopSignal(mesh) as stop:
            for _ in range(4):  # The first three are checked.
                with comm.trace(votes=True) as sent:
                    batch = next(batches)
                    pipeline.step(batch.microbatches, scale=1 / batch.num_targets)
                    if sharded:
                        data_parallel.clip_grad_norm_(model, 1.0, mesh=mesh)
                    optimizer.step()
                    optimizer.zero_grad()
                    assert not stop.requested()
        return model, sent.events

    model, events = train(mesh)
    ckpt.save(shared_path / "step", {"model": model}, mesh=mesh)
    restored = models.from_checkpoint(shared_path / "step", mesh=mesh)
    assert_exact(pc.full_state_dict(restored), pc.full_state_dict(train(pc.Mesh.single())[0]))
    mesh.close()

    growing = [event for event in events if event.axis.split(".")[0] in ("world", "dp", "dp_cp", "expert_dp")]
    hosts = [event for event in growing if event.kind != "wait" and "float64" not in event.payload]
    assert {event.kind for event in hosts} == {"all_reduce"}
    # The data ranks also say which parameters have a gradient, in two numbers each.
    for event in hosts:
        numbers = json.loads(event.payload[event.payload.index("[") :])[0]
        assert numbers <= (4 if event.axis == "world" else 5 + 2 * len(list(model.parameters())))


@pytest.mark.world(2)
def test_an_axis_of_one_rank_gets_its_torch_group_from_the_rank_that_asks_alone():
    mesh = pc.init_mesh(tp=2, device="cpu")
    known = dist.distributed_c10d._world.pg_map
    before = len(known)
    assert mesh.dp == mesh.pp != pc.Group()
    if mesh.tp.rank:
        assert mesh.dp.process_group is mesh.pp.process_group
        assert pc.Group.of(mesh.dp.process_group) == mesh.cp
        assert pc.Group.of(mesh.dp.process_group)._backends == mesh.cp._backends
    assert len(known) - before == mesh.tp.rank
    mesh.close()
    assert len(known) == before - 3
    with pytest.raises(pc.CommError, match="was closed"):
        _ = mesh.cp.process_group


@pytest.mark.world(4)
@pytest.mark.parametrize("rows", [[[0, 2], [1, 3]], [[1, 2]]])
@pytest.mark.parametrize("colliding", [False, True])
def test_a_default_group_that_is_bound_to_a_device_is_split_once_for_an_axis(monkeypatch, rows, colliding):
    """NCCL is a stand-in that notes the colour of each split, which every rank of the job must join."""
    c10d, colours, device = dist.distributed_c10d, [], torch.device("cuda", 0)
    helper, default = c10d._new_process_group_helper, dist.group.WORLD

    class Communicator:
        def perform_nocolor_split(self, device):
            colours.append(None)

    def with_gloo_for_nccl(size, rank, ranks, backend, *others, device_id, **options):
        if rank is not None and default.bound_device_id:
            assert (backend, device_id) == (meshes._GPU_BACKEND, device)
            colours.append(ranks)
        with monkeypatch.context() as patch:
            if rank is not None:  # torch 2.14 hands the source on to C++, which takes no stand-in.
                patch.setattr(c10d, "_get_split_source", lambda _: None)
            return helper(size, rank, ranks, "gloo", *others, **options)

    monkeypatch.setattr(c10d, "_get_split_source", lambda _: Communicator())
    monkeypatch.setattr(c10d, "_new_process_group_helper", with_gloo_for_nccl)
    if colliding:
        monkeypatch.setattr(c10d, "_process_group_color", lambda _: 0)
    default.bound_device_id = device
    try:
        made = meshes._join(np.array(rows), meshes._GPU_BACKEND, timedelta(seconds=30))
    finally:
        default.bound_device_id = None
    mine = next((row for row in rows if dist.get_rank() in row), None)
    assert colours == ([] if colliding and len(rows) > 1 else [mine])
    assert (made and dist.get_process_group_ranks(made)) == mine
    if made:
        assert all_gather(torch.tensor([dist.get_rank()]), pc.Group(made)).wait().tolist() == mine
        dist.destroy_process_group(made)


@pytest.mark.world(4)
@pytest.mark.usefixtures("all_groups_large")
def test_a_report_of_a_large_job_gathers_only_new_names():
    mesh = pc.init_mesh(device="cpu")
    timers = metrics.Timers(group=mesh.world)
    run = metrics.RunMetrics(mesh=mesh, timers=timers)
    for _ in range(2):
        with run.train_step(samples=1, tokens=1), timers(f"rank {mesh.world.rank}"):
            pass
        with comm.trace(votes=True) as sent:
            figures = run.report(sums={"loss": mesh.world.rank})
    mesh.close()
    assert {event.kind for event in sent.events} - {"wait"} == {"all_reduce"}
    assert figures["loss"] == 6
    assert [figures[f"timers/rank {rank}/slowest_rank"] for rank in range(4)] == [0, 1, 2, 3]
