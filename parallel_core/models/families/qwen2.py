"""Qwen 1.5 to 2.5: a Llama with biases on queries, keys and values."""

from typing import Any

from parallel_core.models.config import DecoderConfig, LayerSpec
from parallel_core.models.families import (
    ConfigKey,
    Converter,
    Settings,
    get_family,
    read_windows,
    register_family,
    write_windows,
)


def _read_layers(settings: Settings) -> tuple[LayerSpec, ...]:
    first = settings.get("max_window_layers", 28)
    return read_windows(settings, lambda index: index >= first, switch="use_sliding_window")


def _write_layers(config: DecoderConfig) -> dict[str, Any]:
    values = write_windows(config, switch="use_sliding_window")
    # Programs that don't know layer_types read this.
    return values and values | {"max_window_layers": values["layer_types"].index("sliding_attention")}


QWEN2 = get_family("llama").derive(
    "qwen2",
    "Qwen2ForCausalLM",
    fields={
        "heads": ConfigKey("num_attention_heads"),
        "layer_specs": Converter(_read_layers, _write_layers),
        "qkv_bias": True,
        "out_bias": False,
        "mlp_bias": False,
    },
    defaults={
        **{"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32},
        **{"max_position_embeddings": 32768, "bos_token_id": None, "eos_token_id": None},
        "sliding_window": 4096,
    },
    fixed={"use_mrope": False},
    ignored_keys=("sliding_window", "max_window_layers"),  # They mean nothing with the window switched off.
)
register_family(QWEN2)
