"""Llama 4's text model: experts, and layers with rotary positions and chunks between layers with neither."""

from typing import Any

from parallel_core.errors import ConfigError
from parallel_core.models.config import DecoderConfig, LayerSpec
from parallel_core.models.families import (
    ConfigKey,
    Converter,
    Settings,
    Stored,
    get_family,
    layer_options,
    layer_pattern,
    read_layer_types,
    read_rotary,
    register_family,
    write_rotary,
)
from parallel_core.models.moe_config import MoEConfig

_FULL, _CHUNKED = "full_attention", "chunked_attention"
_NORM = {"qk_norm": True, "qk_norm_gain": "none", "qk_norm_after_rotary": True}
_MLP, _PARTS = "model.layers.{}.feed_forward.", ("gate", "up", "down")


def _read_layers(settings: Settings) -> tuple[LayerSpec, ...]:
    # Despite the name, a 1 in no_rope_layers means that the layer has rotary positions.
    interval, chunk = settings.get("no_rope_layer_interval", 4), settings.get("attention_chunk_size")
    turns = read_layer_types(settings, lambda i: int((i + 1) % interval > 0), (0, 1), key="no_rope_layers")
    known = (_FULL,) if chunk is None else (_FULL, _CHUNKED)
    kinds = read_layer_types(settings, lambda index: known[-1] if turns[index] else _FULL, known)
    scaling = {"position_scale": settings.get("attn_scale", 0.1)}
    scaling["position_scale_length"] = settings.get("floor_scale", 8192)
    normed, scaled = (settings.get(key, True) for key in ("use_qk_norm", "attn_temperature_tuning"))
    options = {1: _NORM if normed else {}, 0: {"rotary": None, **(scaling if scaled else {})}}
    return layer_pattern(
        LayerSpec(mixer_options={**options[turning], **({"chunk": chunk} if kind == _CHUNKED else {})})
        for turning, kind in zip(turns, kinds, strict=True)
    )


def _write_layers(config: DecoderConfig) -> dict[str, Any]:
    def first(name: str, default: Any = None) -> Any:
        return next((value for value in layer_options(config, name) if value is not None), default)

    return {
        "no_rope_layers": [
            int(rotary is not None) for rotary in layer_options(config, "rotary", config.rotary)
        ],
        "layer_types": [_CHUNKED if chunk else _FULL for chunk in layer_options(config, "chunk")],
        "attention_chunk_size": first("chunk", 8192),
        "use_qk_norm": first("qk_norm", False),
        "attn_temperature_tuning": first("position_scale") is not None,
        "attn_scale": float(first("position_scale", 0.1)),
        "floor_scale": first("position_scale_length", 8192),
    }


def _read_experts(settings: Settings) -> MoEConfig | None:
    layers, step = settings.need("num_hidden_layers"), settings.get("interleave_moe_layer_step", 1)
    if (listed := settings.get("moe_layers")) is None:
        if step < 1:
            raise ConfigError(f"The config has interleave_moe_layer_step={step}. It must be at least 1.")
        listed = range(step - 1, layers, step)
    sparse = tuple(index for index in listed if 0 <= index < layers)
    top_k, width = settings.get("num_experts_per_tok", 1), settings.need("intermediate_size")
    experts = MoEConfig(
        num_experts=settings.get("num_local_experts", 16),
        top_k=top_k,
        ffn_hidden=width,
        shared_ffn_hidden=width,
        layer_ids=sparse if 0 < len(set(sparse)) < layers else None,
        scoring="sigmoid",
        renormalize=False,
        score_before_experts=True,
        balance_loss=settings.get("router_aux_loss_coef", 0.001) * top_k / max(len(sparse), 1),
    )
    return experts if sparse else None


def _write_experts(config: DecoderConfig) -> dict[str, Any]:
    if (moe := config.moe) is None:
        return {"moe_layers": []}
    sparse = list(moe.layer_ids or range(config.layers))
    return {
        "moe_layers": sparse,
        "num_local_experts": moe.num_experts,
        "num_experts_per_tok": moe.top_k,
        "intermediate_size": moe.ffn_hidden or config.ffn_hidden,
        "router_aux_loss_coef": moe.balance_loss * len(sparse) / moe.top_k,
    }


def _experts(key: str, part: int = 0) -> Stored:
    return Stored(_MLP + "experts." + key, part=part, stacked=True, transposed=True)


LLAMA4 = get_family("llama").derive(
    "llama4_text",
    "Llama4ForCausalLM",
    fields={
        "heads": ConfigKey("num_attention_heads"),
        "ffn_hidden": ConfigKey("intermediate_size_mlp"),
        "rotary": Converter(
            lambda settings: read_rotary(settings, interleaved=True),
            lambda config: write_rotary(config.rotary),
        ),
        "layer_specs": Converter(_read_layers, _write_layers),
        "moe": Converter(_read_experts, _write_experts),
        "mlp_bias": False,
    },
    tensors={
        **{"layers.{}.mlp." + name: _MLP + name + "_proj" for name in _PARTS},
        **{"layers.{}.mlp.shared." + name: _MLP + "shared_expert." + name + "_proj" for name in _PARTS},
        "layers.{}.mlp.router.weight": _MLP + "router.weight",
        "layers.{}.mlp.experts.{}.gate.weight": _experts("gate_up_proj"),
        "layers.{}.mlp.experts.{}.up.weight": _experts("gate_up_proj", 1),
        "layers.{}.mlp.experts.{}.down.weight": _experts("down_proj"),
    },
    defaults={
        **{
            "vocab_size": 202048,
            "hidden_size": 5120,
            "intermediate_size": 8192,
            "intermediate_size_mlp": 16384,
        },
        **{"num_hidden_layers": 48, "num_attention_heads": 40, "num_key_value_heads": 8, "head_dim": 128},
        **{"max_position_embeddings": 131_072, "rope_theta": 5e5, "rms_norm_eps": 1e-5},
        "attention_chunk_size": 8192,
    },
    fixed={"router_jitter_noise": 0.0},
    ignored_keys=("for_llm_compressor", "cache_implementation"),
    multimodal="llama4",
)
register_family(LLAMA4, priority=-2)
