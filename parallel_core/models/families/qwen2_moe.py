"""Qwen1.5-MoE and Qwen2-MoE: a Qwen2 with the experts of Qwen3-MoE, and a shared expert behind a gate."""

import dataclasses
from typing import Any

from parallel_core.errors import ConfigError
from parallel_core.models.config import DecoderConfig, LayerSpec, MoEConfig
from parallel_core.models.families import (
    ConfigKey,
    Converter,
    Settings,
    get_family,
    read_windows,
    register_family,
    write_windows,
)

_ROUTED = get_family("qwen3_moe")


def _read_experts(settings: Settings) -> MoEConfig | None:
    routed, width = _ROUTED.fields["moe"].read(settings), settings.need("shared_expert_intermediate_size")
    return routed and dataclasses.replace(routed, shared_ffn_hidden=width, shared_gate=True)


def _write_experts(config: DecoderConfig) -> dict[str, Any]:
    if config.moe is None or config.moe.shared_ffn_hidden is None:
        raise ConfigError("a model with no shared expert")
    return {
        **_ROUTED.fields["moe"].write(config),
        "shared_expert_intermediate_size": config.moe.shared_ffn_hidden,
    }


def _read_layers(settings: Settings) -> tuple[LayerSpec, ...]:
    end = settings.get("max_window_layers", 28)  # In Qwen2 the windows start there.
    return read_windows(settings, lambda index: index < end and index % 2 == 0, switch="use_sliding_window")


QWEN2_MOE = get_family("qwen2").derive(
    "qwen2_moe",
    "Qwen2MoeForCausalLM",
    fields={
        "qkv_bias": ConfigKey("qkv_bias", True),
        "moe": Converter(_read_experts, _write_experts),
        "layer_specs": Converter(
            _read_layers, lambda config: write_windows(config, switch="use_sliding_window")
        ),
    },
    tensors={
        **{name: key for name, key in _ROUTED.tensors.items() if ".mlp." in name},
        **{
            "layers.{}.mlp.shared." + name: "model.layers.{}.mlp.shared_expert." + name + "_proj"
            for name in ("gate", "up", "down")
        },
        "layers.{}.mlp.shared_gate": "model.layers.{}.mlp.shared_expert_gate",
    },
    alternatives=_ROUTED.alternatives,
    defaults={
        **{"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 24},
        **{"num_attention_heads": 16, "num_key_value_heads": 16, "num_experts": 60, "num_experts_per_tok": 4},
        **{"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632},
    },
)
register_family(QWEN2_MOE, priority=-2)
