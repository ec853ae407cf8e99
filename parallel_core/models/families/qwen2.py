"""Qwen 1.5 to 2.5: a Llama with biases on queries, keys and values."""

from parallel_core.models.families import ConfigKey, get_family, register_family

QWEN2 = get_family("llama").derive(
    "qwen2",
    "Qwen2ForCausalLM",
    fields={
        "heads": ConfigKey("num_attention_heads"),
        "qkv_bias": True,
        "out_bias": False,
        "mlp_bias": False,
    },
    defaults={"max_position_embeddings": 32768},
    fixed={"use_sliding_window": False, "use_mrope": False, "layer_types": "full_attention"},
    ignored_keys=("sliding_window", "max_window_layers"),  # They mean nothing with the window switched off.
)
register_family(QWEN2)
