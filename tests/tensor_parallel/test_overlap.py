"""The rings of chunks: the plain results, the plain bytes, and a matmul inside every transfer."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import parallel_core as pc
from parallel_core import comm, models
from parallel_core import tensor_parallel as tp
from parallel_core._autograd.weight_grads import WeightGradQueue
from parallel_core.backends.matmul import Gemm
from parallel_core.data_parallel import DistributedOptimizer
from tests.harness.compare import assert_exact, assert_local_grads, assert_relative, randomize
from tests.harness.configs import QWEN

SWITCHES = [(True, False), (False, True), (True, True)]


def pair(group, gather=True, scatter=True, *, inner=7, bias=True, dtype=torch.float64):
    options = {"group": group, "sequence_parallel": True, "dtype": dtype}
    options |= {"overlap_gather": gather, "overlap_scatter": scatter}
    return torch.nn.Sequential(
        tp.ColumnParallelLinear(5, inner, bias, **options),
        torch.nn.Tanh(),
        tp.RowParallelLinear(inner, 5, bias, **options),
    )


def mine(x, group):
    return x.tensor_split(group.size)[group.rank].detach()


def reference(weights, leading):
    x = torch.randn(*leading, 5, dtype=torch.float64, requires_grad=True)
    inner = F.linear(x, weights["0.weight"], weights.get("0.bias")).tanh()
    out = F.linear(inner, weights["2.weight"], weights.get("2.bias"))
    upstream = torch.randn_like(out)
    out.backward(upstream)
    return x, out, upstream


@pytest.mark.world(1, 2, 3, 4)
@pytest.mark.parametrize(("gather", "scatter"), SWITCHES)
@settings(max_examples=8)
@given(
    inner=st.sampled_from([7, 1]),
    leading=st.sampled_from([(3,), (4, 2), (0,), (1,)]),
    bias=st.booleans(),
    frozen=st.sampled_from(["", "input", "weights"]),
)
def test_rings_equal_plain_torch(mesh, gather, scatter, inner, leading, bias, frozen):
    layers = pair(mesh.tp, gather, scatter, inner=inner, bias=bias)
    weights = randomize(layers)
    x, expected, upstream = reference(weights, (leading[0] * mesh.tp.size, *leading[1:]))
    layers.requires_grad_(frozen != "weights")
    local = mine(x, mesh.tp).requires_grad_(frozen != "input")
    out = layers(local)
    out.backward(mine(upstream, mesh.tp))
    assert_exact(out, mine(expected, mesh.tp))
    assert_exact(local.grad, None if frozen == "input" else mine(x.grad, mesh.tp))
    assert_local_grads(layers, weights)


@pytest.mark.world(2, 3)
@pytest.mark.parametrize(("gather", "scatter"), SWITCHES)
def test_weight_gradients_are_put_off_and_accumulate(mesh, gather, scatter):
    layers = pair(mesh.tp, gather, scatter)
    weights, queue = randomize(layers), WeightGradQueue()
    for _ in range(2):
        x, _, upstream = reference(weights, (12,))
        with queue.collecting():
            out = layers(mine(x, mesh.tp).requires_grad_())
        out.backward(mine(upstream, mesh.tp))
    assert layers[0].weight.grad is None
    queue.run()
    assert_local_grads(layers, weights)


@pytest.mark.world(2, 3, 4)
def test_each_transfer_is_in_flight_during_a_matmul_and_the_bytes_are_the_same(mesh, monkeypatch):
    x = torch.randn(3, 5, dtype=torch.float64, requires_grad=True)
    whole, ringed = pair(mesh.tp, False, False), pair(mesh.tp)
    ringed(x)
    with comm.trace() as plain:
        whole(x).sum().backward()
    with comm.trace() as trace:
        for name in ("output", "input_grad", "weight_grad"):

            def noted(*args, product=getattr(Gemm, name), **options):  # noqa: B008
                trace.events.append(comm.Event("matmul", -1))
                return product(*args, **options)

            monkeypatch.setattr(Gemm, name, noted)
        ringed(x).sum().backward()
    kinds = [event.kind for event in trace.events]
    starts = [at for at, kind in enumerate(kinds) if kind == "exchange"]
    assert set(kinds) == {"exchange", "matmul", "wait"}
    assert len(starts) == 5 * max(mesh.tp.size - 1, 2)  # Two ranks send halves.
    ends = {event.handle: at for at, event in enumerate(trace.events) if event.kind == "wait"}
    assert all("matmul" in kinds[at : ends[trace.events[at].handle]] for at in starts)
    assert trace.bytes_sent() == plain.bytes_sent()


@pytest.mark.world(2, 3)
def test_at_most_a_third_of_the_rows_are_multiplied_with_nothing_in_flight(mesh, monkeypatch):
    layers, x, exposed = pair(mesh.tp), torch.randn(4, 5, dtype=torch.float64), []
    output = Gemm.output

    def noted(gemm, rows, *others):
        if 2 * sum(event.kind == "wait" for event in trace.events) == len(trace.events):
            exposed.append(len(rows))
        return output(gemm, rows, *others)

    monkeypatch.setattr(Gemm, "output", noted)
    with comm.trace() as trace:
        layers(x)
    assert exposed == [{2: 2, 3: 4}[mesh.tp.size]] * 2


@pytest.mark.world(2)
def test_each_switch_replaces_only_its_own_collective(mesh):
    for gather, scatter in itertools.product([False, True], repeat=2):
        layers = pair(mesh.tp, gather, scatter)
        with comm.trace() as trace:
            layers(torch.randn(3, 5, dtype=torch.float64))
        assert (trace.count("all_gather"), trace.count("reduce_scatter")) == (not gather, not scatter)


@pytest.mark.world(2)
@pytest.mark.parametrize("recompute", ["selective", "full"])
def test_a_model_trains_as_one_process_does(mesh, recompute):
    ids = torch.randint(QWEN.vocab_size, (2, 7))

    def trained(mesh, **options):
        model = models.build(QWEN, mesh=mesh, dtype=torch.float64, **options)
        optimizer = DistributedOptimizer(model, torch.optim.SGD, mesh=mesh, lr=0.1)
        with comm.trace() as trace:
            for _ in range(2):
                model(ids, targets=ids).loss_sum.backward()
        optimizer.step()
        return pc.full_state_dict(model), trace.count("exchange")

    weights, transfers = trained(mesh, overlap_gather=True, overlap_scatter=True, recompute=recompute)
    assert transfers
    assert_exact(weights, trained(None)[0])


@pytest.mark.world(2)
@pytest.mark.parametrize("way", ["autocast", "compile"])
def test_autocast_and_the_compiler_give_the_plain_results(mesh, way):
    layers = pair(mesh.tp, dtype=torch.float32)
    weights = {name: w.detach().double().requires_grad_() for name, w in randomize(layers).items()}
    x, expected, upstream = reference(weights, (12,))
    local = mine(x, mesh.tp).float().requires_grad_()
    with torch.autocast("cpu", enabled=way == "autocast"):
        out = (torch.compile(layers, backend="aot_eager", fullgraph=True) if way == "compile" else layers)(
            local
        )
    out.backward(mine(upstream, mesh.tp).to(out.dtype))
    tolerance = 0.03 if way == "autocast" else 1e-5
    assert out.dtype == (torch.bfloat16 if way == "autocast" else torch.float32)
    assert_relative(out, mine(expected, mesh.tp), tolerance)
    assert_relative(local.grad, mine(x.grad, mesh.tp), tolerance)
    for name, grad in pc.full_grads(layers).items():
        assert_relative(grad, weights[name].grad, tolerance)


@pytest.mark.world(2)
def test_overlap_needs_sequence_parallelism(mesh):
    with pytest.raises(pc.ConfigError, match="sequence_parallel=False"):
        tp.RowParallelLinear(4, 4, group=mesh.tp, overlap_scatter=True)
    with pytest.raises(pc.ConfigError, match="sequence_parallel=False"):
        models.build(QWEN, mesh=mesh, sequence_parallel=False, overlap_gather=True)
