"""What a GPU job meets besides a steady step, and the record that its routes are chosen from."""

import os
import re
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch

import parallel_core as pc
import parallel_kernels as kernels
from parallel_core import backends, data, data_parallel, metrics, models
from parallel_core import dist_checkpointing as ckpt
from parallel_core.attention import Sequences, attention
from parallel_core.data_parallel import grad_edits
from parallel_core.pipeline_parallel.runtime.results import describe
from parallel_kernels import backend, hardware
from tests.backends.stand_ins import install_transformer_engine
from tests.harness.cards import on_device, pretending, record_of
from tests.harness.compare import assert_relative
from tests.harness.launch import ROOT

SIZES = {"vocab_size": 70, "hidden": 32, "layers": 2, "heads": 2, "ffn_hidden": 48}
CONFIGS = {
    "llama": models.DecoderConfig(**SIZES, kv_heads=1),
    "gpt": models.DecoderConfig(
        **SIZES, rotary=None, norm="layer", gated=False, activation="gelu", mlp_bias=True
    ),
    "experts": models.DecoderConfig(**SIZES, moe=models.MoEConfig(num_experts=3, top_k=3)),
    "bert": models.BertConfig(**SIZES, hidden_dropout=0.0, attention_dropout=0.0),
    "t5": models.T5Config(
        **SIZES,
        decoder_layers=1,
        head_dim=8,
        activation="gelu_tanh",
        hidden_dropout=0.0,
        attention_dropout=0.0,
    ),
}


def batch_for(name, rows):
    ids = torch.randint(70, (rows, 12), generator=torch.Generator().manual_seed(0))
    batch = {
        "input_ids": ids,
        "targets": ids,
        "attention_mask": torch.arange(12) < 12 - 5 * torch.arange(rows)[:, None],
    }
    return batch | ({"decoder_input_ids": ids} if name == "t5" else {})


def gradients(model, batch):
    model(**batch).loss_sum.backward()
    return torch.cat([grad.flatten() for grad in pc.full_grads(model).values()])


@pytest.mark.parametrize("card", ["H100", "MI300"])
@pytest.mark.parametrize("name", CONFIGS)
def test_every_model_gives_the_gradients_of_float64(card, name):
    expected = gradients(models.build(CONFIGS[name], dtype=torch.float64), batch_for(name, 2))
    with pretending(card, triton=card == "H100"):
        found = gradients(models.build(CONFIGS[name], dtype=torch.bfloat16), batch_for(name, 2))
    assert_relative(found, expected, 0.03)


@pytest.mark.parametrize("name", ["llama", "t5"])
@pytest.mark.parametrize(
    ("card", "dtype"), [("H100", torch.float16), ("MI300", torch.float16), ("A100", torch.float32)]
)
def test_generation_gives_the_log_probabilities_of_the_cpu(card, dtype, name):
    model, batch = models.build(CONFIGS[name], dtype=dtype), batch_for(name, 3)
    arguments = {
        "input_ids": batch["input_ids"],
        "attention_mask": batch["attention_mask"],
        "log_probs": True,
    }
    with pretending(card):
        found = models.generate(model, **arguments, max_new_tokens=4)
    torch.testing.assert_close(
        found, models.generate(model, **arguments, max_new_tokens=4), atol=0.02, rtol=0
    )


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_an_empty_microbatch_reaches_no_attention_kernel_and_gives_zero_gradients(name, dtype):
    model = models.build(CONFIGS[name], dtype=dtype)
    with pretending("H100", triton=True) as card:
        assert not gradients(model, batch_for(name, 0)).any()
    assert not card.calls
    assert all(p.grad is not None for path, p in model.named_parameters() if "attention" in path)


@pytest.fixture
def first_use():
    """A GPU on which Triton has not been tried yet."""
    with pretending("H100"):
        del os.environ["PARALLEL_KERNELS_BACKEND"]
        for function in (backend.triton_failure, backend._works):
            function.cache_clear()
        yield
        for function in (backend.triton_failure, backend._works):
            function.cache_clear()


@pytest.mark.parametrize(
    ("compiler", "cause"), [("/no/such/cc", "no C compiler"), ("sh", "first launch failed")]
)
def test_where_triton_can_not_build_the_twins_run_after_one_warning(first_use, monkeypatch, compiler, cause):
    monkeypatch.setenv("CC", compiler)
    x, weight = torch.randn(3, 8), torch.ones(8)
    with pytest.warns(UserWarning, match=f"(?s){cause}.*gcc") as caught:
        found = [kernels.rms_norm(x, weight, 1e-5) for _ in range(2)]
    assert len(caught) == 1
    torch.testing.assert_close(found[1], torch.rms_norm(x, [8], weight, 1e-5))
    with kernels.use_backend("triton"), pytest.raises(pc.ConfigError, match=cause):
        kernels.rms_norm(x, weight, 1e-5)


def test_where_the_first_launch_works_triton_is_chosen(first_use, monkeypatch):
    from tests.kernels.interpreter import interpreted

    monkeypatch.setenv("CC", "sh")
    with interpreted() as launches, warnings.catch_warnings(action="error"):
        del os.environ["TRITON_INTERPRET"]
        assert [kernels.backend_for(torch.ones(1)) for _ in range(2)] == ["triton"] * 2
    assert len(launches) == 1


def test_a_job_times_saves_and_resumes_through_the_gpus_runtime(tmp_path):
    def start(seed):
        model = models.build(CONFIGS["gpt"], dtype=torch.bfloat16, seed=seed)
        optimizer = data_parallel.DistributedOptimizer(model, torch.optim.AdamW, mesh=None, max_grad_norm=1.0)
        return {"model": model, "optimizer": optimizer}

    with pretending("H100") as card:
        state, resumed, run = start(0), start(1), metrics.RunMetrics(mesh=None)
        pipeline = state["model"].pipeline()
        with run.train_step(samples=2, tokens=24, flops=989e6), pipeline.record():
            pipeline.step([batch_for("gpt", 2)])
            norm = (
                torch.cat([grad.flatten() for grad in pc.full_grads(state["model"]).values()]).double().norm()
            )
            state["optimizer"].step()
        figures, waits = run.report(), card.calls["synchronize"]
        with ckpt.AsyncSaver(mesh=None) as saver:
            saver.save(tmp_path / "step", state)
        ckpt.load(tmp_path / "step", resumed, mesh=None)
    assert state["optimizer"].grad_norm == pytest.approx(norm.item(), rel=1e-2)
    assert figures["mfu"] == pytest.approx(1e-6 / figures["train_step_seconds"])
    assert card.calls["synchronize"] > waits > 0
    torch.testing.assert_close(
        *(pc.full_state_dict(each["model"]) for each in (resumed, state)), rtol=0, atol=0
    )


def test_the_records_of_known_cards():
    a100, h100, mi300 = map(record_of, ("A100", "H100", "MI300"))
    assert [card.peak_flops for card in (a100, h100, mi300)] == [312e12, 989e12, 1307e12]
    assert [card.cudnn_attention for card in (a100, h100, mi300)] == [False, True, False]
    assert [card.flash_bands for card in (a100, h100, mi300)] == [True, True, False]
    assert not kernels.capabilities(torch.device("cpu")).gpu


def test_a_cudnn_that_does_not_load_is_left_out(monkeypatch):
    def mismatched():
        raise RuntimeError("cuDNN version incompatibility")

    monkeypatch.setattr(torch.backends.cudnn, "version", mismatched)
    assert hardware._cudnn_version() == 0


def test_an_unknown_route_can_not_be_disabled(monkeypatch):
    monkeypatch.setenv("PARALLEL_KERNELS_DISABLE", "cudnn")
    with pytest.raises(pc.ConfigError, match="cudnn_attention"):
        record_of("H100")


def test_routes_are_chosen_from_the_record_alone():
    files = [*ROOT.glob("parallel_core/**/*.py"), *ROOT.glob("kernels/**/*.py")]
    asking = {
        file.name
        for file in files
        if re.search(r'\.is_cuda|torch\.cuda\.|"cuda"|version\.hip', file.read_text())
    }
    # The record itself, the calls of the runtime, and the start and end of a job.
    runtime = {"_devices.py", "launch.py", "staging.py"}
    assert asking == {"hardware.py", *runtime, "mesh.py", "startup.py"}


@pytest.mark.parametrize("name", ["gpt", "bert", "t5"])
def test_models_take_cu_seqlens_on_the_device(name):
    model, bounds = models.build(CONFIGS[name], dtype=torch.bfloat16), torch.tensor([0, 5, 12, 13, 24])
    results = []
    for move in (torch.clone, on_device):
        names = ["cu_seqlens", *["decoder_cu_seqlens"] * (name == "t5")]
        with pretending("H100"):
            results.append(model(**batch_for(name, 2), **dict.fromkeys(names, move(bounds))).loss_sum.item())
    assert results[0] == pytest.approx(results[1], rel=1e-3)


def test_transformer_engine_is_not_given_lengths_that_the_host_can_not_check(monkeypatch):
    calls, x = install_transformer_engine(monkeypatch), torch.randn(9, 2, 8).bfloat16()
    with pretending("H100") as card:
        attention(
            x, x, x, Sequences("thd", cu_seqlens=on_device([0, 3, 9])), _backend=backends.TransformerEngine()
        )
    assert (calls.formats, card.calls) == ([], {"flash": 1})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: data.Loader([{}], group=None, batch_size=1, steps=1, epochs=1), "Give one of them"),
        (lambda: metrics.RunMetrics(mesh=None, peak_flops=0), "one device's FLOP/s"),
        (lambda: metrics.RunMetrics(mesh=None, sinks=["log"]), "A sink is a callable"),
        (lambda: models.build(CONFIGS["bert"])(torch.ones(1, 4).long(), cu_seqlens=[0, 0, 4]), "is empty"),
        (
            lambda: models.build(CONFIGS["llama"])(
                torch.ones(1, 4).long(), torch.ones(1, 2, 2).bool(), cu_seqlens=[0, 1, 4]
            ),
            "one length",
        ),
    ],
)
def test_bad_input_is_refused_as_on_a_cpu(call, message):
    with pretending("H100"), pytest.raises(pc.ParallelCoreError, match=message):
        call()


def test_with_no_triton_the_twins_run_unless_it_is_forced(first_use, monkeypatch):
    monkeypatch.setattr(backend, "_has_triton", lambda: False)
    assert kernels.backend_for(torch.ones(1)) == "torch"
    with kernels.use_backend("triton"), pytest.raises(pc.ConfigError, match="Triton is missing"):
        kernels.backend_for(torch.ones(1))


def test_lengths_on_the_host_are_checked_there():
    model = models.build(replace(CONFIGS["gpt"], max_positions=4))
    ids = torch.zeros(2, 6, dtype=torch.int64)
    for bounds, message in (
        ([0, 6, 3, 12], "never fall"),
        ([0, 4, 8, 12], "every multiple"),
        (None, "Cut it"),
    ):
        with pretending("H100"), pytest.raises(pc.InputError, match=message):
            model(ids, cu_seqlens=bounds)


@pytest.mark.parametrize("options", [{"min_microbatches": 2}, {"max_tokens": 8, "microbatch_size": 1}])
def test_a_loader_refuses_options_of_the_other_kind_of_batch(options):
    with pytest.raises(pc.ConfigError, match="max_tokens"):
        data.Loader([{"input_ids": torch.arange(3)}], group=None, batch_size=1, **options)


def test_a_pipeline_sends_numbers_as_they_are_and_refuses_other_objects():
    assert [(x, type(x)) for x in (describe(np.int64(2), []), describe(0.5, []))] == [(2, int), (0.5, float)]
    with pytest.raises(pc.InputError, match="can't be sent"):
        describe(object(), [])


@pytest.mark.parametrize(("kind", "read"), [(float, 0.5), (torch.tensor, 0.5), ("on the device", None)])
def test_between_checks_a_factor_of_the_gradients_is_read_only_on_the_host(kind, read):
    factor = torch.tensor(0.5, device="meta") if isinstance(kind, str) else kind(0.5)
    assert grad_edits._number(factor, read_device=False) == read
