"""SmolLM3: a Llama in which every fourth layer has no rotary positions."""

from itertools import cycle
from typing import Any

from parallel_core.models.config import DecoderConfig, LayerSpec
from parallel_core.models.families import (
    ConfigKey,
    Converter,
    Settings,
    get_family,
    layer_options,
    layer_pattern,
    read_layer_types,
    read_windows,
    register_family,
    write_windows,
)


def _read_layers(settings: Settings) -> tuple[LayerSpec, ...]:
    # Despite the name, a 1 in no_rope_layers means that the layer has rotary positions.
    interval = settings.get("no_rope_layer_interval", 4)
    turns = read_layer_types(settings, lambda i: int((i + 1) % interval > 0), (0, 1), key="no_rope_layers")
    specs = read_windows(settings, lambda index: not turns[index], switch="use_sliding_window")
    return layer_pattern(
        spec if turning else LayerSpec(mixer_options={**spec.mixer_options, "rotary": None})
        for turning, spec in zip(turns, cycle(specs))
    )


def _write_layers(config: DecoderConfig) -> dict[str, Any]:
    turns = [int(rotary is not None) for rotary in layer_options(config, "rotary", config.rotary)]
    return {"no_rope_layers": turns, **write_windows(config, switch="use_sliding_window")}


SMOLLM3 = get_family("llama").derive(
    "smollm3",
    "SmolLM3ForCausalLM",
    fields={
        "heads": ConfigKey("num_attention_heads"),
        "layer_specs": Converter(_read_layers, _write_layers),
    },
    defaults={
        **{"vocab_size": 128256, "hidden_size": 2048, "num_hidden_layers": 36, "num_attention_heads": 16},
        **{"num_key_value_heads": 4, "max_position_embeddings": 32768, "rope_theta": 2e6},
        **{
            "tie_word_embeddings": True,
            "bos_token_id": 128000,
            "eos_token_id": 128001,
            "pad_token_id": 128004,
        },
    },
    ignored_keys=("max_window_layers", "sliding_window"),  # A window has no effect unless it is switched on.
)
register_family(SMOLLM3, priority=-2)
