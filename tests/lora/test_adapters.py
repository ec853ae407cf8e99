"""Adapters against plain torch in float64, and at each layout against one process."""

import copy
import dataclasses
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import parallel_core as pc
from parallel_core import comm, data_parallel, lora, models
from parallel_core import tensor_parallel as tp
from tests.harness.compare import assert_exact, assert_local_grads, assert_relative, randomize, saved_bytes
from tests.harness.configs import BERT, GPT2, LLAMA, QWEN, T5
from tests.models.family_cases import CASES

F64 = torch.float64
IDS, TARGETS = torch.randint(37, (2, 4, 7), generator=torch.Generator().manual_seed(0))
BATCH = {"input_ids": IDS, "targets": TARGETS, "sample_ids": torch.arange(4)}
CONFIGS = {
    "gpt2": GPT2,
    "llama": LLAMA,
    "one kv head": QWEN,
    "bert": BERT,
    "t5": T5,
    "latent": CASES["deepseek_v3"],
    "delta": CASES["qwen3_next"],
    "biased experts": CASES["gpt_oss"],
}


def adapted(config, mesh=None, *, adapter=None, dtype=F64, **options):
    """A model whose B's are not 0."""
    model = models.build(config, mesh=mesh, dtype=dtype, seed=1, **options)
    return with_random_b(lora.apply(model, **{"rank": 3, "alpha": 5, "seed": 2, **(adapter or {})}))


def with_random_b(model):
    weights, generator = pc.full_state_dict(model), torch.Generator().manual_seed(3)
    for name in sorted(weights):
        if name.endswith("lora_B"):
            weights[name] = 0.1 * torch.randn(weights[name].shape, generator=generator, dtype=F64)
    pc.load_full_state_dict(model, weights)
    return model


def batch_for(name):
    return BATCH | ({"decoder_input_ids": IDS[:, :5], "targets": TARGETS[:, :5]} if name == "t5" else {})


def folded(weights, scale):
    """The plain weights that compute the same, by torch's own autograd."""
    plain = {name: tensor for name, tensor in weights.items() if ".lora_" not in name}
    for stem in (name.removesuffix("lora_A") for name in weights if name.endswith("lora_A")):
        plain[stem + "weight"] = (
            plain[stem + "weight"] + scale * weights[stem + "lora_B"] @ weights[stem + "lora_A"]
        )
    return plain


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(1, dtype=F64))

    def forward(self, x):
        return x * self.gain


def pair(group, split):
    options = {"group": group, "sequence_parallel": split, "dtype": F64}
    return nn.ModuleDict(
        {
            "first": tp.ColumnParallelLinear(5, {"a": 7, "b": 7, "c": 7}, **options),
            "second": tp.RowParallelLinear(7, 5, **options),
        }
    )


def run_pair(layers, x):
    a, b, c = layers["first"](x).chunk(3, -1)
    return layers["second"](a * b.tanh() + c)


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("split", [False, True])
def test_a_module_of_our_linears_equals_plain_torch(mesh, split):
    layers = lora.apply(pair(mesh.tp, split), rank=2, alpha=6, targets=["a", "c", "second"])
    weights = randomize(layers)
    layers["second"].bias.requires_grad_()
    x = torch.randn(4, 3, 5, dtype=F64, requires_grad=True)
    plain = folded(weights, 3)
    a, b, c = (F.linear(x, plain[f"first.{n}.weight"], plain[f"first.{n}.bias"]) for n in "abc")
    expected = F.linear(a * b.tanh() + c, plain["second.weight"], plain["second.bias"])
    expected.square().sum().backward()
    mine = x.detach().requires_grad_()
    out = run_pair(layers, tp.scatter_tokens(mine, mesh.tp) if split else mine)
    out = tp.gather_tokens(out, mesh.tp) if split else out
    out.square().sum().backward()
    assert_exact((out, mine.grad), (expected, x.grad))
    assert_local_grads(layers, weights)
    assert len(pc.full_grads(layers)) == 7


@pytest.mark.parametrize("name", ["gpt2", "bert", "t5", "latent", "delta", "biased experts"])
def test_gradients_follow_from_those_of_the_folded_weights(name):
    model, base = adapted(CONFIGS[name]).eval(), models.build(CONFIGS[name], dtype=F64, seed=1).eval()
    batch = batch_for(name)
    with lora.disabled(model):
        assert torch.equal(model(**batch).loss_sum, base(**batch).loss_sum)
    weights = {key: tensor.requires_grad_() for key, tensor in pc.full_state_dict(model).items()}
    plain = folded(weights, 5 / 3)
    pc.load_full_state_dict(base, plain)
    losses = [each(**batch).loss_sum for each in (model, base)]
    sum(losses).backward()
    sum((plain[key] * grad).sum() for key, grad in pc.full_grads(base).items()).backward()
    assert_exact(*losses)
    assert_exact(pc.full_grads(model), {key: w.grad for key, w in weights.items() if ".lora_" in key})
    in_blocks = [key for key in plain if key.split(".")[1].isdigit() and plain[key].ndim == 2]
    left = [key for key in in_blocks if key.replace(".weight", ".lora_A") not in weights]
    assert all(key.endswith(("router.weight", "shared_gate.weight")) for key in left)
    assert_exact(pc.full_state_dict(lora.merge(model)), plain)
    assert_exact(model(**batch).loss_sum, losses[1])
    assert str(model) == str(base)


DROPPED = {"dropout": 0.3}
DENSE_PARTS = {"dropout": 0.3, "targets": ["attention.*", "shared.*"]}
LAYOUTS = [
    ("one kv head", {"tp": 2}, {"recompute": "full"}, DROPPED),
    ("one kv head", {"tp": 2}, {"sequence_parallel": False}, {"targets": ["k", "up", "head"]}),
    ("gpt2", {"tp": 2}, {"sequence_parallel": False, "recompute": "selective"}, DROPPED),
    ("llama", {"tp": 2}, {"overlap_gather": True, "overlap_scatter": True}, {"targets": "*"}),
    ("llama", {"cp": 2}, {}, DROPPED),
    ("llama", {"pp": 2}, {"schedule": "zero_bubble"}, DROPPED),
    ("bert", {"tp": 2}, {}, {"targets": "*"}),
    ("t5", {"tp": 2}, {"recompute": "full"}, DROPPED),
    ("llama", {}, {}, DROPPED),
    ("latent", {"tp": 2}, {}, DENSE_PARTS),
    ("latent", {"ep": 2}, {"recompute": "selective"}, {}),
    ("delta", {"tp": 2, "ep": 2}, {}, {}),
    ("biased experts", {"tp": 2, "expert_tp": 2}, {}, {}),
    ("biased experts", {"pp": 2}, {"schedule": "zero_bubble"}, {"targets": ["1.mlp.experts.*"]}),
]


@pytest.mark.world(2)
@pytest.mark.parametrize(("name", "sizes", "options", "adapter"), LAYOUTS)
def test_every_layout_trains_as_one_process(make_mesh, name, sizes, options, adapter):
    mesh = make_mesh(**sizes)
    model, single = (
        adapted(CONFIGS[name], mesh, adapter=adapter, **options),
        adapted(CONFIGS[name], adapter=adapter),
    )
    before = pc.full_state_dict(single)
    assert_exact(pc.full_state_dict(model), before)
    optimizer = data_parallel.DistributedOptimizer(model, torch.optim.SGD, mesh=mesh, lr=0.01)
    rows = torch.arange(4).chunk(mesh.dp.size)[mesh.dp.rank].chunk(2)
    model.pipeline().step([{key: value[some] for key, value in batch_for(name).items()} for some in rows])
    single.pipeline().step([batch_for(name)])
    grads = pc.full_grads(single)
    assert_exact(pc.full_grads(model, mesh=mesh), grads)
    optimizer.step()
    after = {key: value - 0.01 * grads.get(key, 0) for key, value in before.items()}
    assert_exact(pc.full_state_dict(lora.merge(model)), folded(after, 5 / 3))


def test_dropout_masks_only_the_adapters_input():
    layer = lora.apply(tp.ColumnParallelLinear(64, 64, False, group=None), rank=64, dropout=0.25)
    pc.load_full_state_dict(layer, dict.fromkeys(["weight", "lora_A", "lora_B"], torch.eye(64)))
    x = torch.ones(200, 64, requires_grad=True)
    out = layer(x)
    out.sum().backward()
    assert out.unique().tolist() == pytest.approx([1, 1 + 4 / 3])
    assert (out == 1).float().mean().item() == pytest.approx(0.25, abs=0.02)
    torch.testing.assert_close(x.grad, out)
    torch.testing.assert_close(layer.lora_A.grad[0], (out - 1).sum(0))
    assert not torch.equal(layer(x), out)
    assert layer.eval()(x).unique().tolist() == [2]


def test_a_frozen_base_costs_no_weight_gradient_and_no_state():
    layers, tokens = lora.apply(pair(None, False), rank=2), 6
    optimizer = data_parallel.DistributedOptimizer(layers, torch.optim.AdamW, mesh=None)
    x = torch.randn(tokens, 5, dtype=F64)
    out = run_pair(layers, x)
    products = {torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
    with FlopCounterMode(display=False, custom_mapping=products) as counter:
        out.sum().backward()
    optimizer.step()
    first, second = 3 * 2 * 5 + 2 * 21 * 2, 2 * (2 * 7 + 5 * 2)  # The first layer's input needs no gradient.
    assert counter.get_total_flops() == 2 * tokens * (first + second + 7 * 5)
    assert all(p.grad is None for p in layers.parameters() if not p.requires_grad)
    moments = sum(state["exp_avg"].numel() for state in optimizer.state.values())
    assert moments == 3 * 2 * (5 + 7) + 2 * (7 + 5)


@pytest.mark.world(2)
@pytest.mark.parametrize("split", [False, True])
def test_adapters_travel_in_their_layers_collectives(make_mesh, split):
    mesh, costs = make_mesh(tp=2), []
    for layers in (pair(mesh.tp, split), lora.apply(pair(mesh.tp, split), rank=2)):
        optimizer = data_parallel.DistributedOptimizer(layers, torch.optim.SGD, mesh=mesh, lr=0.1)
        x = torch.randn(64, 5, dtype=F64, requires_grad=True)
        with comm.trace() as trace, saved_bytes(layers) as saved:
            run_pair(layers, x).sum().backward()
        optimizer.zero_grad()
        costs.append(
            (Counter(event.kind for event in trace.events if event.kind != "wait"), sum(saved.values()))
        )
    (full, full_bytes), (ours, our_bytes) = costs
    assert ours == ({"all_gather": 2, "reduce_scatter": 3} if split else {"all_reduce": 2})
    assert ours.total() == full.total()
    assert our_bytes == full_bytes + 64 * (2 if split else 1) * (6 + 2) * 8


@pytest.mark.world(2)
def test_an_undeclared_parameter_between_adapted_linears_gets_its_whole_gradient(make_mesh):
    grads = []
    for mesh in (make_mesh(tp=2), None):
        model, group = models.build(LLAMA, mesh=mesh, dtype=F64), mesh and mesh.tp
        options = {"group": group, "sequence_parallel": True, "dtype": F64}
        parts = tp.ColumnParallelLinear(14, 6, **options), Gain(), tp.RowParallelLinear(6, 14, **options)
        model.layers["0"].mlp = nn.Sequential(*parts)
        randomize(lora.apply(model, rank=2))
        parts[1].requires_grad_()
        model(**BATCH).loss_sum.backward()
        grads.append(pc.full_grads(model))
    assert_exact(*grads)


@pytest.mark.parametrize("name", ["llama", "latent"])
def test_generation_sees_the_adapters(name):
    model = adapted(CONFIGS[name]).eval()
    ours = models.generate(model, IDS, max_new_tokens=4)
    with lora.disabled(model):
        base = models.generate(model, IDS, max_new_tokens=4)
    merged = models.generate(lora.merge(copy.deepcopy(model)), IDS, max_new_tokens=4)
    assert torch.equal(ours, merged)
    assert not torch.equal(ours, base)


@pytest.mark.world(2)
def test_compiled_adapters_have_one_graph_and_the_same_gradients(mesh):
    model = adapted(dataclasses.replace(QWEN, layers=1), mesh, adapter=DROPPED)
    twin = copy.deepcopy(model)
    twin.layers["0"].compile(backend="aot_eager", fullgraph=True)
    for each in (model, twin):
        each(**BATCH).loss_sum.backward()
    assert_exact(pc.full_grads(twin), pc.full_grads(model))


@pytest.mark.parametrize(("backend", "autocast"), [("fp8", False), ("native", True)])
def test_a_base_in_low_precision_trains_its_adapters(backend, autocast):
    config = models.DecoderConfig(vocab_size=37, hidden=32, layers=1, heads=2, ffn_hidden=48)
    model, exact = adapted(config, dtype=torch.float32, backend=backend), adapted(config)
    with torch.autocast("cpu", enabled=autocast):
        loss = model(**BATCH).loss_sum
    loss.backward()
    exact(**BATCH).loss_sum.backward()
    ours, expected = (torch.cat([g.flatten() for g in pc.full_grads(m).values()]) for m in (model, exact))
    assert_relative(ours, expected, 0.03 if autocast else 0.15)
    assert (ours - expected).abs().max() > 1e-4 * expected.abs().max()


def test_adapters_on_the_meta_device_are_drawn_by_initialize():
    late = lora.apply(models.build(LLAMA, device="meta"), rank=2, dropout=0.5, seed=9)
    pc.initialize(late, seed=4, device="cpu")
    early = lora.apply(models.build(LLAMA, seed=4), rank=2, dropout=0.5, seed=4)
    assert_exact(pc.full_state_dict(late), pc.full_state_dict(early))
    for model in (late, early):
        model(**BATCH).loss_sum.backward()
    assert_exact(pc.full_grads(late), pc.full_grads(early))


def test_bad_requests_are_refused_and_change_nothing():
    model = models.build(CASES["mixtral"])
    for options, text in [
        ({"rank": 0}, "rank must be"),
        ({"alpha": float("nan")}, "alpha must be"),
        ({"dropout": 1}, "dropout must be"),
        ({"targets": []}, "targets must be"),
        ({"targets": ["q", "q_proj"]}, "'q_proj' names no linear.*attention.q"),
        ({"dropout": 0.1}, "adapters of experts"),
    ]:
        with pytest.raises(pc.ConfigError, match=text):
            lora.apply(model, **{"rank": 2, **options})
    with pytest.raises(pc.ConfigError, match="has no adapters"), lora.disabled(model):
        pass
    assert all(parameter.requires_grad for parameter in model.parameters())
    lora.apply(model, rank=2)
    with pytest.raises(pc.ConfigError, match="has adapters already"):
        lora.apply(model, rank=2)
    with pytest.raises(pc.ConfigError, match="switched off"), lora.disabled(model):
        lora.merge(model)
    with pytest.raises(pc.ConfigError, match="no layer that takes"):
        lora.apply(nn.Linear(2, 2), rank=2)
    tied = nn.Sequential(*[tp.ColumnParallelLinear(2, 2, group=None) for _ in range(2)])
    tied[1].weight = tied[0].weight
    with pytest.raises(pc.ConfigError, match="shares its weight"):
        lora.merge(lora.apply(tied, rank=1, targets="1"))


@pytest.mark.world(2)
def test_ranks_must_ask_for_the_same_adapters(make_mesh):
    mesh = make_mesh(tp=2)
    with pytest.raises(pc.ConfigError, match="disagree on rank, scale"):
        lora.apply(pair(mesh.tp, False), rank=2, alpha=1 + mesh.tp.rank)
