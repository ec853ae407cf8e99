"""Builds the MLP or the experts of a decoder's layer."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

from parallel_core.errors import ConfigError
from parallel_core.models.build_options import BuildOptions
from parallel_core.models.config import DecoderConfig
from parallel_core.models.moe_config import MoEConfig
from parallel_core.moe import MoE
from parallel_core.transformer import MLP

# Every other field of `MoEConfig` is an argument of `MoE`.
_SIZES = ("ffn_hidden", "shared_ffn_hidden", "layer_ids")


def experts_at(config: DecoderConfig, index: int) -> MoEConfig | None:
    moe = config.moe
    return moe if moe is not None and (moe.layer_ids is None or index in moe.layer_ids) else None


def make_feed_forward(config: DecoderConfig, options: BuildOptions, index: int) -> MLP | MoE:
    spec, moe, mesh = config.layer(index), experts_at(config, index), options.mesh
    keywords: dict[str, Any] = options.weights(config.init_std)
    keywords |= {
        "activation": spec.activation or config.activation,
        "gated": config.gated,
        "bias": config.mlp_bias,
    }
    if moe is None:
        return MLP(config.hidden, spec.ffn_hidden or config.ffn_hidden, **keywords)
    if spec.ffn_hidden is not None:
        raise ConfigError(
            f"Layer {index} has experts, so its spec's ffn_hidden has no use. Set that of MoEConfig."
        )
    shared = MLP(config.hidden, moe.shared_ffn_hidden, **keywords) if moe.shared_ffn_hidden else None
    keywords |= {
        "group": mesh.ep,
        "tp_group": mesh.tp,
        "cp_group": mesh.cp,
        "expert_tp_group": mesh.expert_tp,
        "chunks": options.expert_chunks,
    }
    keywords |= {each.name: getattr(moe, each.name) for each in fields(MoEConfig) if each.name not in _SIZES}
    width = moe.ffn_hidden or config.ffn_hidden
    return MoE(config.hidden, width, shared=shared, **keywords)
