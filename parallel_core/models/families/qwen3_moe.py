"""Qwen3-MoE: a Qwen3 with experts on all or some layers."""

from typing import Any

from parallel_core.errors import ConfigError
from parallel_core.models.config import DecoderConfig, MoEConfig
from parallel_core.models.families import (
    ConfigKey,
    Converter,
    Settings,
    Stored,
    get_family,
    layer_options,
    read_windows,
    register_family,
)

_MAX_LAYERS = 10_000


def _read_experts(settings: Settings) -> MoEConfig | None:
    layers, step = settings.need("num_hidden_layers"), settings.get("decoder_sparse_step", 1)
    if layers > _MAX_LAYERS or step < 1:
        raise ConfigError(
            f"The config has num_hidden_layers={layers} and decoder_sparse_step={step}. The first must be at "
            f"most {_MAX_LAYERS:,}, and the second at least 1."
        )
    dense = settings.get("mlp_only_layers", [])
    if not all(isinstance(index, int) for index in dense):
        raise ConfigError(f"The config has mlp_only_layers={dense!r}. It must be a list of numbers.")
    sparse = set(range(step - 1, layers, step)) - set(dense)
    top_k = settings.get("num_experts_per_tok", 8)
    experts = MoEConfig(
        num_experts=settings.get("num_experts", 128),
        top_k=top_k,
        ffn_hidden=settings.get("moe_intermediate_size", 768),
        layer_ids=tuple(sparse) if 0 < len(sparse) < layers else None,
        renormalize=settings.get("norm_topk_prob", False),
        # At an even load transformers' loss is top_k for the whole model, and ours is 1 for each layer.
        balance_loss=settings.get("router_aux_loss_coef", 0.001) * top_k / max(len(sparse), 1),
    )
    return experts if sparse else None


def _write_experts(config: DecoderConfig) -> dict[str, Any]:
    if (moe := config.moe) is None:
        raise ConfigError("moe=None")
    sparse = moe.layer_ids or range(config.layers)
    return {
        "num_experts": moe.num_experts,
        "num_experts_per_tok": moe.top_k,
        "moe_intermediate_size": moe.ffn_hidden or config.ffn_hidden,
        "mlp_only_layers": [index for index in range(config.layers) if index not in sparse],
        "norm_topk_prob": moe.top_k > 1 if moe.renormalize is None else moe.renormalize,
        "router_aux_loss_coef": moe.balance_loss * len(sparse) / moe.top_k,
    }


def _write_window(config: DecoderConfig) -> dict[str, Any]:
    window = layer_options(config, "window")[0]
    return {"use_sliding_window": True, "sliding_window": window} if window else {}


QWEN3_MOE = get_family("qwen3").derive(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    fields={
        "head_dim": ConfigKey("head_dim", None),
        "moe": Converter(_read_experts, _write_experts),
        "layer_specs": Converter(
            lambda settings: read_windows(settings, switch="use_sliding_window"), _write_window
        ),
    },
    tensors={
        "layers.{}.mlp.router.weight": "model.layers.{}.mlp.gate.weight",
        "layers.{}.mlp.experts.{}.gate": "model.layers.{}.mlp.experts.{}.gate_proj",
        "layers.{}.mlp.experts.{}.up": "model.layers.{}.mlp.experts.{}.up_proj",
        "layers.{}.mlp.experts.{}.down": "model.layers.{}.mlp.experts.{}.down_proj",
    },
    alternatives={  # As transformers holds them in memory.
        "layers.{}.mlp.experts.{}.gate.weight": Stored(
            "model.layers.{}.mlp.experts.gate_up_proj", stacked=True
        ),
        "layers.{}.mlp.experts.{}.up.weight": Stored(
            "model.layers.{}.mlp.experts.gate_up_proj", part=1, stacked=True
        ),
        "layers.{}.mlp.experts.{}.down.weight": Stored("model.layers.{}.mlp.experts.down_proj", stacked=True),
    },
    defaults={
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
    },
    synonyms={"num_local_experts": "num_experts"},
)
register_family(QWEN3_MOE)
