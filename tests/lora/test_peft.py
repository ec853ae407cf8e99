"""Adapters' files: against PEFT, between layouts, and in checkpoints."""

import copy
import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import parallel_core as pc
from parallel_core import data_parallel, lora, models
from parallel_core import dist_checkpointing as ckpt
from tests.harness.compare import assert_exact, assert_relative
from tests.harness.configs import LLAMA
from tests.harness.sampling import ALL
from tests.lora.test_adapters import BATCH, IDS, adapted, with_random_b
from tests.models.family_cases import CASES, SIZES, their_model

pytestmark = pytest.mark.filterwarnings("error:.*(missing adapter keys|Unexpected keyword)")
BERT = {"model_type": "bert", **SIZES, "pad_token_id": 0}
del BERT["num_key_value_heads"]
T5 = {
    "model_type": "t5",
    "vocab_size": 37,
    "d_model": 12,
    "d_kv": 5,
    "d_ff": 9,
    "num_layers": 1,
    "num_heads": 2,
}
# One of each way to store linears.
DECODERS = ["llama", "gpt2", "phi3", "mixtral", "gpt_oss", "llama4", "deepseek_v3", "qwen3_next", "qwen3_5"]
DECODERS = list(CASES) if ALL else DECODERS
OTHERS = {"bert": (BERT, "MaskedLM"), "bare bert": (BERT, "TextEncoding"), "t5": (T5, "Seq2SeqLM")}


def outputs(model, name):
    out = model(input_ids=IDS, **({"decoder_input_ids": IDS[:, :3]} if name == "t5" else {}))
    if name != "bare bert":
        return out.logits
    return out.last_hidden_state if hasattr(out, "last_hidden_state") else out.hidden_states


def base(name, folder):
    values, task = OTHERS.get(name) or (CASES[name], "CausalLM")
    theirs = their_model(values, task)
    theirs.save_pretrained(folder / "base")
    return theirs


@pytest.mark.parametrize("name", [*DECODERS, *OTHERS])
@torch.no_grad()
def test_peft_loads_ours_and_we_load_its(name, tmp_path):
    theirs = base(name, tmp_path)
    ours = with_random_b(lora.apply(models.from_pretrained(tmp_path / "base"), rank=2, alpha=3))
    models.save_adapter(ours, tmp_path / "ours")
    plain = outputs(theirs, name)
    theirs = peft.PeftModel.from_pretrained(theirs, tmp_path / "ours")
    assert_relative(outputs(ours, name), outputs(theirs, name), 1e-4)
    assert not torch.allclose(outputs(theirs, name), plain, atol=0.01)
    assert_exact(pc.full_state_dict(models.from_pretrained(tmp_path / "ours")), pc.full_state_dict(ours))
    for key, factor in theirs.named_parameters():
        if "lora_" in key:  # No longer block-diagonal where linears are fused.
            factor.normal_(0, 0.1)
    theirs.save_pretrained(tmp_path / "base")
    assert_relative(outputs(models.from_pretrained(tmp_path / "base"), name), outputs(theirs, name), 1e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        (
            "llama",
            {
                **{
                    "target_modules": ["q_proj", "v_proj", "up_proj"],
                    "layers_to_transform": [1],
                    "use_rslora": True,
                },
                **{
                    "rank_pattern": {"v_proj": 5},
                    "alpha_pattern": {r"1\.self_attn\.q_proj": 0.7},
                    "lora_dropout": 0.1,
                },
            },
        ),
        ("llama", {"target_modules": r".*(o_proj|lm_head)", "exclude_modules": ["0.self_attn.o_proj"]}),
        ("gpt2", {"target_modules": "all-linear", "fan_in_fan_out": True}),
        ("bert", {"target_modules": ["dense"]}),
        ("mixtral", {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
        ("qwen3_moe", {"target_modules": ["k_proj"], "target_parameters": ["experts.gate_up_proj"]}),
    ],
)
@torch.no_grad()
def test_the_options_of_peft_are_followed_and_saved_again(name, options, tmp_path):
    plain = base(name, tmp_path)
    config = peft.LoraConfig(r=3, lora_alpha=4, init_lora_weights=False, **options)
    theirs = peft.get_peft_model(copy.deepcopy(plain), config).eval()
    theirs.save_pretrained(tmp_path / "theirs", save_embedding_layers=False)
    ours = models.from_pretrained(tmp_path / "base")
    models.load_adapter(ours, tmp_path / "theirs")
    assert_relative(outputs(ours, name), outputs(theirs, name), 1e-4)
    models.save_adapter(ours, tmp_path / "ours")
    assert_relative(
        outputs(peft.PeftModel.from_pretrained(plain, tmp_path / "ours"), name), outputs(theirs, name), 1e-4
    )
    shapes = [
        {key: value.shape for key, value in load_file(tmp_path / side / "adapter_model.safetensors").items()}
        for side in ("ours", "theirs")
    ]
    assert shapes[0] == shapes[1]


@torch.no_grad()
def test_an_adapter_for_each_experts_module_loads_as_in_peft(tmp_path):
    """That is how adapters were saved before transformers 5."""
    theirs, tensors = base("mixtral", tmp_path), {}
    for key, weight in load_file(tmp_path / "base" / "model.safetensors").items():
        if ".experts." in key:
            stem = "base_model.model." + key.removesuffix("weight")
            tensors[stem + "lora_A.weight"] = 0.2 * torch.randn(2, weight.shape[1])
            tensors[stem + "lora_B.weight"] = 0.2 * torch.randn(weight.shape[0], 2)
    peft.LoraConfig(r=2, target_modules=["w1", "w2", "w3"]).save_pretrained(tmp_path)
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    ours = models.from_pretrained(tmp_path / "base")
    models.load_adapter(ours, tmp_path)
    assert_relative(ours(IDS).logits, peft.PeftModel.from_pretrained(theirs, tmp_path)(IDS).logits, 1e-4)
    save_file(
        {key: t for key, t in tensors.items() if ".experts.1." not in key},
        tmp_path / "adapter_model.safetensors",
    )
    with pytest.raises(pc.CheckpointError, match=r"lacks .*experts\.1\."):
        models.load_adapter(ours, tmp_path)


@pytest.mark.world(2)
@pytest.mark.parametrize(
    ("name", "targets", "first", "second"),
    [
        ("phi3", ["q", "v", "1.mlp.up"], {"tp": 2}, {"pp": 2}),
        ("gpt_oss", None, {"ep": 2}, {"tp": 2, "expert_tp": 2}),
    ],
)
def test_files_and_checkpoints_move_between_layouts(make_mesh, shared_path, name, targets, first, second):
    mesh, other = make_mesh(**first), make_mesh(**second)
    model = adapted(CASES[name], mesh, adapter={"targets": targets})
    expected = pc.full_state_dict(model)
    models.save_adapter(model, shared_path / "adapter")
    ckpt.save(shared_path / "all", {"model": model}, mesh=mesh)
    loaded = models.build(CASES[name], mesh=other, seed=1, dtype=torch.float64)
    models.load_adapter(loaded, shared_path / "adapter")
    for each in (loaded, models.from_checkpoint(shared_path / "all", mesh=other)):
        assert_exact(pc.full_state_dict(each), expected)
        assert all(key.endswith(("lora_A", "lora_B")) for key in pc.full_grads(each))
        assert_exact(
            pc.full_state_dict(lora.merge(each)), pc.full_state_dict(lora.merge(copy.deepcopy(model)))
        )


@pytest.mark.world(2)
def test_training_resumes_from_the_adapters_alone_but_not_with_another_alpha(make_mesh, shared_path):
    def start(mesh, **adapter):
        model = adapted(LLAMA, mesh, adapter={"dropout": 0.2, **adapter})
        optimizer = data_parallel.DistributedOptimizer(model, torch.optim.AdamW, mesh=mesh, lr=0.01)
        return {"model": model, "optimizer": optimizer}

    def step(model, optimizer):
        model.pipeline().step([BATCH])
        optimizer.step()
        optimizer.zero_grad()
        return pc.full_state_dict(model)

    mesh, other = make_mesh(tp=2), make_mesh(pp=2)
    state, resumed = start(mesh), start(other, seed=8)
    step(**state)
    ckpt.save(shared_path / "step", state, mesh=mesh, trainable_only=True)
    stored = ckpt.Checkpoint(shared_path / "step").tensors
    assert "model/layers.0.mlp.up.lora_A" in stored
    assert not any(".weight" in name for name in stored)
    ckpt.load(shared_path / "step", resumed, mesh=other)
    assert_exact(step(**resumed), step(**state))
    with pytest.raises(pc.CheckpointError, match="alpha=5"):
        ckpt.load(shared_path / "step", start(mesh, alpha=6), mesh=mesh)


@torch.no_grad()
def test_a_reward_models_head_goes_with_its_adapter(tmp_path):
    base("llama", tmp_path)
    reward = {"lm_head": False, "value_outputs": 1}
    ours = with_random_b(lora.apply(models.from_pretrained(tmp_path / "base", **reward), rank=2))
    ours.value_head.requires_grad_().weight.normal_()
    models.save_adapter(ours, tmp_path / "ours")
    theirs = peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path / "ours", num_labels=1)
    assert_relative(ours(IDS, return_values=True).scores, theirs(IDS).logits, 1e-4)
    theirs.base_model.model.score.modules_to_save["default"].weight.normal_()
    theirs.save_pretrained(tmp_path / "theirs")
    ours.value_head.requires_grad_(False)
    models.load_adapter(ours, tmp_path / "theirs")
    assert_relative(ours(IDS, return_values=True).scores, theirs(IDS).logits, 1e-4)
    assert ours.value_head.weight.requires_grad
    assert_relative(models.from_pretrained(tmp_path / "theirs")(IDS).scores, theirs(IDS).logits, 1e-4)
    with pytest.raises(pc.CheckpointError, match="lm_head=False and value_outputs=1"):
        models.load_adapter(models.from_pretrained(tmp_path / "base"), tmp_path / "theirs")


@pytest.fixture
def saved(tmp_path):
    models.save_adapter(adapted(LLAMA), tmp_path)
    return tmp_path


def test_what_a_file_has_and_we_can_not_follow_is_refused_before_any_change(saved):
    model, path = models.build(LLAMA), saved / "adapter_config.json"
    good, tensors = json.loads(path.read_text()), load_file(saved / "adapter_model.safetensors")
    for key, value in [
        *{
            "peft_type": "IA3",
            "use_dora": True,
            "bias": "all",
            "modules_to_save": ["lm_head"],
            "r": "3",
        }.items(),
        *{"init_lora_weights": "pissa", "from_a_later_release": 1, "rank_pattern": {"(": 2}}.items(),
        *{"lora_alpha": float("inf"), "use_rslora": "false", "lora_dropout": 1, "target_modules": 5}.items(),
    ]:
        path.write_text(json.dumps(good | {key: value}))
        with pytest.raises(pc.CheckpointError, match=f"adapter_config.json has {key}="):
            models.load_adapter(model, saved)
    first = min(tensors)
    for config, changed, text in [
        ({"r": 4}, tensors, "has factors of shapes"),
        ({"target_modules": ["q_proj"]}, tensors, "does not target it"),
        ({}, tensors | {"base_model.model.score.weight": torch.ones(1)}, r"score\.weight is no factor"),
        ({}, tensors | {first.replace("layers.0", "layers.9"): torch.ones(1)}, "is no linear of this model"),
        ({}, tensors | {first: tensors[first] * torch.nan}, "a NaN"),
        ({}, {key: value for key, value in tensors.items() if key != first}, "has only a lora_B"),
    ]:
        path.write_text(json.dumps(good | config))
        save_file(changed, saved / "adapter_model.safetensors")
        with pytest.raises(pc.CheckpointError, match=text):
            models.load_adapter(model, saved)
    (saved / "adapter_model.safetensors").rename(saved / "adapter_model.bin")
    with pytest.raises(pc.CheckpointError, match="Pickled"):
        models.load_adapter(model, saved)
    with pytest.raises(pc.CheckpointError, match="names no base model"):
        models.from_pretrained(saved)
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_only_the_same_adapters_take_new_values(saved):
    model = lora.apply(models.build(LLAMA, seed=1, dtype=torch.float64), rank=3, alpha=5)
    parameters = list(model.parameters())
    models.load_adapter(model, saved)
    assert_exact(pc.full_state_dict(model), pc.full_state_dict(adapted(LLAMA)))
    assert all(old is new for old, new in zip(parameters, model.parameters(), strict=True))
    with pytest.raises(pc.ConfigError, match="other targets, ranks or scales"):
        models.load_adapter(lora.apply(models.build(LLAMA), rank=3), saved)


def test_no_export_drops_what_was_trained(saved):
    model, before = adapted(LLAMA), {path: path.read_bytes() for path in saved.iterdir()}
    for export in (lambda: models.save_pretrained(model, saved), lambda: models.pretrained_weights(model)):
        with pytest.raises(pc.ConfigError, match=r"has adapters.*save_adapter.*lora\.merge"):
            export()
    model.value_head = torch.nn.Linear(14, 1)
    with pytest.raises(pc.ConfigError, match=r"also trains value_head\.weight"):
        models.save_adapter(model, saved)
    del model.value_head
    model.layers["0"].mlp.down.lora_B.data[0, 0] = torch.inf
    with pytest.raises(pc.ConfigError, match="NaN or an infinity"):
        models.save_adapter(model, saved)
    assert before == {path: path.read_bytes() for path in saved.iterdir()}
    model = lora.merge(adapted(LLAMA))
    models.save_pretrained(model, saved / "merged")
    again = models.from_pretrained(saved / "merged", dtype=torch.float64)
    assert_exact(again(IDS).logits, model(IDS).logits)
    with pytest.raises(pc.ConfigError, match="would get it twice"):
        models.save_adapter(adapted(LLAMA), saved / "merged")
    models.save_adapter(with_random_b(lora.apply(again, rank=1)), saved / "merged")
    assert_exact(models.from_pretrained(saved / "merged", dtype=torch.float64)(IDS).logits, again(IDS).logits)


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("axis", ["tp", "pp", "dp"])
def test_an_adapter_names_only_a_base_that_it_was_trained_on(make_mesh, shared_path, axis, recwarn):
    mesh = make_mesh(**({} if axis == "dp" else {axis: make_mesh().world.size}))
    models.save_pretrained(models.build(LLAMA, mesh=mesh), shared_path / "base")

    def load(**changes):
        return models.from_pretrained(shared_path / "base", mesh=mesh, **changes)

    def named_base(model):
        lora.apply(model, rank=2)
        if axis == "dp" and mesh.dp.size > 1:
            data_parallel.fully_shard(model, mesh=mesh)
        recwarn.clear()
        models.save_adapter(model, shared_path / "adapter")
        named = json.loads((shared_path / "adapter/adapter_config.json").read_text())[
            "base_model_name_or_path"
        ]
        assert any("names no base" in str(each.message) for each in recwarn) == (
            not named and not mesh.world.rank
        )
        return named

    for same in (load(), load(hidden_dropout=0.1, max_positions=999), load().bfloat16()):
        assert named_base(same) == str(shared_path / "base")
    edited, weights = load(), pc.full_state_dict(load())
    weights["layers.1.mlp.down.weight"][-1, -1] += 1e-3
    pc.load_full_state_dict(edited, weights)
    merged = lora.merge(with_random_b(lora.apply(load(), rank=1)))
    for other in (edited, merged, load(norm_eps=0.01), load(vocab_size=LLAMA.vocab_size + 1)):
        assert named_base(other) is None


@pytest.mark.world(1, 2)
@pytest.mark.parametrize("name", ["llama", "mixtral"])
def test_adapters_that_prepare_applied_are_no_part_of_their_base(make_mesh, shared_path, name):
    mesh = make_mesh()
    models.save_pretrained(models.build(CASES[name], mesh=mesh), shared_path / "base")

    def prepare(model):
        data_parallel.fully_shard(lora.apply(model, rank=2), mesh=mesh)

    model = with_random_b(models.from_pretrained(shared_path / "base", mesh=mesh, prepare=prepare))
    models.save_adapter(model, shared_path / "adapter")
    assert_exact(
        pc.full_state_dict(models.from_pretrained(shared_path / "adapter")), pc.full_state_dict(model)
    )


@pytest.mark.world(1, 2)
def test_a_merged_model_is_neither_trained_in_vain_nor_saved_as_nothing(make_mesh, shared_path, recwarn):
    mesh = make_mesh(pp=make_mesh().world.size)
    model = lora.apply(models.build(LLAMA, mesh=mesh), rank=2, targets="layers.0.*")
    data_parallel.DistributedOptimizer(model, torch.optim.AdamW, mesh=mesh)
    ckpt.save(shared_path / "last", {"model": model}, mesh=mesh, trainable_only=True)
    lora.merge(model)
    with pytest.raises(pc.ConfigError, match="would train nothing"):
        data_parallel.DistributedOptimizer(model, torch.optim.AdamW, mesh=mesh)
    with pytest.raises(pc.CheckpointError, match="would hold no weight"):
        ckpt.save(shared_path / "last", {"model": model}, mesh=mesh, trainable_only=True)
    assert "model/layers.0.mlp.down.lora_B" in ckpt.Checkpoint(shared_path / "last").tensors
    model.pipeline().step([BATCH])
    assert any("trains nothing" in str(each.message) for each in recwarn) == (
        mesh.pp.rank == mesh.pp.size - 1
    )
