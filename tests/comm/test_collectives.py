import pytest
import torch

import parallel_core as pc
from parallel_core import comm
from parallel_core.comm import collectives, pending, point_to_point, values

pytestmark = pytest.mark.world(2, 3)


def everyones(group, rows, dtype=torch.float64):
    return [(torch.arange(rows * 3).view(rows, 3) % 7 + rank).to(dtype) for rank in range(group.size)]


def check_collectives(group, dtype, rows):
    n, rank = group.size, group.rank
    data = everyones(group, rows * n, dtype)
    total = sum(data)
    assert torch.equal(collectives.all_reduce(data[rank].clone(), group).wait(), total)
    assert torch.equal(collectives.all_reduce(data[rank].clone(), group, op="max").wait(), data[-1])
    assert torch.equal(collectives.all_gather(data[rank].T, group).wait(), torch.cat([d.T for d in data]))
    assert torch.equal(collectives.reduce_scatter(data[rank], group).wait(), total.tensor_split(n)[rank])
    assert torch.equal(collectives.broadcast(data[rank].clone(), group, source=1).wait(), data[1])
    swapped = torch.cat([theirs.tensor_split(n)[rank] for theirs in data])
    assert torch.equal(collectives.all_to_all(data[rank], group).wait(), swapped)

    buffer = data[rank].clone()
    mine = buffer.tensor_split(n)[rank]
    collectives.reduce_scatter(buffer, group, out=mine).wait()
    collectives.all_gather(mine, group, out=buffer).wait()
    assert torch.equal(buffer, total)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int64])
@pytest.mark.parametrize("rows", [0, 2])
def test_collectives_give_the_plain_result(mesh, dtype, rows):
    check_collectives(mesh.tp, dtype, rows)


@pytest.mark.lenient
def test_collectives_give_it_outside_strict_mode_too(mesh):
    check_collectives(mesh.tp, torch.float32, 2)


@pytest.mark.lenient
def test_the_calls_made_for_nccl_give_it_too(mesh, monkeypatch):
    monkeypatch.setattr(collectives, "_on_gloo", lambda x, group: False)
    check_collectives(mesh.tp, torch.float32, 2)


@pytest.mark.lenient
def test_staging_through_other_memory_gives_it_too(mesh, monkeypatch):
    # "cpu:0" differs from a tensor's "cpu", as the host differs from a shared GPU.
    monkeypatch.setattr(pending, "transport_device", lambda tensor, group: torch.device("cpu", 0))
    check_collectives(mesh.tp, torch.float32, 2)


def test_types_that_gloo_lacks_travel_as_bytes(mesh):
    data = everyones(mesh.tp, 2, torch.float8_e4m3fn)
    assert torch.equal(
        collectives.all_gather(data[mesh.tp.rank], mesh.tp).wait().float(), torch.cat(data).float()
    )


def test_an_uneven_all_to_all_may_leave_a_rank_with_nothing(mesh):
    group = mesh.tp
    x = torch.full((sum(range(group.size)), 2), group.rank)
    out = collectives.all_to_all(x, group, send=range(group.size), receive=[group.rank] * group.size).wait()
    assert out[:, 0].tolist() == [source for source in range(group.size) for _ in range(group.rank)]


def test_a_ring_of_batched_transfers(mesh):
    group, out = mesh.tp, torch.empty(2)
    after, before = (group.rank + 1) % group.size, (group.rank - 1) % group.size
    point_to_point.warm_up(group, mesh.device)
    point_to_point.exchange([(torch.full((2,), float(group.rank)), after)], [(out, before)], group).wait()
    assert out.tolist() == [before, before]


def test_a_group_that_is_warm_on_the_host_is_warmed_up_again_for_nccl(mesh, monkeypatch):
    group, devices = pc.Group(mesh.tp.process_group), []
    point_to_point.warm_up(group, torch.device("cpu"))
    group._backends = {"cpu": "gloo", "meta": "nccl"}
    monkeypatch.setattr(
        point_to_point, "all_reduce", lambda x, _: pending.done(devices.append(x.device.type))
    )
    monkeypatch.setitem(
        point_to_point._warm, group.process_group, set(point_to_point._warm[group.process_group])
    )
    for device in ("cpu", "meta", "meta"):
        point_to_point.warm_up(group, torch.device(device))
    assert devices == ["meta"]


def test_the_trace_counts_operations_and_bytes(mesh):
    n = mesh.tp.size
    with comm.trace(votes=True) as trace:
        collectives.all_gather(torch.ones(6), mesh.tp).wait()
        collectives.reduce_scatter(torch.ones(6), mesh.tp).wait()
        collectives.all_reduce(torch.ones(6), mesh.dp).wait()
    assert [event.kind for event in trace.events] == ["all_gather", "wait", "reduce_scatter", "wait"]
    assert trace.bytes_sent(axis="tp") == 24 * (n - 1) + 24 // n * (n - 1)
    assert trace.count("all_gather", axis="dp") == 0


@pytest.mark.parametrize("length", [1, 300])  # The longer ones need a second round, but not on rank 0.
def test_values_of_different_sizes_are_gathered(mesh, length):
    gathered = values.gather_values({"text": "é" * length * mesh.tp.rank}, mesh.tp)
    assert gathered == [{"text": "é" * length * rank} for rank in range(mesh.tp.size)]


def test_one_ranks_failure_is_raised_on_all(mesh):
    def fail_on_one():
        if mesh.tp.rank == 1:
            raise pc.CheckpointError("no such file")

    message = "no such file" if mesh.tp.rank == 1 else "On rank 1: no such file"
    with pytest.raises(pc.CheckpointError, match=message), values.fail_together(mesh.tp):
        fail_on_one()


def agree_on(facts, *groups):
    with values.agreeing(*groups, who="Peers", advice="Try again.", error=pc.InputError) as stated:
        stated |= facts


@pytest.mark.parametrize("padding", [0, 5000])  # Long facts are compared by their digests first.
def test_a_fact_is_compared_among_the_ranks_that_state_it(mesh, padding):
    rank, last, common = mesh.tp.rank, mesh.tp.size - 1, {"text": "a" * padding}
    agree_on(common | {f"fact {rank}": rank} | ({"size": 3} if rank in (0, last) else {}), mesh.tp)
    message = f"^Peers disagree on size: rank 0 has 3, and rank {last} has 4. Try again.$"
    with pytest.raises(pc.InputError, match=message):
        agree_on(common | {0: {"size": 3}, last: {"size": 4}}.get(rank, {}), mesh.tp)


def test_equal_facts_take_one_small_message_however_long_they_are(mesh):
    with comm.trace(votes=True) as trace:
        agree_on({"text": "a" * 100_000}, mesh.tp)
    assert (trace.count("all_gather"), trace.bytes_sent()) == (1, 512 * (mesh.tp.size - 1))


@pytest.mark.world(4)
@pytest.mark.parametrize("odd", [{3}, {1, 3}, {2, 3}])
def test_a_disagreement_anywhere_in_a_grid_is_raised_on_all_of_it(make_mesh, odd):
    mesh = make_mesh(tp=2)
    with pytest.raises(pc.InputError, match=r"size: rank \d has False, and rank \d has True"):
        agree_on({"size": mesh.world.rank in odd}, mesh.tp, mesh.dp)
