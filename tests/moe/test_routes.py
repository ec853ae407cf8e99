"""What the routes of tokens cost: syncs, launches, graphs, overlap, and the bytes that cross nodes."""

import copy
import math
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import parallel_core as pc
from parallel_core import comm, moe
from parallel_core._autograd.weight_grads import WeightGradQueue
from parallel_core.comm import collectives
from tests.harness.cards import pretending
from tests.harness.compare import assert_exact, randomize
from tests.harness.experts import mixture
from tests.harness.streams import Event, Streams
from tests.moe.test_layer import EVERYTHING, build, tokens

WORLD = int(os.environ.get("WORLD_SIZE", "1"))


def loss(result):
    return result.output.square().sum() + result.aux_loss_sum


def test_qwen3s_layer_has_no_sync_and_the_same_launches_for_any_number_of_experts():
    counting = pytest.importorskip("benchmarks.step_traffic").counting

    def launches(experts):
        layer = moe.MoE(2048, 768, experts, 8, group=None, dtype=torch.bfloat16, device="meta")
        x = torch.empty(8192, 2048, dtype=torch.bfloat16, device="meta", requires_grad=True)
        with counting() as traffic, comm.count_host_syncs() as syncs:
            loss(layer(x, padding_mask=x[:, 0] > 0)).backward()
        assert not syncs
        return traffic.launches + traffic.arithmetic

    found = launches(128)
    assert found == launches(16) == launches(512)
    assert (found["triton _choose_experts"], found["triton _place_choices"], found["sort"]) == (1, 1, 0)


@pytest.mark.world(1, 2)
@pytest.mark.parametrize(
    "options", [{"bias_rate": 0.1}, EVERYTHING | {"capacity": 2}], ids=["plain", "capacity"]
)
def test_it_compiles_whole_with_replay_and_deferred_gradients(make_mesh, options):
    torch.compiler.reset()
    mesh = make_mesh(ep=WORLD)
    eager = build(mesh, 6, **{"capacity": 3} if WORLD > 1 and "capacity" not in options else {}, **options)
    randomize(eager)
    layer, results = copy.deepcopy(eager), []
    forced = torch.tensor([[-1, -1], [4, 1]]).repeat(4, 1)
    arguments = {"padding_mask": torch.arange(8) != 2, "expert_ids": forced, "return_expert_ids": True}
    for each in (eager, layer):
        call = partial(checkpoint, each, use_reentrant=False) if "bias_rate" in options else each
        call = torch.compile(call, fullgraph=True, backend="aot_eager") if each is layer else call
        x, queue = tokens(8, seed=mesh.ep.rank), WeightGradQueue(each)
        with queue.collecting():
            result = call(x, **arguments)
            loss(result).backward()
        assert each.experts.up_weight.grad is None
        queue.run()
        moe.update_biases(each, mesh=mesh)
        results.append([*result, x.grad, each.router.bias, *(p.grad for p in each.parameters())])
    assert_exact(*results)


@pytest.mark.world(2)
def test_each_chunks_experts_run_while_another_chunk_travels(make_mesh):
    layer, in_flight = build(make_mesh(ep=2), chunks=3), []

    def note(*_):
        started = {event.handle for event in trace.events if event.kind == "all_to_all"}
        in_flight.append(len(started - {event.handle for event in trace.events if event.kind == "wait"}))

    layer.experts.register_forward_hook(lambda _, __, out: [note(), out.register_hook(note), None][-1])
    with comm.trace() as trace:
        loss(layer(tokens(9))).backward()
    assert in_flight == [1, 2, 1] * 2
    assert (trace.count("all_gather"), trace.count("all_to_all")) == (1, 12)


@pytest.mark.world(2)
@pytest.mark.parametrize("axis", ["ep", "expert_tp"])
def test_ranks_compare_their_chunks_once(make_mesh, axis):
    mesh = make_mesh(**{axis: 2})
    layer, x = build(mesh, chunks=1 + mesh.world.rank), tokens(9)
    expected = mixture(randomize(layer), x, 2)[0]
    with pytest.raises(pc.ConfigError, match="chunks of an MoE: rank 0 has 1, and rank 1 has 2"):
        layer(x)
    layer.chunks = 2
    assert_exact(layer(x).output, expected)
    with comm.trace(votes=True) as trace:
        layer(x)
    assert not any(event.vote for event in trace.events)


@pytest.mark.world(1, 2)
@pytest.mark.lenient
def test_on_a_gpu_the_host_waits_once_for_the_counts_and_takes_no_stream_from_nccls_pool(make_mesh):
    layer, x = build(make_mesh(ep=WORLD), chunks=2), tokens(9)
    expected = mixture(randomize(layer), x, 2)[0]
    if (
        WORLD == 1
    ):  # A lone rank reads counts only in `dispatch`, which a patched `forward` makes the layer call.
        layer.experts.forward = layer.experts.forward
    with (
        mock.patch.object(Streams, "new", autospec=True, side_effect=Streams.new) as new_stream,
        pretending("H100") as card,
        mock.patch.object(Event, "synchronize") as wait_for_event,
    ):
        out = layer(x).output
    assert_exact(out, expected)
    assert (wait_for_event.call_count, card.calls["synchronize"], new_stream.call_count) == (1, 0, 0)


@pytest.mark.world(2)
@pytest.mark.parametrize("top_k", [1, 3])
def test_padding_does_not_travel(make_mesh, top_k):
    layer, sent = build(make_mesh(ep=2), 5, top_k), []
    for count in (5, 50):
        x = torch.nn.functional.pad(tokens(5), (0, 0, 0, count - 5))
        with comm.trace() as trace:
            loss(layer(x, padding_mask=torch.arange(count) < 5)).backward()
        sent.append(trace.bytes_sent())
    assert sent[0] == sent[1]


@pytest.mark.world(4)
def test_ranks_with_one_host_name_are_a_node(monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: f"host-{int(os.environ['RANK']) % 2}")
    mesh = pc.init_mesh(ep=4, device="cpu")
    layer, x = build(mesh, 8, 3, chunks=2), tokens(7, seed=mesh.ep.rank)
    expected = mixture(randomize(layer), x, 3)[0]
    with comm.trace() as trace:
        out = checkpoint(layer, x, use_reentrant=False).output
    assert_exact(
        [out, *torch.autograd.grad(out.sum(), x)], [expected, *torch.autograd.grad(expected.sum(), x)]
    )
    assert (mesh.ep._nodes, trace.count("all_to_all")) == ((0, 1, 0, 1), 8)
    mesh.close()


def test_experts_of_ones_own_get_sorted_rows_and_counts_on_the_host():
    class Scaling(moe.Experts):
        def forward(self, rows, counts):
            return torch.cat([piece * expert for expert, piece in enumerate(rows.split(counts.tolist()))])

    layer, x = build(pc.Mesh.single()), tokens(9)
    layer.experts = Scaling(6, 7, 5, group=None)
    routing, real = layer.router(x), torch.arange(9) > 1
    factors = (routing.weights * routing.expert_ids).sum(1) * real
    assert_exact(layer(x, padding_mask=real).output, x * factors[:, None])


@pytest.mark.lenient
def test_at_ep_32_on_nodes_of_8_a_token_crosses_once_to_each_node(monkeypatch):
    """Each rank is a thread, with Qwen3-30B-A3B's routing and width, and experts that are 8 wide."""
    ranks, count, row, payload = 32, 6, 2048 * 2, 8 * 8
    barrier, posted, crossed = threading.Barrier(ranks, timeout=60), {}, [0] * ranks

    def exchange(group, x, out, send, receive):
        posted[group.rank] = collectives.as_bytes(x).split(send)
        barrier.wait()
        pieces = [posted[source][group.rank] for source in range(ranks)]
        assert [len(piece) for piece in pieces] == receive
        torch.cat(pieces, out=collectives.as_bytes(out))
        if x.dtype == torch.bfloat16:
            crossed[group.rank] += sum(size for rank, size in enumerate(send) if rank // 8 != group.rank // 8)
        barrier.wait()
        return []

    def make(rank):
        group = pc.Group()
        vars(group).update(size=ranks, rank=rank, ranks=tuple(range(ranks)), _backends={"cpu": "gloo"})
        group._nodes = tuple(each // 8 for each in range(ranks))
        return moe.MoE(2048, 8, 128, 8, group=group, dtype=torch.bfloat16)

    def other_nodes(layer):
        x = torch.randn(count, 2048, dtype=torch.bfloat16, requires_grad=True)
        result = layer(x, padding_mask=torch.arange(count) > 0, return_expert_ids=True)
        loss(result).backward()
        home = layer.dispatcher.group.rank // 8
        return sum(len(set(nodes) - {home}) for nodes in (result.expert_ids[1:] // 32).tolist())

    monkeypatch.setattr(collectives, "_all_to_all_bytes", exchange)
    with ThreadPoolExecutor(ranks) as pool:
        crossings = sum(pool.map(other_nodes, [make(rank) for rank in range(ranks)]))
    assert sum(crossed) == crossings * (4 * row + 2 * payload)
    mean = 3 * (1 - math.comb(96, 8) / math.comb(128, 8))
    assert crossings / (ranks * (count - 1)) == pytest.approx(mean, rel=0.1)


def test_bad_chunks_and_node_sizes_are_named():
    for call, message in [
        (lambda: build(pc.Mesh.single(), chunks=0), "chunks must be"),
        (lambda: build(pc.Mesh.single(), chunks=2, capacity=4), "Use capacity_factor"),
        (lambda: pc.init_mesh(node_size=0), "node_size must be"),
    ]:
        with pytest.raises(pc.ConfigError, match=message):
            call()
