"""GPT-2, whose linears are stored transposed."""

from parallel_core.models.families import ConfigKey, Family, Stored, register_family

GPT2 = Family(
    "gpt2",
    "GPT2LMHeadModel",
    fields={
        "vocab_size": ConfigKey("vocab_size", 50257),
        "hidden": ConfigKey("n_embd", 768),
        "layers": ConfigKey("n_layer", 12),
        "heads": ConfigKey("n_head", 12),
        "ffn_hidden": ConfigKey("n_inner", lambda settings: 4 * settings.get("n_embd", 768)),
        "max_positions": ConfigKey("n_positions", 1024),
        "norm_eps": ConfigKey("layer_norm_epsilon", 1e-5),
        "activation": ConfigKey.activation("activation_function", "gelu_new"),
        "tie_embeddings": ConfigKey("tie_word_embeddings", True),
        "embedding_dropout": ConfigKey("embd_pdrop", 0.1),
        "hidden_dropout": ConfigKey("resid_pdrop", 0.1),
        "attention_dropout": ConfigKey("attn_pdrop", 0.1),
        "init_std": ConfigKey("initializer_range", 0.02),
        **{"rotary": None, "norm": "layer", "gated": False},
        **dict.fromkeys(("qkv_bias", "out_bias", "mlp_bias"), True),
    },
    tensors={
        "embedding": "transformer.wte",
        "positions": "transformer.wpe",
        "layers.{}.attention_norm": "transformer.h.{}.ln_1",
        "layers.{}.attention.q": Stored("transformer.h.{}.attn.c_attn", part=0, transposed=True),
        "layers.{}.attention.k": Stored("transformer.h.{}.attn.c_attn", part=1, transposed=True),
        "layers.{}.attention.v": Stored("transformer.h.{}.attn.c_attn", part=2, transposed=True),
        "layers.{}.attention.out": Stored("transformer.h.{}.attn.c_proj", transposed=True),
        "layers.{}.mlp_norm": "transformer.h.{}.ln_2",
        "layers.{}.mlp.up": Stored("transformer.h.{}.mlp.c_fc", transposed=True),
        "layers.{}.mlp.down": Stored("transformer.h.{}.mlp.c_proj", transposed=True),
        "norm": "transformer.ln_f",
        "head": "lm_head",
    },
    defaults={"bos_token_id": 50256, "eos_token_id": 50256},
    synonyms={
        **{"hidden_size": "n_embd", "max_position_embeddings": "n_positions"},
        **{"num_attention_heads": "n_head", "num_hidden_layers": "n_layer"},
    },
    fixed={"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False},
    prefix="transformer.",
    ignored_tensors=(r"\.attn\.(masked_)?bias$",),
)
register_family(GPT2)
