"""Adapters beside value heads, recompute, optimizers and pipelines, in the orders that users try."""

from dataclasses import replace

import pytest
import torch

import parallel_core as pc
from parallel_core import data_parallel, lora, models
from tests.harness.compare import assert_exact
from tests.harness.configs import LLAMA
from tests.lora.test_adapters import BATCH, IDS, adapted
from tests.models.family_cases import CASES


@pytest.mark.parametrize("on_pipeline", [False, True])
def test_a_value_head_keeps_its_weights_and_trains_beside_the_adapters(on_pipeline):
    model = models.build(replace(LLAMA, lm_head=False, value_outputs=1), seed=4)
    head = model.value_head.weight.detach().clone()
    lora.apply(model.pipeline() if on_pipeline else model, rank=2)
    model(IDS).scores.sum().backward()
    trained = [name for name, p in model.named_parameters() if p.grad is not None and "lora_" not in name]
    assert trained == ["value_head.weight"]
    assert torch.equal(model.value_head.weight, head)


def test_a_block_recomputes_with_the_adapters_as_they_were_in_its_forward():
    def gradients(recompute):
        model = adapted(CASES["mixtral"], recompute=recompute)
        model.embedding.requires_grad_()
        policy = model(**BATCH).loss_sum
        with lora.disabled(model):
            reference = model(**BATCH).loss_sum
            policy.backward()
            assert model(**BATCH).loss_sum == reference
        reference.backward()
        assert model(**BATCH).loss_sum == policy
        return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}

    assert_exact(gradients("full"), gradients("none"))


def test_an_optimizer_from_before_apply_or_merge_does_not_step_in_vain():
    model = models.build(LLAMA)
    for change in (lambda: lora.apply(model, rank=2), lambda: lora.merge(model).requires_grad_()):
        optimizer = data_parallel.DistributedOptimizer(model, torch.optim.AdamW, mesh=pc.Mesh.single())
        change()
        model(**BATCH).loss_sum.backward()
        with pytest.raises(pc.ConfigError, match="Applying or merging adapters"):
            optimizer.step()


@pytest.mark.world(2)
def test_a_pipeline_with_no_adapter_on_any_stage_is_not_its_own_reference(make_mesh):
    model = models.build(LLAMA, mesh=make_mesh(pp=2), stage_layers=[1, LLAMA.layers - 1])
    pipeline = model.pipeline()
    for _ in range(2):
        with pytest.raises(pc.ConfigError, match="has no adapters"), lora.disabled(model):
            pass
        lora.apply(model, rank=2, targets="layers.0.*")
        with lora.disabled(pipeline):
            pass
        lora.merge(model)


def test_earlier_log_probs_under_the_name_of_the_switch_are_refused():
    with pytest.raises(pc.InputError, match="old_log_probs"):
        models.build(LLAMA).pipeline().step([BATCH | {"log_probs": torch.zeros(IDS.shape)}])
