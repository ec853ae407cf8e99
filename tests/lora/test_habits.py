"""Adapters beside value heads, recompute, optimizers and pipelines, in the orders that users try."""

import copy
from collections import Counter
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import parallel_core as pc
from parallel_core import data_parallel, lora, models
from tests.harness.compare import assert_exact
from tests.harness.configs import LLAMA
from tests.harness.operations import Operations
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


@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_plain_optimizer_takes_small_steps_on_a_16_bit_base(name):
    """A step of 1e-6 is less than half the distance between neighbours in bf16, for nearly all these values."""
    model = adapted(CASES[name], dtype=torch.bfloat16)
    trained = [p for p in model.parameters() if p.requires_grad]
    before, optimizer = [p.detach().double() for p in trained], torch.optim.Adam(trained, lr=1e-6, eps=1e-20)
    model(**BATCH).loss_sum.backward()
    optimizer.step()
    for old, new in zip(before, trained, strict=True):
        assert new.grad.any()
        torch.testing.assert_close(new.double() - old, -1e-6 * new.grad.double().sign(), rtol=0, atol=3e-8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_16_bit_base_computes_with_its_adapters_rounded_and_casts_them_seldom(name, dtype):
    model = adapted(CASES[name], dtype=dtype)
    narrow = copy.deepcopy(model).to(dtype)
    factors = {p.data_ptr(): path for path, p in model.named_parameters() if p.requires_grad}
    with Operations() as operations:
        model(**BATCH).loss_sum.backward()
    sources = [args[0].data_ptr() for operator, args, _ in operations.seen if operator == "_to_copy"]
    casts = [factors[source] for source in sources if source in factors]
    narrow(**BATCH).loss_sum.backward()
    # The experts' A, like their weights under autocast, is cast again in backward.
    assert Counter(casts) == {path: 1 + path.endswith("_lora_A") for path in factors.values()}
    assert_exact({path: g.to(dtype) for path, g in pc.full_grads(model).items()}, pc.full_grads(narrow))


def test_an_adapter_keeps_its_fp32_values_through_the_files_of_a_16_bit_base(tmp_path):
    wide, narrow = adapted(LLAMA, dtype=torch.float32), models.build(LLAMA, dtype=torch.bfloat16)
    models.save_adapter(wide, tmp_path / "first")
    models.load_adapter(narrow, tmp_path / "first")
    models.save_adapter(narrow, tmp_path / "second")
    first, second = (load_file(tmp_path / each / "adapter_model.safetensors") for each in ("first", "second"))
    assert_exact(second, first)


@pytest.mark.world(2)
def test_full_sharding_gathers_adapters_in_the_type_of_their_base_and_its_trained_norms(make_mesh):
    mesh = make_mesh()
    model, single = (adapted(LLAMA, each, dtype=torch.bfloat16) for each in (mesh, None))
    for name, parameter in (*model.named_parameters(), *single.named_parameters()):
        parameter.requires_grad_(parameter.requires_grad or "norm" in name)
    data_parallel.fully_shard(model, mesh=mesh)
    gathered, down = [], model.layers["0"].mlp.down
    down.register_forward_pre_hook(lambda layer, _: gathered.append(layer.lora_A.dtype))
    for each in (model, single):
        each(**BATCH | {"sample_ids": BATCH["sample_ids"] + 4 * mesh.dp.rank}).loss_sum.backward()
    assert gathered == [torch.bfloat16]
    assert_exact(pc.full_grads(model), {name: 2 * g.float() for name, g in pc.full_grads(single).items()})
