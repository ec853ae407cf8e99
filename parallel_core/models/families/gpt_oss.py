"""gpt-oss: sinks, windows on every other layer, and experts with biases and a clamped SwiGLU."""

import dataclasses
from typing import Any

from parallel_core.errors import ConfigError
from parallel_core.models.config import DecoderConfig, LayerSpec, MoEConfig
from parallel_core.models.families import (
    ConfigKey,
    Converter,
    Settings,
    Stored,
    get_family,
    read_rotary,
    read_windows,
    register_family,
    write_rotary,
    write_windows,
)

_MIXTRAL = get_family("mixtral").fields


def _read_experts(settings: Settings) -> MoEConfig:
    swiglu = {key: settings.need(key) for key in ("swiglu_alpha", "swiglu_limit")}
    moe = dataclasses.replace(_MIXTRAL["moe"].read(settings), logit_bias=True, swiglu_offset=1.0, **swiglu)
    # The published coefficient is 0.9, which transformers applies only under this flag.
    return moe if settings.get("output_router_logits", False) else dataclasses.replace(moe, balance_loss=0.0)


def _write_experts(config: DecoderConfig) -> dict[str, Any]:
    if (moe := config.moe) is None or moe.swiglu_limit is None:
        raise ConfigError("a model with no moe.swiglu_limit")
    swiglu = {"swiglu_alpha": float(moe.swiglu_alpha), "swiglu_limit": float(moe.swiglu_limit)}
    return {**_MIXTRAL["moe"].write(config), **swiglu, "output_router_logits": moe.balance_loss > 0}


def _read_layers(settings: Settings) -> tuple[LayerSpec, ...]:
    return read_windows(settings, lambda index: index % 2 == 0, spec=LayerSpec(mixer_options={"sinks": True}))


def _write_rotary(config: DecoderConfig) -> dict[str, Any]:
    values = write_rotary(config.rotary)
    return values | {"rope_scaling": values["rope_scaling"] or {"rope_type": "default"}}  # A null means YaRN.


def _expert_tensors() -> dict[str, Stored]:
    """Stacks of `[in, out]` matrices, in which the gate's and the up projection's features alternate."""
    tensors = {}
    for kind, suffix in (("weight", ""), ("bias", "_bias")):
        ours, theirs = "layers.{}.mlp.experts.{}.%s." + kind, "model.layers.{}.mlp.experts.%s_proj" + suffix
        tensors[ours % "down"] = Stored(theirs % "down", stacked=True, transposed=True)
        for part, name in enumerate(("gate", "up")):
            tensors[ours % name] = Stored(
                theirs % "gate_up",
                part=part,
                stacked=True,
                transposed=True,
                groups=lambda config: config.moe.ffn_hidden or config.ffn_hidden,
            )
    return tensors


GPT_OSS = get_family("llama").derive(
    "gpt_oss",
    "GptOssForCausalLM",
    fields={
        "heads": ConfigKey("num_attention_heads"),
        "ffn_hidden": _MIXTRAL["ffn_hidden"],
        "rotary": Converter(read_rotary, _write_rotary),
        "layer_specs": Converter(_read_layers, write_windows),
        "moe": Converter(_read_experts, _write_experts),
        **{"activation": "silu", "mlp_bias": True},
    },
    tensors={
        "layers.{}.attention.sinks": "model.layers.{}.self_attn.sinks",
        "layers.{}.mlp.router.weight": "model.layers.{}.mlp.router.weight",
        "layers.{}.mlp.router.logit_bias": "model.layers.{}.mlp.router.bias",
        **_expert_tensors(),
    },
    defaults={
        **{"vocab_size": 201_088, "hidden_size": 2880, "intermediate_size": 2880, "num_hidden_layers": 36},
        **{"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 64, "attention_bias": True},
        **{"num_local_experts": 128, "num_experts_per_tok": 4, "swiglu_alpha": 1.702, "swiglu_limit": 7.0},
        **{"sliding_window": 128, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5},
        **{"bos_token_id": None, "eos_token_id": None, "rope_theta": 150_000.0},
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
    },
    synonyms={"num_experts": "num_local_experts"},
    # transformers reads none of these. The last two repeat other keys, for OpenAI's own code.
    ignored_keys=("hidden_act", "experts_per_token", "initial_context_length"),
)
register_family(GPT_OSS, priority=-2)
