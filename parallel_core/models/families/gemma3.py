"""Gemma 3's text model: a Gemma 2 with norms on queries and keys, and a second RoPE for the layers with a window."""

import dataclasses
from typing import Any

from parallel_core.models.config import DecoderConfig, LayerSpec
from parallel_core.models.families import (
    Converter,
    Settings,
    get_family,
    read_layer_rotary,
    read_windows,
    register_family,
    write_layer_rotary,
    write_rotary,
)
from parallel_core.transformer import Rotary

_GEMMA2 = get_family("gemma2")


def _read_rotary(settings: Settings) -> Rotary:
    return read_layer_rotary(settings, "full_attention", settings.need("rope_theta"))


def _write_rotary(config: DecoderConfig) -> dict[str, Any]:
    """The older spelling where it can say so, since more programs read it."""
    values = write_layer_rotary(config)
    sliding = values["rope_parameters"]["sliding_attention"]
    if sliding["rope_type"] == "default":
        return {**write_rotary(config.rotary), "rope_local_base_freq": sliding["rope_theta"]}
    return values


def _read_layers(settings: Settings) -> tuple[LayerSpec, ...]:
    rotary = read_layer_rotary(settings, "sliding_attention", settings.need("rope_local_base_freq"))
    every = settings.get("sliding_window_pattern", 6)
    first = _GEMMA2.fields["layer_specs"].read(settings)[0]
    options = {name: value for name, value in first.mixer_options.items() if name != "window"}
    full = dataclasses.replace(first, mixer_options=options)
    own = None if rotary == _read_rotary(settings) else rotary
    return read_windows(settings, lambda index: (index + 1) % every != 0, spec=full, rotary=own)


GEMMA3 = _GEMMA2.derive(
    "gemma3_text",
    "Gemma3ForCausalLM",
    multimodal="gemma3",
    fields={
        "qk_norm": True,
        "rotary": Converter(_read_rotary, _write_rotary),
        "layer_specs": Converter(_read_layers, _GEMMA2.fields["layer_specs"].write),
    },
    tensors={"layers.{}.attention." + n: "model.layers.{}.self_attn." + n for n in ("q_norm", "k_norm")},
    defaults={
        **{"vocab_size": 262_208, "max_position_embeddings": 131_072},
        **{"rope_theta": 1e6, "rope_local_base_freq": 1e4},
        **{"final_logit_softcapping": None, "attn_logit_softcapping": None},
    },
    fixed={"attn_logit_softcapping": None},  # transformers would not apply it.
)
register_family(GEMMA3, priority=-2)
