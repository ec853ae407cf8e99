"""The Transformer Engine back end beside the native one.

Tests with `stand-in` in their name run on `stand_ins`, and show nothing about the real package.
"""

import copy
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import parallel_core as pc
from parallel_core import backends, models, transformer
from parallel_core import dist_checkpointing as ckpt
from parallel_core import tensor_parallel as tp
from parallel_core.attention import attention
from parallel_core.data_parallel import DistributedOptimizer
from tests.attention.cases import EXTRAS, assert_close, every_case
from tests.backends import stand_ins
from tests.backends.small import GPT, LLAMA, backward, distance, grads
from tests.harness.cards import pretending

RECIPES = ["Float8CurrentScaling", "DelayedScaling"]


def with_fp8(te, recipe="DelayedScaling", config=GPT, **options):
    backend = backends.TransformerEngine(recipe=getattr(te.recipes, recipe)())
    return models.build(config, backend=backend, device=te.device, **options)


def magnitudes(model):
    return torch.tensor(
        [model.get_submodule(f"layers.0.mlp.{n}")._backend.magnitudes() for n in ("up", "down")]
    )


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("config", [LLAMA, GPT], ids=["llama", "gpt"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.03)])
def test_gradients_are_the_native_ones(te, mesh, config, dtype, tolerance):
    placed = {"device": te.device, "dtype": dtype}
    options = {"mesh": mesh, "overlap_gather": True, "overlap_scatter": True, **placed}
    model = copy.deepcopy(
        models.build(config, backend="transformer_engine", recompute="selective", **options)
    )
    native = models.build(config, **placed)
    padding = (torch.arange(11) >= torch.tensor([[0], [3]])).to(te.device)
    for inputs in ({}, {"attention_mask": padding}):
        assert distance(grads(model, **inputs), grads(native, **inputs)) < tolerance
    assert all(
        "transformer_engine" in text for name, text in backends.report(model).items() if name != "head"
    )


@pytest.mark.parametrize("recipe", RECIPES)
def test_fp8_is_near_the_native_result_and_reaches_the_optimizer(te, recipe):
    model, native = with_fp8(te, recipe), models.build(GPT, device=te.device)
    backward(model)
    twin, before = copy.deepcopy(model), pc.full_state_dict(model)
    found = grads(twin)
    assert 0.01 < distance(found, grads(native)) < 0.25
    model.zero_grad()
    optimizer = DistributedOptimizer(model, torch.optim.SGD, mesh=pc.Mesh.single(te.device), lr=1.0)
    backward(model)
    optimizer.step()
    assert distance({n: before[n] - w for n, w in pc.full_state_dict(model).items()}, found) < 1e-3


@pytest.mark.parametrize("recipe", RECIPES)
def test_recompute_sees_the_scales_of_its_own_forward(te, recipe):
    def two_in_flight(recompute):
        model = with_fp8(te, recipe, recompute=recompute)
        backward(model)
        batches = torch.randint(64, (2, 2, 16), generator=torch.Generator().manual_seed(1)).to(te.device)
        for loss in [model(ids, targets=ids).loss_sum for ids in batches]:
            loss.backward(retain_graph=True)
            loss.backward()
        return pc.full_grads(model)

    assert distance(two_in_flight("full"), two_in_flight("none")) < 1e-5


@pytest.mark.world(1, 2)
def test_scaling_state_is_saved_and_a_checkpoint_moves_between_back_ends(te, mesh, shared_path):
    model = with_fp8(te, mesh=mesh)
    backward(model)
    ckpt.save(shared_path / "fp8", {"model": model}, mesh=mesh)
    resumed, native = with_fp8(te, seed=1), models.build(GPT, mesh=mesh, seed=2)
    ckpt.load(shared_path / "fp8", {"model": resumed}, mesh=mesh)
    largest = tp.gather_tokens(magnitudes(model)[None], mesh.tp).amax(0)
    assert largest.all()
    assert torch.equal(magnitudes(resumed), largest)
    if mesh.tp.size == 1:
        assert distance(grads(resumed, 1), grads(model, 1)) < 1e-5

    ckpt.load(shared_path / "fp8", {"model": native}, mesh=mesh)
    ckpt.save(shared_path / "native", {"model": native}, mesh=mesh)
    fresh = with_fp8(te, mesh=mesh, seed=3)
    ckpt.load(shared_path / "native", {"model": fresh}, mesh=mesh)
    torch.testing.assert_close(pc.full_state_dict(fresh), pc.full_state_dict(model), rtol=0, atol=0)


@pytest.mark.parametrize("causal", [True, False])
def test_packed_documents_give_the_native_results(te, causal):
    placed = {"device": te.device, "dtype": torch.bfloat16}
    layer = transformer.Attention(64, 4, kv_heads=2, causal=causal, group=None, **placed)
    x = torch.randn(15, 64, **placed, requires_grad=True)

    def results():
        out = layer(x, transformer.Sequences(layout="thd", cu_seqlens=[0, 3, 6, 13, 15]))
        return {"output": out, "gradient": torch.autograd.grad(out.square().sum(), x)[0]}

    native = results()
    backends.use(layer, "transformer_engine")
    assert distance(results(), native) < 0.02


def test_generation_reads_the_cache_rightly(te):
    model, ids = models.build(LLAMA, device=te.device), torch.tensor([[1, 2, 3], [4, 5, 6]])
    native = models.generate(model, ids, max_new_tokens=3, log_probs=True)
    backends.use(model, "transformer_engine")
    found = models.generate(model, ids, max_new_tokens=3, log_probs=True)
    torch.testing.assert_close(found.log_probs, native.log_probs, rtol=1e-3, atol=0)


@pytest.mark.world(2)
def test_ranks_that_are_seeded_alike_drop_different_attention_weights(te, mesh):
    placed = {"device": te.device, "dtype": torch.bfloat16}
    layer = transformer.Attention(32, 2, group=None, dropout=0.5, **placed)
    backends.use(layer, "transformer_engine")
    with pretending("H100" if te.device == "cpu" else "cpu") as card:
        first, second = tp.gather_tokens(layer(torch.randn(1, 8, 32, **placed)), mesh.tp)
    assert not torch.allclose(first, second)
    assert card is None or not card.calls


def test_on_a_stand_in_every_option_is_passed_on_or_kept_from_it(monkeypatch):
    calls = stand_ins.install_transformer_engine(monkeypatch)
    backend = backends.TransformerEngine()
    for case in [*every_case(["none"]), *list(every_case([e for e in EXTRAS if e != "dropout"]))[::11]]:
        q, k, v, upstream, sinks, bias = operands = case.operands(torch.bfloat16)
        inputs = [x.requires_grad_() for x in (q, k, v, sinks, bias) if x is not None]
        out = attention(q, k, v, case.sequences(bias), **case.options(sinks), _backend=backend)
        found = [out, *torch.autograd.grad(out, inputs, upstream)]
        assert_close(found, case.expected(*operands), torch.bfloat16, case)
    assert len(calls.formats) >= 8


def test_on_a_stand_in_the_recipe_chooses_each_accumulator(monkeypatch):
    calls, recipe = stand_ins.install_transformer_engine(monkeypatch), stand_ins.Float8CurrentScaling()
    layer = tp.RowParallelLinear(16, 16, group=None, backend=backends.TransformerEngine(recipe=recipe))
    layer(torch.ones(16, 16, requires_grad=True)).sum().backward()
    recipe.fp8_gemm_fprop = SimpleNamespace(use_split_accumulator=True)
    recipe.fp8_gemm_wgrad = SimpleNamespace(use_split_accumulator=False)
    layer(torch.ones(16, 16, requires_grad=True)).sum().backward()
    assert calls.split == [False, True, True, True, True, False]


def test_a_compiled_layer_runs_it_eagerly(te):
    layer = tp.ColumnParallelLinear(16, 16, group=None, backend="transformer_engine", device=te.device)
    x = torch.randn(4, 16, device=te.device)
    assert torch.equal(torch.compile(layer, backend="aot_eager")(x), layer(x))


def test_on_a_stand_in_each_call_has_its_format_and_none_is_in_fp8(monkeypatch):
    calls = stand_ins.install_transformer_engine(monkeypatch)
    layer, x = transformer.Attention(32, 4, group=None).bfloat16(), torch.randn(2, 512, 32).bfloat16()
    cross = transformer.Attention(32, 4, cross=True, group=None).bfloat16()
    memory = transformer.Memory(x[:, :7], transformer.Sequences())

    def results():
        return [
            layer(x),
            layer(x[:, :5]),
            torch.compile(layer, backend="eager")(x[:, :5]),
            cross(x, memory=memory),
        ]

    expected = results()
    backends.use(torch.nn.ModuleList([layer, cross]), "transformer_engine")
    with calls.autocast():
        torch.testing.assert_close(results(), expected, atol=0.01, rtol=0.02)
    layer.float()(x.float())
    assert calls.formats == ["bshd", "thd", "thd", "thd"]


def test_on_a_stand_in_cached_decoding_brings_it_no_new_lengths(monkeypatch):
    calls = stand_ins.install_transformer_engine(monkeypatch)
    model = models.build(LLAMA, backend="transformer_engine", dtype=torch.bfloat16)
    model(ids := torch.ones(2, 3).long())
    assert calls.formats == ["thd"]
    models.generate(model, ids, max_new_tokens=4)
    assert calls.formats == ["thd"]


@pytest.mark.parametrize(("power_2_scale", "amax_epsilon"), [(True, 0.0), (False, 448.0)])
def test_current_scaling_follows_the_recipes_options_for_each_cast(te, power_2_scale, amax_epsilon):
    """Either option leaves a scale under which 1.3 rounds to 1.25. With neither, the largest value is exact."""
    found = []
    for name in ("fp8_quant_fwd_inp", "fp8_quant_fwd_weight", "fp8_quant_bwd_grad"):
        recipe = te.recipes.Float8CurrentScaling()
        setattr(recipe, name, SimpleNamespace(power_2_scale=power_2_scale, amax_epsilon=amax_epsilon))
        backend = backends.TransformerEngine(recipe=recipe)
        layer = tp.RowParallelLinear(16, 16, bias=False, group=None, backend=backend, device=te.device)
        torch.nn.init.constant_(layer.weight, 1.3)
        x = torch.full((16, 16), 1.3, device=te.device, requires_grad=True)
        (out := layer(x)).backward(x.detach())
        found += [each[0, 0].item() / 16 / 1.3 for each in (out, x.grad)]
    assert found == pytest.approx([1.25, 1.3, 1.25, 1.25, 1.3, 1.25], rel=1e-3)


def test_on_a_stand_in_scales_come_from_the_window_and_forget_an_overflow(monkeypatch):
    stand_ins.install_transformer_engine(monkeypatch)
    backend = backends.TransformerEngine(recipe=stand_ins.DelayedScaling(amax_history_len=2))
    layer, seen = tp.RowParallelLinear(16, 16, group=None, backend=backend), []
    for size in (8.0, 2.0, 1.0, torch.inf, 0.5):
        layer(torch.full((16, 16), size))
        seen.append(layer._backend.magnitudes()[0])
    assert seen == [8, 8, 2, 1, 0.5]


def test_on_a_stand_in_what_it_cannot_take_is_named(monkeypatch):
    with monkeypatch.context() as patch:
        stand_ins.install_transformer_engine(patch, version="2.3.0+abc")
        with pytest.raises(pc.ConfigError, match=r"2\.3\.0\+abc is too old.*pip install"):
            backends.TransformerEngine()
    stand_ins.install_transformer_engine(monkeypatch)
    with pytest.raises(pc.ConfigError, match="Pass an instance"):
        backends.TransformerEngine(recipe="delayed")
    with pytest.raises(pc.ConfigError, match="fp8_dpa"):
        backends.TransformerEngine(recipe=stand_ins.DelayedScaling(fp8_dpa=True))
    with pytest.raises(pc.ConfigError, match="float64"):
        backward(models.build(GPT, backend="transformer_engine", dtype=torch.float64))


def test_a_missing_package_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformer_engine.pytorch", None)
    with pytest.raises(pc.ConfigError, match=r"pip install .*transformer-engine\[pytorch\]"):
        models.build(GPT, backend="transformer_engine")


def test_neither_package_is_imported_until_asked_for(tmp_path):
    for name in ("transformer_engine", "apex"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported')")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import parallel_core.backends, parallel_core.models"
    subprocess.run([sys.executable, "-c", code], check=True)
