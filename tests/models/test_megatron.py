"""Checkpoints that megatron-core wrote, against the logits that it computed from them."""

import argparse
import os
import shutil
import sys
import warnings
from dataclasses import replace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import parallel_core as pc
from parallel_core import data_parallel, models
from parallel_core.errors import CheckpointError, ConfigError
from parallel_core.models.megatron.folder import TorchDist
from parallel_core.transformer import Rotary
from tests.models.megatron_cases import CONFIGS, FOLDER

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is disabled", "ignore:.*stores no training arguments"
)
GPT, LLAMA, MOE, GROUPED = "gpt-tp2-0.16", "llama-pp2-0.16", "moe-ep2-0.16", "grouped-ep2-0.16"


def assert_logits(model, name):
    theirs = load_file(FOLDER / f"{name}.safetensors")
    torch.testing.assert_close(model(theirs["ids"]).logits[..., :37], theirs["logits"], rtol=0, atol=1e-4)


def on(world, name, **sizes):
    return pytest.param(name, sizes, marks=pytest.mark.world(world), id=f"{name}-on-{world}")


def changed(name, **fields):
    """A case's config with other fields. A dict holds those of its experts or its rotary positions."""
    config = CONFIGS[name]
    inner = {k: replace(getattr(config, k), **v) for k, v in fields.items() if isinstance(v, dict)}
    return replace(config, **fields | inner)


@pytest.mark.parametrize("name", CONFIGS)
def test_the_logits_are_those_of_megatron_core(name):
    model = models.from_megatron(FOLDER / name, CONFIGS[name])
    assert not model.training
    assert_logits(model, name)
    assert "megatron" not in sys.modules


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        *(on(2, name, tp=2, ep=2 if config.moe else 1) for name, config in CONFIGS.items()),
        on(3, GPT, tp=3),
        on(3, GROUPED, ep=3),
    ],
)
def test_so_they_are_at_another_layout(make_mesh, name, sizes):
    assert_logits(models.from_megatron(FOLDER / name, CONFIGS[name], mesh=make_mesh(**sizes)), name)


@pytest.mark.world(2)
@pytest.mark.parametrize(("name", "axis"), [(GPT, "pp"), (GROUPED, "pp"), (MOE, "expert_tp"), (LLAMA, "dp")])
def test_stages_and_shards_hold_the_weights_of_one_process(make_mesh, name, axis):
    mesh = make_mesh(**{"pp": {"pp": 2}, "expert_tp": {"tp": 2, "expert_tp": 2}, "dp": {}}[axis])
    prepare = (lambda model: data_parallel.fully_shard(model, mesh=mesh)) if axis == "dp" else None
    model = models.from_megatron(FOLDER / name, CONFIGS[name], mesh=mesh, prepare=prepare)
    whole = pc.full_state_dict(models.from_megatron(FOLDER / name, CONFIGS[name]))
    torch.testing.assert_close(pc.full_state_dict(model), whole, rtol=0, atol=0)


def save_like_megatron(folder, tensors):
    folder.mkdir(exist_ok=True)
    dcp.save(tensors, checkpoint_id=folder, no_dist=True)
    shutil.copy(FOLDER / "gpt-pp2-0.16" / "metadata.json", folder)
    torch.save({}, folder / "common.pt")


@pytest.mark.world(2)
def test_a_rank_reads_little_more_than_it_holds(mesh, shared_path, monkeypatch):
    config = models.DecoderConfig(
        vocab_size=500, hidden=64, layers=1, heads=16, kv_heads=4, head_dim=128, ffn_hidden=2048
    )
    shapes = {"self_attention.linear_qkv.weight": (3072, 64), "self_attention.linear_proj.weight": (64, 2048)}
    shapes |= {"mlp.linear_fc1.weight": (4096, 64), "mlp.linear_fc2.weight": (64, 2048)}
    shapes |= {"input_layernorm.weight": (64,), "pre_mlp_layernorm.weight": (64,)}
    shapes = {f"decoder.layers.{key}": (1, *shape) for key, shape in shapes.items()}
    shapes |= dict.fromkeys(("embedding.word_embeddings.weight", "output_layer.weight"), (512, 64))
    shapes["decoder.final_layernorm.weight"] = (64,)
    tensors = {
        key: torch.randn(shape, generator=torch.Generator().manual_seed(0)) for key, shape in shapes.items()
    }
    if mesh.world.rank == 0:
        save_like_megatron(
            shared_path, tensors | {f"optimizer.state.exp_avg.{k}": t for k, t in tensors.items()}
        )
    torch.distributed.barrier()
    counts, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(preadv(*args)) or counts[-1])
    model = models.from_megatron(shared_path, config, mesh=mesh)
    assert 0.99 < sum(counts) / sum(parameter.nbytes for parameter in model.parameters()) < 1.02
    loaded = pc.full_state_dict(model)
    assert torch.equal(loaded["layers.0.mlp.down.weight"], tensors["decoder.layers.mlp.linear_fc2.weight"][0])


def test_a_chunk_that_was_saved_with_other_strides_is_read_by_them(tmp_path):
    stored = TorchDist(FOLDER / "gpt-pp2-0.16").weights
    tensors = {key: torch.empty(tensor.shape, dtype=tensor.dtype) for key, tensor in stored.items()}
    dcp.load(tensors, checkpoint_id=FOLDER / "gpt-pp2-0.16", no_dist=True)
    save_like_megatron(
        tmp_path, {key: t.mT.contiguous().mT if t.ndim > 1 else t for key, t in tensors.items()}
    )
    assert_logits(models.from_megatron(tmp_path, CONFIGS["gpt-pp2-0.16"]), "gpt-pp2-0.16")


def test_a_hugging_face_config_serves_and_the_model_exports(tmp_path):
    values = {
        "model_type": "llama",
        "vocab_size": 37,
        "hidden_size": 16,
        "intermediate_size": 24,
        "eos_token_id": 5,
    }
    values |= {
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "rms_norm_eps": 1e-5,
    }
    models.save_pretrained(models.from_megatron(FOLDER / "llama-tp2-0.21", values), tmp_path)
    model = models.from_pretrained(tmp_path)
    assert model.special_tokens["eos_token_id"] == 5
    assert_logits(model, "llama-tp2-0.21")


def test_keywords_change_the_config_on_purpose():
    model = models.from_megatron(FOLDER / GPT, CONFIGS[GPT], vocab_size=60, tie_embeddings=False)
    assert_logits(model, GPT)
    assert pc.full_state_dict(model)["head.weight"].shape == (60, 16)
    assert models.from_megatron(FOLDER / LLAMA, CONFIGS[LLAMA], rotary=Rotary(1e6)).config.rotary.theta == 1e6
    model = models.from_megatron(FOLDER / "gpt-pp2-0.16", CONFIGS["gpt-pp2-0.16"], dtype="auto")
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        (GPT, {"qkv_bias": False}, "decoder.layers.0.self_attention.linear_qkv.bias has no place"),
        (GPT, {"layers": 1}, r"decoder.layers.1.\S+ has no place"),
        (GPT, {"rotary": Rotary()}, "position_embeddings.weight has no place"),
        (GPT, {"tie_embeddings": False}, "output_layer.weight is missing"),
        (GPT, {"vocab_size": 49}, r"word_embeddings.weight has shape \[48, 16\], not \[49, 16\]"),
        (LLAMA, {"tie_embeddings": True}, "ties output_layer.weight to embedding.word_embeddings.weight"),
        (LLAMA, {"qk_norm": True}, "decoder.layers.0.self_attention.q_layernorm.weight is missing"),
        (LLAMA, {"kv_heads": 4}, r"linear_qkv.weight has shape \[32, 16\], not \[48, 16\]"),
        (MOE, {"moe": {"shared_gate": False}}, "shared_experts.gate_weight has no place"),
        (GROUPED, {"moe": {"choice_bias": False}}, "decoder.layers.1.mlp.router.expert_bias has no place"),
    ],
)
def test_weights_that_do_not_fit_the_config_are_refused_by_name(name, fields, message):
    with pytest.raises(CheckpointError, match=message):
        models.from_megatron(FOLDER / name, changed(name, **fields), check_arguments=False)


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        (GPT, {"heads": 2}, "num_attention_heads=4 needs heads=4, not 2"),
        (GPT, {"activation": "gelu"}, "bias_gelu_fusion=True needs activation='gelu_tanh'"),
        (GPT, {"norm_eps": 1e-6}, "layernorm_epsilon=1e-05 needs norm_eps"),
        (GPT, {"vocab_size": 36}, "would drop more than the padding .* Use 37 to 48"),
        (GPT, {"logit_scale": 2.0}, "GPTModel needs logit_scale=1.0"),
        (LLAMA, {"rotary": {"theta": 1e4}}, "rotary_base=500000 needs rotary.theta"),
        (LLAMA, {"rotary": Rotary(5e5)}, "use_rope_scaling=True needs rotary.scaling='llama3'"),
        (LLAMA, {"rotary": {"interleaved": True}}, "rotary_interleaved=False"),
        (LLAMA, {"norm_gain": "one_plus_weight"}, "layernorm_zero_centered_gamma=False"),
        (LLAMA, {"activation": "gelu"}, "swiglu=True needs activation='silu'"),
        ("llama-tp2-0.16", {"layer_specs": ()}, "no_rope_freq=.* in layer 1"),
        ("llama-tp2-0.21", {"rotary": {"fraction": 0.5}}, "rotary_percent=1.0"),
        (MOE, {"moe": {"renormalize": True}}, "moe_router_pre_softmax=True needs moe.renormalize=False"),
        (MOE, {"moe": {"top_k": 1}}, "moe_router_topk=2"),
        (GROUPED, {"moe": {"scoring": "softmax"}}, "moe_router_score_function='sigmoid'"),
        (GROUPED, {"moe": {"route_scale": 1.0}}, "moe_router_topk_scaling_factor=2.5"),
        (GROUPED, {"moe": {"expert_groups": 1}}, "moe_router_num_groups=2"),
        ("sinks-ep2-0.16", {"layer_specs": ()}, r"window_size=\(3, 0\) needs window=4"),
        ("sinks-ep2-0.16", {"rotary": {"truncate": True}}, "yarn_correction_range_round_to_int=False"),
        ("sinks-ep2-0.16", {"moe": {"swiglu_limit": None}}, "activation_func_clamp_value=1.5"),
    ],
)
def test_stored_arguments_that_contradict_the_config_are_refused_by_name(name, fields, message):
    with pytest.raises(CheckpointError, match=message):
        models.from_megatron(FOLDER / name, changed(name, **fields))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"apply_residual_connection_post_layernorm": True},
            "post_layernorm=True, which .* does not support",
        ),
        ({"softmax_type": "off-by-one"}, "off-by-one"),
        (
            {"num_experts": 4, "moe_router_topk": 2, "moe_router_num_groups": 4, "moe_router_group_topk": 2},
            "moe_router_group_topk=2, which",
        ),
        ({"qk_l2_norm": True}, "qk_l2_norm=True needs qk_norm=True"),
        ({"softmax_scale": 0.1}, "softmax_scale=0.1 needs scale"),
        ({"window_size": 3}, "malformed"),
    ],
)
def test_arguments_that_change_no_weight_are_not_ignored(tmp_path, arguments, message):
    folder = shutil.copytree(FOLDER / MOE / "iter_0000100", tmp_path / "copy")
    torch.save({"args": argparse.Namespace(swiglu=True, **arguments)}, folder / "common.pt")
    with pytest.raises(CheckpointError, match=message):
        models.from_megatron(folder, CONFIGS[MOE])


def test_a_config_that_nothing_can_check_does_not_load_in_silence():
    wrong = changed("gpt-pp2-0.16", heads=2)
    with pytest.warns(UserWarning, match="stores no training arguments"):
        models.from_megatron(FOLDER / "gpt-pp2-0.16", wrong)
    with warnings.catch_warnings(action="error"):
        models.from_megatron(FOLDER / "gpt-pp2-0.16", wrong, check_arguments=False)
        models.from_megatron(FOLDER / GPT, CONFIGS[GPT])


def test_with_no_arguments_only_the_default_padding_may_be_dropped(tmp_path):
    save_like_megatron(tmp_path, {"embedding.word_embeddings.weight": torch.zeros(256, 16)})
    with pytest.raises(CheckpointError, match="Use 129 to 256"):
        models.from_megatron(tmp_path, CONFIGS[GPT])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "must be a models.DecoderConfig"),
        (changed(LLAMA, mtp_layers=1), "mtp_layers"),
        (changed(LLAMA, layer_specs=[models.LayerSpec(mixer="latent_attention")]), "only plain attention"),
    ],
)
def test_other_kinds_of_model_are_refused(config, message):
    with pytest.raises(ConfigError, match=message):
        models.from_megatron(FOLDER / LLAMA, config)


@pytest.mark.world(2)
def test_all_ranks_raise_if_one_has_another_checkpoint_or_none(mesh, tmp_path):
    with pytest.raises(CheckpointError, match="checksum of the metadata"):
        models.from_megatron(FOLDER / [GPT, "gpt-pp2-0.16"][mesh.tp.rank], CONFIGS[GPT], mesh=mesh)
    with pytest.raises(CheckpointError, match="has neither"):
        models.from_megatron([FOLDER / GPT, tmp_path][mesh.tp.rank], CONFIGS[GPT], mesh=mesh)
