"""Compares a config with the arguments that Megatron-LM's trainer stored, where the weights' shapes can't tell."""

from __future__ import annotations

import dataclasses
import math
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from parallel_core._weights.state import summarize
from parallel_core.errors import CheckpointError
from parallel_core.models.config import DecoderConfig, MoEConfig
from parallel_core.models.feed_forward import experts_at
from parallel_core.models.megatron.folder import TorchDist
from parallel_core.models.megatron.tensors import EMBEDDING
from parallel_core.moe.router import renormalizes
from parallel_core.transformer import Rotary

# The name of an argument, the name of our setting, the value that the argument calls for, and the config's.
_Demand: TypeAlias = tuple[str, str, Any, Any]

# Each changes the result in a way that no config can express.
_UNSUPPORTED = (
    *("apply_residual_connection_post_layernorm", "multi_latent_attention", "experimental_attention_variant"),
    *(
        "squared_relu",
        "activation_func_tanh_clamp_scale",
        "activation_func_tanh_clamp_scale_linear",
        "use_mup",
    ),
    *("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size", "moe_shortcut_connection"),
    *("moe_num_hash_layers", "moe_latent_size", "enable_mhc_connections", "wide_residual"),
)
_SUPPORTED = {
    "position_embedding_type": ("learned_absolute", "rope", "yarn", "none"),
    "softmax_type": ("vanilla", "learnable"),
    "normalization": ("LayerNorm", "RMSNorm"),
}
_SIZES = {"num_layers": "layers", "hidden_size": "hidden", "num_attention_heads": "heads"}
# What GPTModel always does.
_FIXED = {"embedding_scale": 1.0, "residual_scale": 1.0, "logit_scale": 1.0, "logit_softcap": None}
_FIXED_IN_ATTENTION = {"chunk": None, "position_scale": 0.0, "qk_norm_after_rotary": False, "causal": True}
_QUICK_GELU = 1.702


def require_agreement(checkpoint: TorchDist, args: Mapping[Any, Any], config: DecoderConfig) -> None:
    """Refuse arguments that contradict the config, and a vocabulary that would lose more than its padding."""
    try:
        if unsupported := [f"{name}={reprlib.repr(args[name])}" for name in _unsupported(args)]:
            raise CheckpointError(
                f"{checkpoint.path} was trained with {summarize(unsupported)}, which from_megatron does not support."
            )
        problems: dict[str, str] = {}
        for layer, (argument, setting, needed, found) in _demands(args, config):
            if (argument in args or not argument) and not _same(needed, found):
                cause = f"{argument}={reprlib.repr(args[argument])}" if argument else "GPTModel"
                where = f" in layer {layer}" if layer else ""
                problems.setdefault(
                    setting, f"{cause} needs {setting}={reprlib.repr(needed)}{where}, not {found!r}"
                )
        _check_vocabulary(checkpoint, args, config.vocab_size)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(
            f"The arguments in {checkpoint.path} are malformed: {error!r:.200}. Pass check_arguments=False to leave "
            "them unread."
        ) from error
    if problems:
        raise CheckpointError(
            f"The arguments in {checkpoint.path} contradict the config: {summarize(list(problems.values()))}. Give "
            "the config that it was trained with. To change a field on purpose, pass it as a keyword."
        )


def _same(needed: Any, found: Any) -> bool:
    numbers = isinstance(needed, int | float) and isinstance(found, int | float)
    return math.isclose(needed, found, rel_tol=1e-9) if numbers else bool(needed == found)


def _unsupported(args: Mapping[Any, Any]) -> Iterator[str]:
    yield from (name for name in _UNSUPPORTED if args.get(name))
    yield from (name for name, choices in _SUPPORTED.items() if args.get(name, choices[0]) not in choices)
    if args.get("window_size") and args["window_size"][1] != 0:
        yield "window_size"
    if args.get("num_experts"):
        if args.get("moe_router_load_balancing_type") in ("sinkhorn", ["sinkhorn"]):
            yield "moe_router_load_balancing_type"
        # It ranks groups by their `topk // group_topk` best scores, or logits. Our router takes the two best scores.
        best = args.get("moe_router_group_topk")
        has_scores = args.get("moe_router_score_function") == "sigmoid" or args.get("moe_router_pre_softmax")
        if (
            best
            and best != args["moe_router_num_groups"]
            and (args["moe_router_topk"] // best != 2 or not has_scores)
        ):
            yield "moe_router_group_topk"


def _demands(args: Mapping[Any, Any], config: DecoderConfig) -> Iterator[tuple[int, _Demand]]:
    if not args:
        return
    for argument, field in _SIZES.items():
        yield 0, (argument, field, args.get(argument), getattr(config, field))
    for field, value in _FIXED.items():
        yield 0, ("", field, value, getattr(config, field))
    tied = not args.get("untie_embeddings_and_output_weights")
    yield 0, ("untie_embeddings_and_output_weights", "tie_embeddings", tied, config.tie_embeddings)
    for layer in range(config.layers):
        for part in (_norms, _attention, _positions, _mlp):
            yield from ((layer, demand) for demand in part(args, config, layer))


def _norms(args: Mapping[Any, Any], config: DecoderConfig, layer: int) -> Iterator[_Demand]:
    spec = config.layer(layer)
    kind = spec.norm or config.norm
    yield "", "norm_order", "pre", spec.norm_order
    yield "normalization", "norm", "rms" if args.get("normalization") == "RMSNorm" else "layer", kind
    for name in ("norm_epsilon", "layernorm_epsilon"):
        yield name, "norm_eps", args.get(name), config.norm_eps
        if config.qk_norm or spec.mixer_options.get("qk_norm"):
            yield name, "qk_norm_eps", args.get(name), spec.mixer_options.get("qk_norm_eps", config.norm_eps)
    gain = config.norm_gain if kind == "rms" else "weight"
    for name in ("apply_layernorm_1p", "layernorm_zero_centered_gamma"):
        yield name, "an RMSNorm's norm_gain", "one_plus_weight" if args.get(name) else "weight", gain


def _attention(args: Mapping[Any, Any], config: DecoderConfig, layer: int) -> Iterator[_Demand]:
    options, width = config.layer(layer).mixer_options, config.head_dim or config.hidden // config.heads
    for name, value in _FIXED_IN_ATTENTION.items():
        yield "", name, value, value if options.get(name) is None else options[name]
    yield "kv_channels", "head_dim", args.get("kv_channels") or width, width
    kv_heads = config.kv_heads or config.heads
    if args.get("group_query_attention", True):
        yield "num_query_groups", "kv_heads", args.get("num_query_groups") or config.heads, kv_heads
    else:
        yield "group_query_attention", "kv_heads", config.heads, kv_heads
    yield (
        "softmax_scale",
        "scale",
        args.get("softmax_scale") or width**-0.5,
        options.get("scale") or width**-0.5,
    )
    yield (
        _cause(args, "attn_logit_softcapping"),
        "softcap",
        args.get("attn_logit_softcapping"),
        options.get("softcap"),
    )
    slides = args.get("window_size") and _in_pattern(args.get("window_attn_skip_freq"), layer, listed=1)
    yield (
        _cause(args, "window_size"),
        "window",
        args["window_size"][0] + 1 if slides else None,
        options.get("window"),
    )
    normed = options.get("qk_norm", config.qk_norm)
    if args.get("qk_l2_norm"):
        yield "qk_l2_norm", "qk_norm", True, normed
    if normed:
        gain = "none" if args.get("qk_l2_norm") else config.norm_gain
        yield _cause(args, "qk_l2_norm"), "qk_norm_gain", gain, options.get("qk_norm_gain", config.norm_gain)


def _cause(args: Mapping[Any, Any], name: str) -> str:
    """For a feature that releases without its argument lack."""
    return name if name in args else ""


def _in_pattern(skips: Any, layer: int, *, listed: int) -> bool:
    """A number n skips every nth layer, and a list has `listed` for each layer that is not skipped."""
    if not skips:
        return True
    return bool((layer + 1) % skips if isinstance(skips, int) else skips[layer] == listed)


def _positions(args: Mapping[Any, Any], config: DecoderConfig, layer: int) -> Iterator[_Demand]:
    if (kind := args.get("position_embedding_type")) is None:
        return
    yield "position_embedding_type", "a learned table", kind == "learned_absolute", config.rotary is None
    rotary = config.layer(layer).mixer_options.get("rotary", config.rotary)
    rotary = Rotary(**rotary) if isinstance(rotary, dict) else rotary
    turns = kind in ("rope", "yarn") and _in_pattern(args.get("no_rope_freq"), layer, listed=0)
    cause = "no_rope_freq" if args.get("no_rope_freq") else "position_embedding_type"
    yield cause, "rotary positions", turns, rotary is not None
    if not turns or rotary is None:
        return
    needed: dict[str, tuple[str, Any]] = {
        "theta": ("rotary_base", args.get("rotary_base")),
        "fraction": ("rotary_percent", args.get("rotary_percent")),
        "interleaved": ("rotary_interleaved", args.get("rotary_interleaved")),
        **dict.fromkeys(("dynamic_ntk", "log_n"), ("", False)),
        "magnitude": ("", 1.0),
    }
    if kind == "yarn":
        needed |= {"scaling": ("position_embedding_type", "yarn")} | _yarn(args)
    elif args.get("use_rope_scaling"):
        fixed = {"scaling": "llama3", "original_length": 8192, "slow_turns": 1, "fast_turns": 4}
        needed |= {field: ("use_rope_scaling", value) for field, value in fixed.items()}
        needed["factor"] = _cause(args, "rope_scaling_factor"), args.get("rope_scaling_factor", 8)
    elif factor := args.get(name := "rotary_seq_len_interpolation_factor"):
        needed |= {"scaling": (name, "linear"), "factor": (name, factor)}
    else:
        needed["scaling"] = _cause(args, "use_rope_scaling"), "none"
    found = dataclasses.asdict(rotary) | {"fast_turns": rotary._fast_turns, "magnitude": rotary._magnitude}
    for field, (argument, value) in needed.items():
        yield argument, f"rotary.{field}", value, found[field]


def _yarn(args: Mapping[Any, Any]) -> dict[str, tuple[str, Any]]:
    def stated(name: str, default: Any) -> tuple[str, Any]:
        return _cause(args, name), default if args.get(name) is None else args[name]

    factor, (cause, gain) = stated("rotary_scaling_factor", 1.0), stated("mscale", 1.0)
    stretch = 0.1 * math.log(max(factor[1], 1))
    return {
        "factor": factor,
        "original_length": stated("yarn_original_max_position_embeddings", 4096),
        "fast_turns": stated("yarn_beta_fast", 32.0),
        "slow_turns": stated("yarn_beta_slow", 1.0),
        "truncate": stated("yarn_correction_range_round_to_int", True),
        "magnitude": (cause, (1 + stretch * gain) / (1 + stretch * stated("mscale_all_dim", 0.0)[1])),
    }


def _mlp(args: Mapping[Any, Any], config: DecoderConfig, layer: int) -> Iterator[_Demand]:
    activation, moe = config.layer(layer).activation or config.activation, experts_at(config, layer)
    quick = bool(args.get("quick_geglu"))
    if quick or args.get("swiglu"):
        yield "quick_geglu" if quick else "swiglu", "activation", "silu", activation
    else:
        # The fused kernel computes the approximation.
        name = next((name for name in ("bias_gelu_fusion", "openai_gelu") if args.get(name)), None)
        yield name or "swiglu", "activation", "gelu_tanh" if name else "gelu", activation
    yield "quick_geglu" if quick else "swiglu", "gated", quick or bool(args.get("swiglu")), config.gated
    for argument, field, value, plain in (
        ("quick_geglu", "swiglu_alpha", _QUICK_GELU if quick else 1.0, 1.0),
        ("activation_func_clamp_value", "swiglu_limit", args.get("activation_func_clamp_value"), None),
        ("glu_linear_offset", "swiglu_offset", args.get("glu_linear_offset", 0.0), 0.0),
    ):
        if moe is not None:
            yield _cause(args, argument), f"moe.{field}", value, getattr(moe, field)
        if moe is None or moe.shared_ffn_hidden:
            yield argument, f"a dense or shared MLP with {field}", value, plain
    if moe is not None:
        yield from _routing(args, moe)


def _routing(args: Mapping[Any, Any], moe: MoEConfig) -> Iterator[_Demand]:
    yield "num_experts", "moe.num_experts", args.get("num_experts"), moe.num_experts
    yield "moe_router_topk", "moe.top_k", args.get("moe_router_topk"), moe.top_k
    scoring = args.get("moe_router_score_function", "softmax")
    yield _cause(args, "moe_router_score_function"), "moe.scoring", scoring, moe.scoring
    scaled = renormalizes(moe.renormalize, moe.top_k)
    if scoring == "softmax":
        yield "moe_router_pre_softmax", "moe.renormalize", not args.get("moe_router_pre_softmax"), scaled
    else:
        yield "moe_router_score_function", "moe.renormalize", moe.top_k > 1, scaled
    for argument, field, plain in (
        ("moe_router_topk_scaling_factor", "route_scale", 1.0),
        ("moe_apply_probs_on_input", "score_before_experts", False),
    ):
        yield _cause(args, argument), f"moe.{field}", args.get(argument) or plain, getattr(moe, field)
    groups, best = args.get("moe_router_num_groups"), args.get("moe_router_group_topk")
    if best and best != groups:
        yield "moe_router_num_groups", "moe.expert_groups", groups, moe.expert_groups
        yield "moe_router_group_topk", "moe.top_groups", best, moe.top_groups
    else:
        yield _cause(args, "moe_router_group_topk"), "moe.top_groups", moe.expert_groups, moe.top_groups


def _check_vocabulary(checkpoint: TorchDist, args: Mapping[Any, Any], size: int) -> None:
    table = checkpoint.weights.get(EMBEDDING)
    if table is None or not table.shape:
        return
    rows = table.shape[0]
    multiple = int(args.get("make_vocab_size_divisible_by") or 128) * len(table.chunks)
    least = min(rows, int(args.get("vocab_size") or max(1, rows - multiple + 1)))
    if size < least:
        raise CheckpointError(
            f"vocab_size={size} would drop more than the padding of {EMBEDDING} in {checkpoint.path}, which has "
            f"{rows} rows. Use {least} to {rows}."
        )
