import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import parallel_core as pc
from parallel_core import models

SIZES = {"vocab_size": 53, "hidden": 16, "layers": 3, "heads": 4, "ffn_hidden": 40}
EXPERTS = models.MoEConfig(num_experts=5, top_k=2, ffn_hidden=24, shared_ffn_hidden=8, layer_ids=(0, 2))
CONFIGS = {
    "llama": models.DecoderConfig(**SIZES, kv_heads=2, head_dim=6),
    "gpt2": models.DecoderConfig(**SIZES, rotary=None, gated=False, activation="gelu", tie_embeddings=True),
    "experts": models.DecoderConfig(**SIZES, moe=EXPERTS),
    "bert": models.BertConfig(**SIZES),
    "t5": models.T5Config(**SIZES, decoder_layers=2, head_dim=6, gated=True),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_the_formula_is_three_times_what_torch_counts_in_forward(name):
    # In float64 the experts use plain matrix products, which the counter knows.
    model = models.build(CONFIGS[name], attention_scores="explicit", dtype=torch.float64)
    decoder = {"decoder_input_ids": torch.randint(53, (2, 5))} if name == "t5" else {}
    with FlopCounterMode(display=False) as counter:
        model(torch.randint(53, (2, 7)), **decoder)
    assert model.flops(2, 7, decoder_length=5 if decoder else None) == 3 * counter.get_total_flops()


def test_an_encoder_decoder_needs_both_lengths():
    with pytest.raises(pc.ConfigError, match="decoder_length"):
        models.build(CONFIGS["t5"], device="meta").flops(2, 7)
