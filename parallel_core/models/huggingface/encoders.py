"""The tables of BERT and T5."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial
from typing import Any

from parallel_core.models.config import BertConfig, T5Config
from parallel_core.models.huggingface.family import ACTIVATIONS, Family, Stored
from parallel_core.models.huggingface.settings import Settings

# Our field: their key, and its default.
BERT_FIELDS = {
    "vocab_size": ("vocab_size", 30522),
    "hidden": ("hidden_size", 768),
    "layers": ("num_hidden_layers", 12),
    "heads": ("num_attention_heads", 12),
    "ffn_hidden": ("intermediate_size", 3072),
    "max_positions": ("max_position_embeddings", 512),
    "token_types": ("type_vocab_size", 2),
    "norm_eps": ("layer_norm_eps", 1e-12),
    "tie_embeddings": ("tie_word_embeddings", True),
    "hidden_dropout": ("hidden_dropout_prob", 0.1),
    "attention_dropout": ("attention_probs_dropout_prob", 0.1),
}
T5_FIELDS = {
    "vocab_size": ("vocab_size", 32128),
    "hidden": ("d_model", 512),
    "layers": ("num_layers", 6),
    "heads": ("num_heads", 8),
    "ffn_hidden": ("d_ff", 2048),
    "head_dim": ("d_kv", 64),
    "buckets": ("relative_attention_num_buckets", 32),
    "max_distance": ("relative_attention_max_distance", 128),
    "norm_eps": ("layer_norm_epsilon", 1e-6),
    "tie_embeddings": ("tie_word_embeddings", True),
    "hidden_dropout": ("dropout_rate", 0.1),
    "attention_dropout": ("dropout_rate", 0.1),
}


def _bert(settings: Settings, *, post_norm: bool) -> dict[str, Any]:
    settings.fixed(position_embedding_type="absolute", is_decoder=False)
    settings.get("classifier_dropout")
    return {
        **{ours: settings.get(*theirs) for ours, theirs in BERT_FIELDS.items()},
        "activation": settings.pick("hidden_act", "gelu", ACTIVATIONS),
        "pad_id": settings.values.get("pad_token_id", 0),
        "post_norm": post_norm,
    }


def _bert_heads(config: BertConfig, keys: Collection[str]) -> dict[str, Any]:
    pooler = "bert.pooler.dense.weight" in keys
    return {
        "pooler": pooler,
        "mlm_head": "cls.predictions.transform.dense.weight" in keys,
        "pair_head": pooler and "cls.seq_relationship.weight" in keys,
    }


def _t5(settings: Settings) -> dict[str, Any]:
    for key in ("n_positions", "classifier_dropout", "initializer_factor"):
        settings.get(key)
    fields = {ours: settings.get(*theirs) for ours, theirs in T5_FIELDS.items()}
    # For historical reasons "gated-gelu" means the tanh form.
    forms = {f"gated-{name}": (True, name) for name in ACTIVATIONS} | {"gated-gelu": (True, "gelu_new")}
    gated, name = settings.pick(
        "feed_forward_proj", "relu", {name: (False, name) for name in ACTIVATIONS} | forms
    )
    return fields | {
        "decoder_layers": settings.get("num_decoder_layers", fields["layers"]),
        "gated": settings.get("is_gated_act", gated),
        "activation": settings.pick("dense_act_fn", name, ACTIVATIONS),
        "scale_output": settings.get("scale_decoder_outputs", fields["tie_embeddings"]),
    }


def _t5_tie(config: T5Config, keys: Collection[str]) -> dict[str, Any]:
    """transformers 5 calls every T5 tied, and saves the output layer of one that is not."""
    return {"tie_embeddings": config.tie_embeddings and (config.scale_output or "lm_head.weight" not in keys)}


def _bert_family(*, post_norm: bool) -> Family:
    layer = "bert.encoder.layer.#"
    modules = {
        "embedding": "bert.embeddings.word_embeddings",
        "positions": "bert.embeddings.position_embeddings",
        "token_types": "bert.embeddings.token_type_embeddings",
        "embedding_norm": "bert.embeddings.LayerNorm",
        **{
            f"layers.#.attention.{name[0]}": f"{layer}.attention.self.{name}"
            for name in ("query", "key", "value")
        },
        "layers.#.attention.out": f"{layer}.attention.output.dense",
        "layers.#.attention_norm": f"{layer}.attention.{'output.LayerNorm' if post_norm else 'ln'}",
        "layers.#.mlp.up": f"{layer}.intermediate.dense",
        "layers.#.mlp.down": f"{layer}.output.dense",
        "layers.#.mlp_norm": f"{layer}.{'output.LayerNorm' if post_norm else 'ln'}",
        "norm": "bert.encoder.ln",
        "pooler": "bert.pooler.dense",
        "pair_head": "cls.seq_relationship",
        "transform": "cls.predictions.transform.dense",
        "transform_norm": "cls.predictions.transform.LayerNorm",
        "head": "cls.predictions.decoder",
        "logits": "cls.predictions",
    }
    return Family(
        partial(_bert, post_norm=post_norm),
        {ours: Stored(theirs) for ours, theirs in modules.items()},
        "bert.",
        r"embeddings\.(position|token_type)_ids$",
        config=BertConfig,
        body=("bert.embeddings.", "bert.encoder."),
        spellings={r"\.gamma$": ".weight", r"\.beta$": ".bias"},
        twins={"cls.predictions.decoder.bias": "cls.predictions.bias"},
        found=_bert_heads,
    )


def _t5_stack(stack: str, *attentions: tuple[str, str]) -> dict[str, str]:
    modules = {
        f"{stack}_bias": f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias",
        f"{stack}_norm": f"{stack}.final_layer_norm",
    }
    for index, (ours, theirs) in enumerate((*attentions, ("mlp", "DenseReluDense"))):
        layer = f"{stack}.block.#.layer.{index}"
        linears = (
            {"gate": "wi_0", "up": "wi_1", "down": "wo"}
            if ours == "mlp"
            else {"q": "q", "k": "k", "v": "v", "out": "o"}
        )
        modules |= {
            f"{stack}.#.{ours}.{linear}": f"{layer}.{theirs}.{key}" for linear, key in linears.items()
        }
        modules[f"{stack}.#.{ours}_norm"] = f"{layer}.layer_norm"
    return modules


def t5_family(*, gated: bool) -> Family:
    """T5 names the up projection `wi_1` if there is a gate, and `wi` if not."""
    modules = {
        "embedding": "shared",
        **_t5_stack("encoder", ("attention", "SelfAttention")),
        **_t5_stack("decoder", ("attention", "SelfAttention"), ("cross_attention", "EncDecAttention")),
        "cross_bias": "decoder.block.0.layer.1.EncDecAttention.relative_attention_bias",
        "head": "lm_head",
    }
    return Family(
        _t5,
        {ours: Stored(theirs if gated else theirs.replace("wi_1", "wi")) for ours, theirs in modules.items()},
        "",
        r"EncDecAttention\.relative_attention_bias",  # The first T5 files hold this table, and never use it.
        config=T5Config,
        body=("encoder.", "decoder.", "shared."),
        spellings={r"^transformer\.": ""},
        twins={f"{stack}.embed_tokens.weight": "shared.weight" for stack in ("encoder", "decoder")},
        found=_t5_tie,
    )


FAMILIES = {
    "bert": _bert_family(post_norm=True),
    "megatron-bert": _bert_family(post_norm=False),
    "t5": t5_family(gated=False),
}
