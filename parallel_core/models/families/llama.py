"""Llama 1 to 3, from which most decoders derive."""

import math
from collections.abc import Mapping
from typing import Any

from parallel_core.errors import ConfigError
from parallel_core.models.config import DecoderConfig
from parallel_core.models.families import ConfigKey, Converter, Family, Settings, register_family
from parallel_core.transformer import Rotary


def _read_rotary(settings: Settings) -> Rotary:
    """Older files have `rope_theta` and `rope_scaling`; newer ones put both in `rope_parameters`."""
    newer = settings.get("rope_parameters", {})
    rope = Settings(settings.get("rope_scaling") or newer, "The config's RoPE scaling")
    if kinds_of_layer := [key for key, value in rope.values.items() if isinstance(value, Mapping)]:
        raise ConfigError(
            f"The config gives {kinds_of_layer[0]} layers their own RoPE, which is not supported."
        )
    rope.fixed(partial_rotary_factor=1.0)
    kinds = {"default": "none", "linear": "linear", "llama3": "llama3", "yarn": "yarn"}
    scaling = rope.pick("rope_type", rope.get("type", "default"), kinds)
    options: dict[str, Any] = {} if scaling == "none" else {"factor": rope.need("factor")}
    if scaling in ("llama3", "yarn"):
        length, longest = "original_max_position_embeddings", settings.get("max_position_embeddings", 2048)
        options["original_length"] = settings.get(length, rope.get(length, longest))
    if scaling == "llama3":
        options |= {"slow_turns": rope.need("low_freq_factor"), "fast_turns": rope.need("high_freq_factor")}
    if scaling == "yarn":
        rope.fixed(truncate=True)
        magnitude, top, bottom = rope.get("attention_factor"), rope.get("mscale"), rope.get("mscale_all_dim")
        if magnitude is None and top and bottom:
            stretch = 0.1 * math.log(max(options["factor"], 1))
            magnitude = (1 + top * stretch) / (1 + bottom * stretch)
        options |= {"slow_turns": rope.get("beta_slow", 1.0), "fast_turns": rope.get("beta_fast", 32.0)}
        options["magnitude"] = magnitude
    if any(part.values.get("rope_theta", 1) is None for part in (settings, rope)):
        raise ConfigError(
            "The config has rope_theta=null. Give it the model's value, or remove it for 10,000."
        )
    theta = rope.get("rope_theta", settings.get("rope_theta", 10_000.0))
    rotary = Rotary(theta, scaling=scaling, **options)
    if (stated := Settings(newer, "The config's rope_parameters").get("rope_theta", theta)) != theta:
        raise ConfigError(
            f"The config has rope_theta={stated} in rope_parameters, but with rope_scaling beside it transformers "
            f"would use {theta}. Move the keys of rope_scaling into rope_parameters."
        )
    return rotary


def _write_rotary(config: DecoderConfig) -> dict[str, Any]:
    """The older spelling, which transformers 5 and inference engines both read."""
    rotary = config.rotary or Rotary()
    scaling: dict[str, Any] = {"rope_type": rotary.scaling, "factor": float(rotary.factor)}
    if rotary.scaling in ("llama3", "yarn"):
        scaling["original_max_position_embeddings"] = rotary.original_length
    if rotary.scaling == "llama3":
        scaling |= {
            "low_freq_factor": float(rotary.slow_turns),
            "high_freq_factor": float(rotary.fast_turns or 4),
        }
    if rotary.scaling == "yarn":
        scaling |= {"beta_slow": float(rotary.slow_turns), "beta_fast": float(rotary.fast_turns or 32)}
        scaling |= {} if rotary.magnitude is None else {"attention_factor": rotary.magnitude}
    return {"rope_theta": float(rotary.theta), "rope_scaling": None if rotary.scaling == "none" else scaling}


def _write_heads(config: DecoderConfig) -> dict[str, Any]:
    if config.hidden % config.heads:  # transformers refuses such a Llama, even with a `head_dim`.
        raise ConfigError(f"hidden={config.hidden}, which is no multiple of heads={config.heads}")
    return {"num_attention_heads": config.heads}


LLAMA = Family(
    "llama",
    "LlamaForCausalLM",
    fields={
        "vocab_size": ConfigKey("vocab_size"),
        "hidden": ConfigKey("hidden_size"),
        "layers": ConfigKey("num_hidden_layers"),
        "heads": Converter(lambda settings: settings.need("num_attention_heads"), _write_heads),
        "ffn_hidden": ConfigKey("intermediate_size"),
        "kv_heads": ConfigKey("num_key_value_heads", None),
        "head_dim": ConfigKey("head_dim", None),
        "max_positions": ConfigKey("max_position_embeddings", 2048),
        "rotary": Converter(_read_rotary, _write_rotary),
        "norm_eps": ConfigKey("rms_norm_eps", 1e-6),
        "activation": ConfigKey.activation("hidden_act", "silu"),
        **dict.fromkeys(("qkv_bias", "out_bias"), ConfigKey("attention_bias", False)),
        "mlp_bias": ConfigKey("mlp_bias", False),
        "tie_embeddings": ConfigKey("tie_word_embeddings", False),
        "pad_id": ConfigKey("pad_token_id", None),
        "attention_dropout": ConfigKey("attention_dropout", 0.0),
        "init_std": ConfigKey("initializer_range", 0.02),
    },
    tensors={
        "embedding": "model.embed_tokens",
        "layers.{}.attention_norm": "model.layers.{}.input_layernorm",
        **{"layers.{}.attention." + n: "model.layers.{}.self_attn." + n + "_proj" for n in "qkv"},
        "layers.{}.attention.out": "model.layers.{}.self_attn.o_proj",
        "layers.{}.mlp_norm": "model.layers.{}.post_attention_layernorm",
        **{"layers.{}.mlp." + n: "model.layers.{}.mlp." + n + "_proj" for n in ("gate", "up", "down")},
        "norm": "model.norm",
        "head": "lm_head",
    },
    defaults={
        **{"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008},
        **{"num_hidden_layers": 32, "num_attention_heads": 32, "bos_token_id": 1, "eos_token_id": 2},
    },
    fixed={"partial_rotary_factor": 1.0},
    ignored_keys=("rope_interleaved",),
    prefix="model.",
    ignored_tensors=(r"rotary_emb\.inv_freq$",),
)
register_family(LLAMA, priority=1)  # Other families can express a Llama too, but more programs read this one.
