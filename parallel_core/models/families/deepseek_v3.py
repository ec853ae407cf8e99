"""DeepSeek-V3 and R1: latent attention, and experts that are chosen within their best groups."""

import math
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
    register_family,
    write_rotary,
)
from parallel_core.transformer import Rotary

_SIZES = {"kv_rank": "kv_lora_rank", "rotary_dim": "qk_rope_head_dim", "value_dim": "v_head_dim"}
_LATENT_EPS = 1e-6  # The latents' norms do not follow rms_norm_eps.
_MAX_LAYERS = 10_000
_OURS, _THEIRS = "layers.{}.attention.", "model.layers.{}.self_attn."


def _read_head_dim(settings: Settings) -> int:
    turned = settings.need("qk_rope_head_dim")
    width = settings.need("qk_nope_head_dim") + turned
    settings.fixed(
        head_dim=turned, qk_head_dim=width, num_key_value_heads=settings.need("num_attention_heads")
    )
    return width


def _read_rotary(settings: Settings) -> Rotary:
    return read_rotary(settings, interleaved=settings.get("rope_interleave", True))


def _stretch(rotary: Rotary) -> float:
    return 0.1 * math.log(max(rotary.factor, 1))


def _read_attention(settings: Settings) -> list[LayerSpec]:
    options = {ours: settings.need(theirs) for ours, theirs in _SIZES.items()}
    if (q_rank := settings.get("q_lora_rank")) is not None:
        options["q_rank"] = q_rank
    if settings.get("rms_norm_eps", 1e-6) != _LATENT_EPS:
        options["norm_eps"] = _LATENT_EPS
    stretch = _stretch(_read_rotary(settings))
    rope = settings.get("rope_scaling") or settings.get("rope_parameters", {})
    if gain := stretch * Settings(rope).get("mscale_all_dim", 0.0):
        options["scale"] = _read_head_dim(settings) ** -0.5 * (1 + gain) ** 2
    return [LayerSpec(mixer="latent_attention", mixer_options=options)]


def _write_attention(config: DecoderConfig) -> dict[str, Any]:
    spec, rotary, width = config.layer(0), config.rotary or Rotary(), config.head_dim or 0
    options = spec.mixer_options
    if spec.mixer != "latent_attention" or not _SIZES.keys() <= options.keys():
        raise ConfigError(f"the mixer {spec.mixer!r} with {options}")
    values: dict[str, Any] = write_rotary(rotary) | {"rope_interleave": rotary.interleaved}
    if options.get("scale") and (stretch := _stretch(rotary)):
        # Inference engines take the magnitude from these two keys, and not from attention_factor.
        gain = math.sqrt(abs(options["scale"]) * width**0.5)
        values["rope_scaling"]["mscale_all_dim"] = round((gain - 1) / stretch, 12)
        if rotary.magnitude is not None:
            values["rope_scaling"]["mscale"] = round((gain * rotary.magnitude - 1) / stretch, 12)
    values |= {theirs: options[ours] for ours, theirs in _SIZES.items()}
    values |= {"q_lora_rank": options.get("q_rank"), "qk_nope_head_dim": width - options["rotary_dim"]}
    return values | {"num_key_value_heads": config.heads, "num_nextn_predict_layers": 0}


def _read_experts(settings: Settings) -> MoEConfig | None:
    layers, dense = settings.need("num_hidden_layers"), settings.need("first_k_dense_replace")
    if layers > _MAX_LAYERS:
        raise ConfigError(f"The config has num_hidden_layers={layers}. It must be at most {_MAX_LAYERS:,}.")
    width = settings.need("moe_intermediate_size")
    experts = MoEConfig(
        num_experts=settings.need("n_routed_experts"),
        top_k=settings.need("num_experts_per_tok"),
        ffn_hidden=width,
        shared_ffn_hidden=width * settings.need("n_shared_experts"),
        layer_ids=tuple(range(dense, layers)) if 0 < dense < layers else None,
        scoring="sigmoid",
        renormalize=settings.get("norm_topk_prob", True),
        route_scale=settings.need("routed_scaling_factor"),
        expert_groups=settings.need("n_group"),
        top_groups=settings.need("topk_group"),
        choice_bias=True,
        balance_loss=settings.get("aux_loss_alpha", 0.0),
    )
    return experts if dense < layers else None


def _write_experts(config: DecoderConfig) -> dict[str, Any]:
    if (moe := config.moe) is None:
        return {"first_k_dense_replace": config.layers}
    width = moe.ffn_hidden or config.ffn_hidden
    if moe.shared_ffn_hidden is None or moe.shared_ffn_hidden % width:
        raise ConfigError(f"moe.shared_ffn_hidden={moe.shared_ffn_hidden}, which is no multiple of {width}")
    return {
        "n_routed_experts": moe.num_experts,
        "num_experts_per_tok": moe.top_k,
        "moe_intermediate_size": width,
        "n_shared_experts": moe.shared_ffn_hidden // width,
        "first_k_dense_replace": moe.layer_ids[0] if moe.layer_ids else 0,
        "norm_topk_prob": moe.top_k > 1 if moe.renormalize is None else moe.renormalize,
        "routed_scaling_factor": float(moe.route_scale),
        "n_group": moe.expert_groups,
        "topk_group": moe.top_groups,
        "aux_loss_alpha": moe.balance_loss,
    }


def _queries(config: DecoderConfig) -> dict[str, str]:
    return {_OURS + "q": _THEIRS + ("q_b_proj" if config.layer(0).mixer_options.get("q_rank") else "q_proj")}


_EXPERTS = get_family("qwen3_moe")
_ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
DEEPSEEK_V3 = get_family("llama").derive(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    fields={
        "heads": ConfigKey("num_attention_heads"),
        "kv_heads": None,
        "head_dim": Converter(_read_head_dim, lambda config: {}),
        "rotary": Converter(_read_rotary, lambda config: {}),
        "layer_specs": Converter(_read_attention, _write_attention),
        "moe": Converter(_read_experts, lambda config: _write_experts(config) | _ROUTING),
        "mlp_bias": False,
    },
    tensors={
        _OURS + "q_down": _THEIRS + "q_a_proj",
        _OURS + "q_norm": _THEIRS + "q_a_layernorm",
        _OURS + "kv_down": _THEIRS + "kv_a_proj_with_mqa",
        _OURS + "kv_norm": _THEIRS + "kv_a_layernorm",
        **{
            _OURS + name: Stored(_THEIRS + "kv_b_proj", part=part, groups=lambda config: config.heads)
            for part, name in enumerate("kv")
        },
        **{name: key for name, key in _EXPERTS.tensors.items() if ".mlp." in name},
        "layers.{}.mlp.router.bias": "model.layers.{}.mlp.gate.e_score_correction_bias",
        **{
            "layers.{}.mlp.shared." + name: "model.layers.{}.mlp.shared_experts." + name + "_proj"
            for name in ("gate", "up", "down")
        },
    },
    tensors_from_config=_queries,
    alternatives=_EXPERTS.alternatives,
    defaults={
        **{"vocab_size": 129_280, "hidden_size": 7168, "intermediate_size": 18_432, "num_hidden_layers": 61},
        **{"num_attention_heads": 128, "num_key_value_heads": 128, "max_position_embeddings": 4096},
        **{"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64},
        **{"v_head_dim": 128, "moe_intermediate_size": 2048, "n_routed_experts": 256, "n_shared_experts": 1},
        **{"num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5},
        **{"first_k_dense_replace": 3, "bos_token_id": 0, "eos_token_id": 1},
    },
    synonyms={"num_local_experts": "n_routed_experts"},
    fixed=_ROUTING,
    ignored_keys=("num_nextn_predict_layers", "num_mtp_layers", "ep_size", "seq_aux", "auto_map"),
    ignored_tensors=(r"rotary_emb\.inv_freq$", r"^(?P<module>model\.layers\.\d+\.)eh_proj"),
)
register_family(DEEPSEEK_V3, priority=-2)
