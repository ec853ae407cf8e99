"""Gemma 2: norms on both sides of each branch, soft caps, and a window on every other layer."""

from typing import Any

from parallel_core.errors import ConfigError
from parallel_core.models.config import DecoderConfig, LayerSpec
from parallel_core.models.families import (
    ConfigKey,
    Converter,
    Settings,
    get_family,
    layer_options,
    read_windows,
    register_family,
    write_windows,
)


def _full_layer(settings: Settings) -> LayerSpec:
    """The spec of a Gemma's layer that has no window."""
    scalar, cap = settings.need("query_pre_attn_scalar"), settings.get("attn_logit_softcapping")
    if type(scalar) is not int or scalar < 1:
        raise ConfigError(f"The config has query_pre_attn_scalar={scalar!r}. It must be a positive integer.")
    options = {} if scalar == settings.get("head_dim") else {"scale": scalar**-0.5}
    return LayerSpec(mixer_options=options | ({} if cap is None else {"softcap": cap}), norm_order="sandwich")


def _read_layers(settings: Settings) -> tuple[LayerSpec, ...]:
    return read_windows(settings, lambda index: index % 2 == 0, spec=_full_layer(settings))


def _write_layers(config: DecoderConfig) -> dict[str, Any]:
    scale = layer_options(config, "scale")[0]
    return {
        "query_pre_attn_scalar": round(scale**-2) if scale else config.head_dim,
        "attn_logit_softcapping": layer_options(config, "softcap")[0],
        **write_windows(config),
    }


GEMMA2 = get_family("llama").derive(
    "gemma2",
    "Gemma2ForCausalLM",
    fields={
        "activation": ConfigKey.activation("hidden_activation", "gelu_pytorch_tanh"),
        "mlp_bias": False,
        "norm_gain": "one_plus_weight",
        "layer_specs": Converter(_read_layers, _write_layers),
        "embedding_scale": Converter(lambda settings: settings.need("hidden_size") ** 0.5, lambda _: {}),
        "logit_softcap": ConfigKey("final_logit_softcapping", None),
    },
    tensors={
        "layers.{}.attention_output_norm": "model.layers.{}.post_attention_layernorm",
        "layers.{}.mlp_norm": "model.layers.{}.pre_feedforward_layernorm",
        "layers.{}.mlp_output_norm": "model.layers.{}.post_feedforward_layernorm",
    },
    defaults={
        **{"vocab_size": 256_000, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26},
        **{"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256},
        **{"max_position_embeddings": 8192, "sliding_window": 4096, "tie_word_embeddings": True},
        **{"final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0},
        **{"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2},
    },
    fixed={"use_bidirectional_attention": False},
    ignored_keys=("hidden_act", "sliding_window_size", "cache_implementation"),
)
register_family(GEMMA2, priority=-2)
