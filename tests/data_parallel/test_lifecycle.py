"""What callers do to a model and its optimizer between steps."""

import copy
import io

import pytest
import torch
from torch import nn

import parallel_core as pc
from parallel_core import tensor_parallel as tp
from parallel_core._autograd.grad_owners import owner_of
from parallel_core._weights.optimizer_state import ShardedOptimizer
from parallel_core.comm.collectives import all_reduce
from parallel_core.data_parallel import DistributedOptimizer, DynamicLossScale, clip_grad_norm_
from tests.data_parallel.training import ADAM, assert_same_weights, mlp, pair, rows, train
from tests.harness.compare import assert_exact

AdamW = torch.optim.AdamW


def fail_to_show(model):
    """As our layers do in backward, after a framework has cast the model."""
    owner_of(model.float()[0].weight).buffer()


def through_data(model, weights):
    for name, parameter in model.named_parameters():
        parameter.data.copy_(weights[name])


def replace_data(model, weights):
    for name, parameter in model.named_parameters():
        parameter.data = weights[name].clone()


@pytest.mark.world(2)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "load", [nn.Module.load_state_dict, pc.load_full_state_dict, through_data, replace_data]
)
def test_weights_loaded_after_construction_are_the_ones_trained(make_mesh, load, dtype):
    mesh, late, early = make_mesh(), mlp(dtype), mlp(dtype, seed=1)
    options = {"mesh": mesh, "lr": 0.01, "overlap_gather": True}
    first = DistributedOptimizer(late, torch.optim.SGD, **options)
    train(late, first, mesh, [9])
    load(late, early.state_dict())
    second = DistributedOptimizer(early, torch.optim.SGD, **options)
    train(late, first, mesh, range(2))
    train(early, second, mesh, range(2))
    assert_same_weights(late, early)


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("by", ["model", "optimizer", "optimizer, after last_backward"])
def test_zero_grad_discards_gradients(make_mesh, dtype, set_to_none, by):
    mesh, model, twin = make_mesh(), mlp(dtype), mlp(dtype)
    ours, other = (DistributedOptimizer(m, AdamW, mesh=mesh, **ADAM) for m in (model, twin))
    if "last_backward" in by:
        with ours.last_backward():
            model(rows(7, dtype=dtype)).sum().backward()
    else:
        model(rows(7, dtype=dtype)).sum().backward()
    (model if by == "model" else ours).zero_grad(set_to_none)
    train(model, ours, mesh, [0])
    train(twin, other, mesh, [0])
    assert ours.grad_norm == other.grad_norm
    assert_same_weights(model, twin)


@pytest.mark.world(1, 2)
def test_gradients_that_the_caller_zeroes_or_drops_are_stepped_as_in_torch(make_mesh):
    mesh = make_mesh()
    model, ours, twin, plain = pair(mesh)
    with ours.last_backward():
        model(rows(0, mesh)).square().sum().backward()
    twin(rows(0)).square().sum().backward()
    model[2].weight.grad = twin[2].weight.grad = None
    norm = nn.utils.get_total_norm([p.grad for p in twin.parameters() if p.grad is not None]).item()
    for optimizer in (ours, plain):
        optimizer.step()
        assert ours.grad_norm == pytest.approx(norm)
        optimizer.zero_grad(set_to_none=False)
    for optimizer in (ours, plain):
        optimizer.step()
    assert_same_weights(model, twin)


@pytest.mark.world(1, 2)
def test_a_backward_after_the_last_is_refused_and_loses_nothing(make_mesh):
    mesh = make_mesh()
    model, ours, twin, plain = pair(mesh)
    with ours.last_backward():
        model(rows(0, mesh)).square().sum().backward()
    with pytest.raises(pc.InputError, match=r"2\.(bias|weight) got a gradient after last_backward"):
        model(rows(1)).sum().backward()
    with pytest.raises(pc.InputError, match="entered twice"), ours.last_backward():
        pass
    if mesh.dp.size > 1:
        with pytest.raises(pc.InputError, match="Pass mesh="):
            pc.full_grads(model)
    ours.step()
    train(twin, plain, None, [0])
    assert_same_weights(model, twin)


def test_our_linears_add_straight_into_the_bucket():
    layer = tp.ColumnParallelLinear(5, 4, bias=False, group=None, dtype=torch.bfloat16)
    optimizer = DistributedOptimizer(layer, AdamW, mesh=None)
    seen, x = [], rows(0, dtype=torch.bfloat16)
    for _ in range(2):
        out = layer(x)
        out.grad_fn.register_hook(lambda grads, _: seen.append(grads[1]))
        out.sum().backward()
    assert seen == [None, None]
    assert_exact(pc.full_grads(layer)["weight"], 2 * x.sum(0).float().expand(4, 5))
    optimizer.step()


def test_a_copy_of_the_model_is_on_its_own():
    model, ours, twin, plain = pair(None)
    clone = copy.deepcopy(model)
    train(clone, AdamW(clone.parameters(), **ADAM), None, [0])
    assert_same_weights(model, twin)
    train(twin, plain, None, [0])
    assert_same_weights(clone, twin)
    with pytest.raises(pc.ConfigError, match="can't be copied"):
        copy.deepcopy(ours)


@pytest.mark.world(1, 2)
def test_a_second_optimizer_takes_over_and_a_dropped_one_lets_go(make_mesh):
    mesh = make_mesh()
    model, first, twin, plain = pair(mesh, torch.optim.SGD, {"lr": 0.01}, overlap_gather=True)
    train(model, first, mesh, [0])
    second = DistributedOptimizer(model, torch.optim.SGD, mesh=mesh, lr=0.01, overlap_gather=True)
    with pytest.raises(pc.ConfigError, match="newer DistributedOptimizer"):
        first.step()
    del first
    train(model, second, mesh, [1])
    del second
    assert owner_of(model[0].weight) is None
    train(model, torch.optim.SGD(model.parameters(), lr=0.01), None, [2])
    train(twin, plain, None, range(3))
    assert_same_weights(model, twin)


def whole_masters(model, optimizer, mesh):
    wholes = []
    for parameter in model.parameters():
        state, whole = optimizer._parameter_states()[parameter], torch.zeros(parameter.numel())
        whole[state.span.start : state.span.stop] = state.master
        wholes.append(all_reduce(whole, mesh.dp).wait())
    return torch.cat(wholes)


@pytest.mark.world(1, 2)
def test_the_master_weights_pass_to_a_new_optimizer(make_mesh):
    mesh, model = make_mesh(), mlp(torch.bfloat16)
    optimizer = DistributedOptimizer(model, AdamW, mesh=mesh, lr=1e-4, overlap_gather=True)
    train(model, optimizer, mesh, range(2))
    with torch.no_grad():
        model[0].bias.fill_(1)
    masters = whole_masters(model, optimizer, mesh)
    assert not torch.equal(masters, masters.bfloat16().float())
    optimizer = DistributedOptimizer(model, AdamW, mesh=mesh, shard_state=False)
    optimizer = DistributedOptimizer(model, torch.optim.SGD, mesh=mesh, bucket_bytes=1)
    assert torch.equal(whole_masters(model, optimizer, mesh), masters)
    optimizer = DistributedOptimizer(model.float(), AdamW, mesh=mesh)
    assert torch.equal(nn.utils.parameters_to_vector(model.parameters()), masters)


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("kind", [AdamW, torch.optim.Adagrad])
@pytest.mark.parametrize("listed", [True, False])
def test_a_group_can_be_added_to_unfreeze(make_mesh, kind, listed):
    mesh, model, twin = make_mesh(), mlp(), mlp()
    model[0].requires_grad_(False), twin[0].requires_grad_(False)
    groups = None if listed else model[2].parameters()
    ours = DistributedOptimizer(model, kind, mesh=mesh, param_groups=groups, overlap_gather=True, **ADAM)
    for module, optimizer, on in ((model, ours, mesh), (twin, AdamW(twin[2].parameters(), **ADAM), None)):
        if kind is not AdamW and on is None:  # torch's Adagrad makes state only in its constructor.
            optimizer = kind(
                [{"params": twin[2].parameters()}, {"params": twin[0].parameters(), "lr": 0.1}], **ADAM
            )
        train(module, optimizer, on, range(2))
        module[0].requires_grad_()
        module(rows(7, on)).sum().backward()
        if len(optimizer.param_groups) == 1:
            optimizer.add_param_group({"params": module[0].parameters(), "lr": 0.1})
        train(module, optimizer, on, range(2, 4))
    assert [(len(group["params"]), group["lr"], group["eps"]) for group in ours.param_groups] == [
        (2, 0.01, 1e-3),
        (2, 0.1, 1e-3),
    ]
    assert_same_weights(model, twin)


def test_an_added_group_leaves_the_other_masters():
    model, mesh = mlp(torch.bfloat16), pc.Mesh.single()
    optimizer = DistributedOptimizer(model, AdamW, mesh=mesh, param_groups=model[2].parameters(), lr=1e-4)
    train(model, optimizer, mesh, range(2))
    masters = whole_masters(model[2], optimizer, mesh)
    optimizer.add_param_group({"params": model[0].parameters()})
    assert torch.equal(whole_masters(model[2], optimizer, mesh), masters)


def test_a_graph_from_before_the_step_is_noticed():
    model, ours, _, _ = pair(None)
    stale = model(rows(0)).sum()
    train(model, ours, None, [1])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def half_run(mesh, seed, **options):
    model = mlp(torch.float16, seed)
    scale = DynamicLossScale(initial=4, growth_interval=3)
    return model, DistributedOptimizer(model, AdamW, mesh=mesh, loss_scale=scale, lr=0.01 + seed, **options)


@pytest.mark.world(1, 2)
def test_state_dict_resumes_bit_for_bit(make_mesh):
    mesh = make_mesh()
    (model, optimizer), (resumed, fresh) = half_run(mesh, 0, overlap_gather=True), half_run(mesh, 1)
    train(model, optimizer, mesh, range(4))
    file = io.BytesIO()
    torch.save([optimizer.state_dict(), model.state_dict()], file)
    state, weights = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    fresh.load_state_dict(state)
    resumed.load_state_dict(weights)
    train(model, optimizer, mesh, range(4, 7))
    train(resumed, fresh, mesh, range(4, 7))
    assert fresh.loss_scale == optimizer.loss_scale == 16
    assert_exact(fresh.state_dict()["masters"], optimizer.state_dict()["masters"])
    assert_same_weights(resumed, model)
    with pytest.raises(pc.CheckpointError, match="same model, layout and rank"):
        fresh.load_state_dict(AdamW(mlp().parameters()).state_dict())


@pytest.mark.world(3)
@pytest.mark.parametrize("shard_state", [True, False])
def test_state_moves_by_parameter_from_one_process_to_three(make_mesh, shard_state):
    mesh, model, twin = make_mesh(), mlp(seed=1), mlp()
    plain = AdamW(twin.parameters(), **ADAM)
    twin[2].bias.requires_grad_(False)
    train(twin, plain, None, range(2))
    twin[2].bias.requires_grad_(True)
    ours = DistributedOptimizer(model, AdamW, mesh=mesh, shard_state=shard_state)
    assert isinstance(ours, ShardedOptimizer)
    model.load_state_dict(twin.state_dict())
    sources = {mine: plain.state[p] for mine, p in zip(model.parameters(), twin.parameters(), strict=True)}
    ours._allocate_state(parameter for parameter, source in sources.items() if source)
    for parameter, state in ours._parameter_states().items():
        assert {*state.moments, *state.scalars} == set(sources[parameter])
        for key, view in state.moments.items():
            view.copy_(sources[parameter][key].flatten()[state.span.start : state.span.stop])
        for key in state.scalars:
            state.scalars[key] = sources[parameter][key].clone()
    ours.param_groups[0].update(ADAM)
    train(model, ours, mesh, range(2, 4))
    train(twin, plain, None, range(2, 4))
    assert_same_weights(model, twin)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard_state": False, "overlap_gather": True}, "no gather to overlap"),
        ({"max_grad_norm": 0}, "max_grad_norm must be a positive"),
        ({"loss_scale": "dynamic"}, "loss_scale must be"),
        ({"bucket_bytes": 0}, "bucket_bytes"),
        ({"mesh": "dp"}, "Pass one from pc.init_mesh"),
        ({"optimizer_class": torch.optim.Adafactor}, "Pass shard_state=False"),
        ({"optimizer_class": torch.optim.LBFGS}, "line search"),
        ({"optimizer_class": "AdamW"}, "must be a class"),
        ({"model": mlp().parameters()}, "Pass the model itself"),
        ({"model": mlp().to("meta")}, "meta device"),
        ({"param_groups": [nn.Parameter(torch.ones(2))]}, "no parameter of the model"),
        ({"param_groups": {"params": []}}, "Wrap it in one"),
        ({"param_groups": iter(())}, "empty on every rank"),
        (
            {"model": nn.ParameterList([nn.Parameter(memory) for memory in [torch.ones(2)] * 2])},
            "same memory",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_the_model_is_touched(options, message):
    model, ours, twin, plain = pair(None)
    with pytest.raises(pc.LayoutError if "mesh" in options else pc.ConfigError, match=message):
        DistributedOptimizer(**{"model": model, "optimizer_class": AdamW, "mesh": None, **options})
    train(model, ours, None, [0])
    train(twin, plain, None, [0])
    assert_same_weights(model, twin)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model, _: model.float(), "became torch.float32"),
        (lambda model, _: fail_to_show(model), "became torch.float32"),
        (lambda model, _: model.load_state_dict(mlp().state_dict(), assign=True), "replaced by another"),
        (
            lambda model, _: model.requires_grad_()(rows(0)).sum().backward(),
            "0.bias has a gradient, but was frozen",
        ),
        (lambda _, ours: ours.add_param_group({"params": [torch.ones(1)]}), "no parameter of the model"),
        (lambda model, ours: ours.add_param_group({"params": model[2].bias}), "in another group already"),
        (lambda model, _: model.__setitem__(2, nn.Linear(7, 3)), "new 2.weight would never be trained"),
        (lambda model, _: clip_grad_norm_(model, 1.0, mesh=None), "Give it max_grad_norm"),
    ],
)
def test_changes_that_would_be_ignored_are_refused(change, message):
    model = mlp()
    model[0].bias.requires_grad_(False)
    optimizer = DistributedOptimizer(model, AdamW, mesh=None)
    with pytest.raises(pc.ConfigError, match=message):
        change(model, optimizer), optimizer.step()


@pytest.mark.world(2)
def test_layouts_that_do_not_fit_are_refused_on_every_rank(mesh, make_mesh):
    split = tp.ColumnParallelLinear(4, 4, bias=False, group=mesh.tp)
    for wrong in (None, make_mesh()):
        with pytest.raises(pc.LayoutError, match=r"weight is split over ranks \[0, 1\]"):
            DistributedOptimizer(split, AdamW, mesh=wrong)
    with pytest.raises(pc.ConfigError, match="weight is split across ranks"):
        DistributedOptimizer(split, torch.optim.Adafactor, mesh=mesh, shard_state=False)
    model = mlp()
    model[2].bias.requires_grad_(mesh.world.rank == 0)
    with pytest.raises(
        pc.LayoutError, match=r"rank 0 has 2.bias \(trained.* rank 1 has 2.bias \(not trained"
    ):
        DistributedOptimizer(model, AdamW, mesh=make_mesh())


def test_a_rank_with_nothing_to_train_still_steps():
    for model in (nn.Identity(), mlp().requires_grad_(False)):
        optimizer = DistributedOptimizer(model, AdamW, mesh=None, max_grad_norm=1.0, fused=True)
        optimizer.step()
        assert optimizer.grad_norm == 0
        assert not optimizer._parameter_states()
