"""BERT, and Megatron's pre-norm form of it."""

from collections.abc import Collection
from functools import partial
from typing import Any

from parallel_core.models.config import BertConfig
from parallel_core.models.families import ConfigKey, Family, register_family

_CLASSES = {
    (True, True): "ForPreTraining",
    (True, False): "ForMaskedLM",
    (False, True): "ForNextSentencePrediction",
}


def _architecture(stem: str, config: BertConfig) -> str:
    return stem + _CLASSES.get((config.mlm_head, config.pair_head), "Model")


def _stored_heads(config: BertConfig, keys: Collection[str]) -> dict[str, Any]:
    pooler = "bert.pooler.dense.weight" in keys
    return {
        "pooler": pooler,
        "mlm_head": "cls.predictions.transform.dense.weight" in keys,
        "pair_head": pooler and "cls.seq_relationship.weight" in keys,
    }


BERT = Family(
    "bert",
    partial(_architecture, "Bert"),
    config=BertConfig,
    fields={
        "vocab_size": ConfigKey("vocab_size", 30522),
        "hidden": ConfigKey("hidden_size", 768),
        "layers": ConfigKey("num_hidden_layers", 12),
        "heads": ConfigKey("num_attention_heads", 12),
        "ffn_hidden": ConfigKey("intermediate_size", 3072),
        "max_positions": ConfigKey("max_position_embeddings", 512),
        "token_types": ConfigKey("type_vocab_size", 2),
        "norm_eps": ConfigKey("layer_norm_eps", 1e-12),
        "activation": ConfigKey.activation("hidden_act", "gelu"),
        "tie_embeddings": ConfigKey("tie_word_embeddings", True),
        "hidden_dropout": ConfigKey("hidden_dropout_prob", 0.1),
        "attention_dropout": ConfigKey("attention_probs_dropout_prob", 0.1),
        "init_std": ConfigKey("initializer_range", 0.02),
        "pad_id": ConfigKey("pad_token_id", None),
    },
    tensors={
        "embedding": "bert.embeddings.word_embeddings",
        "positions": "bert.embeddings.position_embeddings",
        "token_types": "bert.embeddings.token_type_embeddings",
        "embedding_norm": "bert.embeddings.LayerNorm",
        "layers.{}.attention.q": "bert.encoder.layer.{}.attention.self.query",
        "layers.{}.attention.k": "bert.encoder.layer.{}.attention.self.key",
        "layers.{}.attention.v": "bert.encoder.layer.{}.attention.self.value",
        "layers.{}.attention.out": "bert.encoder.layer.{}.attention.output.dense",
        "layers.{}.attention_norm": "bert.encoder.layer.{}.attention.output.LayerNorm",
        "layers.{}.mlp.up": "bert.encoder.layer.{}.intermediate.dense",
        "layers.{}.mlp.down": "bert.encoder.layer.{}.output.dense",
        "layers.{}.mlp_norm": "bert.encoder.layer.{}.output.LayerNorm",
        "pooler": "bert.pooler.dense",
        "pair_head": "cls.seq_relationship",
        "transform": "cls.predictions.transform.dense",
        "transform_norm": "cls.predictions.transform.LayerNorm",
        "head": "cls.predictions.decoder",
        "logits": "cls.predictions",
    },
    defaults={"pad_token_id": 0},
    fixed={"position_embedding_type": "absolute", "is_decoder": False},
    ignored_keys=("classifier_dropout",),
    prefix="bert.",
    body=("bert.embeddings.", "bert.encoder."),
    ignored_tensors=(r"embeddings\.(position|token_type)_ids$",),
    renames={r"\.gamma$": ".weight", r"\.beta$": ".bias"},
    aliases={"cls.predictions.decoder.bias": "cls.predictions.bias"},
    fields_from_keys=_stored_heads,
)
MEGATRON_BERT = BERT.derive(
    "megatron-bert",
    partial(_architecture, "MegatronBert"),
    fields={"post_norm": False},
    tensors={
        "layers.{}.attention_norm": "bert.encoder.layer.{}.attention.ln",
        "layers.{}.mlp_norm": "bert.encoder.layer.{}.ln",
        "norm": "bert.encoder.ln",
    },
    defaults={
        **{"vocab_size": 29056, "hidden_size": 1024, "intermediate_size": 4096},
        **{"num_hidden_layers": 24, "num_attention_heads": 16},
    },
)
register_family(BERT)
register_family(MEGATRON_BERT)
