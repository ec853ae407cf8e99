"""Depth-scaled initialisation shrinks the output projections, and nothing else."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import parallel_core as pc
from parallel_core import dist_checkpointing as ckpt
from parallel_core import models, transformer
from parallel_core.models.depth_scaling import depth_scaled
from tests.conftest import WORLD
from tests.harness.compare import assert_exact
from tests.harness.configs import BERT, GPT2, LLAMA

EXPERTS = models.MoEConfig(num_experts=3, top_k=2, shared_ffn_hidden=5, layer_ids=(1,))
SPARSE = replace(GPT2, layers=3, moe=EXPERTS)


@pytest.mark.world(1, 2)
@pytest.mark.parametrize(("config", "axis"), [(SPARSE, "ep"), (SPARSE, "pp"), (BERT, "tp")])
def test_output_projections_shrink_by_the_root_of_twice_the_depth(make_mesh, config, axis):
    usual = pc.full_state_dict(models.build(config, dtype=torch.float64))
    outputs = [name for name in usual if name.endswith((".out.weight", ".down.weight"))]
    assert len(outputs) == (9 if config is SPARSE else 4)
    scaled = replace(config, depth_scaled_init=True)
    model = models.build(scaled, mesh=make_mesh(**{axis: WORLD}), dtype=torch.float64)
    expected = usual | {name: usual[name] / (2 * config.layers) ** 0.5 for name in outputs}
    assert_exact(pc.full_state_dict(model), expected)


def test_the_option_is_no_part_of_the_architecture(tmp_path):
    model = models.build(replace(LLAMA, hidden=20, depth_scaled_init=True))
    ckpt.save(tmp_path / "step", {"model": model}, mesh=None)
    other = models.build(replace(LLAMA, hidden=20))
    ckpt.load(tmp_path / "step", {"model": other}, mesh=None)
    assert_exact(pc.full_state_dict(other), pc.full_state_dict(model))
    with pytest.warns(UserWarning, match="acts only in training"):
        models.save_pretrained(model, tmp_path / "export")
    assert_exact(pc.full_state_dict(models.from_pretrained(tmp_path / "export")), pc.full_state_dict(model))


def test_a_branch_with_no_known_output_projection_is_refused():
    block = transformer.Block(transformer.Attention(8, 2, group=None), transformer.MLP(8, 8, group=None))
    block.attention.out = nn.Linear(8, 8)
    with pytest.raises(pc.ConfigError, match="output projection of Attention"):
        depth_scaled(block, replace(LLAMA, depth_scaled_init=True))
