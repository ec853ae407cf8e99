"""The supported values of `model_type`, and the tables of the decoders among them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from parallel_core.errors import ConfigError
from parallel_core.models.config import Config, T5Config
from parallel_core.models.huggingface import encoders, mixtures
from parallel_core.models.huggingface.family import ACTIVATIONS, Family, Stored
from parallel_core.models.huggingface.settings import Settings
from parallel_core.transformer.rotary import Rotary


def _gpt2(settings: Settings) -> dict[str, Any]:
    settings.fixed(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
    hidden = settings.get("n_embd", 768)
    return {
        "vocab_size": settings.get("vocab_size", 50257),
        "hidden": hidden,
        "layers": settings.get("n_layer", 12),
        "heads": settings.get("n_head", 12),
        "ffn_hidden": settings.get("n_inner", 4 * hidden),
        "max_positions": settings.get("n_positions", 1024),
        "rotary": None,
        "norm": "layer",
        "norm_eps": settings.get("layer_norm_epsilon", 1e-5),
        "activation": settings.pick("activation_function", "gelu_new", ACTIVATIONS),
        "gated": False,
        "qkv_bias": True,
        "out_bias": True,
        "mlp_bias": True,
        "tie_embeddings": settings.get("tie_word_embeddings", True),
        "embedding_dropout": settings.get("embd_pdrop", 0.1),
        "hidden_dropout": settings.get("resid_pdrop", 0.1),
        "attention_dropout": settings.get("attn_pdrop", 0.1),
    }


def _rotary(settings: Settings, max_positions: int) -> Rotary:
    """Older files have `rope_theta` and `rope_scaling`; newer ones put both in `rope_parameters`."""
    newer = settings.get("rope_parameters", {})
    rope = Settings(settings.get("rope_scaling") or newer, "The config's RoPE scaling")
    settings.fixed(partial_rotary_factor=1.0, rope_interleaved=False)
    rope.fixed(partial_rotary_factor=1.0, truncate=True)
    kinds = {"default": "none", "linear": "linear", "llama3": "llama3", "yarn": "yarn"}
    scaling = rope.pick("rope_type", rope.get("type", "default"), kinds)
    options: dict[str, Any] = {} if scaling == "none" else {"factor": rope.need("factor")}
    if scaling in ("llama3", "yarn"):
        length = "original_max_position_embeddings"
        options["original_length"] = settings.get(length, rope.get(length, max_positions))
    if scaling == "llama3":
        options |= {"slow_turns": rope.need("low_freq_factor"), "fast_turns": rope.need("high_freq_factor")}
    if scaling == "yarn":
        magnitude, top, bottom = rope.get("attention_factor"), rope.get("mscale"), rope.get("mscale_all_dim")
        if magnitude is None and top and bottom:
            stretch = 0.1 * math.log(max(options["factor"], 1))
            magnitude = (1 + top * stretch) / (1 + bottom * stretch)
        options |= {"slow_turns": rope.get("beta_slow", 1.0), "fast_turns": rope.get("beta_fast", 32.0)}
        options["magnitude"] = magnitude
    if any("rope_theta" in part.values and part.get("rope_theta") is None for part in (settings, rope)):
        raise ConfigError(
            "The config has rope_theta=null. Give it the model's value, or remove it for 10,000."
        )
    theta = rope.get("rope_theta", settings.get("rope_theta", 10_000.0))
    if unknown := [key for key in rope.unread() if key != "finetuned"]:
        raise ConfigError(f"{rope.where} has {', '.join(unknown)}, which is not supported with {scaling!r}.")
    return Rotary(theta, scaling=scaling, **options)


def _llama_like(settings: Settings, max_positions: int) -> dict[str, Any]:
    max_positions = settings.get("max_position_embeddings", max_positions)
    return {
        "vocab_size": settings.need("vocab_size"),
        "hidden": settings.need("hidden_size"),
        "layers": settings.need("num_hidden_layers"),
        "heads": settings.need("num_attention_heads"),
        "ffn_hidden": settings.need("intermediate_size"),
        "kv_heads": settings.get("num_key_value_heads"),
        "head_dim": settings.get("head_dim"),
        "max_positions": max_positions,
        "rotary": _rotary(settings, max_positions),
        "norm_eps": settings.get("rms_norm_eps", 1e-6),
        "activation": settings.pick("hidden_act", "silu", ACTIVATIONS),
        "tie_embeddings": settings.get("tie_word_embeddings", False),
        "attention_dropout": settings.get("attention_dropout", 0.0),
    }


def _attention_biases(settings: Settings) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "out_bias"), settings.get("attention_bias", False))


def _llama(settings: Settings) -> dict[str, Any]:
    return (
        _llama_like(settings, 2048)
        | _attention_biases(settings)
        | {"mlp_bias": settings.get("mlp_bias", False)}
    )


def _qwen(settings: Settings) -> dict[str, Any]:
    settings.fixed(use_sliding_window=False, use_mrope=False)
    # With the window switched off, its size and first layer mean nothing.
    settings.get("sliding_window"), settings.get("max_window_layers")
    if any(kind != "full_attention" for kind in settings.get("layer_types", [])):
        raise ConfigError(
            f"The config has layer_types={settings.get('layer_types')}. Supported: 'full_attention'."
        )
    return _llama_like(settings, 32768)


def _qwen2(settings: Settings) -> dict[str, Any]:
    return _qwen(settings) | {"qkv_bias": True}


def _qwen3(settings: Settings) -> dict[str, Any]:
    return (
        _qwen(settings)
        | _attention_biases(settings)
        | {"qk_norm": True, "head_dim": settings.get("head_dim", 128)}
    )


def _qwen3_moe(settings: Settings) -> dict[str, Any]:
    return _qwen3(settings) | {"head_dim": settings.get("head_dim"), "moe": mixtures.qwen_experts(settings)}


def _mixtral(settings: Settings) -> dict[str, Any]:
    settings.values = {"rope_theta": 1e6, "rms_norm_eps": 1e-5, **settings.values}
    return _llama_like(settings, 131_072) | {"moe": mixtures.mixtral_experts(settings)}


def _qwen1(settings: Settings) -> dict[str, Any]:
    settings.fixed(scale_attn_weights=True, rotary_pct=1.0, use_cache_quantization=False)
    for key in (
        "bf16",
        "fp16",
        "fp32",
        "use_flash_attn",
        "onnx_safe",
        "use_cache_kernel",
        "softmax_in_fp32",
        "auto_map",
    ):
        settings.get(key)  # These pick the precision and kernels of its own code.
    rules = {
        "dynamic_ntk": settings.get("use_dynamic_ntk", True),
        "log_n": settings.get("use_logn_attn", True),
    }
    return {
        "vocab_size": settings.need("vocab_size"),
        "hidden": settings.need("hidden_size"),
        "layers": settings.need("num_hidden_layers"),
        "heads": settings.need("num_attention_heads"),
        "ffn_hidden": settings.need("intermediate_size") // 2,
        "head_dim": settings.get("kv_channels", 128),
        "max_positions": settings.get("max_position_embeddings", 8192),
        "rotary": Rotary(
            settings.get("rotary_emb_base", 10_000), original_length=settings.get("seq_length", 8192), **rules
        ),
        "norm_eps": settings.get("layer_norm_epsilon", 1e-6),
        "qkv_bias": True,
        **dict.fromkeys(("out_bias", "mlp_bias"), not settings.get("no_bias", True)),
        "tie_embeddings": settings.get("tie_word_embeddings", False),
        "embedding_dropout": settings.get("emb_dropout_prob", 0.0),
        "attention_dropout": settings.get("attn_dropout_prob", 0.0),
    }


_GPT2_MODULES = {
    "embedding": Stored("transformer.wte"),
    "positions": Stored("transformer.wpe"),
    "layers.#.attention_norm": Stored("transformer.h.#.ln_1"),
    **{
        f"layers.#.attention.{n}": Stored("transformer.h.#.attn.c_attn", True, i, 3)
        for i, n in enumerate("qkv")
    },
    "layers.#.attention.out": Stored("transformer.h.#.attn.c_proj", True),
    "layers.#.mlp_norm": Stored("transformer.h.#.ln_2"),
    "layers.#.mlp.up": Stored("transformer.h.#.mlp.c_fc", True),
    "layers.#.mlp.down": Stored("transformer.h.#.mlp.c_proj", True),
    "norm": Stored("transformer.ln_f"),
    "head": Stored("lm_head"),
}
_LLAMA_MODULES = {
    "embedding": Stored("model.embed_tokens"),
    "layers.#.attention_norm": Stored("model.layers.#.input_layernorm"),
    **{f"layers.#.attention.{n}": Stored(f"model.layers.#.self_attn.{n}_proj") for n in "qkv"},
    **{f"layers.#.attention.{n}_norm": Stored(f"model.layers.#.self_attn.{n}_norm") for n in "qk"},
    "layers.#.attention.out": Stored("model.layers.#.self_attn.o_proj"),
    "layers.#.mlp_norm": Stored("model.layers.#.post_attention_layernorm"),
    **{f"layers.#.mlp.{n}": Stored(f"model.layers.#.mlp.{n}_proj") for n in ("gate", "up", "down")},
    "norm": Stored("model.norm"),
    "head": Stored("lm_head"),
}
_QWEN1_MODULES = {
    **{ours: stored._replace(transposed=False) for ours, stored in _GPT2_MODULES.items()},
    "layers.#.mlp.gate": Stored("transformer.h.#.mlp.w2"),
    "layers.#.mlp.up": Stored("transformer.h.#.mlp.w1"),
}

FAMILIES = {
    **encoders.FAMILIES,
    "qwen": Family(_qwen1, _QWEN1_MODULES, "transformer.", r"inv_freq$|\.attn\.(masked_)?bias$|logn_tensor$"),
    "gpt2": Family(_gpt2, _GPT2_MODULES, "transformer.", r"\.attn\.(masked_)?bias$"),
    **{
        name: Family(read, _LLAMA_MODULES, "model.", r"rotary_emb\.inv_freq$")
        for name, read in (("llama", _llama), ("qwen2", _qwen2), ("qwen3", _qwen3))
    },
    **{
        name: Family(read, _LLAMA_MODULES | experts, "model.", r"rotary_emb\.inv_freq$")
        for name, read, experts in (
            ("mixtral", _mixtral, mixtures.MIXTRAL_MODULES),
            ("qwen3_moe", _qwen3_moe, mixtures.QWEN_MODULES),
        )
    },
}


def read_config(values: object) -> tuple[Config, Family]:
    """Our config for the contents of a `config.json`."""
    settings = Settings(values)
    family: Family = settings.pick("model_type", None, FAMILIES)
    settings.fixed(quantization_config=None, pruned_heads=None, add_cross_attention=False)
    settings.fixed(is_encoder_decoder=family.config is T5Config)
    try:
        fields = family.read(settings)
    except TypeError as error:
        raise ConfigError(f"A value in the config has the wrong type: {error}.") from error
    if family.config is not T5Config:
        fields["init_std"] = settings.get("initializer_range", 0.02)
    config = family.config(**fields, family=settings.get("model_type"))
    settings.warn_of_unread()
    return config, family_of(settings.get("model_type"), config)


def family_of(model_type: str, config: Config) -> Family:
    gated_t5 = isinstance(config, T5Config) and config.gated
    return encoders.t5_family(gated=True) if gated_t5 else FAMILIES[model_type]


def special_tokens(*configs: Mapping[str, Any]) -> dict[str, Any]:
    """The token ids that generation needs. A later config, such as `generation_config.json`, has the last word."""
    names = ("eos_token_id", "pad_token_id", "decoder_start_token_id")
    return {name: values[name] for values in configs for name in names if values.get(name) is not None}
