"""Families that a user defines, from public names."""

import ast
import dataclasses
import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import parallel_core as pc
from parallel_core import models, transformer
from parallel_core.models import ConfigKey, Converter, Stored, families
from parallel_core.models.families import _configs, _registry
from tests.harness.compare import assert_exact, randomize

SIZES = {"vocab_size": 37, "hidden": 16, "layers": 2, "heads": 4, "kv_heads": 2, "ffn_hidden": 23}
CONFIG = models.DecoderConfig(**SIZES)
IDS = torch.arange(18).view(2, 9)
LLAMA = models.get_family("llama")


@pytest.fixture(autouse=True)
def forget_registered_families():
    before = dict(_registry.FAMILIES)
    yield
    _registry.FAMILIES.clear()
    _registry.FAMILIES.update(before)


def register(**changes):
    models.register_family(LLAMA.derive("mine", "MineForCausalLM", **changes))


def random_model(config, mesh=None):
    model = models.build(config, mesh=mesh, dtype=torch.float64).eval()
    randomize(model)
    return model


def stored(model, folder, mesh=None, **options):
    models.save_pretrained(model, folder, **options)
    loaded = models.from_pretrained(folder, mesh=mesh, dtype=torch.float64)
    torch.testing.assert_close(pc.full_state_dict(loaded), pc.full_state_dict(model), rtol=0, atol=0)
    return load_file(folder / "model.safetensors"), loaded


@pytest.mark.world(1, 2)
@pytest.mark.filterwarnings("error:.*no effect here")
def test_a_users_family_saves_loads_and_builds(mesh, shared_path):
    norm = Converter(
        lambda settings: "rms" if settings.get("rms", True) else "layer",
        lambda config: {"rms": config.norm == "rms"},
    )
    register(fields={"norm": norm, "hidden": ConfigKey("width")}, tensors={"norm": "model.last"})
    config = dataclasses.replace(CONFIG, norm="layer")
    tensors, loaded = stored(random_model(config, mesh), shared_path, mesh)
    assert {"model.last.weight", "model.last.bias"} < tensors.keys()
    assert_exact(loaded(IDS).logits, random_model(config)(IDS).logits)
    values = json.loads((shared_path / "config.json").read_text())
    assert values.items() >= {"model_type": "mine", "rms": False, "width": 16}.items()
    assert models.build(values, mesh=mesh).config == dataclasses.replace(config, head_dim=4, family="mine")


@pytest.mark.world(1, 2)
def test_stacked_experts_and_a_routers_bias_are_stored(make_mesh, shared_path):
    mesh, mixtral = make_mesh(ep=int(os.environ.get("WORLD_SIZE", "1"))), models.get_family("mixtral")
    moe = Converter(
        lambda settings: models.MoEConfig(**settings.need("moe")),
        lambda config: {"moe": dataclasses.asdict(config.moe), "intermediate_size": config.ffn_hidden},
    )
    tensors = {
        "layers.{}.mlp.experts.{}.gate.weight": Stored("model.{}.up", stacked=True, transposed=True),
        "layers.{}.mlp.experts.{}.up.weight": Stored("model.{}.up", stacked=True, transposed=True, part=1),
        "layers.{}.mlp.experts.{}.down.weight": Stored("model.{}.down", stacked=True),
        "layers.{}.mlp.router.bias": "model.{}.correction",
    }
    models.register_family(mixtral.derive("mine", "Mine", fields={"moe": moe}, tensors=tensors))
    config = dataclasses.replace(CONFIG, moe=models.MoEConfig(num_experts=3, top_k=2, bias_rate=0.1))
    model = random_model(config, mesh)
    pc.load_full_state_dict(
        model, pc.full_state_dict(model) | {"layers.1.mlp.router.bias": torch.arange(3.0)}
    )
    whole, (files, _) = pc.full_state_dict(model), stored(model, shared_path, mesh)
    gate, up, down = (whole[f"layers.1.mlp.experts.2.{name}.weight"] for name in ("gate", "up", "down"))
    assert files["model.1.up"].shape == (3, 16, 46)
    assert torch.equal(files["model.1.up"][2], torch.cat([gate, up]).T)
    assert torch.equal(files["model.1.down"][2], down)
    assert files["model.1.correction"].tolist() == [0, 1, 2]
    narrow = dict(models.pretrained_weights(model, dtype=torch.bfloat16))
    assert (narrow["model.1.up"].dtype, narrow["model.1.correction"].dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.world(1, 2)
def test_rows_that_interleave_in_groups_are_stored(mesh, shared_path):
    in_thirds, by_row = {"groups": lambda config: config.head_dim // 2}, {"groups": 23, "transposed": True}
    tensors = {
        "layers.{}.attention." + n: Stored("model.{}.qkv", part=i, **in_thirds) for i, n in enumerate("qkv")
    }
    tensors |= {
        "layers.{}.mlp." + n: Stored("model.{}.up", part=i, **by_row) for i, n in enumerate(("gate", "up"))
    }
    register(tensors=tensors)
    # Two ranks meet inside the second of the three groups.
    model = random_model(dataclasses.replace(CONFIG, head_dim=6, mlp_bias=True, family="mine"), mesh)
    whole, (files, _) = pc.full_state_dict(model), stored(model, shared_path, mesh)
    q, k, v = (whole[f"layers.1.attention.{name}.weight"].chunk(3) for name in "qkv")
    assert torch.equal(
        files["model.1.qkv.weight"], torch.cat([part[i] for i in range(3) for part in (q, k, v)])
    )
    assert torch.equal(files["model.1.up.weight"][:, 0::2], whole["layers.1.mlp.gate.weight"].T)
    assert torch.equal(files["model.1.up.bias"][1::2], whole["layers.1.mlp.up.bias"])


def test_a_module_is_dropped_whole_only_if_one_of_its_keys_marks_it(tmp_path):
    register(ignored_tensors=(r"^(?P<module>model\.layers\.\d+\.)eh_proj",))
    files, _ = stored(random_model(CONFIG), tmp_path, model_type="mine")
    files = {key: tensor.clone() for key, tensor in files.items()}
    files["model.layers.2.input_layernorm.weight"] = torch.ones(16)
    save_file(files, tmp_path / "model.safetensors")
    with pytest.raises(pc.CheckpointError, match=r"layers\.2\.input_layernorm\.weight has no place"):
        models.from_pretrained(tmp_path)
    save_file(files | {"model.layers.2.eh_proj.weight": torch.ones(2)}, tmp_path / "model.safetensors")
    assert_exact(
        models.from_pretrained(tmp_path, dtype=torch.float64)(IDS).logits, random_model(CONFIG)(IDS).logits
    )


class Extra(nn.Module):
    """Tensors that no built-in layer has."""

    def __init__(self):
        super().__init__()
        self.conv1d = nn.Conv1d(2, 3, 4, dtype=torch.float64)
        self.register_buffer("steps", torch.empty((), dtype=torch.int64))
        self.register_buffer("table", torch.empty(2), persistent=False)

    def reset_parameters(self):
        self.steps.zero_()
        self.table.fill_(5)


@pytest.fixture
def extra_tensors(monkeypatch):
    def construct(self, *arguments, plain=transformer.Attention.__init__, **options):
        plain(self, *arguments, **options)
        with torch.device("meta"):
            self.extra = Extra()

    monkeypatch.setattr(transformer.Attention, "__init__", construct)


def test_any_logical_tensor_can_have_a_key(tmp_path, extra_tensors):
    model = models.build(CONFIG, dtype=torch.float64)
    with pytest.raises(pc.ConfigError, match=r"llama can't express the tensor layers\.0\.attention\.extra"):
        models.save_pretrained(model, tmp_path)
    register(
        tensors={
            "layers.{}.attention.extra.conv1d": "model.layers.{}.conv1d",
            "layers.1.attention.extra.conv1d.bias": "model.last_bias",
            "layers.{}.attention.extra.steps": "model.layers.{}.steps",
        }
    )
    pc.load_full_state_dict(
        model, pc.full_state_dict(model) | {"layers.1.attention.extra.steps": torch.tensor(7)}
    )
    files, loaded = stored(model, tmp_path, dtype=torch.float64)
    assert files["model.layers.1.conv1d.weight"].shape == (3, 2, 4)
    assert {"model.layers.0.conv1d.bias", "model.last_bias"} < files.keys()
    assert (files["model.layers.1.steps"].dtype, files["model.layers.1.steps"]) == (torch.int64, 7)
    assert [part.table.tolist() for part in loaded.modules() if isinstance(part, Extra)] == [[5, 5]] * 2


def test_a_field_that_a_family_has_never_heard_of_is_refused_unless_it_has_its_default():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Wider(models.DecoderConfig):
        key_dropout: tuple[int, ...] = ()

    register(config=Wider)
    assert _configs.write_config(Wider(**SIZES), [], None)[0]["model_type"] == "mine"
    with pytest.raises(pc.ConfigError, match=r"mine can't express key_dropout=\(1, 2\)"):
        _configs.write_config(Wider(**SIZES, key_dropout=(1, 2)), [], None)
    both_ways = Converter(
        lambda settings: tuple(settings.need("k")), lambda config: {"k": config.key_dropout}
    )
    register(config=Wider, fields={"key_dropout": both_ways})
    assert _configs.write_config(Wider(**SIZES, key_dropout=(1, 2)), [], None)[0]["k"] == [1, 2]


def test_a_config_that_names_no_family_takes_the_first_that_fits():
    def chosen(**fields):
        return _configs.write_config(models.DecoderConfig(**SIZES | {"kv_heads": 4}, **fields), [], None)[0][
            "model_type"
        ]

    register()
    assert (chosen(), chosen(qkv_bias=True)) == ("llama", "qwen2")
    models.register_family(models.get_family("mine"), priority=2)
    assert chosen() == "mine"


def test_a_table_that_cannot_be_right_is_refused(tmp_path):
    with pytest.raises(pc.ConfigError, match="'hiden' is not supported"):
        register(fields={"hiden": ConfigKey("width")})
    with pytest.raises(pc.ConfigError, match=r"model\.up needs a \{\}"):
        register(tensors={"layers.{}.mlp.up": "model.up"})
    for clash in ("model.layers.{}.mlp.gate_proj", Stored("model.layers.{}.mlp.down_proj", part=1)):
        register(tensors={"layers.{}.mlp.up": clash})
        with pytest.raises(pc.ConfigError, match="can't be stored together"):
            models.save_pretrained(models.build(CONFIG), tmp_path, model_type="mine")


def test_built_in_families_import_only_public_names():
    files = list(Path(families.__file__).parent.glob("[!_]*.py"))
    imports = [node for file in files for node in ast.walk(ast.parse(file.read_text()))]
    ours = [n for n in imports if isinstance(n, ast.ImportFrom) and n.module.startswith("parallel_core")]
    names = {alias.name for node in ours for alias in node.names}
    assert "Family" in names
    assert names <= {*pc.__all__, *models.__all__, *transformer.__all__}
