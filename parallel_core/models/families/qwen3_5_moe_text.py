"""The text model of Qwen3.5-MoE: a Qwen3.5 with Qwen3-Next's experts on every layer, always renormalised."""

from parallel_core.models.families import Converter, get_family, register_family

QWEN3_5_MOE = get_family("qwen3_5_text").derive(
    "qwen3_5_moe_text",
    "Qwen3_5MoeForCausalLM",
    multimodal="qwen3_5_moe",
    fields={
        "ffn_hidden": Converter(lambda settings: settings.need("moe_intermediate_size"), lambda config: {}),
        "moe": get_family("qwen3_next").fields["moe"],
    },
    defaults={
        **{"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2},
        **{"num_experts": 256, "num_experts_per_tok": 8},
    },
    fixed={"norm_topk_prob": True, "decoder_sparse_step": 1},
)
register_family(QWEN3_5_MOE, priority=-2)
