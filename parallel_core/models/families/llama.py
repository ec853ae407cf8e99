"""Llama 1 to 3, from which most decoders derive."""

from typing import Any

from parallel_core.errors import ConfigError
from parallel_core.models.config import DecoderConfig
from parallel_core.models.families import (
    ConfigKey,
    Converter,
    Family,
    read_rotary,
    register_family,
    write_rotary,
)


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
        "rotary": Converter(read_rotary, lambda config: write_rotary(config.rotary)),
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
    ignored_keys=("rope_interleaved",),
    prefix="model.",
    ignored_tensors=(r"rotary_emb\.inv_freq$",),
)
register_family(LLAMA, priority=1)  # Other families can express a Llama too, but more programs read this one.
