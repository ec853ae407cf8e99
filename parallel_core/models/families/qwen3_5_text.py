"""The text model of Qwen3.5: a dense Qwen3-Next whose delta nets do not group their rows by head."""

from parallel_core.models.config import DecoderConfig
from parallel_core.models.families import Stored, get_family, register_family

_NEXT = get_family("qwen3_next")
_PROJECTIONS = {
    **{name: ("qkv", part) for part, name in enumerate("qkv")},
    **{"gate": ("z", 0), "beta": ("b", 0), "dt": ("a", 0)},
}


def _delta_tensors(config: DecoderConfig) -> dict[str, str | Stored]:
    assert _NEXT.tensors_from_config is not None
    return dict(_NEXT.tensors_from_config(config)) | {
        f"layers.{index}.attention.{name}": Stored(
            f"model.layers.{index}.linear_attn.in_proj_{key}", part=part
        )
        for index in range(config.layers)
        if config.layer(index).mixer == "gated_delta_net"
        for name, (key, part) in _PROJECTIONS.items()
    }


# With no images, the three axes of M-RoPE have the same positions, so it is plain RoPE.
QWEN3_5 = _NEXT.derive(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    multimodal="qwen3_5",
    fields={"moe": None},
    tensors_from_config=_delta_tensors,
    defaults={
        **{"vocab_size": 248320, "hidden_size": 4096, "intermediate_size": 12288},
        **{"num_hidden_layers": 32, "num_key_value_heads": 4},
    },
    fixed={"attn_output_gate": True, "output_gate_type": "swish", "mlp_only_layers": None},
    ignored_keys=("mamba_ssm_dtype", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings"),
)
register_family(QWEN3_5, priority=-2)
