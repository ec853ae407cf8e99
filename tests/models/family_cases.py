"""A small `config.json` for each family of decoders. `test_every_family.py` runs all its checks on each entry.

Texts have 29 tokens, so windows must be shorter, and caps low enough to change the result.
"""

import copy

import torch

SIZES = {
    **{"vocab_size": 37, "hidden_size": 24, "intermediate_size": 23, "num_hidden_layers": 2},
    **{"num_attention_heads": 6, "num_key_value_heads": 3, "max_position_embeddings": 64},
    **{"initializer_range": 0.2, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": None},
}
STRETCHED = {"rope_theta": 50.0, "factor": 4.0, "original_max_position_embeddings": 16}
DELTA = {
    **{"linear_num_key_heads": 3, "linear_num_value_heads": 6, "linear_conv_kernel_dim": 3},
    **{"linear_key_head_dim": 4, "linear_value_head_dim": 5, "head_dim": 16},
    "full_attention_interval": 2,
}
SHARED_EXPERT = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
SHARED_EXPERT |= {"shared_expert_intermediate_size": 7}

EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}

LATENT = {
    **{"model_type": "deepseek_v3", **SIZES, "num_key_value_heads": 6, "moe_intermediate_size": 8},
    **{"kv_lora_rank": 7, "qk_nope_head_dim": 5, "qk_rope_head_dim": 6, "v_head_dim": 3},
    **{"n_routed_experts": 9, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3},
}

CASES = {
    "deepseek_v3": {
        **LATENT,
        **{"q_lora_rank": 9, "first_k_dense_replace": 1, "n_shared_experts": 2, "rms_norm_eps": 0.01},
        "rope_parameters": {"rope_type": "yarn", "mscale": 1.0, "mscale_all_dim": 0.707, **STRETCHED},
    },
    "deepseek_v3, no query latent": {
        **LATENT,
        **{"q_lora_rank": None, "first_k_dense_replace": 0, "rope_interleave": False},
        **{"attention_bias": True, "norm_topk_prob": False},
    },
    "gemma2": {
        "model_type": "gemma2",
        **SIZES,
        **{"head_dim": 6, "query_pre_attn_scalar": 3, "sliding_window": 5},
        **{"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0},
    },
    "gemma3": {
        "model_type": "gemma3_text",
        **SIZES,
        **{"head_dim": 6, "query_pre_attn_scalar": 3, "sliding_window": 5, "sliding_window_pattern": 2},
        **{"rope_theta": 300.0, "rope_local_base_freq": 20.0},
        "rope_scaling": {"rope_type": "linear", "factor": 3.0},
    },
    "glm4_moe": {
        "model_type": "glm4_moe",
        **SIZES,
        **{"head_dim": 8, "use_qk_norm": True, "attention_bias": True, "moe_intermediate_size": 7},
        **{"n_routed_experts": 9, "num_experts_per_tok": 3, "n_group": 3, "topk_group": 2},
        **{"n_shared_experts": 2, "routed_scaling_factor": 2.5},
    },
    "gpt2": {
        "model_type": "gpt2",
        **{"vocab_size": 37, "n_embd": 15, "n_head": 3, "n_layer": 2, "n_positions": 64},
        **{"bos_token_id": 0, "eos_token_id": None, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "attn_pdrop": 0.0},
    },
    "gpt_oss": {
        "model_type": "gpt_oss",
        **SIZES,
        **{"num_local_experts": 5, "num_experts_per_tok": 3, "head_dim": 8, "sliding_window": 5},
        **{"swiglu_limit": 0.9, "swiglu_alpha": 1.5},
        "rope_parameters": {"rope_type": "yarn", "truncate": False, "beta_fast": 2.0, **STRETCHED},
    },
    "granite": {
        "model_type": "granite",
        **SIZES,
        **{"embedding_multiplier": 3.0, "residual_multiplier": 0.4},
        **{"attention_multiplier": 0.2, "logits_scaling": 3.0},
    },
    "llama": {
        "model_type": "llama",
        **SIZES,
        **{"attention_bias": True, "mlp_bias": True, "head_dim": 6, "pad_token_id": 20},
        "rope_parameters": {
            "rope_type": "llama3",
            "low_freq_factor": 0.5,
            "high_freq_factor": 2.0,
            **STRETCHED,
        },
    },
    "llama4": {
        "model_type": "llama4_text",
        **SIZES,
        **{
            "num_hidden_layers": 4,
            "no_rope_layer_interval": 3,
            "interleave_moe_layer_step": 2,
            "head_dim": 6,
        },
        **{"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size_mlp": 10},
        **{"attention_chunk_size": 5, "floor_scale": 4, "attn_scale": 0.5},
        "rope_parameters": {
            "rope_type": "llama3",
            "low_freq_factor": 1.0,
            "high_freq_factor": 1.0,
            **STRETCHED,
        },
    },
    "mistral": {"model_type": "mistral", **SIZES, "sliding_window": 5},
    "mixtral": {
        "model_type": "mixtral",
        **SIZES,
        "sliding_window": 6,
        "num_local_experts": 3,
        "num_experts_per_tok": 2,
    },
    "olmo2": {"model_type": "olmo2", **SIZES, "attention_bias": True},
    "olmo3": {
        "model_type": "olmo3",
        **SIZES,
        **{"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
        "rope_parameters": {
            "full_attention": {"rope_type": "yarn", "attention_factor": 1.2, **STRETCHED},
            "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
        },
    },
    "phi3": {
        "model_type": "phi3",
        **SIZES,
        **{
            "hidden_size": 48,
            "original_max_position_embeddings": 16,
            "partial_rotary_factor": 0.5,
            "sliding_window": 7,
        },
        "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 7.0]},
    },
    "qwen2": {
        "model_type": "qwen2",
        **SIZES,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "yarn", "beta_slow": 0.2, "truncate": False, **STRETCHED},
        **{"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    },
    "qwen2_moe": {
        "model_type": "qwen2_moe",
        **SIZES,
        **{"num_experts": 3, "num_experts_per_tok": 2, "mlp_only_layers": [0]},
        **{"moe_intermediate_size": 8, "shared_expert_intermediate_size": 11},
        **{"use_sliding_window": True, "sliding_window": 5},
    },
    "qwen3": {
        "model_type": "qwen3",
        **SIZES,
        **{"head_dim": 10, "num_key_value_heads": 1, "pad_token_id": -1},
        **{
            "use_sliding_window": True,
            "sliding_window": 4,
            "layer_types": ["sliding_attention", "full_attention"],
        },
        "rope_parameters": {"rope_type": "linear", "factor": 3.0},
    },
    "qwen3_5": {"model_type": "qwen3_5_text", **SIZES, **DELTA},
    "qwen3_5_moe": {
        "model_type": "qwen3_5_moe_text",
        **{key: size for key, size in SIZES.items() if key != "intermediate_size"},
        **DELTA,
        **SHARED_EXPERT,
    },
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        **SIZES,
        **{"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "head_dim": 6},
        **{"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
        **{"use_sliding_window": True, "sliding_window": 9},
    },
    "smollm3": {
        "model_type": "smollm3",
        **SIZES,
        **{
            "num_hidden_layers": 3,
            "no_rope_layer_interval": 2,
            "use_sliding_window": True,
            "sliding_window": 5,
        },
    },
    "qwen3_next": {"model_type": "qwen3_next", **SIZES, **DELTA, **SHARED_EXPERT, "attention_bias": True},
}


def their_model(values, task="CausalLM"):
    """A random `transformers` model with eager attention, whose gains, biases and sinks have no special values."""
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**copy.deepcopy(values))
    model = getattr(transformers, f"AutoModelFor{task}").from_config(config, **EAGER).eval()
    for tensor in {tensor.data_ptr(): tensor for tensor in model.state_dict().values()}.values():
        if tensor.is_floating_point():
            tensor += 0.1 * torch.randn_like(tensor)
    return model
