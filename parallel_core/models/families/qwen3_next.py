"""Qwen3-Next: gated delta nets with gated attention on every fourth layer, and the experts of Qwen2-MoE."""

from typing import Any

from parallel_core.errors import ConfigError
from parallel_core.models.config import DecoderConfig, LayerSpec
from parallel_core.models.families import (
    ConfigKey,
    Converter,
    Settings,
    Stored,
    get_family,
    layer_pattern,
    read_layer_types,
    read_rotary,
    register_family,
    write_rotary,
)

_DELTA, _LINEAR, _FULL = "gated_delta_net", "linear_attention", "full_attention"
_KEYS = {
    "heads": "linear_num_value_heads",
    "key_heads": "linear_num_key_heads",
    "key_dim": "linear_key_head_dim",
    "value_dim": "linear_value_head_dim",
    "conv_size": "linear_conv_kernel_dim",
}


def _read_layers(settings: Settings) -> tuple[LayerSpec, ...]:
    options = {name: settings.need(key) for name, key in _KEYS.items()}
    if not all(isinstance(size, int) and size > 0 for size in options.values()):
        raise ConfigError(f"The config's linear_* keys must be positive integers, but give {options}.")
    specs = {
        _LINEAR: LayerSpec(mixer=_DELTA, mixer_options=options),
        _FULL: LayerSpec(mixer_options={"output_gate": True}),
    }
    interval = settings.get("full_attention_interval", 4)
    kinds = read_layer_types(settings, lambda i: _LINEAR if (i + 1) % interval else _FULL, tuple(specs))
    return layer_pattern(specs[kind] for kind in kinds)


def _write_layers(config: DecoderConfig) -> dict[str, Any]:
    specs = [config.layer(index) for index in range(config.layers)]
    options = next((spec.mixer_options for spec in specs if spec.mixer == _DELTA), {})
    if options and (missing := [name for name in _KEYS if name not in options]):
        raise ConfigError(f"a delta net whose mixer_options do not state {', '.join(missing)}")
    return {
        "layer_types": [_LINEAR if spec.mixer == _DELTA else _FULL for spec in specs],
        **{key: options[name] for name, key in _KEYS.items() if options},
    }


def _delta_tensors(config: DecoderConfig) -> dict[str, str | Stored]:
    """The two mixers share logical names, so each delta net's layer has entries of its own."""
    tensors: dict[str, str | Stored] = {}
    for index in range(config.layers):
        if (spec := config.layer(index)).mixer != _DELTA:
            continue
        ours, theirs = f"layers.{index}.attention", f"model.layers.{index}.linear_attn"
        tensors |= {ours: theirs, f"{ours}.norm": f"{theirs}.norm", f"{ours}.out": f"{theirs}.out_proj"}
        key_heads = spec.mixer_options["key_heads"]
        for key, names, groups in (
            ("in_proj_qkvz", ("q", "k", "v", "gate"), key_heads),
            ("in_proj_ba", ("beta", "dt"), key_heads),
            ("conv1d", ("conv.q", "conv.k", "conv.v"), 1),
        ):
            for part, name in enumerate(names):
                tensors[f"{ours}.{name}"] = Stored(f"{theirs}.{key}", part=part, groups=groups)
    return tensors


_SPARSE = get_family("qwen2_moe")
QWEN3_NEXT = get_family("qwen3").derive(
    "qwen3_next",
    "Qwen3NextForCausalLM",
    fields={
        "rotary": Converter(
            lambda settings: read_rotary(settings, partial=True),
            lambda config: write_rotary(config.rotary, partial=True),
        ),
        # transformers would give the convolution any other activation too.
        "activation": ConfigKey("hidden_act", "silu", choices={"silu": "silu", "swish": "silu"}),
        "norm_gain": "one_plus_weight",
        "layer_specs": Converter(_read_layers, _write_layers),
        "moe": _SPARSE.fields["moe"],
    },
    tensors={
        **{name: key for name, key in _SPARSE.tensors.items() if ".mlp." in name},
        **{
            "layers.{}.attention." + name: Stored(
                "model.layers.{}.self_attn.q_proj", part=part, groups=lambda config: config.heads
            )
            for part, name in enumerate(("q", "gate"))
        },
    },
    tensors_from_config=_delta_tensors,
    alternatives=_SPARSE.alternatives,
    defaults={
        **{"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 48, "head_dim": 256},
        **{"num_attention_heads": 16, "num_key_value_heads": 2, "partial_rotary_factor": 0.25},
        **dict(zip(_KEYS.values(), (32, 16, 128, 128, 4), strict=True)),
        **{"num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": True},
        **{"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "sliding_window": None},
    },
    fixed={"use_sliding_window": False, "number_of_conv_states": 1},
    ignored_keys=(),
    ignored_tensors=(r"^mtp\.",),
)
register_family(QWEN3_NEXT, priority=-2)
