"""Mixtral: a Mistral with experts on every layer."""

from typing import Any

from parallel_core.errors import ConfigError
from parallel_core.models.config import DecoderConfig, MoEConfig
from parallel_core.models.families import Converter, Settings, get_family, register_family


def _read_experts(settings: Settings) -> MoEConfig:
    top_k, layers = settings.get("num_experts_per_tok", 2), settings.need("num_hidden_layers")
    return MoEConfig(
        num_experts=settings.get("num_local_experts", 8),
        top_k=top_k,
        renormalize=True,
        # At an even load transformers' loss is top_k for the whole model, and ours is 1 for each layer.
        balance_loss=settings.get("router_aux_loss_coef", 0.001) * top_k / max(layers, 1),
    )


def _write_experts(config: DecoderConfig) -> dict[str, Any]:
    if (moe := config.moe) is None:
        raise ConfigError("moe=None")
    return {
        "num_local_experts": moe.num_experts,
        "intermediate_size": moe.ffn_hidden or config.ffn_hidden,
        "num_experts_per_tok": moe.top_k,
        "router_aux_loss_coef": moe.balance_loss * config.layers / moe.top_k,
    }


MIXTRAL = get_family("mistral").derive(
    "mixtral",
    "MixtralForCausalLM",
    fields={
        "ffn_hidden": Converter(lambda settings: settings.need("intermediate_size"), lambda config: {}),
        "moe": Converter(_read_experts, _write_experts),
    },
    tensors={
        "layers.{}.mlp.router.weight": "model.layers.{}.block_sparse_moe.gate.weight",
        "layers.{}.mlp.experts.{}.gate": "model.layers.{}.block_sparse_moe.experts.{}.w1",
        "layers.{}.mlp.experts.{}.up": "model.layers.{}.block_sparse_moe.experts.{}.w3",
        "layers.{}.mlp.experts.{}.down": "model.layers.{}.block_sparse_moe.experts.{}.w2",
    },
    alternatives={
        **get_family("qwen3_moe").alternatives,
        "layers.{}.mlp.router.weight": "model.layers.{}.mlp.gate.weight",
    },
    defaults={"rope_theta": 1e6, "rms_norm_eps": 1e-5, "sliding_window": None},
    synonyms={"num_experts": "num_local_experts"},
    fixed={"router_jitter_noise": 0.0},
)
register_family(MIXTRAL)
