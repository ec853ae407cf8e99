"""Long sums and large products of 16-bit models are taken in fp32."""

from dataclasses import replace

import pytest
import torch

import parallel_core as pc
from parallel_core import models, transformer
from parallel_core import tensor_parallel as tp
from tests.harness.compare import randomize
from tests.harness.configs import BERT, GPT2, QWEN, T5

CONFIGS = {
    "gpt2": replace(GPT2, layers=1),
    "experts": replace(QWEN, layers=1, mlp_bias=True, moe=models.MoEConfig(num_experts=2, top_k=2)),
    "bert": replace(BERT, layers=1),
    "t5": replace(T5, layers=1, decoder_layers=1, activation="gelu_tanh"),
}


@pytest.mark.parametrize("how", ["backward", "create_graph", "torch.func"])
def test_a_row_that_is_looked_up_often_gets_its_sum_rounded_once(how):
    table, ids = tp.VocabParallelEmbedding(3, 4, group=None, dtype=torch.bfloat16), torch.ones(4096).long()
    upstream = torch.rand(4096, 4).bfloat16()

    def loss(weight):
        return (torch.func.functional_call(table, {"weight": weight}, ids) * upstream).sum()

    if how == "torch.func":
        found = torch.func.grad(loss)(table.weight)
    else:
        (found,) = torch.autograd.grad(loss(table.weight), table.weight, create_graph=how == "create_graph")
    assert torch.equal(found[1], upstream.double().sum(0).bfloat16())


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("name", CONFIGS)
def test_a_batch_of_copies_has_so_many_times_the_gradient_of_one(make_mesh, mesh, name):
    """A bf16 sum of equal terms stalls at 256 of them. Rounding that does not pile up is the same in both runs."""
    ranks = mesh.world.size  # Copies of an expert would each hold only a part of its gradient.
    model = models.build(
        CONFIGS[name], mesh=make_mesh(tp=ranks, ep=ranks if name == "experts" else 1), dtype=torch.bfloat16
    )
    randomize(model)

    def gradients(rows):
        model.zero_grad()
        ids = torch.tensor([3, 1, 4, 1]).repeat(rows, 1)
        out = model(ids, targets=ids + 1, **({"decoder_input_ids": ids} if name == "t5" else {}))
        (out.loss_sum / rows).backward()
        return {key: grad.double() for key, grad in pc.full_grads(model).items() if grad is not None}

    one, many = gradients(1), gradients(1024)
    errors = {key: (many[key] - one[key]).norm() / one[key].norm() for key in one if one[key].any()}
    # Softmax ignores a key's bias, so that gradient is nothing but rounding.
    assert {key: error for key, error in errors.items() if error > 0.03 and "k.bias" not in key} == {}


@pytest.mark.parametrize("options", [{"scores": "explicit"}, {"scores": "fused"}, {"softcap": 1e6}])
def test_attention_scores_may_pass_the_largest_fp16(options):
    layer, x = transformer.Attention(24, 1, group=None, **options).half(), torch.randn(2, 5, 24).half()
    with torch.no_grad():
        layer.qkv.bias[:48] = 60
        layer.qkv.weight[:48] = 0  # All scores are equal, so rounding a key can't move a weight.
    results = []
    for dtype in (torch.float16, torch.float64):
        out = layer.to(dtype)(given := x.to(dtype).requires_grad_())
        results.append([each.double() for each in (out, *torch.autograd.grad(out.sum(), given))])
    torch.testing.assert_close(*results, atol=5e-3, rtol=5e-3)
