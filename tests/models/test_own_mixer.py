"""A mixer and a family from public names alone: those that `docs/extending.md` defines."""

import dataclasses
import json
import re
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import parallel_core as pc
from parallel_core import data_parallel, models
from parallel_core import dist_checkpointing as ckpt
from parallel_core.models.families import _registry
from tests.harness.compare import assert_exact
from tests.harness.launch import ROOT

SOURCE = "\n".join(re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/extending.md").read_text())[:-1])
IDS = torch.randint(50, (2, 10), generator=torch.Generator().manual_seed(0))
BATCH = {"input_ids": IDS[:, :-1], "targets": IDS[:, 1:], "cu_seqlens": torch.tensor([0, 4, 9, 18])}


@pytest.fixture
def own(monkeypatch):
    monkeypatch.setitem(_registry.FAMILIES, "mean_llama", None)  # So that it is taken out again.
    names = {}
    exec(SOURCE, names)
    names["config"] = dataclasses.replace(names["config"], init_std=0.3)
    return SimpleNamespace(**names)


def build(own, mesh=None, **options):
    return models.build(own.config, mesh=mesh, dtype=torch.float64, **options)


def test_it_uses_no_private_name_and_computes_a_running_mean(own):
    assert not re.search(r"\._[a-z]|import _", SOURCE)
    assert set(re.findall(r"parallel_core\.(\w[\w.]*)", SOURCE)) == {"attention"}
    mixer, x = build(own).layers["0"].attention, torch.randn(5, 16, dtype=torch.float64)
    means = (x @ mixer.value.weight.T).tanh().cumsum(0) / torch.arange(1, 6)[:, None]
    assert_exact(mixer(x, pc.attention.Sequences("thd")), means @ mixer.out.weight.T)


@pytest.mark.world(2)
@pytest.mark.parametrize(("first", "second"), [("tp", "cp"), ("cp", "pp"), ("pp", "tp")])
def test_it_trains_saves_and_resumes_at_any_layout(own, make_mesh, shared_path, first, second):
    alone = build(own)
    plain = torch.optim.AdamW(alone.parameters(), lr=0.01, eps=1e-3)
    for seed, axis in enumerate((first, second)):
        mesh = make_mesh(**{axis: 2})
        model = build(own, mesh, seed=seed, schedule="zero_bubble", recompute="selective")
        optimizer = data_parallel.DistributedOptimizer(model, torch.optim.AdamW, mesh=mesh, lr=0.01, eps=1e-3)
        state = {"model": model, "optimizer": optimizer}
        if seed:
            ckpt.load(shared_path / "0", state, mesh=mesh)
        model.pipeline().step([BATCH])
        plain.zero_grad()
        alone(**BATCH).loss_sum.backward()
        assert_exact(pc.full_grads(model, mesh=mesh), pc.full_grads(alone))
        optimizer.step()
        plain.step()
        ckpt.save(shared_path / str(seed), state, mesh=mesh)
    assert_exact(pc.full_state_dict(model), pc.full_state_dict(alone))


@pytest.mark.world(2)
@pytest.mark.parametrize("axis", ["tp", "pp"])
def test_it_generates_from_its_own_cache(own, make_mesh, axis):
    mask, alone = torch.tensor([[1, 1, 1], [0, 1, 1], [1, 0, 0]]), build(own)
    found = models.generate(
        build(own, make_mesh(**{axis: 2})),
        IDS.view(-1)[:9].view(3, 3),
        mask,
        max_new_tokens=4,
        log_probs=True,
    )
    for row, log_probs, valid in zip(*found, mask.bool(), strict=True):
        ids = torch.cat([row[:3][valid], row[3:]])[None]
        assert_exact(log_probs[3:], alone(ids[:, :-1], targets=ids[:, 1:], log_probs=True).log_probs[0, -4:])


@pytest.mark.world(2)
def test_it_exports_to_its_own_format_and_loads_from_it(own, make_mesh, mesh, shared_path):
    models.save_pretrained(build(own, make_mesh(pp=2)), shared_path / "out")
    written = json.loads((shared_path / "out/config.json").read_text())
    assert (written["model_type"], written["mean_widths"]) == ("mean_llama", [12, 0])
    stored, alone = load_file(next((shared_path / "out").glob("*.safetensors"))), build(own)
    assert_exact(
        stored["model.layers.2.self_attn.mean_proj.weight"], alone.layers["2"].attention.value.weight
    )
    loaded = models.from_pretrained(shared_path / "out", mesh=mesh, dtype=torch.float64)
    assert_exact(loaded(IDS).logits, alone(IDS).logits)


def test_it_exports_to_onnx(own, tmp_path):
    pytest.importorskip("onnxruntime")
    models.export_onnx(
        models.build(dataclasses.replace(own.config, layers=2)), tmp_path / "model.onnx", check=True
    )
    assert (tmp_path / "model.onnx").stat().st_size


def test_what_its_family_can_not_express_is_refused(own, tmp_path):
    specs = [own.mean, models.LayerSpec(mixer_options={"window": 3})]
    with pytest.raises(pc.ConfigError, match="layer_specs"):
        models.save_pretrained(
            models.build(dataclasses.replace(own.config, layer_specs=specs)), tmp_path / "out"
        )


@pytest.mark.world(2)
def test_a_mixer_that_would_be_wrong_under_cp_or_in_generation_is_refused(own, make_mesh, monkeypatch):
    monkeypatch.setattr(own.RunningMean, "context_parallel", False)
    with pytest.raises(pc.LayoutError, match="RunningMean would see only"):
        build(own, make_mesh(cp=2))
    monkeypatch.setattr(own.RunningMean, "generating", lambda self, values, sequences: values)
    with pytest.raises(pc.ConfigError, match="RunningMean can't generate"):
        models.generate(build(own), IDS, max_new_tokens=2)


def test_tensors_that_an_export_would_leave_out_are_refused(own, tmp_path):
    own.RunningMean.get_extra_state = lambda self: {"calibration": torch.ones(2)}
    with pytest.raises(pc.ConfigError, match="get_extra_state"):
        models.save_pretrained(build(own), tmp_path / "out")


def test_its_cache_counts_past_what_bf16_can(own):
    mixer = build(own).to(torch.bfloat16).layers["0"].attention
    cache = pc.attention.Cache(1, 600, None, 1)
    for step in range(600):
        value = torch.full((1, 12), float(step < 300), dtype=torch.bfloat16)
        mean = mixer.generating(value, pc.attention.Sequences("thd", shape=(1, 1), _cache=cache))
    assert mean.unique().tolist() == [0.5]


@pytest.mark.parametrize("dtype", [torch.int64, torch.bool])
def test_an_integer_buffer_is_set_by_reset_parameters_or_refused(dtype):
    class Shuffle(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("order", torch.ones(3, dtype=dtype, device="meta"))

        def reset_parameters(self):
            pass

    with pytest.raises(pc.ConfigError, match="how to initialise order"):
        pc.initialize(Shuffle(), seed=0)
    Shuffle.reset_parameters = lambda self: self.order.zero_()
    pc.initialize(module := Shuffle(), seed=0)
    assert module.order.tolist() == [0, 0, 0]


def test_attention_that_a_cache_can_not_serve_is_refused(own):
    plain = dataclasses.replace(own.config, layer_specs=())
    shared = models.build(plain)
    shared.layers["1"].attention = shared.layers["0"].attention
    with pytest.raises(pc.ConfigError, match="ran twice"):
        models.generate(shared, IDS, max_new_tokens=2)
    both_ways = [models.LayerSpec(mixer_options={"causal": False})]
    with pytest.raises(pc.ConfigError, match="not causal"):
        models.generate(
            models.build(dataclasses.replace(plain, layer_specs=both_ways)), IDS, max_new_tokens=2
        )
    assert dataclasses.replace(plain, layer_specs=[models.LayerSpec()]) == plain


def test_a_mixer_with_no_flop_count_is_named(own, monkeypatch):
    monkeypatch.delattr(own.RunningMean, "flops")
    with pytest.raises(pc.ConfigError, match=r"flops\(length\) of RunningMean"):
        build(own).flops(1, 8)
