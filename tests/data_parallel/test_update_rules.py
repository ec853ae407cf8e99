"""A rule that is no torch optimizer plugs into `DistributedOptimizer` through `Update` alone."""

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR

import parallel_core as pc
from parallel_core import dist_checkpointing as ckpt
from parallel_core.data_parallel import DistributedOptimizer, DynamicLossScale
from tests.data_parallel.training import assert_same_weights, mlp, rows, train

SETTINGS = {"lr": 0.01, "momentum": 0.9}


class OnePassMomentum:
    """SGD with momentum, as a kernel would do it: it unscales, skips and rounds by itself, and reads no scalar."""

    whole_matrices = False

    def __init__(self, groups, **options):
        self.optimizer = torch.optim.SGD(groups, **options)
        self.optimizer.step = None

    def init_state(self, shards):
        for shard in shards:
            self.optimizer.state[shard.master].setdefault("momentum_buffer", torch.zeros_like(shard.master))

    def step(self, shards, *, grad_scale, skip):
        self.init_state(shards)
        groups = {master: group for group in self.optimizer.param_groups for master in group["params"]}
        for shard in shards:
            group, buffer = groups[shard.master], self.optimizer.state[shard.master]["momentum_buffer"]
            buffer.copy_(torch.where(skip, buffer, group["momentum"] * buffer + grad_scale * shard.grad))
            shard.master.sub_(torch.where(skip, 0, group["lr"] * buffer))
            shard.weight.copy_(shard.master)


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("shard_state", [True, False])
def test_a_second_rule_is_scheduled_unscaled_clipped_and_skipped_as_in_plain_torch(make_mesh, shard_state):
    mesh, model, twin = make_mesh(), mlp(), mlp()
    options = {"max_grad_norm": 0.5, "loss_scale": DynamicLossScale(initial=8), "bucket_bytes": 200}
    ours = DistributedOptimizer(
        model, OnePassMomentum, mesh=mesh, shard_state=shard_state, **options, **SETTINGS
    )
    plain = torch.optim.SGD(twin.parameters(), **SETTINGS)
    schedulers = [StepLR(optimizer, 1, gamma=0.5) for optimizer in (ours, plain)]
    for step in range(3):
        train(model, ours, mesh, [step])
        twin(rows(step)).square().sum().backward()
        norm = nn.utils.clip_grad_norm_(twin.parameters(), 0.5).item()
        assert ours.grad_norm == pytest.approx(norm, rel=1e-12)
        assert norm > 0.5
        plain.step()
        plain.zero_grad()
        (model(rows(step)).sum() * (torch.inf if mesh.dp.rank == 0 else 1)).backward()
        ours.step()
        for scheduler in schedulers:
            scheduler.step()
    assert (ours.skipped_steps, ours.loss_scale) == (3, 1)
    assert ours.state[model[0].weight].keys() == {"momentum_buffer"}
    assert_same_weights(model, twin)


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_a_second_rule_writes_the_weights_and_resumes_from_torchs_checkpoint(make_mesh, shared_path, dtype):
    mesh, model, twin = make_mesh(), mlp(dtype, seed=1), mlp(dtype)
    theirs = DistributedOptimizer(twin, torch.optim.SGD, mesh=mesh, **SETTINGS)
    train(twin, theirs, mesh, range(2))
    ckpt.save(shared_path / "step", {"model": twin, "optimizer": theirs}, mesh=mesh)
    ours = DistributedOptimizer(model, OnePassMomentum, mesh=mesh, **SETTINGS)
    ckpt.load(shared_path / "step", {"model": model, "optimizer": ours}, mesh=mesh)
    train(model, ours, mesh, range(2, 4))
    train(twin, theirs, mesh, range(2, 4))
    assert_same_weights(model, twin)


def test_a_rule_for_whole_matrices_gets_them_with_their_names_or_is_refused():
    seen = {}

    class Matrices(OnePassMomentum):
        whole_matrices = True

        def step(self, shards, *, grad_scale, skip):
            seen.update({shard.info.name: (shard.grad.shape, shard.weight.shape) for shard in shards})

    model = mlp(torch.bfloat16)
    with pytest.raises(pc.ConfigError, match="Matrices needs whole matrices, not flat shares"):
        DistributedOptimizer(model, Matrices, mesh=None)
    train(model, DistributedOptimizer(model, Matrices, mesh=None, shard_state=False), None, [0])
    assert seen == {name: (p.shape, p.shape) for name, p in model.named_parameters()}
