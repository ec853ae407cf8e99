"""Each family's table against the installed `transformers`: the keys that it reads, absent keys and nulls."""

import copy
import functools
import json
import warnings

import pytest
import torch

import parallel_core as pc
from parallel_core import models
from parallel_core.models.families._configs import _effective_fields, read_config
from parallel_core.models.families._registry import FAMILIES
from parallel_core.models.families._tokens import TOKENS, special_tokens
from tests.harness.compare import assert_relative
from tests.models import family_cases
from tests.models.family_cases import SHARED_EXPERT

DELTA = family_cases.DELTA | {"num_hidden_layers": 2}
# One line for each family: its task, and the keys that it needs beyond those of TINY.
CASES = {
    "bert": ("PreTraining", {}),
    "deepseek_v3": (
        "CausalLM",
        {"num_key_value_heads": 4, "qk_rope_head_dim": 6, "q_lora_rank": 8, "kv_lora_rank": 8}
        | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0},
    ),
    "gemma2": ("CausalLM", {}),
    "gemma3_text": ("CausalLM", {}),
    "glm4_moe": ("CausalLM", {"head_dim": 8, "first_k_dense_replace": 0}),
    "gpt2": ("CausalLM", {}),
    "gpt_oss": ("CausalLM", {"sliding_window": 3}),
    "granite": ("CausalLM", {}),
    "llama": ("CausalLM", {}),
    "llama4_text": (
        "CausalLM",
        {"num_hidden_layers": 2, "no_rope_layer_interval": 2, "intermediate_size_mlp": 8},
    ),
    "megatron-bert": ("PreTraining", {}),
    "mistral": ("CausalLM", {}),
    "mixtral": ("CausalLM", {}),
    "olmo2": ("CausalLM", {}),
    "olmo3": ("CausalLM", {}),
    "phi3": ("CausalLM", {"pad_token_id": 0}),
    "qwen2": ("CausalLM", {}),
    "qwen2_moe": ("CausalLM", {"num_experts": 3, "shared_expert_intermediate_size": 8}),
    "qwen3": ("CausalLM", {}),
    "qwen3_5_moe_text": ("CausalLM", DELTA | SHARED_EXPERT),
    "qwen3_5_text": ("CausalLM", DELTA),
    "qwen3_moe": ("CausalLM", {"norm_topk_prob": True}),
    "smollm3": ("CausalLM", {"pad_token_id": 0}),
    "qwen3_next": ("CausalLM", DELTA | SHARED_EXPERT),
    "t5": ("Seq2SeqLM", {"decoder_start_token_id": 0, "feed_forward_proj": "gated-gelu"}),
}
TINY = {
    **{"vocab_size": 37, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "head_dim": 6},
    **{"intermediate_size": 12, "d_ff": 12, "moe_intermediate_size": 8, "num_key_value_heads": 2},
    **{"num_local_experts": 3, "num_experts_per_tok": 2, "bos_token_id": 1, "eos_token_id": 2},
}
# They choose a model's outputs, precision, kernels or ranks, or belong to heads that are not loaded.
NO_EFFECT = {
    *("architectures", "transformers_version", "dtype", "return_dict", "use_cache", "gradient_checkpointing"),
    *("output_hidden_states", "output_router_logits", "chunk_size_feed_forward", "reorder_and_upcast_attn"),
    *("distributed_config", "id2label", "label2id", "problem_type"),
    *(
        "output_cross_attentions",
        "vision_aspect_ratio",
        "vision_feature_layer",
        "vision_feature_select_strategy",
    ),
    "auto_map",  # Code that runs only with trust_remote_code.
    *("bos_token_id", "sep_token_id"),  # For a call with no prompt, and for a warning about padding.
}
IDS = torch.arange(14).view(2, 7) + 3
every_family = pytest.mark.parametrize("kind", CASES)


def their_config(values):
    import transformers

    return transformers.CONFIG_MAPPING[values["model_type"]].from_dict(copy.deepcopy(values))


def their_class(kind):
    import transformers

    return getattr(transformers, f"AutoModelFor{CASES[kind][0]}")


def tiny(kind):
    usual = their_config({"model_type": kind})
    sizes = {usual.attribute_map.get(key, key): size for key, size in TINY.items() if hasattr(usual, key)}
    return {"model_type": kind, **sizes, **CASES[kind][1]}


def logits(model, kind):
    output = model(IDS, **({"decoder_input_ids": IDS[:, :5]} if CASES[kind][0] == "Seq2SeqLM" else {}))
    return output.prediction_logits if hasattr(output, "prediction_logits") else output.logits


def their_model(values):
    torch.manual_seed(0)
    model = their_class(values["model_type"]).from_config(their_config(values)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    return model


def our_reading(values):
    """All that we take from a config, or `None` if we refuse it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return _effective_fields(read_config(values)[0]), special_tokens(values)
    except pc.ConfigError:
        return None


@pytest.fixture(scope="module")
def keys_read(tmp_path_factory):
    """For a family, the keys that `transformers` asks its config for, present or not."""
    import transformers

    @functools.cache
    def record(kind):
        folder, config, names = tmp_path_factory.mktemp("keys"), their_config(tiny(kind)), set()
        their_model(tiny(kind)).save_pretrained(folder)
        cls, plain = type(config), type(config).__getattribute__
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cls, "__getattribute__", lambda self, name: names.add(name) or plain(self, name))
            model = their_class(kind).from_pretrained(folder, config=config).train()
            logits(model, kind).sum().backward()
            if model.can_generate():
                model.eval().generate(IDS, max_new_tokens=2)
        of_the_class = set(dir(cls)) - vars(config).keys() - {"per_layer_config"}
        # For these, the config is asked only to warn that they belong in the settings of generation.
        of_generation = vars(transformers.GenerationConfig()).keys() - {*TOKENS}
        return {name for name in names - of_the_class - of_generation if not name.startswith("_")} | {
            *cls.attribute_map
        }

    return record


def test_every_family_that_transformers_has_is_covered():
    import transformers

    assert CASES.keys() == {kind for kind in FAMILIES if kind in transformers.CONFIG_MAPPING}


@every_family
def test_each_key_that_transformers_reads_is_honoured_or_refused(kind, keys_read):
    assert {"vocab_size", "transformers_weights"} <= keys_read(kind)
    unheeded = keys_read(kind)
    for values in (tiny(kind), {"model_type": kind}):
        usual = our_reading(values)
        unheeded = {key for key in unheeded if our_reading(values | {key: "something else"}) == usual}
    unexplained = unheeded - NO_EFFECT - {*FAMILIES[kind].ignored_keys}
    assert not unexplained, ", ".join(sorted(unexplained))


@every_family
def test_an_absent_key_has_the_default_of_transformers(kind):
    for values in [{"model_type": kind}] + [
        {key: value for key, value in tiny(kind).items() if key != absent} for absent in list(tiny(kind))[1:]
    ]:
        spelled_out = json.loads(their_config(values).to_json_string(use_diff=False))
        assert our_reading(values) == our_reading(spelled_out), values
    assert our_reading({"model_type": kind}) is not None


@every_family
def test_nulls_and_ignored_keys_give_the_numbers_of_transformers_or_are_refused(kind, keys_read, tmp_path):
    usual, compared = tiny(kind), 0
    changes = [{key: None} for key in sorted(keys_read(kind) - NO_EFFECT)]
    changes += [{key: 1} for key in sorted(keys_read(kind) & {*FAMILIES[kind].ignored_keys})]
    expected = logits(their_model(usual), kind)
    for values in [usual] + [usual | change for change in changes]:
        if (reading := our_reading(values)) is None:
            continue
        try:
            theirs = their_model(values)
            found = logits(theirs, kind)
        except Exception:  # A config that transformers refuses has no meaning to keep.
            continue
        compared += 1
        if values is usual or reading[0] != our_reading(usual)[0] or not torch.equal(found, expected):
            theirs.save_pretrained(tmp_path)
            (tmp_path / "config.json").write_text(json.dumps(values))
            assert_relative(logits(models.from_pretrained(tmp_path), kind), found, 1e-4)
    assert compared > 5


@pytest.mark.parametrize("scaling", ["linear", "llama3", "yarn"])
def test_each_key_of_a_rope_scaling_that_transformers_reads_is_honoured_or_refused(scaling):
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    class Recorded(dict):
        def __getitem__(self, key):
            return names.add(key) or super().__getitem__(key)

        def get(self, key, default=None):
            return names.add(key) or super().get(key, default)

    rope = {"rope_type": scaling, "factor": 4.0}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0} if scaling == "llama3" else {}
    rope |= {"mscale": 1.0, "mscale_all_dim": 0.5} if scaling == "yarn" else {}
    values, names = tiny("llama") | {"rope_parameters": rope}, set()
    config = their_config(values)
    config.rope_parameters = Recorded(config.rope_parameters)
    ROPE_INIT_FUNCTIONS[scaling](config)
    assert {"factor", "rope_theta"} < names
    assert our_reading(values) is not None
    for key in names - {"type"}:  # The older spelling, which rope_type overrides.
        assert our_reading(values | {"rope_parameters": rope | {key: 3}}) != our_reading(values), key
