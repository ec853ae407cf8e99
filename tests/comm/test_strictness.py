import pytest
import torch

import parallel_core as pc
from parallel_core import comm
from parallel_core.comm import collectives, point_to_point
from parallel_core.comm.replay import replay
from parallel_core.comm.tracing import Event, Transfer

on_two_ranks = pytest.mark.world(2)


def strictly(body):
    with comm.strict():
        body()


@on_two_ranks
def test_a_result_is_nan_until_it_is_waited_for(mesh):
    x = torch.ones(3)
    handle = collectives.all_reduce(x, mesh.tp)
    collectives.all_reduce(torch.ones(1), mesh.tp).wait()
    assert x.isnan().all()
    assert handle.wait().tolist() == [2, 2, 2]


@on_two_ranks
def test_an_input_must_not_change_before_the_wait(mesh):
    x = torch.ones(3)
    handle = collectives.all_gather(x, mesh.tp)
    x += 1
    with pytest.raises(pc.CommError, match="changed before wait"):
        handle.wait()


@on_two_ranks
@pytest.mark.lenient
def test_a_handle_that_one_rank_forgets_fails_on_all(mesh):
    def body():
        handle = collectives.all_reduce(torch.ones(3), mesh.tp)
        if mesh.tp.rank == 0:
            handle.wait()

    with pytest.raises(pc.CommError, match="Rank 1 never waited for all_reduce"):
        strictly(body)


@on_two_ranks
@pytest.mark.lenient
def test_sends_that_rely_on_buffering_are_a_deadlock(mesh):
    def body():
        peer = 1 - mesh.tp.rank
        for handle in (
            point_to_point.send(torch.ones(1), peer, mesh.tp),
            point_to_point.recv(torch.empty(1), peer, mesh.tp),
        ):
            handle.wait()

    body()  # gloo lets it pass.
    with pytest.raises(pc.CommError, match=r"(?s)deadlock.*rank 0 is in send.*rank 1 is in send"):
        strictly(body)


@on_two_ranks
@pytest.mark.lenient
def test_a_message_of_the_same_size_but_another_type_is_caught(mesh):
    group = pc.init_mesh(tp=2, device="cpu").tp

    def body():
        if group.rank == 0:
            point_to_point.send(torch.ones(2), 1, group)
        collectives.all_reduce(torch.ones(1), mesh.tp).wait()
        if group.rank == 1:
            point_to_point.recv(torch.empty(2, dtype=torch.int32), 0, group)

    with pytest.raises(pc.CommError, match=r"float32\[2\] where rank 1 .*int32\[2\]|never waited"):
        strictly(body)


@on_two_ranks
def test_a_batch_needs_a_warm_group():
    group = pc.init_mesh(tp=2, device="cpu").tp
    with pytest.raises(pc.CommError, match="warm_up"):
        point_to_point.exchange([(torch.ones(1), 1 - group.rank)], [], group)


def op(handle, kind, channel="a", payload="x", *transfers):
    return Event(kind, handle, channel, (0, 1), channel, payload, 0, tuple(Transfer(*t) for t in transfers))


def blocking(*events):
    return [step for event in events for step in (event, Event("wait", event.handle))]


def test_replay_finds_a_cycle_across_groups():
    first, second = op(0, "all_reduce", "a"), op(1, "all_reduce", "b")
    replay({0: blocking(first, second), 1: blocking(first, second)})
    replay({0: [first, *blocking(second)], 1: blocking(second, first)})
    with pytest.raises(
        pc.CommError, match=r"(?s)deadlock.*on a, which needs rank 1.*on b, which needs rank 0"
    ):
        replay({0: blocking(first, second), 1: blocking(second, first)})


def test_replay_lets_a_batch_cross_but_not_meet_a_single_transfer():
    batches = {
        r: blocking(op(0, "exchange", "a", "", (True, 1 - r, "x"), (False, 1 - r, "x"))) for r in (0, 1)
    }
    replay(batches)
    with pytest.raises(pc.CommError, match="batched transfer of x where rank 1 posts a single"):
        replay({0: batches[0], 1: blocking(op(0, "recv", "a", "", (False, 0, "x")))})


def test_replay_finds_a_missing_or_different_collective():
    with pytest.raises(pc.CommError, match=r"(?s)never matched.*rank 1 has ended"):
        replay({0: blocking(op(0, "all_reduce")), 1: []})
    with pytest.raises(pc.CommError, match=r"all_reduce\(x\) where rank 1 posts all_reduce\(y\)"):
        replay({0: blocking(op(0, "all_reduce")), 1: blocking(op(0, "all_reduce", "a", "y"))})


def test_host_syncs_are_counted_in_backward_too():
    x = torch.ones(3, requires_grad=True)
    x.register_hook(lambda grad: grad * len(grad.tolist()))
    with comm.count_host_syncs() as syncs:
        y = (x * 2).sum()
        assert syncs == []
        y.item(), x.nonzero(), x[x > 0], y.backward()
    assert syncs == ["_local_scalar_dense", "nonzero", "index", "tolist"]
