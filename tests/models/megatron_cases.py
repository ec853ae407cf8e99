"""Our configs for the checkpoints that `write_megatron.py` had megatron-core write."""

from dataclasses import replace
from pathlib import Path

from parallel_core.models import DecoderConfig, LayerSpec, MoEConfig
from parallel_core.transformer import Rotary

FOLDER = Path(__file__).with_name("megatron-checkpoints")
_BASE = DecoderConfig(
    vocab_size=37, hidden=16, layers=2, heads=4, ffn_hidden=24, max_positions=12, norm_eps=1e-5
)
_BIASES = dict.fromkeys(("qkv_bias", "out_bias", "mlp_bias"), True)
_GPT = replace(
    _BASE, rotary=None, norm="layer", activation="gelu", gated=False, tie_embeddings=True, **_BIASES
)
_LLAMA = replace(_BASE, kv_heads=2)
_MOE = MoEConfig(num_experts=4, top_k=2, ffn_hidden=8)
_GATED = {"output_gate": True}

CONFIGS = {
    "gpt-tp2-0.16": replace(_GPT, activation="gelu_tanh"),
    "gpt-pp2-0.16": _GPT,
    "llama-pp2-0.16": replace(
        _LLAMA, rotary=Rotary(500_000, scaling="llama3", factor=8, original_length=8192)
    ),
    "llama-tp2-0.16": replace(
        _LLAMA,
        head_dim=8,
        qk_norm=True,
        rotary=Rotary(fraction=0.5, interleaved=True),
        layer_specs=(LayerSpec(mixer_options=_GATED), LayerSpec(mixer_options=_GATED | {"rotary": None})),
        **_BIASES,
    ),
    "moe-ep2-0.16": replace(
        _LLAMA, qkv_bias=True, moe=replace(_MOE, shared_ffn_hidden=12, shared_gate=True, renormalize=False)
    ),
    "grouped-ep2-0.16": replace(
        _LLAMA,
        moe=replace(
            _MOE,
            num_experts=8,
            layer_ids=(1,),
            scoring="sigmoid",
            choice_bias=True,
            route_scale=2.5,
            expert_groups=2,
        ),
    ),
    "sinks-ep2-0.16": replace(
        _LLAMA,
        head_dim=8,
        rotary=Rotary(scaling="yarn", factor=4, original_length=64, truncate=False),
        layer_specs=(
            LayerSpec(mixer_options={"sinks": True, "window": 4}),
            LayerSpec(mixer_options={"sinks": True}),
        ),
        moe=replace(
            _MOE, num_experts=2, logit_bias=True, swiglu_alpha=1.702, swiglu_limit=1.5, swiglu_offset=1.0
        ),
        **_BIASES,
    ),
    "llama-tp2-0.21": _LLAMA,
}
