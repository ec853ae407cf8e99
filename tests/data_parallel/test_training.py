"""The distributed optimizer gives the weights and norms of one process."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import parallel_core as pc
from parallel_core import comm, testing
from parallel_core import tensor_parallel as tp
from parallel_core._autograd.grad_owners import accumulated_grad, hold_grads, release_grads
from parallel_core.data_parallel import DistributedOptimizer, clip_grad_norm_, grad_norm
from tests.data_parallel.training import (
    ADAM,
    assert_same_weights,
    backward,
    decoder,
    grads_of,
    mlp,
    pair,
    reference_backward,
    rows,
    train,
)
from tests.harness.compare import assert_exact
from tests.harness.configs import CONFIGS

DOUBLE = {"dtype": torch.float64}


def five_steps(mesh, name, *, overlap, **options):
    model, weights = decoder(CONFIGS[name], mesh)
    ours = DistributedOptimizer(
        model, torch.optim.AdamW, mesh=mesh, max_grad_norm=0.2, bucket_bytes=12_000, **ADAM, **options
    )
    plain = torch.optim.AdamW(weights.values(), **ADAM)
    for step in range(5):
        backward(model, ours, mesh, step, overlap=overlap)
        reference_backward(weights, CONFIGS[name], step)
        if step == 1:
            assert_exact(pc.full_grads(model, mesh=mesh), grads_of(weights))
        norm = nn.utils.clip_grad_norm_(weights.values(), 0.2).item()
        for optimizer in (ours, plain):
            optimizer.step()
            optimizer.zero_grad()
        assert norm > 0.2
        assert ours.grad_norm == pytest.approx(norm, rel=1e-10)
    assert_exact(pc.full_state_dict(model), weights)
    testing.assert_copies_equal(model, mesh=mesh)


@pytest.mark.world(2, 3, 4)
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("overlap_gather", [False, True])
def test_five_steps_equal_one_process(mesh, make_mesh, overlap, overlap_gather):
    mesh = make_mesh(tp=2 if mesh.world.size == 4 else 1)
    # GPT-2 reads a tied embedding and a fused bias from outside their modules; Qwen copies a key/value head.
    name = "gpt2" if overlap == overlap_gather else "qwen"
    five_steps(mesh, name, overlap=overlap, overlap_gather=overlap_gather, fused=True)


@pytest.mark.world(1, 2)
def test_five_steps_with_no_data_parallelism(mesh):
    five_steps(mesh, "qwen", overlap=True, overlap_gather=True)


@pytest.mark.world(4)
def test_five_steps_with_whole_state(make_mesh):
    five_steps(make_mesh(tp=2), "qwen", overlap=True, shard_state=False)


@pytest.mark.world(1, 3)
@pytest.mark.parametrize(
    ("kind", "inner", "options"),
    [
        ("SGD", {"lr": 0.01, "momentum": 0.9, "dampening": 0.5}, {}),
        ("Adagrad", {"lr": 0.1}, {}),
        ("NAdam", {"lr": 0.1}, {}),
        ("Adafactor", {"lr": 0.1}, {"shard_state": False}),
    ],
)
def test_other_optimizers(make_mesh, kind, inner, options):
    model, ours, twin, plain = pair(make_mesh(), getattr(torch.optim, kind), inner, **options)
    train(model, ours, make_mesh(), range(3))
    train(twin, plain, None, range(3))
    assert_same_weights(model, twin)


@pytest.mark.world(1, 2)
def test_groups_and_schedulers(make_mesh):
    def groups(model):
        return [{"params": model[0].parameters(), "weight_decay": 0.0}, {"params": model[2].parameters()}]

    model, twin = mlp(), mlp()
    ours = DistributedOptimizer(
        model, torch.optim.AdamW, mesh=make_mesh(), param_groups=groups(model), **ADAM
    )
    plain = torch.optim.AdamW(groups(twin), **ADAM)
    for module, optimizer, mesh in ((model, ours, make_mesh()), (twin, plain, None)):
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02], total_steps=8)
        for step in range(4):
            train(module, optimizer, mesh, [step])
            scheduler.step()
    assert_same_weights(model, twin)


@pytest.mark.world(1, 2)
def test_microbatches_of_unequal_size_give_the_sum_and_no_mean_of_means(make_mesh):
    mesh = make_mesh()
    model, ours, twin, plain = pair(mesh, torch.optim.SGD, {"lr": 1.0})
    x, targets = torch.randn(8, 5, **DOUBLE), torch.randint(3, (8,))
    parts = [slice(0, 1), slice(1, 8), slice(8, 8)]
    for part in parts[mesh.dp.rank :: mesh.dp.size]:
        (F.cross_entropy(model(x[part]), targets[part], reduction="sum") / 8).backward()
    F.cross_entropy(twin(x), targets).backward()
    ours.step()
    plain.step()
    assert_same_weights(model, twin)


class Unfriendly(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(11, 5, sparse=False)
        self.always, self.sometimes, self.never, self.frozen = (nn.Linear(5, 5) for _ in range(4))
        self.frozen.requires_grad_(False)
        self.scalar, self.empty = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.empty(0, 3))
        self.double()

    def forward(self, x, branch):
        x = self.frozen(self.always(x + self.table(torch.tensor(3)))) * self.scalar + self.empty.sum()
        return (self.sometimes(x) if branch else x).square().sum()


@pytest.mark.world(1, 2, 3)
@pytest.mark.parametrize("overlap", [False, True])
def test_frozen_and_unused_parameters_are_treated_as_plain_adamw_does(make_mesh, overlap):
    mesh, model, twin = make_mesh(), Unfriendly(), Unfriendly()
    model.table.sparse = True
    ours = DistributedOptimizer(model, torch.optim.AdamW, mesh=mesh, bucket_bytes=1, **ADAM)
    plain = torch.optim.AdamW(twin.parameters(), **ADAM)
    for step in range(4):
        # One rank takes the branch, in every other step; in the last step, one rank has no backward at all.
        working = range(mesh.dp.size - (step == 3 and mesh.dp.size > 1))
        with ours.last_backward() if overlap else nullcontext():
            if mesh.dp.rank in working:
                model(rows(step + mesh.dp.rank), branch=step % 2 and mesh.dp.rank == 0).backward()
        for rank in working:
            twin(rows(step + rank), branch=step % 2 and rank == 0).backward()
        for optimizer in (ours, plain):
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(model, twin)
    states = ours._parameter_states()
    assert model.frozen.weight not in states
    assert not states[model.never.weight].scalars
    assert states[model.sometimes.weight].scalars["step"] == 2


class MixedUses(nn.Module):
    """A partial parameter that also gets complete gradients, beside one whose record nobody declared."""

    def __init__(self, group):
        super().__init__()
        self.group, self.record = group, pc.Sharding.replicated((5,), partial_over=group)
        self.gain, self.private = (nn.Parameter(torch.linspace(1, 2, 5, **DOUBLE)) for _ in range(2))

    def shardings(self):
        return {"gain": self.record}

    def forward(self, x):
        mine = x.tensor_split(self.group.size)[self.group.rank]
        deferred, private = self.record.complete_grad(self.gain), self.record.complete_grad(self.private)
        part = (mine * deferred * private).sin().sum() + (
            mine * tp.sum_grads(self.gain, self.group)
        ).cos().sum()
        return tp.sum_partials(part, self.group) + self.gain.square().sum()


@pytest.mark.world(2)
@pytest.mark.parametrize("how", ["eager", "compiled", "hooked"])
def test_a_deferred_sum_adds_to_gradients_that_are_complete_already(mesh, how):
    model, twin = MixedUses(mesh.tp), MixedUses(pc.Group())
    optimizer = DistributedOptimizer(model, torch.optim.SGD, mesh=mesh, lr=0.1)
    if how == "hooked":
        for module in (model, twin):
            module.gain.register_hook(torch.tanh)
    forward = torch.compile(model, backend="aot_eager", fullgraph=True) if how == "compiled" else model
    assert_exact(*(torch.autograd.grad(module(rows(9)), module.gain) for module in (model, twin)))
    model(rows(8)).backward()
    model.zero_grad(set_to_none=False)
    for step, call in enumerate([forward, model]):
        call(rows(step)).backward()
        twin(rows(step)).backward()
    assert_exact(pc.full_grads(model), grads_of(dict(twin.named_parameters())))
    optimizer.step()
    torch.optim.SGD(twin.parameters(), lr=0.1).step()
    assert_same_weights(model, twin)


@pytest.mark.world(2)
def test_a_held_gradient_is_reduced_only_once_released(make_mesh):
    mesh = make_mesh()
    model, ours, twin, plain = pair(mesh, bucket_bytes=1)
    with ours.last_backward(), comm.trace() as trace:
        hold_grads(model.parameters())
        for step in range(2):
            model(rows(step, mesh)).square().sum().backward()
            twin(rows(step)).square().sum().backward()
        accumulated_grad(model[0].bias).mul_(3)
        twin[0].bias.grad.mul_(3)
        assert trace.count("reduce_scatter") == 0
        release_grads(model[2].parameters())
        assert trace.count("reduce_scatter") == 2
        release_grads(model[0].parameters())
        assert trace.count("reduce_scatter") == 4
    ours.step()
    plain.step()
    assert_same_weights(model, twin)


class Experts(nn.Module):
    """A dense weight, and one expert on each ep rank."""

    def __init__(self, mesh):
        super().__init__()
        self.dense, self.expert = (nn.Parameter(torch.zeros(4, **DOUBLE)) for _ in range(2))
        box = pc.Box((4,), (0,), (4,), name=f"experts.{mesh.ep.rank}")
        self.record = pc.Sharding((box,), split_over=(mesh.ep,), expert=True)

    def shardings(self):
        return {"expert": self.record}


@pytest.mark.world(2, 4)
def test_clipping_does_not_depend_on_where_experts_are(make_mesh):
    mesh = make_mesh(ep=2)
    model, twin = Experts(mesh), Experts(mesh)
    optimizer = DistributedOptimizer(model, torch.optim.SGD, mesh=mesh, lr=1.0, max_grad_norm=6.5)
    dense, expert = 6.0, (1.5, 2.0)[mesh.ep.rank]
    (dense / mesh.dp.size * model.dense + expert / mesh.expert_dp.size * model.expert).sum().backward()
    optimizer.step()
    assert optimizer.grad_norm == pytest.approx(13, rel=1e-12)
    expected = {"dense": -3.0, "experts.0": -0.75, "experts.1": -1.0}
    assert {name: t.mean().item() for name, t in pc.full_state_dict(model).items()} == pytest.approx(expected)
    (dense * twin.dense + expert * twin.expert).sum().backward()
    assert grad_norm(twin, mesh=mesh).item() == pytest.approx(13, rel=1e-12)


class Awkward(nn.Module):
    """Columns that are copies, beside columns that are split, beside padding."""

    def __init__(self, group):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(9, 6, **DOUBLE))
        shared = pc.Box((9, 2), (0, 0), (9, 2), name="shared")
        own = pc.Box((9, 3 * group.size), (0, 3 * group.rank), (9, 3), name="own", local_start=(0, 2))
        self.record = pc.Sharding((shared, own), split_over=(group,))

    def shardings(self):
        return {"weight": self.record}


@pytest.mark.world(2, 4)
def test_the_norm_counts_each_logical_element_once(make_mesh):
    mesh = make_mesh(tp=2)
    model = nn.ModuleList([decoder(CONFIGS["qwen"], mesh)[0], Awkward(mesh.tp), mlp()])
    expected = sum(tensor.numel() for tensor in pc.full_state_dict(model).values()) ** 0.5
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    assert grad_norm(model, mesh=mesh).item() == pytest.approx(expected, rel=1e-12)
    optimizer = DistributedOptimizer(model, torch.optim.SGD, mesh=mesh, lr=1.0)
    optimizer.step()
    assert optimizer.grad_norm == pytest.approx(expected * mesh.dp.size, rel=1e-12)


@pytest.mark.world(1, 2)
def test_clipping_for_plain_optimizers_equals_torch_and_never_syncs(mesh):
    model, weights = decoder(CONFIGS["qwen"], mesh)
    backward(model, None, mesh, 0)
    reference_backward(weights, CONFIGS["qwen"], 0)
    with comm.count_host_syncs() as syncs:
        norm = clip_grad_norm_(model, 0.5, mesh=mesh)
    assert not syncs
    assert_exact(norm, nn.utils.clip_grad_norm_(weights.values(), 0.5))
    assert_exact(pc.full_grads(model), grads_of(weights))


class Stage(nn.Module):
    """Both stages hold `table`, after different amounts of their own."""

    def __init__(self, mesh):
        super().__init__()
        self.group = mesh.pp
        self.own = nn.ModuleDict({str(mesh.pp.rank): nn.Linear(3, 2 + 5 * mesh.pp.rank)})
        self.table = nn.Embedding(13, 3)

    def spread_over(self):
        return (self.group,)


@pytest.mark.world(4)
@pytest.mark.parametrize("layout", [{"tp": 2}, {"pp": 2}])
def test_copies_start_equal_and_a_drift_is_named(make_mesh, layout):
    mesh = make_mesh(**layout)
    torch.manual_seed(mesh.world.rank)
    model = Stage(mesh)
    model.table.register_buffer("statistics", torch.randn(3))
    model.table.frozen = nn.Parameter(torch.randn(3), requires_grad=False)
    with pytest.raises(AssertionError, match=r"table.weight differs between ranks \[0\] and \[1\] and \[2\]"):
        testing.assert_copies_equal(model, mesh=mesh)
    optimizer = DistributedOptimizer(model, torch.optim.AdamW, mesh=mesh, fused=True)
    for step in range(3):
        testing.assert_copies_equal(model, mesh=mesh)
        torch.manual_seed(step + 10 * mesh.dp.rank)
        (model.table.weight * torch.randn(13, 3)).sum().backward()
        optimizer.step()
    testing.assert_copies_equal(model, mesh=mesh)
    model.table.weight.grad = torch.ones(13, 3)
    optimizer.step()
    assert optimizer.grad_norm == pytest.approx(2 * 39**0.5)
    if mesh.world.rank == 3:
        model.table.weight.data[5, 1] = model.table.weight.data[5, 1].nextafter(torch.tensor(9.0))
    with pytest.raises(
        AssertionError, match=r"apart: table.weight differs between ranks \[0, 1, 2\] and \[3\]\.$"
    ):
        testing.assert_copies_equal(model, mesh=mesh)


@pytest.mark.world(2)
def test_a_weight_in_flight_is_never_read_stale(make_mesh):
    mesh = make_mesh()
    model, ours, twin, plain = pair(mesh, overlap_gather=True)
    kept = list(model.parameters())
    readers = [
        lambda module: module.state_dict(),
        lambda module: copy.deepcopy(module).state_dict(),
        lambda module: module.eval()(rows(0)),
        lambda module: module[2].weight.data.clone(),
        lambda module: torch.cat([p.flatten() for p in (kept if module is model else module.parameters())]),
        pc.full_state_dict,
    ]
    for step, read in enumerate(readers):
        train(twin, plain, None, [step])
        with comm.trace() as trace:
            train(model, ours, mesh, [step])
            model.zero_grad()
        assert trace.events[-1].kind == "all_gather"
        assert_exact(read(model), read(twin))
    assert all(type(p) is nn.Parameter for p in [*kept, *copy.deepcopy(model).parameters()])


@pytest.mark.world(2)
@pytest.mark.parametrize("when", ["before", "in place", "after"])
def test_a_compiled_model_waits_for_the_gather_and_is_not_compiled_again(make_mesh, when):
    mesh, model, twin, graphs = make_mesh(), mlp(), mlp(), []
    torch.compiler.reset()

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = model

        def forward(self, x):
            return self.inner(x)

    outer = Wrapper()
    if when == "in place":
        outer.compile(backend=backend, fullgraph=True)
    elif when == "before":
        outer = torch.compile(outer, backend=backend, fullgraph=True)
    ours = DistributedOptimizer(
        outer, torch.optim.AdamW, mesh=mesh, overlap_gather=True, bucket_bytes=200, **ADAM
    )
    outer = torch.compile(outer, backend=backend) if when == "after" else outer
    train(outer, ours, mesh, range(3))
    settled = len(graphs)
    train(outer, ours, mesh, range(3, 6))
    train(twin, torch.optim.AdamW(twin.parameters(), **ADAM), None, range(6))
    assert_same_weights(model, twin)
    assert len(graphs) == (settled if when == "after" else 1)
