"""A folder's `generation_config.json` gives the tokens that it gives in `transformers`, or is refused."""

import json

import pytest
import torch
import transformers

import parallel_core as pc
from parallel_core import models
from parallel_core.models.generation.penalties import Penalties
from parallel_core.models.generation.request import Request
from parallel_core.models.generation.settings import UNSUPPORTED, Settings, read_settings
from tests.harness.cards import pretending
from tests.harness.configs import LLAMA

IDS = torch.tensor([[3, 1, 4, 1, 5], [0, 0, 9, 2, 6], [0, 0, 0, 0, 7]])
MASK = (IDS > 0).long()
SIZES = {"vocab_size": 13, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 8}
SAMPLING = {"temperature": 0.7, "top_k": 8, "top_p": 0.9, "min_p": 0.1}
# The call decides these, or they change only speed and the form of the result, or they serve what is refused.
IDLE = """
    do_sample max_length max_new_tokens pad_token_id bos_token_id eos_token_id decoder_start_token_id
    use_cache cache_implementation cache_config max_cache_len compile_config disable_compile low_memory
    continuous_batching_config prefill_chunk_size renormalize_logits transformers_version _from_model_config
    output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
    early_stopping length_penalty diversity_penalty num_beam_groups
    use_mtp is_assistant num_assistant_tokens num_assistant_tokens_schedule assistant_confidence_threshold
    prompt_lookup_num_tokens max_matching_ngram_size assistant_early_exit assistant_lookbehind target_lookbehind
    speculation_type
"""


def save(folder, kind="llama"):
    torch.manual_seed(0)
    if kind == "t5":
        config = transformers.T5Config(
            **SIZES, d_kv=4, d_ff=8, num_decoder_layers=1, decoder_start_token_id=0
        )
        transformers.T5ForConditionalGeneration(config).save_pretrained(folder)
    else:
        config = transformers.LlamaConfig(**SIZES, intermediate_size=8, initializer_range=0.5)
        transformers.LlamaForCausalLM(config).save_pretrained(folder)


def load(folder, settings, mesh=None):
    settings = {"decoder_start_token_id": 0, "pad_token_id": 0, "eos_token_id": 99} | settings
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return models.from_pretrained(folder, mesh=mesh, dtype=torch.float64)


def theirs(folder, kind="llama"):
    auto = transformers.AutoModelForSeq2SeqLM if kind == "t5" else transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder, dtype=torch.float64)


def test_the_start_token_of_a_call_replaces_the_folders(tmp_path):
    save(tmp_path, "t5")
    model, call = load(tmp_path, {"decoder_start_token_id": 3}), {"max_new_tokens": 4}
    for start in (0, 5):
        expected = theirs(tmp_path, "t5").generate(IDS, decoder_start_token_id=start, **call)
        assert torch.equal(models.generate(model, IDS, decoder_start_token_id=start, **call), expected)
    for start in (-1, 1000, 1.5, [1, 2]):
        with pytest.raises(pc.InputError, match="must be one id"):
            models.generate(model, IDS, decoder_start_token_id=start, **call)
    with pytest.raises(pc.InputError, match="includes the start token"):
        models.generate(model, IDS, decoder_start_token_id=0, decoder_input_ids=IDS, **call)
    with pytest.raises(pc.InputError, match="decoder_start_token_id is for encoder-decoders"):
        models.generate(models.build(LLAMA), IDS, decoder_start_token_id=0, **call)


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_each_setting_changes_the_greedy_tokens_of_a_row_as_in_transformers(tmp_path, kind):
    save(tmp_path, kind)
    plain = models.generate(load(tmp_path, {}), IDS, MASK, max_new_tokens=8)
    first, second = plain[:, -8].tolist(), plain[:, -7].tolist()
    for settings in [
        {"repetition_penalty": 9.5},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2},
        {"bad_words_ids": [[first[0], second[0]], [first[1]], [1, 2, 3]]},
        {"suppress_tokens": [*second, 99]},
        {"begin_suppress_tokens": first},
        {"forced_bos_token_id": 11, "begin_suppress_tokens": list(range(10))},
        {"forced_eos_token_id": 12},
        {"eos_token_id": first, "min_new_tokens": 3, "min_length": 12},
        {"eos_token_id": first, "min_length": 6},
    ]:
        model, reference = load(tmp_path, settings | SAMPLING | {"do_sample": True}), theirs(tmp_path, kind)
        found = models.generate(model, IDS, MASK, max_new_tokens=8)[:, plain.shape[1] - 8 :]
        for ids, row in zip(IDS, found.tolist(), strict=True):
            prompt = ids[ids > 0][None]
            expected = reference.generate(prompt, max_new_tokens=8, do_sample=False)[0].tolist()
            expected = expected[1 if kind == "t5" else prompt.shape[1] :]
            assert row == expected + [0] * (len(row) - len(expected)), settings
        options = {"max_new_tokens": 8, "eos_token_id": []}
        assert not torch.equal(models.generate(model, IDS, MASK, max_new_tokens=8), plain), settings
        assert torch.equal(models.generate(model, IDS, MASK, use_generation_config=False, **options), plain)
        assert torch.equal(models.generate(model, IDS, MASK, **dict.fromkeys(settings) | options), plain)


def test_a_call_that_samples_draws_from_the_distribution_of_transformers(tmp_path):
    save(tmp_path)
    model, prompt = load(tmp_path, SAMPLING | {"repetition_penalty": 1.5}), IDS[:1, 3:]
    for overrides in ({}, {"top_p": None, "min_p": None, "temperature": 2.0}):
        options = {"max_new_tokens": 1, "do_sample": True, **overrides}
        out = theirs(tmp_path).generate(prompt, output_scores=True, return_dict_in_generate=True, **options)
        expected = out.scores[0][0].softmax(-1)
        counts = models.generate(model, prompt.expand(10_000, 2), seed=0, **options)[:, -1].bincount(
            minlength=13
        )
        assert torch.equal(counts > 0, expected > 0)
        assert (counts / 10_000 - expected).abs().max() < 0.02


def test_an_old_folder_has_its_settings_in_the_models_config(tmp_path):
    save(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(
        json.dumps(config | {"no_repeat_ngram_size": 1, "eos_token_id": None})
    )
    found = models.generate(models.from_pretrained(tmp_path), IDS[:1], max_new_tokens=8)
    assert torch.equal(found, theirs(tmp_path).generate(IDS[:1], max_new_tokens=8))
    assert len(found.unique()) == 4 + 8


def test_every_key_of_transformers_is_honoured_or_refused_or_changes_no_token():
    keys = vars(transformers.GenerationConfig()).keys()
    assert not keys - {*vars(Settings()), *UNSUPPORTED, *IDLE.split()}
    defaults = transformers.GenerationConfig._get_default_generation_params()
    assert read_settings(defaults, {}, True) == Settings(top_k=50)


def test_what_is_not_built_is_refused_only_where_it_would_matter(tmp_path):
    save(tmp_path)
    model = load(tmp_path, {"num_beams": 4, "typical_p": 0.5, "top_k": 0})
    with pytest.raises(pc.ConfigError, match=r"num_beams=4 in the model's .* Pass num_beams=None"):
        models.generate(model, IDS, max_new_tokens=1)
    with pytest.raises(pc.ConfigError, match="typical_p"):
        models.generate(model, IDS, max_new_tokens=1, num_beams=1, do_sample=True)
    assert models.generate(model, IDS, max_new_tokens=1, num_beams=None).shape == (3, 6)
    assert models.generate(model, IDS, max_new_tokens=0, log_probs=True).log_probs.shape == (3, 5)


@pytest.mark.parametrize("pad", [-1, 13])
def test_a_pad_id_outside_the_vocabulary_gives_way_to_the_end_token(tmp_path, pad):
    save(tmp_path)
    # Only the row of one token is forced to end at once.
    model = load(tmp_path, {"pad_token_id": pad, "eos_token_id": [-1, 12], "forced_bos_token_id": 12})
    assert models.generate(model, IDS, MASK, max_new_tokens=3)[2, 5:].tolist() == [12] * 3


EVERY_PENALTY = {
    "repetition_penalty": 1.5,
    "no_repeat_ngram_size": 2,
    "bad_words_ids": [[1, 2], [3]],
    "min_length": 7,
    "suppress_tokens": [4],
    "begin_suppress_tokens": [5],
    "forced_bos_token_id": 6,
    "forced_eos_token_id": 7,
}


@pytest.mark.world(2)
@pytest.mark.parametrize("axis", ["tp", "pp"])
def test_penalties_give_the_same_tokens_at_any_layout(make_mesh, axis):
    found = [
        models.generate(
            models.build(LLAMA, mesh=mesh, dtype=torch.float64), IDS, MASK, max_new_tokens=6, **EVERY_PENALTY
        )
        for mesh in (make_mesh(**{axis: 2}), None)
    ]
    assert torch.equal(*found)


def test_penalties_never_wait_for_the_device():
    with pretending("H100"):
        request = Request(models.build(LLAMA, device="meta"), IDS, MASK, None, None)
        with pc.comm.count_host_syncs() as syncs:
            penalties = Penalties(read_settings(EVERY_PENALTY, {}, False), request, (2,), 2)
            for step in range(2):
                assert penalties.apply(torch.empty(3, 37, device="meta"), step).shape == (3, 37)
    assert syncs == []


def test_with_no_mask_a_decoders_pad_token_is_padding(tmp_path):
    save(tmp_path)
    model = load(tmp_path, {})
    found = models.generate(model, IDS, max_new_tokens=5, log_probs=True)
    masked = models.generate(model, IDS, MASK, max_new_tokens=5, log_probs=True)
    assert torch.equal(found.sequences, theirs(tmp_path).generate(IDS, max_new_tokens=5))
    assert torch.equal(found.log_probs, masked.log_probs)


@pytest.mark.parametrize("role", ["eos_token_id", "bos_token_id"])
def test_a_pad_token_that_also_ends_or_starts_texts_is_read(tmp_path, role):
    save(tmp_path)
    model, call = load(tmp_path, {role: 0}), {"max_new_tokens": 2, "eos_token_id": [], "log_probs": True}
    whole = models.generate(model, IDS, torch.ones_like(IDS), **call)
    assert torch.equal(models.generate(model, IDS, **call).log_probs, whole.log_probs)


def test_a_generation_config_that_nothing_would_read_is_refused():
    model = models.build(models.DecoderConfig(vocab_size=5, hidden=4, layers=1, heads=1, ffn_hidden=4))
    with pytest.raises(pc.ConfigError, match="Pass its settings to generate"):
        model.generation_config = transformers.GenerationConfig(repetition_penalty=1.2)
    assert not hasattr(model, "generation_config")
