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
    defaults={
        **{"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32},
        **{"max_position_embeddings": 32768, "bos_token_id": None, "eos_token_id": None},
    },
    fixed={"use_sliding_window": False, "use_mrope": False},
    ignored_keys=("sliding_window", "max_window_layers"),  # They mean nothing with the window switched off.
)
register_family(QWEN2)
