"""Mistral: a Llama with no biases, and one window for all its layers."""

from typing import Any

from parallel_core.models.config import DecoderConfig
from parallel_core.models.families import (
    ConfigKey,
    Converter,
    get_family,
    layer_options,
    read_windows,
    register_family,
)


def _write_window(config: DecoderConfig) -> dict[str, Any]:
    return {"sliding_window": layer_options(config, "window")[0]}


MISTRAL = get_family("llama").derive(
    "mistral",
    "MistralForCausalLM",
    fields={
        "heads": ConfigKey("num_attention_heads"),
        "layer_specs": Converter(read_windows, _write_window),
        **dict.fromkeys(("qkv_bias", "out_bias", "mlp_bias"), False),
    },
    defaults={
        **{"intermediate_size": 14336, "num_key_value_heads": 8},
        **{"max_position_embeddings": 131_072, "sliding_window": 4096},
    },
)
register_family(MISTRAL, priority=-2)
