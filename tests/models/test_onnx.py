from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
import torch

import parallel_core as pc
from parallel_core import models
from parallel_core.models import onnx_export
from parallel_core.transformer import Rotary
from tests.harness.compare import assert_exact, assert_relative, randomize
from tests.harness.configs import BERT, GPT2, QWEN, T5

GEMMA_LIKE = {
    **{
        "norm_gain": "one_plus_weight",
        "layer_specs": [
            models.LayerSpec(
                norm_order="sandwich", mixer_options={"softcap": 0.5, "sinks": True, "window": 4}
            ),
            models.LayerSpec(),
        ],
        "mtp_layers": 1,
    },
    **{"embedding_scale": 3.0, "residual_scale": 0.5, "logit_scale": 0.7, "logit_softcap": 2.0},
}
CONFIGS = {
    "gpt2": replace(GPT2, layers=1, hidden_dropout=0.5),
    "qwen": replace(
        QWEN, layers=2, rotary=Rotary(original_length=6, dynamic_ntk=True, log_n=True), **GEMMA_LIKE
    ),
    "bert": replace(BERT, layers=1),
    "t5": replace(
        T5, layers=1, decoder_layers=1, gated=True, activation="gelu_tanh", cross_attention_bias=True
    ),
}


LEVELS = ("ORT_ENABLE_BASIC", "ORT_ENABLE_ALL")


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
    for folder in (Path(pc.__file__).parents[1], Path(torch.__file__).parents[1], path.parent):
        assert bytes(folder) not in path.read_bytes()
    return onnx.load(path).graph


# An export takes seconds, so each model is exported only once in this file.
@pytest.mark.parametrize("name", ["qwen", "bert"])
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
        for level in LEVELS:
            outputs = run(path, batch, level)
            assert list(outputs) == ["logits", *["pooled", "pair_logits"] * (name == "bert")]
            for output, result in outputs.items():
                assert_relative(result, getattr(expected, output), 1e-4)
    too_long = [dict.fromkeys(batch, torch.ones(1, 17).long())] * (name == "bert")
    for bad in (batch | {"input_ids": batch["input_ids"] + 37}, *too_long):
        with pytest.raises(Exception, match=r"out of data bounds|out of range"):
            run(path, bad)


def test_t5s_encoder_and_decoder_compose(tmp_path):
    model = build("t5").eval()
    for part in ("encoder", "decoder"):
        models.export_onnx(model, tmp_path / part, part=part)
        assert {node.domain for node in graph_of(tmp_path / part).node} == {""}
    for shape, level in product(((1, 1), (4, 13)), LEVELS):
        batch = inputs("t5", *shape)
        expected, decoder_ids = model(**batch).logits, batch.pop("decoder_input_ids")
        second = run(tmp_path / "encoder", batch, level) | {"attention_mask": batch["attention_mask"]}
        logits = run(tmp_path / "decoder", second | {"decoder_input_ids": decoder_ids}, level)["logits"]
        assert_relative(logits, expected, 1e-4)


def test_precision_follows_autocast_and_a_file_that_fails_its_check_is_not_kept(tmp_path, monkeypatch):
    model, ids, path = build("gpt2").eval(), {"input_ids": torch.randint(37, (2, 6))}, tmp_path / "half"
    programs, export = [], torch.onnx.export

    def export_only_once(*args, **options):
        if not programs:
            programs.append(export(*args, **options))
        return programs[0]

    monkeypatch.setattr(torch.onnx, "export", export_only_once)
    with torch.autocast("cpu", torch.float16):
        models.export_onnx(model, path, inputs=["input_ids"])
        expected, logits = model(**ids).logits, run(path, ids)["logits"]
        assert logits.dtype == expected.dtype == torch.float16
        assert_relative(logits, expected, 1e-2)
        path.write_text("old")
        with pytest.raises(pc.CheckpointError, match="logits differs"):
            models.export_onnx(models.build(CONFIGS["gpt2"]), path, inputs=["input_ids"])
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.world(2)
@torch.no_grad()
def test_the_exporter_gets_the_whole_model_from_a_checkpoint_at_any_layout(
    make_mesh, shared_path, monkeypatch
):
    from parallel_core import dist_checkpointing as ckpt

    first, second, graphs = make_mesh(tp=2), make_mesh(pp=2), []
    monkeypatch.setattr(onnx_export, "_write", lambda graph, *_: graphs.append(graph))
    ckpt.save(shared_path / "step", {"model": build("t5", first)}, mesh=first)
    model = models.build(CONFIGS["t5"], mesh=second, device="meta")
    ckpt.load(shared_path / "step", {"model": model}, mesh=second)
    models.export_onnx(model.pipeline(), shared_path / "model.onnx")
    assert len(graphs) == (second.world.rank == 0)
    batch = inputs("t5", 2, 7)
    for graph in graphs:
        assert_exact(graph(list(batch.values()))["logits"], build("t5").eval()(**batch).logits)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"part": "encoder"}, "part='encoder'"), ({"inputs": ["attention_mask"]}, "It needs")],
)
def test_bad_options_are_refused(tmp_path, options, message):
    with pytest.raises(pc.ConfigError, match=message):
        models.export_onnx(build("gpt2"), tmp_path / "model.onnx", **options)
