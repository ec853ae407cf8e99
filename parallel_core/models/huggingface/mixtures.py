"""What Mixtral and Qwen3-MoE add to the dense models that they are built on."""

from __future__ import annotations

from typing import Any

from parallel_core.errors import ConfigError
from parallel_core.models.config import MoEConfig
from parallel_core.models.huggingface.family import Stored
from parallel_core.models.huggingface.settings import Settings

_MAX_LAYERS = 10_000


def _modules(block: str, **linears: str) -> dict[str, Stored]:
    prefix = f"model.layers.#.{block}"
    experts = {
        f"layers.#.mlp.experts.#.{ours}": Stored(f"{prefix}.experts.#.{key}") for ours, key in linears.items()
    }
    return {"layers.#.mlp.router": Stored(f"{prefix}.gate"), **experts}


MIXTRAL_MODULES = _modules("block_sparse_moe", gate="w1", up="w3", down="w2")
QWEN_MODULES = _modules("mlp", gate="gate_proj", up="up_proj", down="down_proj")


def _experts(settings: Settings, sparse_layers: int, *, count: int, top_k: int, **fields: Any) -> MoEConfig:
    top_k = settings.get("num_experts_per_tok", top_k)
    return MoEConfig(
        num_experts=settings.get("num_local_experts", settings.get("num_experts", count)),
        top_k=top_k,
        # At an even load their loss is top_k for the whole model, and ours is 1 for each layer.
        balance_loss=settings.get("router_aux_loss_coef", 0.001) * top_k / max(sparse_layers, 1),
        **fields,
    )


def mixtral_experts(settings: Settings) -> MoEConfig:
    settings.fixed(router_jitter_noise=0.0, sliding_window=None)
    return _experts(settings, settings.need("num_hidden_layers"), count=8, top_k=2)


def qwen_experts(settings: Settings) -> MoEConfig | None:
    layers, step = settings.need("num_hidden_layers"), settings.get("decoder_sparse_step", 1)
    if layers > _MAX_LAYERS or step < 1:
        raise ConfigError(
            f"The config has num_hidden_layers={layers} and decoder_sparse_step={step}. The first must be at "
            f"most {_MAX_LAYERS:,}, and the second at least 1."
        )
    sparse = set(range(step - 1, layers, step)) - set(settings.get("mlp_only_layers", []))
    experts = _experts(
        settings,
        len(sparse),
        count=128,
        top_k=8,
        ffn_hidden=settings.get("moe_intermediate_size", 768),
        layer_ids=tuple(sparse) if 0 < len(sparse) < layers else None,
        renormalize=settings.get("norm_topk_prob", False),
    )
    return experts if sparse else None
