"""Our configs as `config.json`: the inverse of each family's reader.

A writer only says what its family can say. The result is read back and compared with our config, which finds
every option that the family can't express.
"""

from __future__ import annotations

import dataclasses
import math
import warnings
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

from parallel_core.errors import ConfigError, require_choice
from parallel_core.models.config import BertConfig, Config, DecoderConfig, T5Config
from parallel_core.models.huggingface import encoders
from parallel_core.models.huggingface.families import FAMILIES, read_config
from parallel_core.models.huggingface.family import Family
from parallel_core.models.huggingface.settings import is_inert
from parallel_core.transformer.rotary import Rotary

_ACTIVATIONS = {"gelu_tanh": "gelu_new"}
# These act only in training, so a family that lacks one still computes the same logits.
_TRAINING_ONLY = ("dropout", "init_std", "balance_loss", "z_loss")
_STALE = ("_", "transformers", "torch_dtype", "reorder_and_upcast_attn", "n_ctx")


def _activation(config: Config) -> str:
    return _ACTIVATIONS.get(config.activation, config.activation)


def _head_dim(config: DecoderConfig) -> int:
    return config.head_dim or config.hidden // config.heads


def _gpt2(config: DecoderConfig) -> dict[str, Any]:
    return {
        "architectures": ["GPT2LMHeadModel"],
        "n_embd": config.hidden,
        "n_layer": config.layers,
        "n_head": config.heads,
        "n_inner": config.ffn_hidden,
        "n_positions": config.max_positions,
        "layer_norm_epsilon": config.norm_eps,
        "activation_function": _activation(config),
        "embd_pdrop": config.embedding_dropout,
        "resid_pdrop": config.hidden_dropout,
        "attn_pdrop": config.attention_dropout,
    }


def _rope(rotary: Rotary) -> dict[str, Any]:
    """The older spelling, which transformers 5 and inference engines both read."""
    scaling: dict[str, Any] = {"rope_type": rotary.scaling, "factor": float(rotary.factor)}
    slow, fast = float(rotary.slow_turns), float(rotary._fast_turns)
    if rotary.scaling in ("llama3", "yarn"):
        scaling["original_max_position_embeddings"] = rotary.original_length
    if rotary.scaling == "llama3":
        scaling |= {"low_freq_factor": slow, "high_freq_factor": fast}
    if rotary.scaling == "yarn":
        scaling |= {"beta_slow": slow, "beta_fast": fast}
        scaling |= {} if rotary.magnitude is None else {"attention_factor": rotary.magnitude}
    return {"rope_theta": float(rotary.theta), "rope_scaling": None if rotary.scaling == "none" else scaling}


def _sizes(config: DecoderConfig) -> dict[str, Any]:
    return {
        "hidden_size": config.hidden,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "intermediate_size": config.ffn_hidden,
        "max_position_embeddings": config.max_positions,
    }


def _llama_like(config: DecoderConfig, architecture: str) -> dict[str, Any]:
    return {
        "architectures": [architecture],
        **_sizes(config),
        "num_key_value_heads": config.kv_heads or config.heads,
        "head_dim": _head_dim(config),
        "rms_norm_eps": config.norm_eps,
        "hidden_act": _activation(config),
        "attention_dropout": config.attention_dropout,
        **_rope(config.rotary or Rotary()),
    }


def _llama(config: DecoderConfig) -> dict[str, Any]:
    if config.hidden % config.heads:
        raise ConfigError(f"hidden={config.hidden}, which is no multiple of heads={config.heads}")
    biases = {"attention_bias": config.qkv_bias, "mlp_bias": config.mlp_bias}
    return _llama_like(config, "LlamaForCausalLM") | biases


def _qwen3(config: DecoderConfig, architecture: str = "Qwen3ForCausalLM") -> dict[str, Any]:
    return _llama_like(config, architecture) | {"attention_bias": config.qkv_bias}


def _experts(config: DecoderConfig, count_key: str, width_key: str) -> dict[str, Any]:
    if (moe := config.moe) is None:
        raise ConfigError("moe=None")
    return {
        count_key: moe.num_experts,
        width_key: moe.ffn_hidden or config.ffn_hidden,
        "num_experts_per_tok": moe.top_k,
        "router_aux_loss_coef": moe.balance_loss * len(moe.layer_ids or range(config.layers)) / moe.top_k,
    }


def _mixtral(config: DecoderConfig) -> dict[str, Any]:
    experts = _experts(config, "num_local_experts", "intermediate_size")
    return _llama_like(config, "MixtralForCausalLM") | experts


def _qwen3_moe(config: DecoderConfig) -> dict[str, Any]:
    values = _qwen3(config, "Qwen3MoeForCausalLM") | _experts(config, "num_experts", "moe_intermediate_size")
    sparse = (config.moe and config.moe.layer_ids) or range(config.layers)
    return values | {
        "mlp_only_layers": [index for index in range(config.layers) if index not in sparse],
        "norm_topk_prob": config.moe is not None and config.moe.renormalize,
    }


def _qwen1(config: DecoderConfig) -> dict[str, Any]:
    rotary = config.rotary or Rotary()
    return {
        "architectures": ["QWenLMHeadModel"],
        **_sizes(config),
        "intermediate_size": 2 * config.ffn_hidden,
        "kv_channels": _head_dim(config),
        "rotary_emb_base": rotary.theta,
        "seq_length": rotary.original_length or config.max_positions,
        "use_dynamic_ntk": rotary.dynamic_ntk,
        "use_logn_attn": rotary.log_n,
        "layer_norm_epsilon": config.norm_eps,
        "no_bias": not config.mlp_bias,
        "emb_dropout_prob": config.embedding_dropout,
        "attn_dropout_prob": config.attention_dropout,
    }


def _bert(config: BertConfig, name: str) -> dict[str, Any]:
    heads = {
        (True, True): "ForPreTraining",
        (True, False): "ForMaskedLM",
        (False, True): "ForNextSentencePrediction",
    }
    return {
        "architectures": [name + heads.get((config.mlm_head, config.pair_head), "Model")],
        **{key: getattr(config, ours) for ours, (key, _) in encoders.BERT_FIELDS.items()},
        "hidden_act": _activation(config),
        "pad_token_id": config.pad_id,
    }


def _t5(config: T5Config) -> dict[str, Any]:
    return {
        "architectures": ["T5ForConditionalGeneration"],
        **{key: getattr(config, ours) for ours, (key, _) in reversed(encoders.T5_FIELDS.items())},
        "num_decoder_layers": config.decoder_layers,
        "feed_forward_proj": ("gated-" if config.gated else "") + _activation(config),
        "dense_act_fn": _activation(config),
        "is_gated_act": config.gated,
        "is_encoder_decoder": True,
    }


# A model that came from no family takes the first that can express it.
WRITERS: dict[str, Callable[[Any], dict[str, Any]]] = {
    "llama": _llama,
    "gpt2": _gpt2,
    "qwen2": partial(_llama_like, architecture="Qwen2ForCausalLM"),
    "qwen3": _qwen3,
    "mixtral": _mixtral,
    "qwen3_moe": _qwen3_moe,
    "qwen": _qwen1,
    "bert": partial(_bert, name="Bert"),
    "megatron-bert": partial(_bert, name="MegatronBert"),
    "t5": _t5,
}


def _meaning(config: Config) -> dict[str, Any]:
    """The fields, flat, with defaults spelled out and with those that have no effect left out."""
    fields = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)}
    del fields["family"]
    if not isinstance(config, DecoderConfig):
        return fields
    rotary, moe = config.rotary, config.moe
    fields |= {"kv_heads": config.kv_heads or config.heads, "head_dim": _head_dim(config)}
    fields |= {"rotary": rotary and "Rotary(...)", "moe": moe and "MoEConfig(...)"}
    if rotary is not None:
        turning = dataclasses.asdict(rotary) | {"fast_turns": rotary._fast_turns}
        if rotary.scaling not in ("llama3", "yarn"):
            del turning["slow_turns"], turning["fast_turns"]
            if not (rotary.dynamic_ntk or rotary.log_n):
                del turning["original_length"]
        fields |= {f"rotary.{name}": value for name, value in turning.items()}
    if moe is not None:
        routing = dataclasses.asdict(moe) | {"ffn_hidden": moe.ffn_hidden or config.ffn_hidden}
        routing["layer_ids"] = sparse = moe.layer_ids or tuple(range(config.layers))
        if len(sparse) == config.layers:
            del fields["ffn_hidden"]
        fields |= {f"moe.{name}": value for name, value in routing.items()}
    return fields


def _attempt(
    config: Config, model_type: str, names: Collection[str]
) -> tuple[dict[str, Any], Family, list[str]]:
    """The config in one family, and the training options that it loses. Raises if it loses any other."""
    values = {"model_type": model_type, "vocab_size": config.vocab_size, **WRITERS[model_type](config)}
    values["tie_word_embeddings"] = config.tie_embeddings
    if not isinstance(config, T5Config):
        values["initializer_range"] = config.init_std
    theirs, family = read_config(values)
    keys = [family.locate(name).key for name in names if family.has(name)]
    back = _meaning(dataclasses.replace(theirs, **family.found(theirs, keys)))
    lost = {
        name: f"{name}={value!r}"
        for name, value in _meaning(config).items()
        if name in back
        and not (math.isclose(value, back[name]) if _floats(value, back[name]) else value == back[name])
    }
    if fatal := [text for name, text in lost.items() if not name.endswith(_TRAINING_ONLY)]:
        raise ConfigError(", ".join(fatal))
    if strays := [name for name in names if not family.has(name)]:
        raise ConfigError(f"the tensor {strays[0]}")
    return values, family, list(lost.values())


def _floats(*values: object) -> bool:
    return all(isinstance(value, float) for value in values)


def write_config(
    config: Config, names: Collection[str], model_type: str | None
) -> tuple[dict[str, Any], Family, list[str]]:
    """The contents of `config.json` for a model with these logical tensors, its family, and what is left out."""
    kinds = tuple(kind for kind in WRITERS if kind in FAMILIES and FAMILIES[kind].config is type(config))
    if chosen := model_type or config.family:
        require_choice("model_type", chosen, kinds)
    refusals = []
    for kind in (chosen,) if chosen else kinds:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return _attempt(config, kind, names)
        except ConfigError as error:
            refusals.append(f"{kind} can't express {error}")
    raise ConfigError(
        f"transformers would compute another model from these weights: {'; '.join(refusals)}. Choose another "
        "model_type=, or save it with dist_checkpointing."
    )


def carried_over(source: Mapping[str, Any], model_type: str) -> dict[str, Any]:
    """What a loaded config says that we do not compute with, such as token ids and labels."""
    own_code = (
        ("auto_map",) if source.get("model_type") == model_type else ()
    )  # It names one family's classes.
    kept = {key: value for key, value in source.items() if is_inert(key) or key in own_code}
    return {key: value for key, value in kept.items() if not key.startswith(_STALE)}
