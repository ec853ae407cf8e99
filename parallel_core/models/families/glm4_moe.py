"""GLM-4.5 and its successors: grouped-query attention that turns half of each head, and DeepSeek-V3's experts."""

from parallel_core.models.families import (
    ConfigKey,
    Converter,
    get_family,
    read_rotary,
    register_family,
    write_rotary,
)

_DEEPSEEK = get_family("deepseek_v3")

GLM4_MOE = get_family("llama").derive(
    "glm4_moe",
    "Glm4MoeForCausalLM",
    fields={
        "heads": ConfigKey("num_attention_heads"),
        "rotary": Converter(
            lambda settings: read_rotary(settings, partial=True),
            lambda config: write_rotary(config.rotary, partial=True),
        ),
        "qk_norm": ConfigKey("use_qk_norm", False),
        # The files that we write have no layer for multi-token prediction.
        "moe": Converter(
            _DEEPSEEK.fields["moe"].read,
            lambda config: {**_DEEPSEEK.fields["moe"].write(config), "num_nextn_predict_layers": 0},
        ),
        **{"out_bias": False, "mlp_bias": False},
    },
    tensors={
        **{"layers.{}.attention." + n: "model.layers.{}.self_attn." + n for n in ("q_norm", "k_norm")},
        **{name: key for name, key in _DEEPSEEK.tensors.items() if ".mlp." in name},
    },
    alternatives=_DEEPSEEK.alternatives,
    defaults={
        **{"vocab_size": 151_552, "intermediate_size": 10_944, "num_hidden_layers": 46, "rms_norm_eps": 1e-5},
        **{"num_attention_heads": 96, "num_key_value_heads": 8, "partial_rotary_factor": 0.5},
        **{
            "n_routed_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 1408,
            "n_shared_experts": 1,
        },
        **{"n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0, "first_k_dense_replace": 1},
        **{"max_position_embeddings": 131_072, "bos_token_id": None, "eos_token_id": None},
    },
    synonyms={"num_local_experts": "n_routed_experts"},
    fixed=_DEEPSEEK.fixed,
    ignored_keys=("num_nextn_predict_layers", "num_mtp_layers"),
    ignored_tensors=_DEEPSEEK.ignored_tensors,
)
register_family(GLM4_MOE, priority=-2)
