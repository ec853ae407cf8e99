"""Qwen 1.0, which `transformers` runs only with the code in the model's own repository."""

from typing import Any

from parallel_core.models.config import DecoderConfig
from parallel_core.models.families import ConfigKey, Converter, Family, Settings, Stored, register_family
from parallel_core.transformer import Rotary


def _read_rotary(settings: Settings) -> Rotary:
    return Rotary(
        settings.get("rotary_emb_base", 10_000),
        original_length=settings.get("seq_length", 8192),
        dynamic_ntk=settings.get("use_dynamic_ntk", True),
        log_n=settings.get("use_logn_attn", True),
    )


def _write_rotary(config: DecoderConfig) -> dict[str, Any]:
    rotary = config.rotary or Rotary()
    return {
        "rotary_emb_base": rotary.theta,
        "seq_length": rotary.original_length or config.max_positions,
        "use_dynamic_ntk": rotary.dynamic_ntk,
        "use_logn_attn": rotary.log_n,
    }


QWEN = Family(
    "qwen",
    "QWenLMHeadModel",
    fields={
        "vocab_size": ConfigKey("vocab_size"),
        "hidden": ConfigKey("hidden_size"),
        "layers": ConfigKey("num_hidden_layers"),
        "heads": ConfigKey("num_attention_heads"),
        "ffn_hidden": Converter(
            lambda settings: settings.need("intermediate_size") // 2,
            lambda config: {"intermediate_size": 2 * config.ffn_hidden},
        ),
        "head_dim": ConfigKey("kv_channels", 128),
        "max_positions": ConfigKey("max_position_embeddings", 8192),
        "rotary": Converter(_read_rotary, _write_rotary),
        "norm_eps": ConfigKey("layer_norm_epsilon", 1e-6),
        "qkv_bias": True,
        **dict.fromkeys(
            ("mlp_bias", "out_bias"), ConfigKey("no_bias", True, choices={True: False, False: True})
        ),
        "tie_embeddings": ConfigKey("tie_word_embeddings", False),
        "embedding_dropout": ConfigKey("emb_dropout_prob", 0.0),
        "attention_dropout": ConfigKey("attn_dropout_prob", 0.0),
        "init_std": ConfigKey("initializer_range", 0.02),
    },
    tensors={
        "embedding": "transformer.wte",
        "layers.{}.attention_norm": "transformer.h.{}.ln_1",
        "layers.{}.attention.q": Stored("transformer.h.{}.attn.c_attn", part=0),
        "layers.{}.attention.k": Stored("transformer.h.{}.attn.c_attn", part=1),
        "layers.{}.attention.v": Stored("transformer.h.{}.attn.c_attn", part=2),
        "layers.{}.attention.out": "transformer.h.{}.attn.c_proj",
        "layers.{}.mlp_norm": "transformer.h.{}.ln_2",
        "layers.{}.mlp.gate": "transformer.h.{}.mlp.w2",
        "layers.{}.mlp.up": "transformer.h.{}.mlp.w1",
        "layers.{}.mlp.down": "transformer.h.{}.mlp.c_proj",
        "norm": "transformer.ln_f",
        "head": "lm_head",
    },
    fixed={"scale_attn_weights": True, "rotary_pct": 1.0, "use_cache_quantization": False},
    ignored_keys=(  # These pick the precision and the kernels of Qwen's own code.
        *("bf16", "fp16", "fp32", "softmax_in_fp32"),
        *("use_flash_attn", "use_cache_kernel", "onnx_safe", "auto_map"),
    ),
    prefix="transformer.",
    ignored_tensors=(r"inv_freq$", r"\.attn\.(masked_)?bias$", r"logn_tensor$"),
)
register_family(QWEN, priority=-1)  # Any other family's folder loads without remote code.
