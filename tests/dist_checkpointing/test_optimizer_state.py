"""Master weights across types, schedules across orders of groups, and new hyperparameters at a resume."""

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as lrs

import parallel_core as pc
from parallel_core import dist_checkpointing as ckpt
from parallel_core import models
from parallel_core._weights.logical import held_tensors
from parallel_core.data_parallel import DistributedOptimizer
from parallel_core.dist_checkpointing import entries
from tests.dist_checkpointing.runs import assert_same
from tests.harness.configs import LLAMA

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def typed(mesh, dtype, *, sharded=True):
    model = models.build(LLAMA, mesh=mesh, dtype=dtype)
    if not sharded:
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    return {
        "model": model,
        "optimizer": DistributedOptimizer(model, torch.optim.SGD, mesh=mesh, lr=2**-16, loss_scale=1.0),
    }


def nudge(state, mesh):
    """Lower every weight by 2^-16, which is less than 16 bits can show of most."""
    for parameter in state["model"].parameters():
        parameter.grad = torch.full_like(parameter, 1 / mesh.dp.size)
    state["optimizer"].step()


@pytest.mark.world(2)
@pytest.mark.parametrize(
    "types", [(BF16, FP32), (FP16, FP32), (FP32, BF16), (BF16, FP16), (FP16, BF16)], ids=str
)
def test_a_change_of_type_loses_no_precision(types, make_mesh, shared_path):
    dp, tp = make_mesh(), make_mesh(tp=2)
    first, second, last = typed(dp, types[0]), typed(tp, types[1]), typed(None, FP32, sharded=False)
    expected = {name: weight.float() - 2**-16 for name, weight in pc.full_state_dict(first["model"]).items()}
    nudge(first, dp)
    ckpt.save(shared_path / "first", first, mesh=dp)
    ckpt.load(shared_path / "first", second, mesh=tp, convert_dtype=True)
    assert_same(pc.full_state_dict(second["model"]), {name: w.to(types[1]) for name, w in expected.items()})
    ckpt.save(shared_path / "second", second, mesh=tp)
    ckpt.load(shared_path / "second", last, mesh=None, convert_dtype=True)
    assert_same(pc.full_state_dict(last["model"]), expected)


def test_weights_that_were_swapped_in_for_the_save_win_over_the_masters(tmp_path):
    first, second = typed(None, BF16), typed(None, FP32)
    nudge(first, pc.Mesh.single())
    first["model"].norm.weight.data = torch.full_like(first["model"].norm.weight, 3)
    ckpt.save(tmp_path, first, mesh=None)
    ckpt.load(tmp_path, second, mesh=None, convert_dtype=True)
    assert second["model"].norm.weight.eq(3).all()


class Decay:
    def __init__(self, rate):
        self.rate = rate

    def __call__(self, step):
        return self.rate**step


def cyclic(optimizer, rates):
    """The groups start at one rate, so their settings do not tell them apart."""
    momentums = {"base_momentum": [r / 2 for r in rates], "max_momentum": 0.9}
    return lrs.CyclicLR(optimizer, 0.01, rates, step_size_up=3, **momentums)


SCHEDULES = {
    "cyclic": cyclic,
    "one-cycle": lambda optimizer, rates: lrs.OneCycleLR(optimizer, rates, total_steps=20),
    "lambda": lambda optimizer, rates: lrs.LambdaLR(optimizer, list(map(Decay, rates))),
    "multiplicative": lambda optimizer, rates: lrs.MultiplicativeLR(optimizer, list(map(Decay, rates))),
    "restarts": lambda optimizer, _: lrs.CosineAnnealingWarmRestarts(optimizer, 3),
    "plateau": lambda o, rates: lrs.ReduceLROnPlateau(
        o, factor=0.3, patience=0, min_lr=[r / 20 for r in rates]
    ),
    "sequential": lambda o, rates: lrs.SequentialLR(o, [lrs.LinearLR(o), cyclic(o, rates)], [3]),
    "chained": lambda o, rates: lrs.ChainedScheduler([cyclic(o, rates), lrs.ExponentialLR(o, 0.9)]),
}


def scheduled(schedule, order, *, scale=1.0, tensors=False):
    model, rates = nn.Linear(2, 2), {"weight": 0.4 * scale, "bias": 0.2 * scale}
    groups = [
        {"params": [getattr(model, name)], "lr": torch.tensor(rates[name]) if tensors else rates[name]}
        for name in order
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=0.1 * scale)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": schedule(optimizer, [rates[n] for n in order]),
    }


def advance(steps, model, optimizer, scheduler):
    """The settings of each parameter at each step."""
    names, seen = {entry.tensor: entry.name for entry in held_tensors(model)}, []
    for _ in range(steps):
        groups = list(zip(optimizer.param_groups, scheduler.get_last_lr(), strict=True))
        settings = [
            (g["params"], (float(g["lr"]), float(last), g["betas"], g["weight_decay"])) for g, last in groups
        ]
        seen.append({names[parameter]: values for parameters, values in settings for parameter in parameters})
        sum(parameter.sum() for parameter in model.parameters()).backward()
        optimizer.step(), optimizer.zero_grad()
        scheduler.step(*[1.0] * isinstance(scheduler, lrs.ReduceLROnPlateau))
    return seen


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize("tensors", [False, True])
def test_a_schedule_follows_its_groups(name, tensors, tmp_path):
    first = scheduled(SCHEDULES[name], ["weight", "bias"], tensors=tensors)
    second = scheduled(SCHEDULES[name], ["bias", "weight"], scale=2, tensors=tensors)
    advance(2, **first)
    ckpt.save(tmp_path, first, mesh=None)
    ckpt.load(tmp_path, second, mesh=None)
    assert advance(5, **second) == advance(5, **first)


@pytest.mark.parametrize("name", ["cyclic", "chained"])
def test_a_schedule_that_was_stored_by_position_follows_its_groups_rates(name, tmp_path, monkeypatch):
    first, second = (scheduled(SCHEDULES[name], order) for order in (["weight", "bias"], ["bias", "weight"]))
    advance(2, **first)
    monkeypatch.setattr(entries, "is_scheduler", lambda _: False)  # As format 1 stored it.
    ckpt.save(tmp_path, first, mesh=None)
    ckpt.load(tmp_path, second, mesh=None)
    assert advance(5, **second) == advance(5, **first)


def test_a_scheduler_is_read_whole_without_its_module(tmp_path):
    first, second = (scheduled(cyclic, ["weight", "bias"], scale=scale) for scale in (1, 2))
    advance(2, **first)
    ckpt.save(tmp_path, first, mesh=None)
    ckpt.load(tmp_path, {"scheduler": second["scheduler"]}, mesh=None)
    stored = ckpt.Checkpoint(tmp_path).values()["scheduler"]
    assert stored == second["scheduler"].state_dict() == first["scheduler"].state_dict()


def test_groups_with_different_schedules_are_not_merged(tmp_path):
    ckpt.save(
        tmp_path, scheduled(lambda o, rates: lrs.CyclicLR(o, 0.01, rates), ["weight", "bias"]), mesh=None
    )
    model = nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optimizer": optimizer, "scheduler": lrs.CyclicLR(optimizer, 0.01, 0.1)}
    with pytest.raises(pc.CheckpointError, match="saved with different schedules"):
        ckpt.load(tmp_path, state, mesh=None)


def layerwise(mesh, scale):
    """A group for each module that this rank holds, and one that is empty on the last stage."""
    model = models.build(LLAMA, mesh=mesh)
    parts = {"layers.0": 0.2, "layers.1": 0.3, "norm": 0.4, "head": 0.5, "embedding": 0.1}
    groups = {part: [p for name, p in model.named_parameters() if name.startswith(part)] for part in parts}
    groups = {part: members for part, members in groups.items() if members or part == "embedding"}
    optimizer = torch.optim.AdamW([{"params": members} for members in groups.values()])
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": cyclic(optimizer, [scale * parts[p] for p in groups]),
    }


@pytest.mark.world(2)
@pytest.mark.parametrize("stages", [(1, 2), (2, 1)], ids=str)
def test_a_schedule_follows_its_groups_to_other_stages(stages, make_mesh, shared_path):
    meshes = [make_mesh(pp=pp) for pp in stages]
    first, second, alone = layerwise(meshes[0], 1), layerwise(meshes[1], 1.5), layerwise(None, 1)
    advance(2, **first), advance(2, **alone)
    ckpt.save(shared_path, first, mesh=meshes[0])
    ckpt.load(shared_path, second, mesh=meshes[1])
    for ours, expected in zip(advance(3, **second), advance(3, **alone), strict=True):
        assert ours == {entry.name: expected[entry.name] for entry in held_tensors(second["model"])}
    if stages[0] > 1:
        with pytest.raises(pc.CheckpointError, match="other parameter groups on each rank"):
            ckpt.load(shared_path, {"scheduler": second["scheduler"]}, mesh=meshes[1])


@pytest.mark.parametrize("name", [name for name in SCHEDULES if name != "plateau"])
def test_new_hyperparameters_are_kept_beside_the_old_moments(name, tmp_path):
    first = scheduled(SCHEDULES[name], ["weight", "bias"])
    second, unbroken = (scheduled(SCHEDULES[name], ["bias", "weight"], scale=2) for _ in range(2))
    advance(4, **first), advance(4, **unbroken)
    ckpt.save(tmp_path, first, mesh=None)
    ckpt.load(tmp_path, second, mesh=None, keep_hyperparameters=True)
    assert_same(*(run["optimizer"].state[run["model"].weight] for run in (second, first)))
    assert advance(3, **second) == advance(3, **unbroken)
    with pytest.raises(pc.CheckpointError, match="past the saved step, 4"):
        ckpt.load(tmp_path, second, mesh=None, keep_hyperparameters=True)


def test_a_sharded_optimizer_keeps_its_new_settings_and_groups(tmp_path):
    first, model = scheduled(SCHEDULES["plateau"], ["weight", "bias"]), nn.Linear(2, 2)
    advance(2, **first)
    ckpt.save(tmp_path, first, mesh=None)
    with pytest.raises(pc.CheckpointError, match="leave it out of the state"):
        ckpt.load(tmp_path, first, mesh=None, keep_hyperparameters=True)
    optimizer = DistributedOptimizer(model, torch.optim.AdamW, mesh=None, lr=0.5, weight_decay=0.3)
    ckpt.load(tmp_path, {"model": model, "optimizer": optimizer}, mesh=None, keep_hyperparameters=True)
    for group in first["optimizer"].param_groups:
        group.update(lr=0.5, weight_decay=0.3)
    for module, stepper in ((model, optimizer), (first["model"], first["optimizer"])):
        module(torch.tensor([3.0, -2.0])).sum().backward()
        stepper.step()
    torch.testing.assert_close(model.state_dict(), first["model"].state_dict())
