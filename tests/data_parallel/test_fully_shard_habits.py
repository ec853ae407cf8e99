"""Habits from torch's own FSDP2 give one process's result under `fully_shard`, or are refused."""

import copy
import io
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import parallel_core as pc
from parallel_core import dist_checkpointing as ckpt
from parallel_core import models
from parallel_core.data_parallel import DistributedOptimizer, fully_shard, weight_decay_groups
from tests.data_parallel.test_fully_shard import MOE, backward, microbatches, sharded
from tests.data_parallel.training import ADAM, mlp, rows, tokens, train
from tests.harness.compare import assert_exact
from tests.harness.configs import GPT2, LLAMA

pytestmark = pytest.mark.world(2)
KEEP = {"reshard_after_forward": False}


def test_an_optimizer_that_does_not_have_the_shards_is_refused(make_mesh):
    mesh, model = make_mesh(), mlp()
    early = torch.optim.SGD(model.parameters())
    fully_shard(model, mesh=mesh, **KEEP)
    with pytest.raises(pc.ConfigError, match=r"0\.weight as it was before fully_shard"):
        train(model, early, mesh, [0])
    model(rows(0))
    with pytest.raises(pc.ConfigError, match=r"gathered copy of 2\.weight"):
        train(model, torch.optim.SGD([model[2].weight]), mesh, [0])


class ByLayer(nn.Sequential):
    def zero_grad(self):
        for layer in self[0]:
            layer.zero_grad()


COMPILE = partial(torch.compile, backend="eager")
WRAPPINGS = {
    "plain": lambda shard: shard(mlp()),
    "compiled, then sharded": lambda shard: shard(COMPILE(mlp())),
    "sharded, then compiled and nested": lambda shard: nn.Sequential(COMPILE(shard(mlp()))),
    "nested, then sharded": lambda shard: (outer := nn.Sequential(mlp()), shard(outer[0]))[0],
    "its layers' own": lambda shard: ByLayer(shard(mlp())),
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_forwards_that_leave_gradients_on_disturb_no_optimizer_and_no_zero_grad(make_mesh, wrapping):
    mesh, twin = make_mesh(), mlp()
    model = WRAPPINGS[wrapping](partial(fully_shard, mesh=mesh, **KEEP))
    for each, layout in ((model, mesh), (twin, None)):
        each(rows(9))
        optimizer = torch.optim.AdamW(each.parameters(), **ADAM)
        for step in range(2):
            each(rows(step, layout)).square().sum().backward()
            optimizer.step()
            each(rows(9))
            each.zero_grad()
    assert_exact(list(pc.full_state_dict(model).values()), list(twin.state_dict().values()))


def test_a_pipeline_and_generation_drop_the_weights_that_a_forward_left_gathered(make_mesh):
    mesh, single = make_mesh(), models.build(GPT2, dtype=torch.float64)
    model = sharded(GPT2, mesh, KEEP)
    pipeline, mine = model.pipeline(), microbatches(GPT2, 0, mesh, 1)
    for _ in range(4):  # The first calls' checks would free them anyway.
        pipeline.step(mine)
    model(tokens(0))
    with torch.no_grad():
        for parameter in (*model.parameters(), *single.parameters()):
            parameter.mul_(2).grad = None
    pipeline.step(mine, scale=1 / 30)
    backward(single, 0)
    assert_exact(pc.full_grads(model), pc.full_grads(single))
    model(tokens(0))
    with pytest.raises(pc.InputError, match="max_new_tokens"):
        models.generate(model, tokens(0), max_new_tokens=2 + mesh.dp.rank)


def test_accumulation_with_no_sync_and_a_validation_in_its_middle(make_mesh):
    mesh, single = make_mesh(), models.build(LLAMA, dtype=torch.float64)
    model = sharded(LLAMA, mesh, recompute="full", offload=True)
    for last, microbatch in enumerate(microbatches(LLAMA, 0, mesh)):
        model.set_requires_gradient_sync(bool(last))
        (model(**microbatch).loss_sum / 30).backward()
        models.validation_loss(model, [microbatch])
    backward(single, 0)
    assert_exact(pc.full_grads(model), pc.full_grads(single))


def test_torchs_clipping_and_checkpoints_are_right_over_data_ranks_alone(make_mesh, shared_path):
    mesh, twin = make_mesh(), mlp()
    model, loaded = (fully_shard(mlp(seed=seed), mesh=mesh) for seed in range(2))
    for each, layout in ((model, mesh), (twin, None)):
        each(rows(0, layout)).square().sum().backward()
        nn.utils.clip_grad_norm_(each.parameters(), 0.1)
    assert_exact(pc.full_grads(model), pc.full_grads(twin))
    dcp.save(model.state_dict(), checkpoint_id=shared_path)
    dcp.load(loaded.state_dict(), checkpoint_id=shared_path)
    assert_exact(pc.full_state_dict(loaded), twin.state_dict())


@pytest.mark.parametrize("axis", ["tp", "ep"])
def test_nothing_of_torchs_takes_a_ranks_part_for_the_whole_weight(make_mesh, shared_path, axis):
    mesh = make_mesh(**{axis: 2})
    model = models.build(replace(MOE, layers=1), mesh=mesh)
    state = model.state_dict()
    with pytest.raises(dcp.CheckpointException, match="is one rank's shard"):
        dcp.save({"model": state}, checkpoint_id=shared_path)
    torch.save(state, file := io.BytesIO())
    assert_exact(torch.load(io.BytesIO(file.getvalue()), weights_only=True), copy.deepcopy(state))

    fully_shard(model, mesh=mesh)
    with pytest.raises(pc.CheckpointError, match="lose the others"):
        model.state_dict()
    with pytest.raises(pc.ConfigError, match="Adafactor needs whole matrices"):
        torch.optim.Adafactor(model.parameters()).step()


def test_a_gradient_hook_that_sharding_would_drop_is_refused(make_mesh):
    model = mlp()
    model[0].weight.register_hook(torch.zeros_like)
    with pytest.raises(pc.ConfigError, match=r"0\.weight has a gradient hook"):
        fully_shard(model, mesh=make_mesh())


def test_a_run_with_groups_and_a_schedule_resumes_at_another_layout(make_mesh, shared_path):
    def start(mesh):
        model = sharded(GPT2, mesh) if mesh else models.build(GPT2, dtype=torch.float64)
        groups = weight_decay_groups(model)
        if mesh:
            optimizer = torch.optim.AdamW(groups, **ADAM)
        else:
            optimizer = DistributedOptimizer(model, torch.optim.AdamW, mesh=None, param_groups=groups, **ADAM)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler}

    whole_run = start(None)
    for step, sizes in enumerate([{"pp": 2}, {}]):
        state = start(mesh := make_mesh(**sizes))
        if step:
            ckpt.load(shared_path / "0", state, mesh=mesh)
        for each in (state, whole_run):
            each["model"].pipeline().step(microbatches(GPT2, step, each["model"].mesh), scale=1 / 30)
            each["optimizer"].step()
            each["optimizer"].zero_grad()
            each["scheduler"].step()
        ckpt.save(shared_path / str(step), state, mesh=mesh)
    assert_exact(pc.full_state_dict(state["model"]), pc.full_state_dict(whole_run["model"]))
