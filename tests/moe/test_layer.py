"""The whole layer against a loop over experts, and exact counts of what it sends and allocates."""

import copy
import math
import os

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import parallel_core as pc
from parallel_core import comm, moe, transformer
from parallel_core._autograd.weight_grads import WeightGradQueue
from parallel_core.comm.collectives import all_reduce
from tests.harness.compare import assert_exact, assert_relative, randomize
from tests.harness.experts import mixture

WORLD = int(os.environ.get("WORLD_SIZE", "1"))
HIDDEN = 6
LAYOUTS = {
    1: [{}],
    2: [{"ep": 2}, {"tp": 2}, {"tp": 2, "ep": 2}, {"expert_tp": 2}, {"cp": 2, "ep": 2}],
    3: [{"ep": 3}, {"ep": 3, "node_size": 2}],
    4: [
        {"ep": 4},
        {"ep": 4, "node_size": 2},
        {"ep": 2},
        {"tp": 2, "ep": 2, "expert_tp": 2},
        {"tp": 2, "cp": 2, "ep": 2},
    ],
}
OPTIONS = [
    {},
    {"scoring": "sigmoid", "z_loss": 0.1, "bias_rate": 0.01, "shared": True, "chunks": 3},
    {"scoring": "sigmoid", "renormalize": False, "activation": "relu", "capacity": 40},
    {
        "renormalize": False,
        "gated": False,
        "activation": "gelu",
        "bias": True,
        "capacity_factor": 9.0,
        "chunks": 2,
    },
    {"bias": True, "logit_bias": True, "swiglu_alpha": 1.702, "swiglu_limit": 0.5, "swiglu_offset": 1.0},
    {"scoring": "sigmoid", "score_before_experts": True, "bias": True, "shared": True, "shared_gate": True},
]
GROUPED = {"expert_groups": 3, "top_groups": 2, "route_scale": 2.5, "scoring": "sigmoid", "choice_bias": True}
EVERYTHING = OPTIONS[4] | OPTIONS[5] | GROUPED


def build(mesh, experts=5, top_k=2, *, shared=False, sequence_parallel=False, dtype=torch.float64, **options):
    common = {"sequence_parallel": sequence_parallel, "dtype": dtype}
    if shared:
        options["shared"] = transformer.MLP(HIDDEN, 4, group=mesh.tp, activation="silu", gated=True, **common)
    groups = {"group": mesh.ep, "tp_group": mesh.tp, "cp_group": mesh.cp, "expert_tp_group": mesh.expert_tp}
    return moe.MoE(HIDDEN, 7, experts, top_k, **groups, **common, **options)


def tokens(*shape, seed=0, dtype=torch.float64):
    return torch.randn(
        *shape, HIDDEN, dtype=dtype, generator=torch.Generator().manual_seed(seed)
    ).requires_grad_()


def total(x, group):
    return all_reduce(x.detach().clone(), group).wait()


@pytest.mark.sampled(4)
@pytest.mark.world(1, 2, 3, 4)
@pytest.mark.parametrize(
    ("layout", "sequence_parallel"),
    [(layout, split) for layout in LAYOUTS.get(WORLD, []) for split in (False, True)[: layout.get("tp", 1)]],
    ids=str,
)
@settings(max_examples={1: 20, 2: 5}.get(WORLD, 2))
@given(
    experts=st.integers(2, 6),
    top_k=st.integers(1, 6),
    # For each data rank, each token's sequence; -1 is padding.
    batches=st.lists(st.lists(st.integers(-1, 2), max_size=11), min_size=4, max_size=4),
    options=st.sampled_from(OPTIONS),
)
@example(experts=1, top_k=1, batches=[[0, 0, 1], [], [-1], []], options=OPTIONS[0])
@example(experts=3, top_k=2, batches=[[0, 0, -1, 1, 1, 1, 2], [1] * 5, [], [0]], options=OPTIONS[1])
@example(experts=5, top_k=3, batches=[[0, 1, 1, 0, 0], [], [2] * 4, [0]], options=OPTIONS[2])
@example(experts=5, top_k=2, batches=[[0] * 5 + [-1] * 3, [1] * 3, [0], []], options=OPTIONS[3])
@example(experts=6, top_k=5, batches=[[0, -1, 1, 1, 2], [], [0] * 3, [-1]], options=OPTIONS[1])
@example(experts=4, top_k=3, batches=[[0, 0, -1, 1, 1], [2] * 3, [], [0]], options=OPTIONS[4])
@example(experts=9, top_k=3, batches=[[0, 0, 1, -1, 1, 1, 2], [], [0] * 3, [1]], options=EVERYTHING)
@example(experts=2, top_k=2, batches=[[0, 0, 1, -1], [], [0] * 3, [1]], options=OPTIONS[5] | {"chunks": 2})
@example(
    experts=6,
    top_k=1,
    batches=[[0, 0, 1, -1, 1, 1, 2], [1] * 3, [], [1]],
    options=EVERYTHING | {"choice_bias": False, "top_groups": 1, "renormalize": False, "capacity": 12},
)
def test_equals_a_loop_over_experts(make_mesh, layout, sequence_parallel, experts, top_k, batches, options):
    mesh, top_k = make_mesh(**layout), min(top_k, experts)
    layer = build(mesh, experts, top_k, sequence_parallel=sequence_parallel, **options)
    weights = randomize(layer)
    batches = [
        batch + [-1] * (-len(batch) % (4 if sequence_parallel else 1)) for batch in batches[: mesh.dp.size]
    ]
    ids = [torch.tensor(batch, dtype=torch.int64) for batch in batches]
    xs = [tokens(len(batch), seed=rank) for rank, batch in enumerate(batches)]
    outs, aux, counts = [torch.zeros_like(x) for x in xs], 0, 0
    for x, some, out in zip(xs, ids, outs, strict=True):
        for sequence in range(3):
            out[some == sequence], loss, chosen = mixture(weights, x[some == sequence], top_k, **options)
            aux, counts = aux + loss, counts + chosen
    (sum(out.square().sum() for out in outs) + aux).backward()

    def share(whole):
        part = whole.tensor_split(mesh.cp.size)[mesh.cp.rank]
        return part.tensor_split(mesh.tp.size)[mesh.tp.rank] if sequence_parallel else part

    x, mine = share(xs[mesh.dp.rank]).detach().requires_grad_(), share(ids[mesh.dp.rank])
    result = layer(x, padding_mask=mine >= 0, sequence_ids=mine, num_sequences=3)
    out = result.output * (mine >= 0)[:, None] if "shared" in options else result.output
    (out.square().sum() + result.aux_loss_sum).backward()

    assert_exact([out, x.grad], [share(outs[mesh.dp.rank]), share(xs[mesh.dp.rank].grad)])
    assert_exact(
        [total(result.aux_loss_sum, mesh.dp_cp), total(result.tokens_per_expert, mesh.dp_cp)], [aux, counts]
    )
    assert result.dropped == 0
    for entry in pc._weights.logical.held_tensors(layer):
        if entry.tensor.requires_grad:
            summed = total(entry.tensor.grad, mesh.expert_dp if entry.sharding.expert else mesh.dp_cp)
            for box in entry.sharding.boxes:
                assert_exact({box.name: box.view(summed)}, {box.name: weights[box.name].grad[box.slices]})


@pytest.mark.world(2)
@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_rows_of_a_batch_are_sequences(mesh, batch_first, sequence_parallel):
    layer = build(mesh, batch_first=batch_first, sequence_parallel=sequence_parallel)
    weights, x = randomize(layer), tokens(4, 3)
    expected = sum(mixture(weights, row, 2)[1] for row in x.unbind(0 if batch_first else 1))
    assert_exact(layer(x.chunk(2)[mesh.tp.rank] if sequence_parallel else x).aux_loss_sum, expected)


@pytest.mark.world(2)
@pytest.mark.parametrize("recomputed", [False, True])
@pytest.mark.parametrize("trained", ["x", "router", "experts", "shared", "nothing"])
@pytest.mark.parametrize("top_k", [1, 3])
def test_frozen_parts_and_a_rank_with_no_tokens(make_mesh, top_k, trained, recomputed):
    mesh = make_mesh(ep=2)
    layer = build(mesh, top_k, top_k, shared=True, renormalize=False, scoring="sigmoid", chunks=top_k)
    weights, x = randomize(layer), tokens(3)
    mixture(weights, x, top_k, renormalize=False, scoring="sigmoid")[0].sum().backward()
    for name, parameter in layer.named_parameters():
        parameter.requires_grad_(name.startswith(trained))
    mine = x.detach().requires_grad_(trained == "x") if mesh.ep.rank else x.detach()[:0]
    wanted = []
    layer.experts.register_forward_pre_hook(lambda _, inputs: wanted.append(inputs[0].requires_grad))
    out = (checkpoint(layer, mine, use_reentrant=False) if recomputed else layer(mine)).output
    assert (out.requires_grad, wanted) == (trained != "nothing", [trained == "x"] * top_k)
    if out.requires_grad:
        out.sum().backward()
    grads = pc.full_grads(layer, mesh=mesh)
    assert_exact(grads, {name: weight.grad for name, weight in weights.items() if name.startswith(trained)})
    if mine.requires_grad:
        assert_exact(mine.grad, x.grad)


@pytest.mark.world(2)
def test_idle_experts_get_zero_gradients(make_mesh):
    mesh = make_mesh(ep=2)
    layer = build(mesh, 4, 1, bias_rate=0.1)
    layer.router.bias[0] = 10
    layer(tokens(5 * mesh.ep.rank)).output.sum().backward()
    busy = [bool(grad.any()) for grad in layer.experts.up_weight.grad]
    assert busy == [expert == 0 for expert in layer.dispatcher.local_experts]


@pytest.mark.world(2)
@pytest.mark.lenient
@pytest.mark.parametrize(
    ("limits", "exchanges"),
    [
        ({}, 1),
        ({"top_k": 3, "dtype": torch.float32}, 1),
        ({"capacity_factor": 1.0}, 1),
        ({"capacity": 3}, 0),
        ({"experts": 6, **EVERYTHING}, 1),
        ({"experts": 6, "capacity": 3, **EVERYTHING}, 0),
    ],
)
def test_collectives_and_host_syncs(make_mesh, limits, exchanges):
    layer, x = build(make_mesh(ep=2), z_loss=0.1, bias_rate=0.1, **limits), tokens(2, 8)
    x = x.to(layer.router.weight.dtype)
    with comm.count_host_syncs() as syncs:
        with comm.trace() as forward:
            result = layer(x, padding_mask=torch.arange(8).expand(2, 8) < 6)
        with comm.trace() as backward:
            (result.output.sum() + result.aux_loss_sum).backward()
    started = [
        [event.kind for event in trace.events if event.kind != "wait"] for trace in (forward, backward)
    ]
    assert started == [["all_gather"] * exchanges + ["all_to_all"] * 2, ["all_to_all"] * 2]
    assert len(syncs) == exchanges


@pytest.mark.world(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("count", [1, 9])
def test_a_token_with_more_choices_than_ranks_goes_once_to_each(make_mesh, count, autocast, dtype):
    mesh, stored = make_mesh(ep=2), torch.float32 if autocast else dtype
    layer, x = build(mesh, 6, 5, dtype=stored), tokens(count, seed=mesh.ep.rank, dtype=stored)
    alone = build(pc.Mesh.single(), 6, 5)
    pc.load_full_state_dict(alone, pc.full_state_dict(layer))
    with torch.autograd.set_detect_anomaly(True), comm.trace() as trace:
        with torch.autocast("cpu", dtype, enabled=autocast and dtype != torch.float32):
            out = layer(x).output
        actual = out, *torch.autograd.grad(out.sum(), [x, layer.router.weight])
    out = alone(x.double()).output
    expected = out, *torch.autograd.grad(out.sum(), [x, alone.router.weight])
    for pair in zip(actual, expected, strict=True):
        assert_relative(*pair, 16 * torch.finfo(dtype).eps)
    row, payload = HIDDEN * dtype.itemsize, 64  # Five weights and five ids of 4 bytes, and padding.
    sent = [event.bytes_sent for event in trace.events if event.kind == "all_to_all"]
    assert sent == [count * (row + payload), count * row, count * row, count * (row + payload)]


@pytest.mark.world(2)
def test_dropped_tokens_are_reported_over_tp(mesh):
    layer = build(mesh, 2, 1, bias_rate=0.1, capacity=4)
    layer.router.bias[0] = 10
    result = layer(tokens(10))
    assert (result.dropped, result.tokens_per_expert.tolist()) == (2, [10, 0])
    assert result.output.any(-1).tolist() == [True] * 4 + [False] + [True] * 4 + [False]


@pytest.mark.parametrize("limit", [{"capacity": 4}, {"capacity_factor": 0.5}], ids=str)
def test_a_dropped_choice_adds_no_bias_though_its_weight_came_before_the_expert(limit):
    options = {"bias": True, "score_before_experts": True, "scoring": "sigmoid"}
    layer, x = build(pc.Mesh.single(), 2, 2, **options, **limit), tokens(9)
    expected = mixture(randomize(layer), x[1:5], 2, **options)[0]
    result = layer(x, padding_mask=torch.arange(9) > 0)
    assert_exact(result.output, torch.nn.functional.pad(expected, (0, 0, 1, 4)))
    assert result.dropped == 8


@pytest.mark.world(1, 2)
def test_nothing_grows_with_tokens_times_experts_times_hidden(make_mesh):
    count, experts, hidden, sizes = 256, 32, 32, []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            sizes.extend(
                x.untyped_storage().nbytes() for x in tree_leaves(result) if isinstance(x, torch.Tensor)
            )
            return result

    layer = moe.MoE(hidden, 8, experts, 2, group=make_mesh(ep=WORLD).ep)
    with Watch():
        result = layer(torch.randn(count, hidden, requires_grad=True))
        (result.output.sum() + result.aux_loss_sum).backward()
    assert 2 * count * hidden * 4 <= max(sizes) <= 3 * count * hidden * 4


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("options", [*OPTIONS, {"top_k": 3}, {"experts": 6, **GROUPED}], ids=str)
def test_nan_scores_stay_with_their_token(make_mesh, options):
    layer, x = build(make_mesh(ep=WORLD), **options), tokens(5).detach()
    expected = layer(x).output
    x[2] = math.nan
    result = layer(x)
    assert result.output[2].isnan().all()
    assert_exact(result.output[[0, 1, 3, 4]], expected[[0, 1, 3, 4]])
    layer.router.weight.detach().fill_(math.nan)
    result = layer(x)
    result.output.sum().backward()
    assert result.tokens_per_expert.sum() == 5 * options.get("top_k", 2)


@pytest.mark.world(3)
def test_one_seed_gives_the_same_experts_where_a_rank_has_none(make_mesh):
    layers = [build(mesh, 2, bias=True, device="meta") for mesh in (pc.Mesh.single(), make_mesh(ep=3))]
    for layer in layers:
        pc.initialize(layer, seed=3)
    alone, spread = map(pc.full_state_dict, layers)
    assert_exact(spread, alone)
    assert not torch.equal(alone["experts.0.up.weight"], alone["experts.1.up.weight"])
    assert alone["experts.1.down.weight"].abs().max() <= 7**-0.5
    assert_exact(copy.deepcopy(layers[1])(tokens(4)).output, layers[0](tokens(4)).output)


@pytest.mark.world(2)
def test_ddp_serves_copies_of_the_experts_and_is_refused_for_different_ones(make_mesh):
    mesh = make_mesh()
    copies = torch.nn.parallel.DistributedDataParallel(build(mesh, 4))
    weights, x = randomize(copies), tokens(6)
    (mixture(weights, x, 2)[0].sum() / 2).backward()
    copies(x.chunk(2)[mesh.dp.rank]).output.sum().backward()
    assert_exact(pc.full_grads(copies), {name: weight.grad for name, weight in weights.items()})
    with pytest.raises(pc.LayoutError, match="DistributedOptimizer"):
        torch.nn.parallel.DistributedDataParallel(build(make_mesh(ep=2), 4))


@pytest.mark.world(2)
def test_fsdp2_serves_copies_of_the_experts_and_is_refused_for_different_ones(make_mesh):
    mesh = make_mesh()
    ranks = DeviceMesh.from_group(mesh.dp.process_group, "cpu")
    copies, spread = (fully_shard(build(m, 4), mesh=ranks) for m in (mesh, make_mesh(ep=2)))
    weights, x = randomize(copies), tokens(6)
    (mixture(weights, x, 2)[0].sum() / 2).backward()
    copies(x.chunk(2)[mesh.dp.rank]).output.sum().backward()
    assert_exact(pc.full_grads(copies), {name: weight.grad for name, weight in weights.items()})
    with pytest.raises(pc.LayoutError, match="FSDP2 treats"):
        spread(x)


def test_expert_weight_gradients_wait_in_the_queue():
    layer, x, queue = build(pc.Mesh.single()), tokens(9), WeightGradQueue()
    weights = randomize(layer)
    mixture(weights, x.detach(), 2)[0].sum().backward()
    with queue.collecting():
        out = layer(x).output
    out.sum().backward()
    assert x.grad.any()
    assert [weight.grad for weight in layer.experts.parameters()] == [None, None]
    queue.run()
    assert_exact(pc.full_grads(layer), {name: weight.grad for name, weight in weights.items()})


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("gated", [False, True])
def test_flops_are_those_that_torch_counts_on_one_rank(mesh, gated):
    class Shared(torch.nn.Linear):
        def flops(self, length):
            return 2 * length * self.weight.numel()

    for options in ({}, {"shared": Shared(8, 8)}, {"shared": Shared(8, 8), "shared_gate": True}):
        alone, spread = (
            moe.MoE(8, 12, 5, 2, group=group, gated=gated, **options) for group in (None, mesh.world)
        )
        with FlopCounterMode(display=False) as counter:
            alone(torch.randn(7, 8))
        assert spread.flops(7) == counter.get_total_flops()


def test_autocast_leaves_the_router_in_fp32():
    layer, x = build(pc.Mesh.single(), dtype=torch.float32), tokens(20, dtype=torch.float32)
    expected = layer(x)
    with torch.autocast("cpu", torch.bfloat16):
        result = layer(x)
    assert (result.output.dtype, result.aux_loss_sum) == (torch.bfloat16, expected.aux_loss_sum)
    assert_relative(result.output, expected.output, 0.03)
    result.output.sum().backward()
    assert layer.experts.up_weight.grad.dtype == torch.float32


def test_bad_arguments_are_named():
    alone = pc.Mesh.single()
    layer, x, ids = build(alone), tokens(3), torch.tensor([0, 1, 2])
    for call, message in [
        (lambda: build(alone, 2, 3), "top_k=3 is more than the 2 experts"),
        (lambda: build(alone, scoring="tanh"), "scoring='tanh'"),
        (lambda: build(alone, z_loss=-1), "z_loss must be"),
        (lambda: build(alone, expert_groups=2), "5 experts can't form expert_groups=2"),
        (lambda: build(alone, 6, 3, expert_groups=3), "top_groups=1 can't serve top_k=3 .* Use 2 to 3"),
        (lambda: build(alone, top_groups=2), "Use 1 to 1"),
        (lambda: build(alone, route_scale=0), "route_scale must be"),
        (lambda: build(alone, shared_gate=True), "needs shared experts"),
        (lambda: build(alone, swiglu_limit=0), "limit must be a positive"),
        (lambda: build(alone, swiglu_limit=7, activation="gelu"), "need 'silu' and True"),
        (lambda: layer(x[0]), "two or three dimensions"),
        (lambda: layer(x[:, :2]), "needs 6 features"),
        (lambda: layer(x.float()), "Cast one"),
        (lambda: layer(x, padding_mask=ids), "padding_mask has dtype"),
        (lambda: layer(x, sequence_ids=ids), "together with sequence_ids"),
        (lambda: layer(x, sequence_ids=ids, num_sequences=2), "Raise num_sequences"),
    ]:
        with pytest.raises(pc.ParallelCoreError, match=message):
            call()
