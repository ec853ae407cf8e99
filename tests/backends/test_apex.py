"""The Apex back end beside the native one.

Tests with `stand-in` in their name run on `stand_ins`, and show nothing about the real package.
"""

import sys
from dataclasses import replace

import pytest
import torch

import parallel_core as pc
from parallel_core import backends, models
from parallel_core import dist_checkpointing as ckpt
from parallel_core import tensor_parallel as tp
from parallel_core.data_parallel import DistributedOptimizer
from tests.backends import stand_ins
from tests.backends.small import GPT, LLAMA, distance, grads


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("config", [LLAMA, GPT], ids=["rms", "layer"])
def test_norms_give_the_native_gradients_with_our_epsilon(apex, mesh, config):
    config = replace(config, norm_eps=1e-3)
    model = models.build(config, mesh=mesh, backend="apex", device=apex)
    assert distance(grads(model), grads(models.build(config, device=apex))) < 1e-4
    served = [name for name, text in backends.report(model).items() if text.startswith("apex")]
    assert served == ["layers.0.attention_norm", "layers.0.mlp_norm", "norm"]


def test_a_norm_with_no_bias_or_no_tokens_and_one_beside_fp8(apex):
    norm = tp.SequenceParallelLayerNorm(8, group=None, bias=False, backend="apex", device=apex)
    for x in (torch.randn(rows, 8, device=apex) for rows in (3, 0)):
        torch.testing.assert_close(norm(x), torch.nn.functional.layer_norm(x, (8,)))
    found = backends.report(models.build(LLAMA, backend=("fp8", "apex"), device="meta"))
    assert (found["norm"][:4], found["layers.0.mlp.up"][:3]) == ("apex", "fp8")


@pytest.mark.world(1, 2)
def test_fused_adam_steps_and_resumes_as_adamw_does(apex, make_mesh, shared_path):
    """At dp=2, one rank has no share of the last bias, and so an empty group."""
    mesh, x = make_mesh(device=apex), torch.randn(6, 5, device=apex)

    def start(optimizer_class):
        model = torch.nn.Sequential(torch.nn.Linear(5, 40), torch.nn.Linear(40, 1)).to(apex)
        pc.initialize(model, seed=0)
        *most, last = model.parameters()
        groups = [{"params": most}, {"params": [last], "weight_decay": 0.0}]
        optimizer = DistributedOptimizer(
            model, optimizer_class, mesh=mesh, param_groups=groups, lr=0.01, weight_decay=0.1
        )
        return {"model": model, "optimizer": optimizer}

    def train(state, steps):
        for _ in range(steps):
            state["model"](x).square().sum().backward()
            state["optimizer"].step()
            state["optimizer"].zero_grad()
        return state

    ckpt.save(shared_path / "two", train(start(backends.fused_adam), 2), mesh=mesh)
    resumed = start(backends.fused_adam)
    ckpt.load(shared_path / "two", resumed, mesh=mesh)
    ours, theirs = train(resumed, 2), train(start(torch.optim.AdamW), 4)
    torch.testing.assert_close(pc.full_state_dict(ours["model"]), pc.full_state_dict(theirs["model"]))


def test_fused_adam_updates_the_groups_after_an_empty_one_and_those_added_later(apex):
    empty, full, later = (
        [torch.ones(size, device=apex, requires_grad=True) for _ in range(count)]
        for size, count in ((0, 2), (3, 6), (3, 1))
    )
    optimizer = backends.fused_adam([{"params": empty}, {"params": full}], lr=0.5)
    optimizer.add_param_group({"params": later})
    for p in (*empty, *full, *later):
        p.grad = torch.ones_like(p)
    optimizer.step()
    torch.testing.assert_close(torch.stack(full + later), torch.full((7, 3), 0.5, device=apex))
    assert [group["step"] for group in optimizer.param_groups] == [1, 1, 1]


def test_on_a_stand_in_the_wrong_apex_says_how_to_get_the_right_one(monkeypatch):
    norms, layer = stand_ins.install_apex(monkeypatch), tp.SequenceParallelRMSNorm(8, group=None)
    del norms.fused_rms_norm_affine
    with pytest.raises(pc.ConfigError, match=r"too old.*github.com/NVIDIA/apex"):
        backends.use(layer, "apex")
    monkeypatch.setitem(sys.modules, "fused_layer_norm_cuda", None)
    with pytest.raises(pc.ConfigError, match=r"CUDA extensions.*APEX_CUDA_EXT=1"):
        backends.use(layer, "apex")
    monkeypatch.setitem(sys.modules, "apex.normalization.fused_layer_norm", None)
    with pytest.raises(pc.ConfigError, match=r"unrelated package.*github.com/NVIDIA/apex"):
        backends.use(layer, "apex")
    assert backends.report(layer) == {"": "native: torch kernel"}
