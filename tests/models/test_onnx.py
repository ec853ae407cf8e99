from dataclasses import replace

import pytest
import torch

import parallel_core as pc
from parallel_core import models
from parallel_core.models import onnx_export
from parallel_core.transformer import Rotary
from tests.harness.compare import assert_exact, assert_relative, randomize
from tests.harness.configs import BERT, GPT2, QWEN, T5

CONFIGS = {
    "gpt2": replace(GPT2, layers=1, hidden_dropout=0.5),
    "qwen": replace(QWEN, layers=1, rotary=Rotary(original_length=6, dynamic_ntk=True, log_n=True)),
    "bert": replace(BERT, layers=1),
    "t5": replace(
        T5, layers=1, decoder_layers=1, gated=True, activation="gelu_tanh", cross_attention_bias=True
    ),
}


def build(name, mesh=None):
    model = models.build(CONFIGS[name], mesh=mesh)
    randomize(model)
    return model


def inputs(name, rows, length):
    mask = torch.ones(rows, length, dtype=torch.int64)
    mask[-1, : length // 2] = 0
    batch = {"input_ids": torch.randint(37, (rows, length)), "attention_mask": mask}
    extra = {"bert": {"token_type_ids": torch.randint(2, (rows, length))}}
    return batch | (extra | {"t5": {"decoder_input_ids": torch.randint(37, (rows, 14 - length))}}).get(
        name, {}
    )


def run(path, batch, level="ORT_ENABLE_ALL"):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
    session = onnxruntime.InferenceSession(path, options)
    results = session.run(None, {name: tensor.numpy() for name, tensor in batch.items()})
    return {
        output.name: torch.from_numpy(result)
        for output, result in zip(session.get_outputs(), results, strict=True)
    }


def graph_of(path):
    import onnx

    onnx.checker.check_model(path)
    return onnx.load(path).graph


@pytest.mark.parametrize("name", CONFIGS)
def test_the_file_gives_eagers_result_on_new_shapes_with_standard_operators(tmp_path, name):
    model, path = build(name), tmp_path / "new" / "model.onnx"
    before, state = pc.full_state_dict(model), torch.get_rng_state()
    models.export_onnx(model, path)
    assert model.training
    assert torch.equal(torch.get_rng_state(), state)
    assert_exact(pc.full_state_dict(model), before)
    assert list(path.parent.iterdir()) == [path]
    assert {node.domain for node in graph_of(path).node} == {""}
    for shape in ((1, 1), (4, 13)):
        batch = inputs(name, *shape)
        expected = model.eval()(**batch)
        for level in ("ORT_ENABLE_BASIC", "ORT_ENABLE_ALL"):
            outputs = run(path, batch, level)
            assert list(outputs) == ["logits", *["pooled", "pair_logits"] * (name == "bert")]
            for output, result in outputs.items():
                assert_relative(result, getattr(expected, output), 1e-4)
    too_long = [dict.fromkeys(batch, torch.ones(1, 17).long())] * (name in ("gpt2", "bert"))
    for bad in (batch | {"input_ids": batch["input_ids"] + 37}, *too_long):
        with pytest.raises(Exception, match=r"out of data bounds|out of range"):
            run(path, bad)


def test_t5s_encoder_and_decoder_compose(tmp_path):
    model, batch = build("t5").eval(), inputs("t5", 4, 6)
    for part in ("encoder", "decoder"):
        models.export_onnx(model, tmp_path / part, part=part)
    expected, decoder_ids = model(**batch).logits, batch.pop("decoder_input_ids")
    second = run(tmp_path / "encoder", batch) | {"attention_mask": batch["attention_mask"]}
    assert_relative(
        run(tmp_path / "decoder", second | {"decoder_input_ids": decoder_ids})["logits"], expected, 1e-4
    )


def test_precision_follows_autocast(tmp_path):
    model, ids = build("qwen"), {"input_ids": torch.randint(37, (2, 6))}
    with torch.autocast("cpu", torch.float16):
        models.export_onnx(model, tmp_path / "half", inputs=["input_ids"])
        expected = model(**ids).logits
    logits = run(tmp_path / "half", ids)["logits"]
    assert logits.dtype == expected.dtype == torch.float16
    assert_relative(logits, expected, 1e-2)


@pytest.mark.world(2)
@pytest.mark.deadline(240)
def test_a_checkpoint_of_one_layout_exports_from_another(make_mesh, shared_path):
    from parallel_core import dist_checkpointing as ckpt

    first, second = make_mesh(pp=2), make_mesh(tp=2)
    ckpt.save(shared_path / "step", {"model": build("qwen", first)}, mesh=first)
    model = models.build(CONFIGS["qwen"], mesh=second, device="meta")
    ckpt.load(shared_path / "step", {"model": model}, mesh=second)
    models.export_onnx(model.pipeline(), shared_path / "model.onnx")
    batch = inputs("qwen", 2, 7)
    assert_relative(run(shared_path / "model.onnx", batch)["logits"], build("qwen")(**batch).logits, 1e-4)


def test_an_export_that_fails_its_check_leaves_the_old_file(tmp_path, monkeypatch):
    def wrong(self, arguments, run=onnx_export._Graph._run):
        return {"logits": run(self, arguments)["logits"] + torch.compiler.is_exporting()}

    monkeypatch.setattr(onnx_export._Graph, "_run", wrong)
    (tmp_path / "model.onnx").write_text("old")
    with pytest.raises(pc.CheckpointError, match="logits differs"):
        models.export_onnx(build("gpt2"), tmp_path / "model.onnx", inputs=["input_ids"])
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"part": "encoder"}, "part='encoder'"), ({"inputs": ["attention_mask"]}, "It needs")],
)
def test_bad_options_are_refused(tmp_path, options, message):
    with pytest.raises(pc.ConfigError, match=message):
        models.export_onnx(build("gpt2"), tmp_path / "model.onnx", **options)
