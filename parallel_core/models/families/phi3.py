"""Phi-3 and Phi-4: a Mistral with fused projections, partial rotary positions and LongRoPE."""

from typing import Any

from parallel_core.errors import ConfigError
from parallel_core.models.config import DecoderConfig
from parallel_core.models.families import (
    ConfigKey,
    Converter,
    Settings,
    Stored,
    get_family,
    read_rotary,
    register_family,
    write_rotary,
)
from parallel_core.transformer import Rotary


def _read_rotary(settings: Settings) -> Rotary:
    rotary = read_rotary(settings, partial=True, synonyms={"su": "longrope", "yarn": "longrope"})
    if rotary.scaling not in ("none", "longrope"):
        raise ConfigError(f"rope_type={rotary.scaling!r}: Phi-3 takes only 'default' and 'longrope'.")
    return rotary


def _write_rotary(config: DecoderConfig) -> dict[str, Any]:
    # This key overrides the one inside rope_scaling, also by its default.
    length = (config.rotary and config.rotary.original_length) or config.max_positions
    return write_rotary(config.rotary) | {"original_max_position_embeddings": length}


PHI3 = get_family("mistral").derive(
    "phi3",
    "Phi3ForCausalLM",
    fields={
        "rotary": Converter(_read_rotary, _write_rotary),
        "hidden_dropout": ConfigKey("resid_pdrop", 0.0),
    },
    tensors={
        **{
            "layers.{}.attention." + name: Stored("model.layers.{}.self_attn.qkv_proj", part=part)
            for part, name in enumerate("qkv")
        },
        "layers.{}.mlp.gate": Stored("model.layers.{}.mlp.gate_up_proj"),
        "layers.{}.mlp.up": Stored("model.layers.{}.mlp.gate_up_proj", part=1),
    },
    defaults={
        **{"vocab_size": 32064, "hidden_size": 3072, "intermediate_size": 8192, "num_key_value_heads": None},
        **{"max_position_embeddings": 4096, "original_max_position_embeddings": 4096, "sliding_window": None},
        **{"rms_norm_eps": 1e-5, "eos_token_id": 32000, "pad_token_id": 32000},
    },
    ignored_keys=(
        *("embd_pdrop", "attention_bias", "mlp_bias", "lm_head_bias", "full_attn_mod", "interpolate_factor"),
        "original_max_position_embeddings",  # It has no effect without LongRoPE.
    ),
)
register_family(PHI3, priority=-2)
