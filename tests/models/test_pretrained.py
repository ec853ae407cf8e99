import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import parallel_core as pc
from parallel_core import models
from parallel_core.comm.values import gather_values
from parallel_core.models.huggingface import folder as folder_module
from tests.harness.compare import assert_relative
from tests.harness.launch import ROOT

LLAMA_LIKE = {
    **{
        "vocab_size": 37,
        "hidden_size": 48,
        "intermediate_size": 23,
        "num_hidden_layers": 2,
        "initializer_range": 0.2,
    },
    **{"num_attention_heads": 6, "num_key_value_heads": 3, "max_position_embeddings": 64},
}
STRETCHED = {"rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 16}
SMALL = {
    "gpt2": (
        "gpt2",
        {"vocab_size": 37, "n_embd": 15, "n_head": 3, "n_layer": 2, "bos_token_id": 0, "eos_token_id": 0},
    ),
    "llama": (
        "llama",
        {**LLAMA_LIKE, "attention_bias": True, "mlp_bias": True, "head_dim": 6, "pad_token_id": 20},
    ),
    "llama3": (
        "llama",
        {
            **LLAMA_LIKE,
            "rope_parameters": {
                "rope_type": "llama3",
                "low_freq_factor": 0.5,
                "high_freq_factor": 2.0,
                **STRETCHED,
            },
        },
    ),
    "yarn": (
        "qwen2",
        {**LLAMA_LIKE, "rope_parameters": {"rope_type": "yarn", "beta_slow": 0.2, **STRETCHED}},
    ),
    "qwen3": ("qwen3", {**LLAMA_LIKE, "head_dim": 10, "num_key_value_heads": 1, "pad_token_id": -1}),
}


def save_small(name, folder, group=None, **options):
    """A random `transformers` model, saved by the first rank."""
    import transformers

    kind, settings = SMALL[name]
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(settings)))
    theirs = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for parameter in theirs.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    group = pc.Group.of(group)
    theirs.save_pretrained(folder if group.rank == 0 else folder / f"unused-{group.rank}", **options)
    gather_values(None, group)
    return theirs


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, edit):
    path = folder / "model.safetensors"
    save_file(edit({key: tensor.clone() for key, tensor in load_file(path).items()}), path)


@pytest.mark.world(3)
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_each_rank_reads_only_its_own_slices(mesh, shared_path, monkeypatch, name):
    save_small(name, shared_path, mesh.world)
    read, tensors = [], folder_module.Folder.tensors

    class Counted:
        def __init__(self, inner):
            self.inner, self.shape, self.dtype = inner, inner.shape, inner.dtype

        def __getitem__(self, index):
            read.append(self.inner[index].numel())
            return self.inner[index]

    monkeypatch.setattr(
        folder_module.Folder, "tensors", lambda self: {k: Counted(v) for k, v in tensors(self).items()}
    )
    model = models.from_pretrained(shared_path, mesh=mesh)
    assert sum(read) == sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.world(1, 3)
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_added_tokens_start_near_the_mean_and_leave_the_old_logits(mesh, shared_path, name):
    theirs, ids = save_small(name, shared_path, mesh.world), torch.randint(37, (2, 5))
    grown = models.from_pretrained(shared_path, mesh=mesh, vocab_size=70)
    logits = grown(ids).logits
    assert_relative(logits[..., :37], theirs(ids).logits, 1e-4)
    assert (logits.argmax(-1) < 37).all()
    weights = pc.full_state_dict(grown)
    alone = pc.full_state_dict(models.from_pretrained(shared_path, vocab_size=70))
    torch.testing.assert_close(weights, alone, rtol=0, atol=0)
    assert len(weights["embedding.weight"].unique(dim=0)) == 70
    with pytest.raises(pc.ConfigError, match="at least 37"):
        models.from_pretrained(shared_path, mesh=mesh, vocab_size=30)


def test_older_spellings_and_other_encodings_load(tmp_path):
    theirs, ids = save_small("llama3", tmp_path), torch.randint(37, (1, 30))
    config = json.loads((tmp_path / "config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    config["rope_scaling"]["type"] = config["rope_scaling"].pop("rope_type")
    extra = {"layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    edit_weights(tmp_path, lambda weights: {k.removeprefix("model."): v for k, v in weights.items()} | extra)
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "config.json").write_text(json.dumps(config, indent=2), encoding=encoding, newline="\r\n")
        assert_relative(models.from_pretrained(str(tmp_path))(ids).logits, theirs(ids).logits, 1e-4)


def test_the_dtype_is_torchs_default_unless_asked_for(tmp_path):
    save_small("gpt2", tmp_path)
    edit_weights(tmp_path, lambda weights: {key: tensor.bfloat16() for key, tensor in weights.items()})
    dtypes = [
        models.from_pretrained(tmp_path, dtype=d).embedding.weight.dtype
        for d in (None, "auto", torch.float16)
    ]
    assert dtypes == [torch.float32, torch.bfloat16, torch.float16]


LOAD = """
import os, re, sys
sys.modules["transformers"] = sys.modules["huggingface_hub"] = sys.modules["triton"] = None
import torch
from parallel_core import CheckpointError, models

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10

assert models.from_pretrained(sys.argv[1])(torch.ones(1, 2).long()).logits.shape == (1, 2, 37)
before = peak()
first = models.from_pretrained(sys.argv[2])
print(peak() - before)
before = peak()
models.from_pretrained(sys.argv[3], dtype="auto")
print(peak() - before)

del sys.modules["huggingface_hub"]  # The client imports its parts lazily, which only a fresh process shows.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=sys.argv[1])
try:
    models.from_pretrained("someone/uncached")
except CheckpointError as error:
    assert "could not be fetched" in str(error)
"""


def with_fp8_mlps(weights):
    for key in [key for key in weights if ".mlp." in key]:
        weights[key + "_scale_inv"] = torch.ones([size // 128 for size in weights[key].shape])
        weights[key] = weights[key].to(torch.float8_e4m3fn)
    return weights


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_load_needs_no_transformers_and_the_memory_of_the_weights_and_one_tensor(tmp_path):
    save_small("qwen3", tmp_path / "small")
    large = models.build(
        models.DecoderConfig(vocab_size=2048, hidden=512, layers=4, heads=4, ffn_hidden=2048)
    )
    models.save_pretrained(large, tmp_path / "large")
    wide = models.DecoderConfig(vocab_size=8, hidden=256, layers=1, heads=4, ffn_hidden=1 << 15)
    quantized = models.build(wide, dtype=torch.bfloat16, device="meta").to_empty(device="cpu")
    for parameter in quantized.parameters():
        parameter.detach().zero_()  # Drawing them would take seconds.
    models.save_pretrained(quantized, tmp_path / "fp8")
    edit_config(tmp_path / "fp8", quantization_config={"quant_method": "fp8"})
    edit_weights(tmp_path / "fp8", with_fp8_mlps)
    command = [sys.executable, "-c", LOAD, *(tmp_path / name for name in ("small", "large", "fp8"))]
    run = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert run.returncode == 0, run.stderr
    for model, grown in zip((large, quantized), run.stdout.split(), strict=True):
        weights = sum(parameter.nbytes for parameter in model.parameters())
        tensor = model.config.hidden * model.config.ffn_hidden * model.norm.weight.itemsize
        assert weights - tensor < int(grown) < weights + tensor + (6 << 20)  # Linux maps 2 MiB at a time.


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba"}, r"model_type='mamba'.*'llama'.*docs/extending\.md"),
        ({"hidden_act": "mish"}, "hidden_act='mish'"),
        ({"layer_types": ["sliding_attention"] * 9}, "layer_types.*sliding_attention"),
        ({"quantization_config": {"quant_method": "awq"}}, "quant_method='awq'.*'fp8', 'mxfp4'"),
        ({"rope_scaling": {"type": "dynamic"}}, "dynamic"),
        ({"rope_scaling": {"type": "linear"}}, "no 'factor'"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_theta=50.0 in rope_parameters"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 9.0}}}, "their own RoPE"),
        ({"configuration_files": ["config.4.0.0.json"]}, "configuration_files"),
        ({"rope_scaling": {"type": "linear", "factor": "2"}}, "wrong type"),
        ({"hidden_size": None}, "no 'hidden_size'"),
        ({"hidden_size": "48"}, r"config\.json: .* text '48' for hidden_size"),
        ({"intermediate_size": 24}, r"has shape \[23, 48\], not \[24, 48\]"),
        ({"num_hidden_layers": 1}, "has no place"),
        ({"num_hidden_layers": 3, "layer_types": None}, "is missing"),
        ({"num_hidden_layers": 10**9}, "layers"),
        ({"tie_word_embeddings": True}, "different values"),
    ],
)
def test_a_config_that_is_unsupported_or_does_not_fit_is_refused(tmp_path, changes, message):
    save_small("yarn", tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(pc.ParallelCoreError, match=message):
        models.from_pretrained(tmp_path)


def test_rope_keys_that_transformers_ignores_or_overrides_are_accepted(tmp_path):
    theirs, ids = save_small("yarn", tmp_path), torch.randint(37, (1, 30))
    scaling = {"rope_type": "yarn", "attn_factor": 0.5, **STRETCHED}
    edit_config(tmp_path, rope_scaling=scaling, rope_interleaved=True)
    expected = type(theirs).from_pretrained(tmp_path)(ids).logits
    assert_relative(models.from_pretrained(tmp_path)(ids).logits, expected, 1e-4)


def test_two_tables_under_a_tied_config_load_untied(tmp_path):
    theirs, ids = save_small("llama", tmp_path), torch.randint(37, (1, 5))
    edit_config(tmp_path, tie_word_embeddings=True)
    assert_relative(
        models.from_pretrained(tmp_path, tie_embeddings=False)(ids).logits, theirs(ids).logits, 1e-4
    )


def test_a_t5_whose_stacks_have_different_embeddings_is_refused(tmp_path):
    sizes = {"vocab_size": 9, "hidden": 4, "layers": 1, "decoder_layers": 1, "heads": 1, "ffn_hidden": 4}
    models.save_pretrained(models.build(models.T5Config(**sizes)), tmp_path)
    edit_weights(tmp_path, lambda held: held | {"encoder.embed_tokens.weight": held["shared.weight"].clone()})
    models.from_pretrained(tmp_path)
    edit_weights(tmp_path, lambda held: held | {"decoder.embed_tokens.weight": held["shared.weight"] + 1})
    with pytest.raises(pc.CheckpointError, match="different values"):
        models.from_pretrained(tmp_path)


@pytest.mark.parametrize("generation", [None, {}, {"eos_token_id": [3, 4], "pad_token_id": 5}, {"top_k": 2}])
def test_the_settings_of_generation_come_from_the_file_that_transformers_takes(tmp_path, generation):
    theirs, path = save_small("llama", tmp_path), tmp_path / "generation_config.json"
    edit_config(tmp_path, eos_token_id=7, repetition_penalty=50.0, no_repeat_ngram_size=1)
    path.unlink() if generation is None else path.write_text(json.dumps(generation))
    theirs = type(theirs).from_pretrained(tmp_path)
    expected = theirs.generation_config
    ours = models.from_pretrained(tmp_path)
    for key in ("eos_token_id", "pad_token_id"):
        assert ours.special_tokens.get(key) == getattr(expected, key)
    prompt = torch.arange(8, 30)[None]
    tokens = theirs.generate(prompt, max_new_tokens=8, do_sample=False)
    assert models.generate(ours, prompt, max_new_tokens=8).tolist() == tokens.tolist()


def test_a_bad_adapter_a_broken_link_or_a_value_past_fp16_is_refused(tmp_path):
    save_small("llama", tmp_path)
    edit_weights(tmp_path, lambda weights: weights | {"model.norm.weight": torch.full((48,), -1e5)})
    with pytest.raises(pc.ConfigError, match=r"model\.norm\.weight has a value of size 1e\+05"):
        models.from_pretrained(tmp_path, dtype=torch.float16)
    (tmp_path / "generation_config.json").unlink()
    (tmp_path / "generation_config.json").symlink_to("gone")
    with pytest.raises(pc.CheckpointError, match=r"generation_config\.json is a link"):
        models.from_pretrained(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(pc.CheckpointError, match=r"adapter_config\.json has peft_type=None"):
        models.from_pretrained(tmp_path)


@pytest.mark.parametrize("url", ["s3://bucket/model", Path("s3://bucket/model")])
def test_a_url_is_not_taken_for_a_local_folder(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    model = models.build({"model_type": "llama", **LLAMA_LIKE})
    for call in (models.from_pretrained, lambda folder: models.save_pretrained(model, folder)):
        with pytest.raises(pc.ConfigError, match="URL"):
            call(url)
    assert not list(tmp_path.iterdir())


def test_weights_that_are_replaced_during_a_load_are_refused(tmp_path, monkeypatch):
    def then_replace(folder, plain=folder_module.Folder.tensors):
        tensors = plain(folder)
        save_small("llama", tmp_path, max_shard_size="20KB")
        return tensors

    save_small("llama", tmp_path, max_shard_size="20KB")
    monkeypatch.setattr(folder_module.Folder, "tensors", then_replace)
    with pytest.raises(pc.CheckpointError, match="replaced while it was being read"):
        models.from_pretrained(tmp_path)


def test_unknown_keys_and_heads_are_reported(tmp_path):
    save_small("gpt2", tmp_path)
    edit_config(tmp_path, logit_cap=3)
    edit_weights(tmp_path, lambda weights: weights | {"score.weight": torch.ones(2, 15)})
    with pytest.warns(UserWarning, match="logit_cap"), pytest.warns(UserWarning, match="score.weight"):
        models.from_pretrained(tmp_path)


def test_tying_an_untied_folder_reports_the_output_layer_that_is_left_out(tmp_path):
    save_small("llama", tmp_path)
    with pytest.warns(UserWarning, match="not loaded: lm_head.weight"):
        models.from_pretrained(tmp_path, tie_embeddings=True)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", b'{"a": 1,}', "can't be read as JSON"),
        ("generation_config.json", b'{"eos_token_id": "2"}', r"generation_config\.json: eos_token_id is '2'"),
        ("config.json", b"[" * 100_000, "can't be read as JSON"),
        ("model.safetensors.index.json", None, "Pickled weights"),
        ("model.safetensors.index.json", b'{"weight_map": {"a": "../x"}}', "outside the folder"),
        ("model-00001-*", None, "has no model-00001"),
        ("model-00001-*", b"\x08" + bytes(20), "damaged"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_damaged_folder_is_refused(tmp_path, name, content, message):
    save_small("llama", tmp_path, max_shard_size="20KB")
    (path,) = tmp_path.glob(name)
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(pc.ParallelCoreError, match=message):
        models.from_pretrained(tmp_path)


@pytest.mark.world(2)
def test_ranks_that_change_the_config_differently_are_refused(mesh, shared_path):
    save_small("gpt2", shared_path, mesh.world)
    with pytest.raises(pc.CommError, match="norm_eps"):
        models.from_pretrained(shared_path, mesh=mesh, norm_eps=0.1 + mesh.world.rank)


@pytest.mark.world(2)
def test_a_folder_that_one_rank_can_not_see_raises_on_all(mesh, shared_path):
    save_small("gpt2", shared_path, mesh.world)
    with pytest.raises(pc.CheckpointError, match="elsewhere is no folder"):
        models.from_pretrained(shared_path / "elsewhere" if mesh.world.rank else shared_path, mesh=mesh)
