"""OLMo 2: norms on the branches' outputs only, and on the queries and keys of all heads together."""

from parallel_core.models.config import LayerSpec
from parallel_core.models.families import get_family, register_family

OLMO2 = get_family("llama").derive(
    "olmo2",
    "Olmo2ForCausalLM",
    fields={
        "mlp_bias": False,
        "qk_norm": True,
        "qk_norm_over": "all_heads",
        "layer_specs": (LayerSpec(norm_order="output"),),
    },
    tensors={
        **{"layers.{}.attention." + n: "model.layers.{}.self_attn." + n for n in ("q_norm", "k_norm")},
        "layers.{}.attention_output_norm": "model.layers.{}.post_attention_layernorm",
        "layers.{}.mlp_output_norm": "model.layers.{}.post_feedforward_layernorm",
    },
    defaults={
        **{"vocab_size": 50304, "rms_norm_eps": 1e-5},
        **{"pad_token_id": 1, "bos_token_id": None, "eos_token_id": 50279},
    },
)
register_family(OLMO2, priority=-2)
