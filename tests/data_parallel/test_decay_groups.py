"""Groups that spare norms, biases and embeddings from weight decay, at every layout."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import parallel_core as pc
from parallel_core import data_parallel, models
from parallel_core import dist_checkpointing as ckpt
from tests.harness.compare import assert_exact, randomize
from tests.harness.configs import BERT, GPT2, T5

# With one expert, a rank of ep=2 has none.
SPARSE = replace(GPT2, tie_embeddings=False, moe=models.MoEConfig(num_experts=1, top_k=1, layer_ids=(1,)))
IDS = torch.arange(24).view(4, 6)


def decays(name):
    return not any(word in name for word in ("norm", "bias", "embedding", "positions", "token_types"))


@pytest.mark.parametrize("config", [GPT2, SPARSE, BERT, T5], ids=["gpt2", "sparse", "bert", "t5"])
def test_matrices_decay_and_nothing_else(config):
    model = models.build(config, device="meta")
    decayed, spared = data_parallel.weight_decay_groups(model)
    names = {parameter: name for name, parameter in model.named_parameters()}
    assert [names[each] for each in decayed["params"]] == [name for name in names.values() if decays(name)]
    assert [names[each] for each in spared["params"]] == [name for name in names.values() if not decays(name)]


def test_a_plain_module_is_read_by_its_kinds_and_not_its_names():
    model = nn.ModuleDict({"norm": nn.Linear(2, 2), "linear": nn.Embedding(3, 2), "w": nn.BatchNorm1d(2)})
    for embeddings, shapes in [(False, [(2, 2)]), (True, [(2, 2), (3, 2)])]:
        decayed, spared = data_parallel.weight_decay_groups(model, decay_embeddings=embeddings)
        assert [each.shape for each in decayed["params"]] == shapes
        assert len(spared["params"]) == 5 - len(shapes)
    with pytest.raises(pc.ConfigError, match="Pass the model itself"):
        data_parallel.weight_decay_groups(model.parameters())


def run(mesh, **options):
    model = models.build(SPARSE, mesh=mesh, dtype=torch.float64, **options)
    groups = data_parallel.weight_decay_groups(model)
    optimizer = data_parallel.DistributedOptimizer(
        model, torch.optim.SGD, mesh=mesh, param_groups=groups, lr=0.1, momentum=0.9, weight_decay=0.5
    )
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def step(model, optimizer, scheduler):
    ids = IDS.tensor_split(model.mesh.dp.size)[model.mesh.dp.rank]
    model.pipeline().step([{"input_ids": ids, "targets": ids + 1}], scale=1 / IDS.numel())
    optimizer.step()
    optimizer.zero_grad()
    scheduler.step()


@pytest.mark.world(2)
def test_the_groups_reshard_through_stages_with_an_empty_group(make_mesh, shared_path):
    plain = models.build(SPARSE, dtype=torch.float64)
    randomize(plain)
    groups = [{"params": [p], "weight_decay": 0.5 * decays(name)} for name, p in plain.named_parameters()]
    optimizer = torch.optim.SGD(groups, lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    only_embeddings = ({"pp": 2}, {"stage_layers": [0, 2]})
    for number, (axes, options) in enumerate(
        [only_embeddings, ({"ep": 2}, {}), only_embeddings, ({"tp": 2}, {})]
    ):
        mesh = make_mesh(**axes)
        state = run(mesh, **options)
        if number:
            ckpt.load(shared_path / str(number - 1), state, mesh=mesh)
        else:
            randomize(state["model"])
            assert bool(state["optimizer"].param_groups[0]["params"]) == bool(mesh.pp.rank)
        step(**state)
        step(plain, optimizer, scheduler)
        assert_exact(pc.full_state_dict(state["model"]), pc.full_state_dict(plain))
        settings = [(group["lr"], group["weight_decay"]) for group in state["optimizer"].param_groups]
        assert settings == [(0.05 / 2**number, 0.5), (0.05 / 2**number, 0)]
        ckpt.save(shared_path / str(number), state, mesh=mesh)
