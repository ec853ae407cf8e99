"""Habits from plain torch either keep their meaning or are refused. None changes a gradient silently."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import parallel_core as pc
from parallel_core import models, moe, testing
from parallel_core import tensor_parallel as tp
from parallel_core.data_parallel import DistributedOptimizer, grad_norm
from parallel_core.moe.experts import Experts
from tests.data_parallel.training import assert_same_weights, backward, decoder, mlp, pair, rows, train
from tests.harness.compare import assert_exact
from tests.harness.configs import CONFIGS

SGD, BF16 = torch.optim.SGD, torch.bfloat16


def half(**options):
    model = mlp(BF16)
    return model, DistributedOptimizer(model, SGD, mesh=None, lr=0.1, **options)


def run(model, step=0):
    model(rows(step, dtype=BF16)).square().sum().backward()


@pytest.mark.parametrize(
    "edit",
    [
        lambda grad: grad[0].zero_(),
        lambda grad: grad.__setitem__(0, 0),
        lambda grad: grad.data.__setitem__(0, 0),
        lambda grad: grad.fill_(1),
        lambda grad: setattr(grad, "data", torch.ones_like(grad)),
    ],
)
def test_an_edit_of_a_hidden_gradient_is_refused_and_loses_nothing(edit):
    (model, ours), (twin, other) = half(), half()
    run(model)
    edit(model[0].bias.grad)
    with pytest.raises(pc.InputError, match=r"\.grad of 0\.bias was written to"):
        ours.step()
    ours.step()
    train(twin, other, None, [0])
    assert_same_weights(model, twin)


@pytest.mark.parametrize(
    "discard",
    [
        lambda model: [parameter.grad.data.zero_() for parameter in model.parameters()],
        lambda model: SGD(model.parameters(), foreach=True).zero_grad(set_to_none=False),
        lambda model: (model.zero_grad(set_to_none=False), model.zero_grad()),
        lambda model: model.to(BF16).zero_grad(set_to_none=False),
    ],
)
def test_discarding_hidden_gradients_drops_those_and_no_others(discard):
    (model, ours), (twin, other) = half(), half()
    run(model, 7)
    discard(model)
    train(model, ours, None, [0])
    train(twin, other, None, [0])
    assert ours.grad_norm == other.grad_norm > 0
    assert_same_weights(model, twin)


def test_a_model_with_hidden_gradients_can_be_compiled():
    (model, _ours), (twin, _other) = half(), half()
    for module, later in ((model, torch.compile(model, backend="aot_eager", fullgraph=True)), (twin, twin)):
        run(module)
        run(later, 1)
    assert_exact(pc.full_grads(model), pc.full_grads(twin))


def test_an_assignment_to_grad_data_is_stepped():
    model, ours, twin, plain = pair(None, SGD, {"lr": 0.1})
    for module, optimizer in ((model, ours), (twin, plain)):
        module(rows(0)).square().sum().backward()
        for parameter in module.parameters():
            parameter.grad.data = parameter.grad.data / 4
        optimizer.step()
        optimizer.zero_grad()
        train(module, optimizer, None, [1])
    assert_same_weights(model, twin)


def test_gradients_still_add_up_in_fp32_after_a_cast_there_and_back():
    (model, ours), (twin, other) = half(), half()
    model.float().to(BF16)
    for module, optimizer in ((model, ours), (twin, other)):
        train(module, optimizer, None, [0])
        run(module, 1)
        run(module, 2)
    assert_exact(pc.full_grads(model), pc.full_grads(twin))


def test_zero_grad_drops_a_gradient_from_before_a_parameter_was_frozen():
    model, twin = mlp(), mlp()
    for module, make in ((model, lambda: DistributedOptimizer(model, SGD, mesh=None)), (twin, None)):
        module(rows(0)).sum().backward()
        module[0].requires_grad_(False)
        optimizer = make() if make else SGD(twin.parameters())
        optimizer.zero_grad()
        train(module, optimizer, None, [1])
    assert_same_weights(model, twin)
    testing.assert_copies_equal(model, mesh=None)


def test_deleting_state_resets_it():
    model, ours, twin, plain = pair(None)
    for module, optimizer in ((model, ours), (twin, plain)):
        train(module, optimizer, None, [0])
        del optimizer.state[module[0].weight]
        train(module, optimizer, None, [1, 2])
    assert_same_weights(model, twin)


def test_the_norm_of_a_full_bucket_keeps_its_digits():
    model = nn.ParameterList([torch.zeros(8 << 20)])
    model[0].grad = torch.randn(8 << 20) + 1
    assert grad_norm(model, mesh=None).item() == pytest.approx(model[0].grad.double().norm().item(), rel=2e-6)


def test_weights_may_be_rearranged_through_data():
    def rearranged(make):
        torch.manual_seed(0)
        model = nn.Sequential(*[nn.Linear(5, 5, dtype=torch.float64) for _ in range(3)])
        optimizer, (a, b, c) = make(model), (layer.weight for layer in model)
        a.data, b.data, c.data = b.data, a.data, c.data.t()
        frozen = model[0].bias.requires_grad_(False)
        frozen.data = torch.ones_like(frozen)
        train(model, optimizer, None, [0])
        frozen.requires_grad_()
        train(model, optimizer, None, [1])
        return model

    ours = rearranged(lambda model: DistributedOptimizer(model, SGD, mesh=None, lr=0.1))
    assert_same_weights(ours, rearranged(lambda model: SGD(model.parameters(), lr=0.1)))


def test_an_average_swapped_in_for_a_save_leaves_the_trained_weights():
    (model, ours), (twin, other) = half(), half()
    train(model, ours, None, [0])
    kept, model[0].weight.data = model[0].weight.data, torch.zeros_like(model[0].weight)
    ours.state_dict(), ours._parameter_states()
    model[0].weight.data = kept
    train(model, ours, None, [1])
    train(twin, other, None, [0, 1])
    assert_same_weights(model, twin)


class Custom(torch.optim.Optimizer):
    def __init__(self, groups, rule):
        super().__init__(groups, {})
        self.rule = rule

    def step(self):
        for weight in (p for group in self.param_groups for p in group["params"] if p.grad is not None):
            weight.data -= 1e-3 * self.rule(weight, weight.grad)


@pytest.mark.parametrize(
    "rule", [lambda w, g: g * w.norm() / g.norm(), lambda w, g: g - g.mean(-1, keepdim=True)]
)
def test_an_unknown_optimizer_that_is_not_element_wise_is_refused(rule):
    with pytest.raises(pc.ConfigError, match="Custom needs whole matrices"):
        DistributedOptimizer(mlp(), Custom, mesh=None, rule=rule)
    DistributedOptimizer(mlp(), Custom, mesh=None, rule=rule, shard_state=False)


@pytest.mark.parametrize("rule", [lambda w, g: g.sign() + w, lambda w, g: g + torch.randn_like(g)])
def test_an_unknown_element_wise_optimizer_is_accepted(rule):
    model, state = mlp(), torch.get_rng_state()
    optimizer = DistributedOptimizer(model, Custom, mesh=None, rule=rule)
    assert torch.equal(torch.get_rng_state(), state)
    train(model, optimizer, None, [0])
    assert not torch.equal(model[0].weight, mlp()[0].weight)


def test_a_function_that_makes_a_matrix_optimizer_is_refused_too():
    with pytest.raises(pc.ConfigError, match="Pass shard_state=False"):
        DistributedOptimizer(mlp(), lambda groups: torch.optim.Adafactor(groups), mesh=None)


@pytest.mark.world(2)
def test_two_optimizers_overlap_one_backward_when_a_rank_skips_a_branch(make_mesh):
    def build():
        torch.manual_seed(0)
        return nn.ModuleList(nn.Linear(5, 5, bias=False, dtype=torch.float64) for _ in range(2))

    def backward(layers, rank):
        x = layers[0](rows(rank))
        (layers[1](x) if rank == 0 else x).square().sum().backward()

    mesh, model, twin = make_mesh(), build(), build()
    first, second = (DistributedOptimizer(model, SGD, mesh=mesh, param_groups=[m.weight]) for m in model)
    with first.last_backward(), second.last_backward():
        backward(model, mesh.dp.rank)
    for rank in range(2):
        backward(twin, rank)
    for optimizer in (first, second, SGD(twin.parameters())):
        optimizer.step()
    assert_same_weights(model, twin)


@pytest.mark.world(4)
@pytest.mark.filterwarnings("ignore:.*step was skipped")
def test_a_replica_that_fails_in_backward_costs_one_step_with_tp_and_experts(make_mesh):
    def run(model, optimizer, steps):
        for step in steps:
            backward(model, optimizer, mesh, step, overlap=True)
            optimizer.step()

    def fail(grad):
        if mesh.dp.rank and ours._trained.reducer.begun:
            raise MemoryError

    mesh, config = (
        make_mesh(tp=2, ep=2),
        replace(CONFIGS["qwen"], moe=models.MoEConfig(num_experts=4, top_k=2, ffn_hidden=8)),
    )
    (model, _), (twin, _) = decoder(config, mesh), decoder(config, mesh)
    ours, other = (DistributedOptimizer(m, SGD, mesh=mesh, bucket_bytes=1) for m in (model, twin))
    with model.embedding.weight.register_hook(fail):
        try:
            backward(model, ours, mesh, 7, overlap=True)
        except MemoryError:
            ours.zero_grad()
    ours.step()
    assert ours.step_skipped
    run(model, ours, [0])
    run(twin, other, [0])
    assert_exact(pc.full_state_dict(model), pc.full_state_dict(twin))


@pytest.mark.world(4)
def test_other_ids_on_one_rank_stop_the_other_replica_in_its_step(make_mesh):
    def step():
        backward(model, optimizer, mesh, int(mesh.world.rank == 3), microbatches=1)
        optimizer.step()

    mesh = make_mesh(tp=2)
    model, _ = decoder(CONFIGS["qwen"], mesh)
    optimizer = DistributedOptimizer(model, SGD, mesh=mesh)
    with pytest.raises(pc.CommError, match="disagree on input_ids"):
        step()


@pytest.mark.world(2)
def test_the_state_of_another_tensor_parallel_rank_is_refused(mesh, shared_path):
    layer = tp.ColumnParallelLinear(5, 4, group=mesh.tp)
    optimizer = DistributedOptimizer(layer, torch.optim.AdamW, mesh=mesh)
    torch.save(optimizer.state_dict(), shared_path / f"{mesh.tp.rank}.pt")
    testing.assert_copies_equal(layer, mesh=mesh)  # Also waits for the other rank's file.
    optimizer.load_state_dict(torch.load(shared_path / f"{mesh.tp.rank}.pt", weights_only=True))
    with pytest.raises(pc.CheckpointError, match="same model, layout and rank"):
        optimizer.load_state_dict(torch.load(shared_path / f"{1 - mesh.tp.rank}.pt", weights_only=True))


@pytest.mark.world(2)
@pytest.mark.parametrize("axis", ["ep", "expert_tp"])
def test_experts_that_ignore_an_axis_of_the_mesh_are_refused(make_mesh, axis):
    with pytest.raises(pc.LayoutError, match=f"The mesh has {axis}=2, but the expert weight"):
        DistributedOptimizer(moe.MoE(4, 8, 4, 2, group=None), SGD, mesh=make_mesh(**{axis: 2}))


@pytest.mark.world(2)
def test_a_matrix_optimizer_refuses_a_part_of_the_experts(make_mesh):
    mesh = make_mesh(ep=2)
    with pytest.raises(pc.ConfigError, match="split across ranks"):
        DistributedOptimizer(
            moe.MoE(4, 8, 4, 2, group=mesh.ep), torch.optim.Adafactor, mesh=mesh, shard_state=False
        )


@pytest.mark.world(2)
def test_experts_in_flight_still_add_straight_into_the_bucket(make_mesh):
    experts, seen = Experts(4, 8, 2, group=None), []
    optimizer = DistributedOptimizer(experts, SGD, mesh=make_mesh(), overlap_gather=True, bucket_bytes=1)
    for _ in range(2):
        out = experts(torch.randn(3, 4), torch.tensor([1, 2]))
        out.grad_fn.register_hook(lambda grads, _: seen.append(grads[1]))  # That of down_weight.
        out.sum().backward()
        optimizer.step()
    optimizer.synchronize()
    assert [grad is None for grad in seen] == [True, True]
