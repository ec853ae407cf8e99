"""Whole models through the Triton kernels, under the interpreter."""

from dataclasses import replace

import pytest
import torch

import parallel_core as pc
from parallel_core import models
from tests.harness.configs import GPT2, QWEN


def train(config, mesh):
    model, ids = (
        models.build(replace(config, layers=1, hidden_dropout=0.1), mesh=mesh),
        torch.arange(14).view(2, 7),
    )
    optimizer, history = torch.optim.SGD(model.parameters(), lr=0.02), []
    for step in range(3):
        loss = model(ids, targets=ids + 1, sample_ids=torch.arange(2) + 2 * step).loss_sum
        loss.backward()
        history.append((loss.detach(), pc.full_grads(model)))
        optimizer.step()
        optimizer.zero_grad()
    return history


@pytest.mark.world(1, 2)
@pytest.mark.parametrize(
    ("config", "used"),
    [(GPT2, ["_bias_activation_backward"]), (QWEN, ["_gated_backward", "_rotate"])],
    ids=["gpt2", "qwen"],
)
def test_training_through_triton_matches_the_torch_twins(mesh, config, used):
    from tests.kernels.interpreter import interpreted

    with interpreted() as launches:
        history = train(config, mesh)
    torch.testing.assert_close(history, train(config, mesh), rtol=1e-4, atol=1e-5)
    assert history[-1][0] < history[0][0]
    shared = [
        "_norm_forward",
        "_norm_backward",
        "_activation_forward",
        "_dropout_forward",
        "_logits_gradient",
    ]
    assert {*shared, *used} <= set(launches)


@pytest.mark.sampled(1)
@pytest.mark.world(2)
@pytest.mark.parametrize("top_k", [2, 3])
def test_experts_on_two_ranks_through_triton_match_the_torch_twins(make_mesh, top_k):
    from tests.kernels.interpreter import interpreted

    config, mesh = replace(QWEN, moe=models.MoEConfig(num_experts=5, top_k=top_k)), make_mesh(tp=2, ep=2)
    with interpreted() as launches:
        history = train(config, mesh)
    torch.testing.assert_close(history, train(config, mesh), rtol=1e-4, atol=1e-5)
    assert {"_spread_rows", "_sum_rows"} <= set(launches)
