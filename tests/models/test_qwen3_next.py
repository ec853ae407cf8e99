"""What the published folders of Qwen3-Next and Qwen3.5 have, and a model that `transformers` saves does not."""

import dataclasses
import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import parallel_core as pc
from parallel_core import models
from tests.models.family_cases import CASES

EXTRA = {
    **{"attn_output_gate": True, "mamba_ssm_dtype": "float32", "mlp_only_layers": []},
    **{"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False, "full_attention_interval": 2},
    "rope_parameters": {"mrope_interleaved": True, "mrope_section": [1, 1, 0], "rope_type": "default"},
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "extra"), [("qwen3_next", {"use_sliding_window": False}), ("qwen3_5", EXTRA)]
)
def test_the_draft_layer_and_keys_with_no_effect_are_passed_over(name, extra, tmp_path):
    model, ids = models.build(CASES[name]), torch.arange(7)[None]
    models.save_pretrained(model, tmp_path)
    config, weights = tmp_path / "config.json", tmp_path / "model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | extra))
    tensors = {key: tensor.clone() for key, tensor in load_file(weights).items()}
    save_file(tensors | {"mtp.fc.weight": torch.zeros(2, 4)}, weights)
    assert torch.equal(models.from_pretrained(tmp_path)(ids).logits, model(ids).logits)


def test_what_the_format_cannot_say_is_refused(tmp_path):
    with pytest.raises(pc.ConfigError, match="hidden_act"):
        models.build(CASES["qwen3_next"] | {"hidden_act": "gelu"})
    with pytest.raises(pc.ConfigError, match="norm_topk_prob"):
        models.build(CASES["qwen3_5_moe"] | {"norm_topk_prob": False})
    spec = models.LayerSpec(mixer="gated_delta_net", mixer_options={"heads": 2})
    config = dataclasses.replace(models.build(CASES["qwen3_5"]).config, layer_specs=[spec])
    with pytest.raises(pc.ConfigError, match="do not state key_heads, key_dim"):
        models.save_pretrained(models.build(config), tmp_path)
    with pytest.raises(pc.ConfigError, match="delta net can't be exported"):
        models.export_onnx(models.build(config), tmp_path / "model.onnx")
