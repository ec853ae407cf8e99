"""Whole models on a GPU. With one GPU and two ranks, this also covers ranks that share it."""

import os
from dataclasses import replace

import pytest
import torch

import parallel_core as pc
import parallel_kernels as kernels
from parallel_core import models, testing
from tests.harness.compare import assert_relative
from tests.harness.configs import CONFIGS

pytestmark = [pytest.mark.gpu, pytest.mark.world(1, 2), pytest.mark.deadline(240)]
WIDE = {"hidden": 160, "head_dim": 32, "ffn_hidden": 424, "vocab_size": 1001, "max_positions": 128}


@pytest.fixture
def mesh(make_mesh):
    return make_mesh(tp=int(os.environ.get("WORLD_SIZE", "1")), device="cuda")


def inputs():
    ids, mask = torch.randint(1001, (3, 67)), torch.ones(3, 67, dtype=torch.int64)
    mask[0, :5] = mask[1, 50:] = 0
    return {"input_ids": ids, "attention_mask": mask, "targets": ids.roll(1), "sample_ids": torch.arange(3)}


def gradients(model, batch):
    model(**batch).loss_sum.backward()
    return torch.cat([grad.flatten() for grad in pc.full_grads(model).values()])


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 5e-2)])
def test_triton_gives_the_gradients_of_float64_on_the_cpu(mesh, name, dtype, tolerance):
    config, batch = replace(CONFIGS[name], **WIDE, hidden_dropout=0.1), inputs()
    model = models.build(config, mesh=mesh, dtype=dtype, recompute="selective")
    assert kernels.backend_for(model.norm.weight) == "triton"
    assert_relative(
        gradients(model, batch), gradients(models.build(config, dtype=torch.float64), batch), tolerance
    )


@pytest.mark.parametrize("top_k", [2, 3])
def test_experts_spread_over_the_ranks_give_the_gradients_of_float64_on_the_cpu(make_mesh, mesh, top_k):
    spread = make_mesh(tp=mesh.tp.size, ep=mesh.tp.size, device=mesh.device.type)
    config = replace(CONFIGS["qwen"], **WIDE, moe=models.MoEConfig(num_experts=5, top_k=top_k))
    batch, alone = inputs(), models.build(config, dtype=torch.float64)
    assert_relative(gradients(models.build(config, mesh=spread), batch), gradients(alone, batch), 1e-4)


def test_explicit_attention_dropout_matches_one_process(mesh):
    config = replace(CONFIGS["qwen"], **WIDE, attention_dropout=0.2)
    testing.assert_matches_single_process(
        lambda layout: models.build(config, mesh=layout, attention_scores="explicit"), inputs(), mesh=mesh
    )


@pytest.mark.world(1)
def test_a_step_never_stalls_the_host(mesh):
    model = models.build(
        replace(CONFIGS["llama"], **WIDE, hidden_dropout=0.1), mesh=mesh, dtype=torch.bfloat16
    )
    batch = inputs() | {
        "cu_seqlens": torch.tensor([0, 30, 67, 134, 140, 201])
    }  # On the host, as from a loader.
    model(**batch).loss_sum.backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = model(**batch).loss_sum
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()
