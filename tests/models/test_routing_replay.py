"""Recorded and forced experts, against plain torch at every layout."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import parallel_core as pc
from parallel_core import comm, models, moe
from tests.harness import experts, reference
from tests.harness.compare import assert_exact, randomize
from tests.harness.configs import LLAMA
from tests.models.test_pipeline import build

EXPERTS = models.MoEConfig(num_experts=5, top_k=2, ffn_hidden=5, layer_ids=(0, 2), balance_loss=0.0)
CONFIG = replace(LLAMA, layers=3, moe=EXPERTS)
GENERATOR = torch.Generator().manual_seed(0)
IDS, TARGETS = torch.randint(37, (2, 3, 5), generator=GENERATOR)
REAL = torch.arange(5) < torch.tensor([[5], [2], [4]])
CALL = {"input_ids": IDS, "attention_mask": REAL, "targets": TARGETS.where(REAL, -100)}
FORCED = torch.rand(3, 5, 2, 5, generator=GENERATOR).argsort(-1)[..., :2]
FORCED[:, 3] = -1


def plain_mixture(weights, x, forced):
    scores = (x @ weights["router.weight"].T).softmax(-1)
    ids = forced.where(forced >= 0, scores.topk(2).indices)
    every = torch.stack([experts.mlp(weights, f"experts.{index}", x) for index in range(5)], -2)
    gates = F.normalize(scores.gather(-1, ids), p=1, dim=-1)
    return (every.take_along_dim(ids[..., None], -2) * gates[..., None]).sum(-2), ids


def plain_loss(weights, forced):
    x, chosen = weights["embedding.weight"][IDS], []
    for index in range(3):
        layer = reference.under(weights, f"layers.{index}.")
        normed = reference.norm(layer, "attention_norm", x, 1e-6)
        x = x + reference.attention(reference.under(layer, "attention."), normed, heads=10, theta=1e4)
        normed, mlp = reference.norm(layer, "mlp_norm", x, 1e-6), reference.under(layer, "mlp.")
        if index == 1:
            x = x + reference.mlp(mlp, normed, "silu")
        else:
            out, ids = plain_mixture(mlp, normed, forced[:, :, len(chosen)])
            x, chosen = x + out, [*chosen, ids.where(REAL[..., None], -1)]
    logits = reference.norm(weights, "norm", x, 1e-6) @ weights["head.weight"].T
    return F.cross_entropy(logits.mT, CALL["targets"], reduction="sum"), torch.stack(chosen, 2)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        pytest.param({}, {"recompute": "full"}, marks=pytest.mark.world(1)),
        pytest.param({"tp": 2, "ep": 2}, {"recompute": "full"}, marks=pytest.mark.world(2)),
        pytest.param({"tp": 2}, {"sequence_parallel": False}, marks=pytest.mark.world(2)),
        pytest.param({"cp": 2, "ep": 2}, {"recompute": "selective"}, marks=pytest.mark.world(2)),
        pytest.param({"pp": 2}, {"recompute": "full", "schedule": "v_half"}, marks=pytest.mark.world(2)),
        pytest.param({"tp": 2, "cp": 2, "ep": 4}, {}, marks=pytest.mark.world(4)),
    ],
    ids=str,
)
def test_recorded_and_forced_experts_are_those_of_plain_torch(make_mesh, sizes, options):
    mesh = make_mesh(**sizes)
    model = build(CONFIG, mesh, **options)
    weights, pipeline = randomize(model), model.pipeline()
    routes = [FORCED, FORCED.flip(2).to(torch.int8), None]
    batch = [CALL | {"expert_ids": forced, "return_expert_ids": True} for forced in routes]
    losses, chosen = zip(
        *(plain_loss(weights, torch.full_like(FORCED, -1) if x is None else x.long()) for x in routes),
        strict=True,
    )
    assert not torch.equal(chosen[0], chosen[2])
    sum(losses).backward()
    pipeline.step(batch)
    assert_exact(pc.full_grads(model, mesh=mesh), {name: weight.grad for name, weight in weights.items()})
    assert_exact([output.expert_ids for output in pipeline.evaluate(batch)], list(chosen))


def test_experts_are_forced_through_a_wrapper_that_checkpoints():
    class Wrapper(nn.Sequential):
        def forward(self, x):
            return checkpoint(self[0], x, use_reentrant=False)

    plain, wrapped = build(CONFIG), build(CONFIG)
    wrapped.layers["0"].mlp = Wrapper(wrapped.layers["0"].mlp)
    for model in (plain, wrapped):
        outputs = [model(**CALL, expert_ids=x, return_expert_ids=True) for x in (FORCED, FORCED.flip(2))]
        sum(output.loss_sum for output in outputs).backward()
        assert torch.equal(outputs[0].expert_ids[0, :3], FORCED[0, :3])
    assert_exact([p.grad for p in wrapped.parameters()], [p.grad for p in plain.parameters()])


def test_a_layer_takes_ids_in_the_shape_of_its_input_and_waits_for_no_device():
    layer, forced = moe.MoE(6, 7, 5, 2, group=None, dtype=torch.float64), FORCED[:, :, 0]
    weights, x = randomize(layer), torch.randn(3, 5, 6, dtype=torch.float64)
    output = layer(x, expert_ids=forced, return_expert_ids=True)
    assert_exact((output.output, output.expert_ids), plain_mixture(weights, x, forced))
    assert_exact(output.tokens_per_expert, output.expert_ids.flatten().bincount(minlength=5))
    router, x, forced = (each.to("meta") for each in (layer.router, x[0], forced[0]))
    with comm.count_host_syncs() as syncs:  # On the meta device, any read of a value would raise too.
        router(x, expert_ids=forced)
    assert not syncs


@pytest.mark.parametrize(
    ("config", "ids", "message"),
    [
        (LLAMA, FORCED, "no experts"),
        (CONFIG, FORCED[:, 1:], r"here \[3, 5, 2, 2\]"),
        (CONFIG, FORCED.double(), "int64 or int32"),
        (CONFIG, FORCED.where(FORCED != 4, 5), "from 0 to 4"),
        (CONFIG, FORCED.clamp(min=0), r"\[0, 0\] at index \[0, 3, 0\]"),
        (CONFIG, FORCED.where(FORCED != 4, -1), "or all be -1"),
    ],
)
def test_bad_ids_are_refused(config, ids, message):
    with pytest.raises(pc.InputError, match=message):
        build(config)(IDS, expert_ids=ids)
