import dataclasses
import json
import os

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import parallel_core as pc
from parallel_core import comm, models, transformer
from parallel_core.dist_checkpointing.shard_writer import TensorFile
from parallel_core.transformer import Rotary
from tests.harness.compare import assert_relative, randomize

replace = dataclasses.replace
SIZES = {"vocab_size": 37, "hidden": 16, "layers": 2, "heads": 4, "ffn_hidden": 24}
LLAMA = models.DecoderConfig(**SIZES, kv_heads=2, head_dim=8, max_positions=64)
BIASES = dict.fromkeys(("qkv_bias", "out_bias", "mlp_bias"), True)
GPT2 = models.DecoderConfig(
    **SIZES, **BIASES, rotary=None, norm="layer", activation="gelu_tanh", gated=False, tie_embeddings=True
)
T5 = models.T5Config(**SIZES, decoder_layers=2, head_dim=6, buckets=8)
STRETCHED = {"factor": 4.0, "original_length": 16}
EXPERTS = models.MoEConfig(num_experts=3, top_k=2, ffn_hidden=8)
CONFIGS = {
    "gpt2": GPT2,
    "llama": replace(LLAMA, **BIASES, rotary=Rotary(50.0, scaling="llama3", **STRETCHED)),
    "qwen2": replace(LLAMA, qkv_bias=True, tie_embeddings=True, rotary=Rotary(scaling="yarn", **STRETCHED)),
    "qwen3": replace(LLAMA, qk_norm=True, rotary=Rotary(scaling="linear", factor=2)),
    "mixtral": replace(LLAMA, moe=EXPERTS),
    "qwen3_moe": replace(LLAMA, qk_norm=True, moe=replace(EXPERTS, layer_ids=(1,), renormalize=False)),
    "bert": models.BertConfig(**SIZES),
    "megatron-bert": models.BertConfig(**SIZES, post_norm=False, tie_embeddings=False),
    "t5": T5,
    "t5 1.1": replace(T5, activation="gelu_tanh", gated=True, tie_embeddings=False, scale_output=False),
    "t5 unscaled": replace(T5, scale_output=False),
    "qwen": replace(LLAMA, kv_heads=None, qkv_bias=True, rotary=Rotary(original_length=4, log_n=True)),
}
IDS = torch.arange(18).view(2, 9) + 1


def random_model(name, mesh=None):
    model = models.build(CONFIGS[name], mesh=mesh).eval()
    randomize(model)
    return model


def logits(model, name):
    output = model(IDS, **({"decoder_input_ids": IDS[:, :5]} if name.startswith("t5") else {}))
    return output.prediction_logits if hasattr(output, "prediction_logits") else output.logits


@pytest.mark.parametrize("name", [name for name in CONFIGS if name != "qwen"])
def test_transformers_loads_every_key_and_gives_our_logits(tmp_path, name):
    import transformers

    model = random_model(name)
    models.save_pretrained(model, tmp_path, max_file_bytes=9000)
    config = json.loads((tmp_path / "config.json").read_text())
    assert config["model_type"] == name.split()[0]
    kind = getattr(transformers, config["architectures"][0])
    theirs, report = kind.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()), report
    assert_relative(logits(theirs, name), logits(model, name), 1e-4)


@pytest.mark.parametrize("name", CONFIGS)
def test_our_loader_reads_it_back(tmp_path, name):
    model = random_model(name)
    models.save_pretrained(model, tmp_path)
    assert torch.equal(logits(models.from_pretrained(tmp_path), name), logits(model, name))


@pytest.mark.world(4)
@pytest.mark.parametrize(
    ("name", "layout"),
    [("gpt2", {"tp": 2, "pp": 2}), ("llama", {"tp": 4}), ("mixtral", {"ep": 4}), ("t5", {"pp": 2})],
)
def test_any_layout_writes_and_yields_what_one_process_does(make_mesh, shared_path, tmp_path, name, layout):
    alone, model = random_model(name), random_model(name, make_mesh(**layout))
    models.save_pretrained(alone, tmp_path / "alone", dtype=torch.bfloat16)
    expected = load_file(tmp_path / "alone" / "model.safetensors")
    models.save_pretrained(model, shared_path / "all", dtype=torch.bfloat16, max_file_bytes=3000)
    files = list((shared_path / "all").glob("model-*"))
    assert len(files) > 2
    written = {key: tensor for file in files for key, tensor in load_file(file).items()}
    yielded = dict(models.pretrained_weights(model.pipeline(), dtype=torch.bfloat16))
    torch.testing.assert_close([written, yielded], [expected, expected], rtol=0, atol=0)


@pytest.mark.world(2)
def test_the_iterator_gathers_one_tensor_at_a_time_and_only_where_it_is_wanted(mesh):
    model = random_model("llama", mesh)
    weights = models.pretrained_weights(model, rank=1)
    with comm.trace() as traced:
        first = next(weights, None)
    if mesh.world.rank == 0:
        assert first is None
        assert traced.bytes_sent() <= sum(parameter.nbytes for parameter in model.parameters())
    else:
        assert (first[0], first[1].shape, traced.count("all_to_all")) == (
            "model.embed_tokens.weight",
            (37, 16),
            1,
        )
        assert len(list(weights)) > 10


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (replace(LLAMA, norm="layer"), "llama can't express norm='layer'"),
        (replace(LLAMA, out_bias=True), "llama can't express out_bias=True"),
        (replace(GPT2, kv_heads=2), "gpt2 can't express kv_heads=2"),
        (replace(LLAMA, rotary=Rotary(magnitude=2.0)), r"rotary\.magnitude=2"),
        (replace(LLAMA, qk_norm=True, family="llama"), "llama can't express qk_norm=True. Choose"),
        (replace(LLAMA, moe=replace(EXPERTS, scoring="sigmoid")), r"mixtral can't express moe\.scoring"),
        (replace(T5, cross_attention_bias=True), "cross_attention_bias"),
    ],
)
def test_what_a_family_cannot_express_is_refused(tmp_path, config, message):
    with pytest.raises(pc.ConfigError, match=message):
        models.save_pretrained(models.build(config), tmp_path)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("export", [models.save_pretrained, models.export_onnx])
def test_a_wrapper_with_weights_of_its_own_is_refused(tmp_path, export):
    classifier = torch.nn.ModuleDict({"body": models.build(LLAMA), "classes": torch.nn.Linear(16, 2)})
    with pytest.raises(pc.ConfigError, match=r"classes\.weight, which is no part of its Decoder"):
        export(classifier, tmp_path / "out")


def test_options_of_training_are_left_out_with_a_warning(tmp_path):
    model = models.build(replace(LLAMA, hidden_dropout=0.1))
    model.dropout.p = 0.5
    with pytest.warns(UserWarning, match=r"only in training: hidden_dropout=0\.1.*dropout\.p=0\.5"):
        models.save_pretrained(model, tmp_path)


class Doubled(transformer.MLP):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize(
    ("name", "path", "value", "message"),
    [
        (
            "llama",
            "layers.1.mlp",
            lambda _: transformer.MLP(16, 24, group=None, activation="relu", gated=True, bias=False),
            "activation is 'relu'",
        ),
        ("llama", "layers.1.mlp.__class__", lambda _: Doubled, "forward of its own"),
        ("llama", "layers.0.attention.window", lambda _: 3, "window is 3, not None"),
        ("llama", "layers.0.attention.rotary", lambda _: Rotary(9.0), r"rotary\.theta is 9"),
        ("llama", "layers.1", lambda model: model.layers["0"], r"tensor layers\.1\."),
        ("llama", "head.weight", lambda model: model.embedding.weight, r"tensor head\.weight"),
        ("llama", "config", lambda model: replace(model.config, norm_eps=0.1), "eps is 1e-06, not 0.1"),
        ("mixtral", "layers.0.mlp.router.top_k", lambda _: 1, "top_k is 1"),
        ("bert", "transform_norm", lambda _: torch.nn.Identity(), "is a Identity"),
        ("t5", "decoder_bias.max_distance", lambda _: 9, "max_distance is 9"),
    ],
)
def test_a_model_that_no_longer_matches_its_config_is_refused(tmp_path, name, path, value, message):
    model, (owner, _, attribute) = models.build(CONFIGS[name]), path.rpartition(".")
    setattr(model.get_submodule(owner), attribute, value(model))
    with pytest.raises(pc.ConfigError, match=f"no longer matches.*{message}"):
        models.save_pretrained(model, tmp_path)
    assert not os.listdir(tmp_path)


def test_what_changes_no_result_is_exported(tmp_path):
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Named(models.DecoderConfig):
        run: str

    model = models.build(models.DecoderConfig(**SIZES))
    model.config = Named(**SIZES, run="first")
    model.layers["0"].recompute, model.layers["1"].attention.scores = "selective", "explicit"
    model.layers["1"] = checkpoint_wrapper(model.layers["1"])
    models.save_pretrained(model, tmp_path)
    assert_relative(models.from_pretrained(tmp_path)(IDS).logits, model(IDS).logits, 1e-5)


@pytest.mark.world(2)
@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_a_model_that_has_run_under_fsdp2_still_matches_its_config(make_mesh, shared_path, name):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model, ranks = random_model(name, make_mesh()).train(), init_device_mesh("cpu", (2,))
    for part in (*model.layers.values(), model):
        fully_shard(part, mesh=ranks)
    model(IDS, targets=IDS).loss_sum.backward()
    models.save_pretrained(model, shared_path, dtype=torch.float16)
    assert_relative(logits(models.from_pretrained(shared_path), name), logits(random_model(name), name), 1e-2)


@pytest.mark.world(2)
def test_copies_that_differ_between_ranks_are_refused(make_mesh, shared_path):
    model = models.build(LLAMA, mesh=make_mesh())
    model.norm.weight.data[3] += model.mesh.world.rank
    with pytest.raises(pc.CommError, match=r"norm\.weight"):
        models.save_pretrained(model, shared_path)
    assert not os.listdir(shared_path)


@pytest.mark.world(2)
def test_what_is_wrong_on_one_rank_is_refused_on_all(make_mesh, shared_path):
    model = models.build(LLAMA, mesh=make_mesh(pp=2))
    if model.norm is not None:
        model.norm.weight.data[3] = 1e5
    with pytest.raises(pc.ConfigError, match=r"norm\.weight has a value of size 1e\+05"):
        models.save_pretrained(model, shared_path, dtype=torch.float16)
    if model.norm is not None:
        model.norm.eps = 0.1
    with pytest.raises(pc.ConfigError, match=r"norm\.eps is 0\.1"):
        models.pretrained_weights(model)
    assert not os.listdir(shared_path)


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_another_models_settings_and_adapter_do_not_outlast_it(tmp_path, name):
    others = ["adapter_config.json", "adapter_model.safetensors", "generation_config.json"]
    for file in others:
        (tmp_path / file).write_text('{"eos_token_id": 9}')
    models.save_pretrained(models.build(CONFIGS[name]), tmp_path)
    assert models.from_pretrained(tmp_path).special_tokens == {}
    assert sorted(os.listdir(tmp_path / "replaced-adapter-1")) == others[:2]


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_an_end_token_can_be_given_and_each_file_keeps_its_own_ids(tmp_path, name):
    import transformers

    models.save_pretrained(models.build(CONFIGS[name]), tmp_path, eos_token_id=[4, 5])
    generation = transformers.GenerationConfig.from_pretrained(tmp_path)
    assert generation.eos_token_id == transformers.AutoConfig.from_pretrained(tmp_path).eos_token_id == [4, 5]
    generation.update(eos_token_id=6, pad_token_id=7)
    generation.save_pretrained(tmp_path)
    before = [
        kind.from_pretrained(tmp_path) for kind in (transformers.AutoConfig, transformers.GenerationConfig)
    ]
    models.save_pretrained(models.from_pretrained(tmp_path), tmp_path)
    for old in before:
        new = type(old).from_pretrained(tmp_path)
        assert (new.eos_token_id, new.pad_token_id) == (old.eos_token_id, old.pad_token_id)


def test_a_loaded_model_keeps_its_token_ids_and_replaces_its_own_files(tmp_path):
    models.save_pretrained(random_model("llama"), tmp_path, max_file_bytes=9000)
    inert = {"bos_token_id": 3, "eos_token_id": 4, "id2label": {"0": "a"}, "use_cache": False}
    generation = {"eos_token_id": [4, 5], "temperature": 0.6}
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | inert))
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    (tmp_path / "tokenizer.json").write_text("{}")
    models.save_pretrained(torch.compile(models.from_pretrained(tmp_path, vocab_size=40)), tmp_path)
    assert json.loads(path.read_text()).items() >= (inert | {"vocab_size": 40}).items()
    assert json.loads((tmp_path / "generation_config.json").read_text()) == generation
    assert sorted(os.listdir(tmp_path)) == [
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "tokenizer.json",
    ]


@pytest.mark.world(2)
def test_a_rank_that_cannot_write_makes_all_raise_and_the_old_weights_stay(mesh, shared_path, monkeypatch):
    def full(*_):
        raise pc.CheckpointError("No space left.")

    model = random_model("gpt2", mesh)
    models.save_pretrained(model, shared_path)
    if mesh.world.rank == 1:
        monkeypatch.setattr(TensorFile, "append", full)
    with pytest.raises(pc.CheckpointError, match="No space left"):
        models.save_pretrained(model, shared_path, max_file_bytes=9000)
    assert sorted(os.listdir(shared_path)) == ["config.json", "generation_config.json", "model.safetensors"]


@pytest.mark.parametrize("step", range(4))
def test_an_interrupted_replacement_leaves_no_mix_that_loads(tmp_path, monkeypatch, step):
    renames, rename = iter(range(step)), os.replace

    def interrupted(*paths):
        if next(renames, None) is None:
            raise KeyboardInterrupt
        rename(*paths)

    models.save_pretrained(models.build(LLAMA), tmp_path, max_file_bytes=9000)
    assert len(os.listdir(tmp_path)) >= 4
    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        models.save_pretrained(models.build(LLAMA, seed=1), tmp_path, max_file_bytes=9000)
    with pytest.raises(pc.CheckpointError, match=r"has no config\.json"):
        models.from_pretrained(tmp_path)


@pytest.mark.world(1, 2)
def test_weights_that_are_not_finite_leave_a_sound_export_as_it_was(mesh, make_mesh, shared_path):
    model = models.build(LLAMA, mesh=make_mesh(tp=mesh.world.size))
    models.save_pretrained(model, shared_path)
    before = {path: path.read_bytes() for path in shared_path.iterdir()}
    for value in ("nan", "inf", "-inf"):
        if mesh.world.rank == mesh.world.size - 1:
            model.layers["1"].attention.out.weight.data[2, 1] = float(value)
        with pytest.raises(pc.ConfigError, match=r"infinity in layers\.1\.attention\.out\.weight,"):
            models.save_pretrained(model, shared_path)
    assert {path: path.read_bytes() for path in shared_path.iterdir()} == before
