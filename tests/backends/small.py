"""Models whose linears FP8 can take at tp=2, and what the tests compare of them."""

from dataclasses import replace

import torch

import parallel_core as pc
from parallel_core import models

LLAMA = models.DecoderConfig(
    vocab_size=64, layers=1, hidden=32, heads=4, kv_heads=2, head_dim=16, ffn_hidden=64, max_positions=32
)
GPT = replace(
    LLAMA, norm="layer", gated=False, activation="gelu", qkv_bias=True, out_bias=True, mlp_bias=True
)


def backward(model, seed=0, **inputs):
    """22 tokens, which is no multiple of 16."""
    ids = torch.randint(64, (2, 11), generator=torch.Generator().manual_seed(seed))
    ids = ids.to(next(model.parameters()).device)
    model(ids, targets=ids.roll(1, 1), **inputs).loss_sum.backward()


def grads(model, seed=0, **inputs):
    model.zero_grad()
    backward(model, seed, **inputs)
    return pc.full_grads(model)


def distance(actual, expected):
    """The largest error of a tensor, over that tensor's norm. A key's bias has no gradient to compare with."""
    assert actual.keys() == expected.keys()
    names = [name for name in expected if not name.endswith(".k.bias")]
    errors = [(actual[n].double() - expected[n].double()).norm() / expected[n].double().norm() for n in names]
    return torch.stack(errors).max().item()
