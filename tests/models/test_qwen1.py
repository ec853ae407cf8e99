import json
import math

import pytest
import torch
from safetensors.torch import save_file

import parallel_core as pc
from parallel_core import models
from parallel_core.comm.values import gather_values
from parallel_core.transformer import Rotary, Sequences
from tests.harness import reference
from tests.harness.compare import assert_exact, assert_relative

SIZES = {"vocab_size": 37, "hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3}
CONFIG = {
    "model_type": "qwen",
    **SIZES,
    "intermediate_size": 46,
    "kv_channels": 8,
    "seq_length": 8,
    "no_bias": True,
}
CONFIG |= {"max_position_embeddings": 64, "rotary_emb_base": 500, "rotary_pct": 1.0, "use_flash_attn": "auto"}


def save_qwen1(folder, group=None):
    """Write a Qwen 1.0 folder, and return a Qwen2 model with the same weights."""
    import transformers

    config = transformers.Qwen2Config(**SIZES, intermediate_size=23, num_key_value_heads=3, rope_theta=500.0)
    theirs = transformers.Qwen2ForCausalLM(config).eval().requires_grad_(False)
    for parameter in theirs.parameters():
        parameter += 0.2 * torch.randn_like(parameter)
    weights = {"wte.weight": theirs.model.embed_tokens.weight, "ln_f.weight": theirs.model.norm.weight}
    for index, layer in enumerate(theirs.model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        modules = {
            "ln_1": layer.input_layernorm,
            "ln_2": layer.post_attention_layernorm,
            "attn.c_proj": attention.o_proj,
        }
        modules |= {"mlp.w1": mlp.up_proj, "mlp.w2": mlp.gate_proj, "mlp.c_proj": mlp.down_proj}
        weights |= {f"h.{index}.{name}.weight": module.weight for name, module in modules.items()}
        for leaf in ("weight", "bias"):
            parts = [
                getattr(linear, leaf) for linear in (attention.q_proj, attention.k_proj, attention.v_proj)
            ]
            weights[f"h.{index}.attn.c_attn.{leaf}"] = torch.cat(parts)
    group = pc.Group.of(group)
    if group.rank == 0:
        weights = {f"transformer.{key}": tensor for key, tensor in weights.items()}
        save_file(weights | {"lm_head.weight": theirs.lm_head.weight}, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(CONFIG))
    gather_values(None, group)
    return theirs


@pytest.mark.world(1, 2)
@pytest.mark.filterwarnings("error:.*no effect here")
def test_it_is_qwen2_within_its_length_and_in_training(mesh, shared_path):
    theirs, ids = save_qwen1(shared_path, mesh.world), torch.randint(37, (2, 20))
    ours = models.from_pretrained(shared_path, mesh=mesh)
    assert_relative(ours(ids[:, :8]).logits, theirs(ids[:, :8]).logits, 1e-4)
    assert not torch.allclose(ours(ids).logits, theirs(ids).logits, atol=1e-2)
    assert_relative(ours.train()(ids).logits, theirs(ids).logits, 1e-4)


def test_it_converts_to_qwen2_without_its_long_context_rules_and_its_own_code(tmp_path):
    theirs, ids = save_qwen1(tmp_path), torch.randint(37, (1, 20))
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | {"auto_map": {"AutoConfig": "a.QWenConfig"}}))
    with pytest.raises(pc.ConfigError, match=r"rotary\.dynamic_ntk=True"):
        models.save_pretrained(models.from_pretrained(tmp_path), tmp_path / "qwen2", model_type="qwen2")
    ours = models.from_pretrained(tmp_path, rotary=Rotary(500.0))
    models.save_pretrained(ours, tmp_path / "no code")
    assert "auto_map" not in (tmp_path / "no code" / "config.json").read_text()
    for kind in ("qwen", "qwen2"):
        (tmp_path / kind).mkdir()
        (tmp_path / kind / "a.py").touch()
        models.save_pretrained(ours, tmp_path / kind, model_type=kind)
        assert ("auto_map" in (tmp_path / kind / "config.json").read_text()) == (kind == "qwen")
    assert_relative(type(theirs).from_pretrained(tmp_path / "qwen2")(ids).logits, theirs(ids).logits, 1e-4)


@pytest.mark.parametrize("length", [5, 8, 9, 16, 17, 33])
def test_the_long_context_rules_follow_their_formulas(length):
    q, k = torch.randn(2, 1, length, 3, 10, dtype=torch.float64)
    rotary = Rotary(500.0, original_length=8, dynamic_ntk=True, log_n=True)
    turned_q, turned_k, _ = rotary.rotate(q, k, k, Sequences(), training=False)
    theta = 500 * max(1, 2 ** math.ceil(math.log2(length / 8) + 1) - 1) ** (10 / 8)
    gain = torch.tensor(
        [math.log(i) / math.log(8) if i > 8 else 1 for i in range(1, length + 1)], dtype=torch.float64
    )
    wanted_q, wanted_k = (
        reference.rotate(x.transpose(1, 2), torch.arange(length), theta).transpose(1, 2) for x in (q, k)
    )
    assert_exact((turned_q, turned_k), (wanted_q * gain[:, None, None], wanted_k))


def test_generation_fixes_each_rows_base_at_its_own_prompt(tmp_path):
    save_qwen1(tmp_path)
    ids, mask = torch.randint(37, (2, 12)), torch.ones(2, 12).long()
    mask[1, :6] = 0
    out = models.generate(
        models.from_pretrained(tmp_path, dtype=torch.float64), ids, mask, max_new_tokens=9, log_probs=True
    )
    for row, skipped, stretch in ((0, 0, 3), (1, 6, 1)):
        rotary = Rotary(500 * stretch ** (8 / 6), original_length=8, log_n=True)
        fixed, tokens = (
            models.from_pretrained(tmp_path, dtype=torch.float64, rotary=rotary),
            out.sequences[row, skipped:],
        )
        expected = fixed(tokens[None, :-1]).logits.log_softmax(-1)[0].gather(1, tokens[1:, None])[:, 0]
        assert_exact(out.log_probs[row, skipped + 1 :], expected)
