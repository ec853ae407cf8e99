"""What one rank does differently, or sees only a part of, gives the result of one process or an error on all."""

import math
from contextlib import nullcontext, suppress

import pytest
import torch
import torch.distributed as dist
from torch import nn

import parallel_core as pc
from parallel_core import models, testing
from parallel_core.comm.collectives import all_reduce
from parallel_core.data_parallel import DistributedOptimizer, DynamicLossScale, clip_grad_norm_
from tests.data_parallel.training import assert_same_weights, mlp, pair, rows, train

SGD, AdamW = torch.optim.SGD, torch.optim.AdamW
TINY = models.DecoderConfig(vocab_size=37, hidden=16, layers=2, heads=2, ffn_hidden=24)
pytestmark = pytest.mark.world(2)


def each(edit):
    return lambda parameters: [edit(parameter) for parameter in parameters]


def clip_by_hand(parameters):
    norm = math.sqrt(sum(p.grad.norm().item() ** 2 for p in parameters))
    for parameter in parameters:
        parameter.grad.data.mul_(0.1 / norm)


@pytest.mark.parametrize("earlier_steps", [0, 3], ids=["checked", "steady"])
def test_edits_that_do_not_commute_with_the_sum_are_refused(make_mesh, earlier_steps):
    mesh = make_mesh()
    rank = mesh.dp.rank
    for edit, message in [
        (lambda ps: nn.utils.clip_grad_norm_(ps, 0.1), "after its norm was taken"),
        (lambda ps: nn.utils.clip_grad_norm_(ps, 0.1, foreach=True), "after its norm was taken"),
        (lambda ps: rank and nn.utils.clip_grad_norm_(ps, 0.1), "after its norm was taken"),
        (lambda ps: nn.utils.clip_grad_value_(ps, 0.1), "clip_grad_value_"),
        (lambda ps: nn.utils.clip_grad_value_(ps, 0.1, foreach=True), "clip_grad_value_"),
        (each(lambda p: p.grad.data.view(-1).clamp_(-1, 1)), "clip_grad_value_"),
        (each(lambda p: setattr(p, "grad", p.grad.clamp(-1, 1))), "clip_grad_value_"),
        (each(lambda p: dist.all_reduce(p.grad)), "would sum it again"),
        (clip_by_hand, "disagree on the factor that scaled the .grad"),
        (each(lambda p: p.grad.div_(torch.tensor(2 + rank))), "rank 0 has 0.5, and rank 1 has 0.33"),
    ]:
        model, ours, twin, plain = pair(mesh)
        train(model, ours, mesh, range(earlier_steps))
        model(rows(9, mesh)).square().sum().backward()
        edit(list(model.parameters()))
        with pytest.raises(pc.ParallelCoreError, match=message):
            ours.step()
        ours.zero_grad()
        with pytest.warns(RuntimeWarning, match="skipped") if earlier_steps else nullcontext():
            train(model, ours, mesh, [8])
        train(twin, plain, None, [*range(earlier_steps), 8])
        assert_same_weights(model, twin)


def test_uniform_scaling_and_masking_keep_their_meaning(make_mesh):
    mesh = make_mesh()
    model, ours, twin, plain = pair(mesh)
    for module, optimizer, x in ((model, ours, rows(0, mesh)), (twin, plain, rows(0))):
        module(x).square().sum().backward()
        torch.compile(module, backend="eager", fullgraph=True)(x).sum().backward()
        weight, bias, *_ = parameters = list(module.parameters())
        torch._foreach_div_([p.grad for p in parameters], torch.tensor(3.0))
        weight.grad[0].zero_()
        weight.grad.mul_(torch.arange(5) > 0)
        weight.grad[1] = 0
        bias.grad.data = bias.grad.data / 4
        assert type(weight.grad.norm()) is type(weight.grad.clone()) is torch.Tensor
        weight.grad /= 2
        module.double()
        optimizer.step()
    assert_same_weights(model, twin)


def test_a_hidden_gradient_can_be_scaled_but_not_clipped(mesh):
    def gradient():
        ids = torch.arange(12).view(2, 6)
        model(ids, targets=ids).loss_sum.backward()
        return pc.full_grads(model, mesh=mesh)

    model = models.build(TINY, mesh=mesh, dtype=torch.float64)
    optimizer = DistributedOptimizer(model, SGD, mesh=mesh, lr=1.0)
    before, grads = pc.full_state_dict(model), gradient()
    assert model.norm.weight.grad.isnan().all()
    for parameter in model.parameters():
        parameter.grad.div_(4)
    optimizer.step()
    after = {name: before[name] - grad / 4 for name, grad in grads.items()}
    torch.testing.assert_close(pc.full_state_dict(model), after, rtol=1e-12, atol=1e-12)
    gradient()
    with pytest.raises(pc.InputError, match="max_grad_norm="):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1, error_if_nonfinite=True)


def test_stages_that_clip_by_their_own_norms_are_refused(make_mesh):
    mesh = make_mesh(pp=2)
    model, ours, _, _ = pair(mesh)
    model(rows(mesh.pp.rank)).square().sum().backward()
    clip_by_hand(list(model.parameters()))
    with pytest.raises(pc.CommError, match="disagree on the factor"):
        ours.step()


@pytest.mark.parametrize("axis", ["cp", "pp"])
def test_a_model_that_was_built_without_the_mesh_is_refused(make_mesh, axis):
    mesh, model = make_mesh(**{axis: 2}), models.build(TINY)
    for module in (model, nn.ModuleDict({"model": model, "value": nn.Linear(16, 1)}), model.pipeline()):
        with pytest.raises(pc.LayoutError, match=f"has {axis}=2, but the model was built without it"):
            DistributedOptimizer(module, SGD, mesh=mesh)
    if axis == "pp":
        with pytest.raises(pc.LayoutError, match="built without it"):
            clip_grad_norm_(model, 1.0, mesh=mesh)
    else:
        with pytest.raises(pc.LayoutError, match="would not sum their gradients"):
            DistributedOptimizer(models.build(TINY, mesh=mesh), SGD, mesh=None)
    DistributedOptimizer(mlp(), SGD, mesh=mesh)
    DistributedOptimizer(nn.ModuleList([model, models.build(TINY, mesh=mesh)]), SGD, mesh=mesh)


def test_an_optimizer_that_leaves_out_the_models_data_ranks_is_refused(make_mesh):
    model = models.build(TINY, mesh=make_mesh())
    for module in (model, model.pipeline()):
        with pytest.raises(pc.LayoutError, match=r"built for the data ranks \[0, 1\]"):
            DistributedOptimizer(module, SGD, mesh=None)
    DistributedOptimizer(pc.allow_drift(model), SGD, mesh=None)


@pytest.mark.parametrize("axis", ["dp", "tp"])
def test_a_whole_model_on_each_rank_counts_once(make_mesh, axis):
    mesh, ids = make_mesh(tp=2 if axis == "tp" else 1), torch.arange(12).view(2, 6)
    model, twin = (models.build(TINY, dtype=torch.float64) for _ in range(2))
    optimizer, mine = (
        DistributedOptimizer(model, SGD, mesh=mesh),
        ids.tensor_split(mesh.dp.size)[mesh.dp.rank],
    )
    model(mine, targets=mine).loss_sum.backward()
    twin(ids, targets=ids).loss_sum.backward()
    optimizer.step()
    assert optimizer.grad_norm == pytest.approx(
        nn.utils.clip_grad_norm_(twin.parameters(), 1).item(), rel=1e-10
    )


@pytest.mark.parametrize("axis", ["dp", "tp", "pp"])
def test_different_settings_are_refused_by_name(make_mesh, axis):
    mesh, model = make_mesh(**{} if axis == "dp" else {axis: 2}), mlp()
    rank, parameters = mesh.world.rank, list(model.parameters())
    cases = {
        "lr: rank 0 has 0.1, and rank 1 has 0.2": {"lr": 0.1 + rank / 10},
        "betas": {"betas": (0.9, 0.9 + rank / 20)},
        "max_grad_norm": {"max_grad_norm": rank or None},
        "loss_scale": {"loss_scale": DynamicLossScale(growth_interval=1 + rank)},
        "optimizer_class": {"optimizer_class": [AdamW, torch.optim.Adam][rank]},
        "bucket_bytes": {"bucket_bytes": 100 + rank},
    }
    groups = [{"params": parameters[: 1 + rank], "weight_decay": 0}, {"params": parameters[1 + rank :]}]
    if axis != "pp":
        cases["weight_decay of 0.bias"] = {"param_groups": groups}
    for message, options in cases.items():
        with pytest.raises(pc.CommError, match=f"disagree on {message}"):
            DistributedOptimizer(**{"model": model, "optimizer_class": AdamW, "mesh": mesh, **options})

    optimizer = DistributedOptimizer(model, AdamW, mesh=mesh, lr=torch.tensor(0.1))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    train(model, optimizer, mesh, [0])
    if rank == 0:
        scheduler.step()
    with pytest.raises(pc.CommError, match=r"disagree on lr.*step a scheduler"):
        train(model, optimizer, mesh, [1])


def test_a_weight_that_one_rank_edits_is_noticed(mesh):
    model, ours, _, _ = pair(mesh)
    train(model, ours, mesh, [0])
    model[0].bias.data[0] += mesh.tp.rank
    with pytest.raises(pc.CommError, match=r"mesh\.tp have drifted apart before step 2.*0\.bias"):
        train(model, ours, mesh, [1])


def test_data_ranks_notice_another_rate_in_any_step(make_mesh):
    mesh = make_mesh()
    model, ours, _, _ = pair(mesh)
    train(model, ours, mesh, range(4))
    ours.param_groups[0]["lr"] = 1 + mesh.dp.rank
    with pytest.raises(pc.CommError, match="disagree on lr of"):
        train(model, ours, mesh, [4])
    testing.assert_copies_equal(model, mesh=mesh)


def test_stages_may_have_groups_of_their_own(make_mesh):
    mesh, model = make_mesh(pp=2), mlp()
    groups = [{"params": layer.parameters(), "lr": 0.01 / (1 + mesh.pp.rank)} for layer in model[::2]]
    optimizer = DistributedOptimizer(model, SGD, mesh=mesh, param_groups=groups[: 1 + mesh.pp.rank])
    train(model, optimizer, mesh, range(2))
    assert not optimizer.step_skipped


def fail(*_):
    raise MemoryError


@pytest.mark.filterwarnings("ignore:.*step was skipped")
@pytest.mark.parametrize("earlier_steps", [0, 3], ids=["checked", "steady"])
@pytest.mark.parametrize(
    ("trouble", "outcome"),
    [
        ("in backward", "skipped"),
        ("in backward, caught inside", "skipped"),
        ("in backward, then retried", "skipped"),
        ("after backward", "skipped"),
        ("in backward, with no zero_grad", "skipped"),
        ("in forward", "skipped"),
        ("in forward, with no overlap, then retried", "whole"),
        ("in backward, with no overlap", "without it"),
        ("none, with no overlap", "whole"),
    ],
)
def test_one_ranks_trouble_strands_no_other(make_mesh, trouble, outcome, earlier_steps):
    def attempt(trouble):
        with nullcontext() if "no overlap" in trouble else ours.last_backward():
            if "in forward" in trouble:
                fail()
            hidden = model[0](rows(9, mesh))
            if "in backward" in trouble:
                hidden.register_hook(fail)
            try:
                model[1:](hidden).square().sum().backward()
            except MemoryError:
                ours.zero_grad() if "inside" in trouble else fail()
        if "after" in trouble:
            fail()

    mesh = make_mesh()
    model, ours, twin, plain = pair(mesh, bucket_bytes=1)
    train(model, ours, mesh, range(earlier_steps))
    train(twin, plain, None, range(earlier_steps))
    try:
        attempt(trouble if mesh.dp.rank else "")
    except MemoryError:
        if "no zero_grad" not in trouble:
            ours.zero_grad()
        if "retried" in trouble:
            attempt("")
    if "no overlap" not in trouble:  # As a caller does to log the loss.
        assert all_reduce(torch.ones(()), mesh.dp_cp).wait() == 2
    ours.step()
    assert ours.step_skipped == (outcome == "skipped")
    if outcome != "skipped":
        twin(rows(9)[: 6 if outcome == "whole" else 3]).square().sum().backward()
        plain.step()
        plain.zero_grad()
    train(model, ours, mesh, [8])
    train(twin, plain, None, [8])
    assert_same_weights(model, twin)


def test_ranks_that_all_fail_at_different_points_start_afresh(make_mesh):
    mesh = make_mesh()
    model, ours, twin, plain = pair(mesh, bucket_bytes=1)
    with suppress(MemoryError), ours.last_backward():
        hidden = model[0](rows(9, mesh))
        hidden.register_hook(fail if mesh.dp.rank else lambda grad: grad)
        model[1:](hidden).sum().backward()
        fail()
    assert all_reduce(torch.ones(()), mesh.dp_cp).wait() == 2  # As ranks do to agree on what to do next.
    ours.zero_grad()
    train(model, ours, mesh, [0])
    train(twin, plain, None, [0])
    assert_same_weights(model, twin)


def test_fsdp2_after_the_optimizer_is_refused(make_mesh):
    from tests.data_parallel.test_torch_wrappers import shard

    mesh = make_mesh()
    model, ours, _, _ = pair(mesh, SGD, {"lr": 0.1})
    with pytest.raises(pc.ConfigError, match="With FSDP2, use a plain optimizer"):
        train(shard(model, mesh), ours, mesh, [0])
