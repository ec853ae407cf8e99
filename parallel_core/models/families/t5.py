"""T5 1.0, 1.1 and Flan."""

from collections.abc import Collection
from typing import Any

from parallel_core.models.config import T5Config
from parallel_core.models.families import ConfigKey, Converter, Family, Settings, register_family

_ACTIVATION = ConfigKey.activation("dense_act_fn", lambda settings: _mlp_form(settings)[1])


def _mlp_form(settings: Settings) -> tuple[bool, str]:
    """Whether `feed_forward_proj` has a gate, and its activation. "gated-gelu" means the tanh form."""
    names = _ACTIVATION.choices or ()
    forms = {name: (False, name) for name in names} | {f"gated-{name}": (True, name) for name in names}
    return settings.pick("feed_forward_proj", "relu", forms | {"gated-gelu": (True, "gelu_new")})


def _write_mlp_form(config: T5Config) -> dict[str, Any]:
    form = ("gated-" if config.gated else "") + config.activation.replace("gelu_tanh", "gelu_new")
    return {"feed_forward_proj": form, "is_gated_act": config.gated, "is_encoder_decoder": True}


def _read_scale_output(settings: Settings) -> bool:
    return settings.get("scale_decoder_outputs", settings.get("tie_word_embeddings") is not False)


def _write_scale_output(config: T5Config) -> dict[str, Any]:
    """transformers 4 scales just when it ties, and knows no such key."""
    return (
        {} if config.scale_output == config.tie_embeddings else {"scale_decoder_outputs": config.scale_output}
    )


def _stored_tie(config: T5Config, keys: Collection[str]) -> dict[str, Any]:
    """transformers 5 calls every T5 tied, and saves the output layer of one that is not."""
    return {"tie_embeddings": config.tie_embeddings and (config.scale_output or "lm_head.weight" not in keys)}


def _stacks(config: T5Config) -> dict[str, str]:
    attention = {"q": "q", "k": "k", "v": "v", "out": "o"}
    mlp = {"gate": "wi_0", "up": "wi_1" if config.gated else "wi", "down": "wo"}
    kinds = {"attention": "SelfAttention", "cross_attention": "EncDecAttention", "mlp": "DenseReluDense"}
    tensors = {}
    for stack, sublayers in (("encoder", ("attention", "mlp")), ("decoder", tuple(kinds))):
        tensors[f"{stack}_bias"] = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"
        tensors[f"{stack}_norm"] = f"{stack}.final_layer_norm"
        for index, sublayer in enumerate(sublayers):
            ours, theirs = f"{stack}.{{}}.{sublayer}", f"{stack}.block.{{}}.layer.{index}"
            tensors[f"{ours}_norm"] = f"{theirs}.layer_norm"
            for linear, key in (mlp if sublayer == "mlp" else attention).items():
                tensors[f"{ours}.{linear}"] = f"{theirs}.{kinds[sublayer]}.{key}"
    return tensors


T5 = Family(
    "t5",
    "T5ForConditionalGeneration",
    config=T5Config,
    fields={
        "vocab_size": ConfigKey("vocab_size", 32128),
        "hidden": ConfigKey("d_model", 512),
        "layers": ConfigKey("num_layers", 6),
        "decoder_layers": ConfigKey("num_decoder_layers", lambda settings: settings.get("num_layers", 6)),
        "heads": ConfigKey("num_heads", 8),
        "ffn_hidden": ConfigKey("d_ff", 2048),
        "head_dim": ConfigKey("d_kv", 64),
        "buckets": ConfigKey("relative_attention_num_buckets", 32),
        "max_distance": ConfigKey("relative_attention_max_distance", 128),
        "norm_eps": ConfigKey("layer_norm_epsilon", 1e-6),
        "activation": _ACTIVATION,
        "gated": Converter(
            lambda settings: settings.get("is_gated_act", _mlp_form(settings)[0]), _write_mlp_form
        ),
        "tie_embeddings": ConfigKey(
            "tie_word_embeddings", None, choices={True: True, False: False, None: True}
        ),
        "scale_output": Converter(_read_scale_output, _write_scale_output),
        **dict.fromkeys(("hidden_dropout", "attention_dropout"), ConfigKey("dropout_rate", 0.1)),
    },
    tensors={
        "embedding": "shared",
        "cross_bias": "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias",
        "head": "lm_head",
    },
    tensors_from_config=_stacks,
    defaults={"pad_token_id": 0, "eos_token_id": 1},
    synonyms={
        **{"hidden_size": "d_model", "head_dim": "d_kv"},
        **{"num_attention_heads": "num_heads", "num_hidden_layers": "num_layers"},
    },
    ignored_keys=(
        *("n_positions", "max_position_embeddings", "classifier_dropout", "is_decoder"),
        *("initializer_factor", "initializer_range", "init_std"),
    ),
    body=("encoder.", "decoder.", "shared."),
    ignored_tensors=(
        r"EncDecAttention\.relative_attention_bias",
    ),  # The first files hold it, and never use it.
    renames={r"^transformer\.": ""},
    aliases={f"{stack}.embed_tokens.weight": "shared.weight" for stack in ("encoder", "decoder")},
    fields_from_keys=_stored_tie,
)
register_family(T5)
