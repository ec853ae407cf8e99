"""Our layers under torch's DDP and FSDP2, which average gradients over the data ranks."""

from functools import cache

import pytest
import torch
from torch import nn

import parallel_core as pc
from parallel_core import models, testing
from parallel_core.data_parallel import DistributedOptimizer, clip_grad_norm_
from tests.data_parallel.training import ADAM, decoder, grads_of, reference_backward, tokens
from tests.harness.compare import assert_exact
from tests.harness.configs import CONFIGS


def shard(module, mesh, ranks=None):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    ranks = ranks or DeviceMesh.from_group(mesh.dp_cp.process_group, "cpu")
    for part in (*getattr(module, "layers", {}).values(), module):
        fully_shard(part, mesh=ranks)
    return module


def ddp(module, mesh):
    return nn.parallel.DistributedDataParallel(module, process_group=mesh.dp_cp.process_group)


def two_steps(model, weights, name, mesh):
    ours, plain = torch.optim.AdamW(model.parameters(), **ADAM), torch.optim.AdamW(weights.values(), **ADAM)
    for step in range(2):
        mine = tokens(step).tensor_split(mesh.dp.size)[mesh.dp.rank]
        (model(mine[:, :-1], targets=mine[:, 1:]).loss_sum * mesh.dp_cp.size / 30).backward()
        reference_backward(weights, CONFIGS[name], step)
        if step == 0:
            assert_exact(pc.full_grads(model), grads_of(weights))
        assert_exact(clip_grad_norm_(model, 0.5, mesh=mesh), nn.utils.clip_grad_norm_(weights.values(), 0.5))
        for optimizer in (ours, plain):
            optimizer.step()
            optimizer.zero_grad()
    assert_exact(pc.full_state_dict(model), weights)
    testing.assert_copies_equal(model, mesh=mesh)


@pytest.mark.world(2, 4)
@pytest.mark.parametrize(("wrap", "name"), [(ddp, "qwen"), (shard, "qwen"), (shard, "gpt2")])
def test_training_equals_one_process(mesh, make_mesh, wrap, name):
    mesh = make_mesh(tp=mesh.world.size // 2)
    model, weights = decoder(CONFIGS[name], mesh)
    model = wrap(model, mesh)
    two_steps(model, weights, name, mesh)
    with pytest.raises(pc.ConfigError, match="DDP or FSDP2 already reduces"):
        DistributedOptimizer(model, torch.optim.AdamW, mesh=mesh)


@cache
def two_by_two():
    from torch.distributed.device_mesh import init_device_mesh

    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))


@pytest.mark.world(4)
def test_training_with_hybrid_sharding_equals_one_process(make_mesh):
    model, weights = decoder(CONFIGS["gpt2"], make_mesh())
    two_steps(shard(model, make_mesh(), two_by_two()), weights, "gpt2", make_mesh())


@pytest.mark.world(3, 4)
def test_a_sharded_meta_model_is_initialised_and_loaded_as_one_process(mesh, make_mesh):
    mesh = make_mesh(tp=2 if mesh.world.size == 4 else 1)
    config, ids = CONFIGS["qwen"], tokens(0)
    single = models.build(config, seed=5, dtype=torch.float64)
    model = shard(models.build(config, mesh=mesh, dtype=torch.float64, device="meta"), mesh)
    pc.initialize(model, seed=5, device="cpu")
    assert_exact(pc.full_state_dict(model), pc.full_state_dict(single))
    assert_exact(model(ids).logits, single(ids).logits)
    # With no backward after that forward, FSDP2 has left the root's gathered parameters in place.
    pc.initialize(single, seed=6)
    pc.load_full_state_dict(model, pc.full_state_dict(single))
    assert_exact(pc.full_state_dict(model), pc.full_state_dict(single))
    assert_exact(model(ids).logits, single(ids).logits)


class Stacked(nn.Module):
    """Two logical tensors stacked in one parameter, and plain layers with fewer rows than there are ranks."""

    def __init__(self):
        super().__init__()
        self.stack, self.plain, self.norm = (
            nn.Parameter(torch.empty(2, 3, 4)),
            nn.Linear(4, 2),
            nn.LayerNorm(7),
        )

    def shardings(self):
        boxes = [pc.Box((3, 4), (0, 0), (3, 4), name=f"part{i}", local_start=(i, 0, 0)) for i in range(2)]
        return {"stack": pc.Sharding(tuple(boxes), init=pc.Normal())}


@pytest.mark.world(3)
def test_stacked_boxes_plain_layers_and_empty_shards(make_mesh):
    single, model = Stacked(), shard(Stacked(), make_mesh())
    for module in (single, model):
        pc.initialize(module, seed=1)
    assert_exact(pc.full_state_dict(model), pc.full_state_dict(single))
    doubled = {name: 2 * tensor for name, tensor in pc.full_state_dict(single).items()}
    pc.load_full_state_dict(model, doubled)
    assert_exact(model.stack.full_tensor(), 2 * single.stack)
    assert_exact(pc.full_state_dict(model), doubled)
