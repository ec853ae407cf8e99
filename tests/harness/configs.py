"""Small models whose sizes divide by nothing convenient."""

from parallel_core.models import BertConfig, DecoderConfig, T5Config

_SMALL = {"vocab_size": 37, "layers": 2, "ffn_hidden": 23, "max_positions": 16}
GPT2 = DecoderConfig(
    **_SMALL,
    hidden=15,
    heads=5,
    rotary=None,
    norm="layer",
    activation="gelu_tanh",
    gated=False,
    qkv_bias=True,
    out_bias=True,
    mlp_bias=True,
    tie_embeddings=True,
)
LLAMA = DecoderConfig(**_SMALL, hidden=14, heads=10, kv_heads=5, head_dim=4)
QWEN = DecoderConfig(**_SMALL, hidden=14, heads=5, kv_heads=1, head_dim=6, qk_norm=True, qkv_bias=True)
CONFIGS = {"gpt2": GPT2, "llama": LLAMA, "qwen": QWEN}
BERT = BertConfig(**_SMALL, hidden=15, heads=5)
T5 = T5Config(
    vocab_size=37, layers=2, decoder_layers=2, hidden=14, heads=5, head_dim=4, ffn_hidden=23, buckets=8
)
