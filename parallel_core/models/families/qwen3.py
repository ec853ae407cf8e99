"""Qwen3: a Qwen2 with a norm on each head's queries and keys, and Llama's biases."""

from parallel_core.models.families import ConfigKey, get_family, register_family

QWEN3 = get_family("qwen2").derive(
    "qwen3",
    "Qwen3ForCausalLM",
    fields={
        "head_dim": ConfigKey("head_dim", 128),
        "qk_norm": True,
        **dict.fromkeys(("qkv_bias", "out_bias"), ConfigKey("attention_bias", False)),
    },
    tensors={"layers.{}.attention." + n: "model.layers.{}.self_attn." + n for n in ("q_norm", "k_norm")},
)
register_family(QWEN3)
