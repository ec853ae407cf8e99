"""Value heads in Hugging Face folders, against `transformers`."""

from dataclasses import replace

import pytest
import torch
import transformers

import parallel_core as pc
from parallel_core import models
from tests.harness.compare import assert_exact, assert_relative, randomize
from tests.harness.configs import GPT2
from tests.models.family_cases import CASES
from tests.models.test_pipeline import build

LLAMA = models.DecoderConfig(vocab_size=37, hidden=16, layers=1, heads=2, ffn_hidden=23, pad_id=3)
IDS = torch.tensor([[5, 6, 7, 8], [9, 10, 3, 3]])


def their_scores(folder):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float64)


@pytest.mark.parametrize(
    "config", [LLAMA, replace(GPT2, pad_id=3, train_pad_embedding=True)], ids=["llama", "gpt2"]
)
def test_a_reward_model_goes_to_transformers_and_back(tmp_path, config):
    model = build(replace(config, lm_head=False, value_outputs=3)).eval()
    randomize(model)
    models.save_pretrained(model, tmp_path / "ours")
    theirs = their_scores(tmp_path / "ours")
    torch.testing.assert_close(model(IDS).scores, theirs(IDS).logits, rtol=1e-5, atol=1e-5)
    theirs.config.id2label = dict(enumerate("abc"))
    theirs.config.label2id = None
    theirs.save_pretrained(tmp_path / "theirs")
    loaded = models.from_pretrained(tmp_path / "theirs", dtype=torch.float64)
    assert_exact(loaded(IDS).scores, model(IDS).scores)
    models.save_pretrained(loaded, tmp_path / "again")
    assert their_scores(tmp_path / "again").config.id2label[2] == "c"


@pytest.mark.world(1, 2)
def test_a_language_model_gains_a_value_head_and_an_export_must_choose_one(mesh, shared_path):
    base = build(LLAMA, mesh)
    models.save_pretrained(base, shared_path / "base")
    both = models.from_pretrained(
        shared_path / "base", mesh=mesh, dtype=torch.float64, value_outputs=1, seed=4
    )
    fresh = build(replace(LLAMA, value_outputs=1), seed=4).value_head.weight
    assert_exact(pc.full_state_dict(both), pc.full_state_dict(base) | {"value_head.weight": fresh})
    with pytest.raises(pc.ConfigError, match="head='lm' or head='value'"):
        models.save_pretrained(both, shared_path / "both")
    with pytest.raises(pc.ConfigError, match="value head"):
        models.export_onnx(both, shared_path / "both.onnx")
    with pytest.raises(pc.ConfigError, match="has both"):
        models.save_pretrained(base, shared_path / "none", head="value")
    assert_exact(dict(models.pretrained_weights(both, head="lm")), dict(models.pretrained_weights(base)))
    models.save_pretrained(both, shared_path / "critic", head="value")
    expected = both(IDS, return_values=True).scores
    assert_exact(models.from_pretrained(shared_path / "critic", dtype=torch.float64)(IDS).scores, expected)
    options = {"dtype": torch.float64, "lm_head": False, "value_outputs": 1, "seed": 4}
    assert_exact(models.from_pretrained(shared_path / "base", **options)(IDS).scores, expected)


@pytest.mark.parametrize("name", ["gemma3", "gpt2", "qwen3_5"])
def test_a_classifier_has_the_gradients_and_the_class_of_transformers(tmp_path, name):
    config = transformers.AutoConfig.for_model(**CASES[name] | {"pad_token_id": 3, "num_labels": 1})
    torch.manual_seed(0)
    theirs = transformers.AutoModelForSequenceClassification.from_config(config, attn_implementation="eager")
    theirs.eval().save_pretrained(tmp_path / "theirs")
    ours, ids = models.from_pretrained(tmp_path / "theirs"), torch.tensor([[5, 3, 7, 8], [9, 10, 3, 3]])
    scores, expected = ours(ids).scores, theirs(ids, use_cache=False).logits
    (scores + expected).sum().backward()
    assert_relative(scores, expected, 1e-4)
    assert_relative(ours.embedding.weight.grad, theirs.get_input_embeddings().weight.grad, 1e-4)
    models.save_pretrained(ours, tmp_path / "ours")
    assert transformers.AutoConfig.from_pretrained(tmp_path / "ours").architectures == [type(theirs).__name__]
