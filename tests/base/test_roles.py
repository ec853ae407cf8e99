"""Each tensor's role, as Muon and weight decay read it from the records."""

import pytest
import torch
from torch import nn

import parallel_core as pc
from parallel_core import models
from parallel_core._weights.logical import held_tensors
from parallel_core.pipeline_parallel import Pipeline

SIZES = {"vocab_size": 11, "hidden": 8, "layers": 1, "heads": 2, "ffn_hidden": 6}


def special(module):
    return {each.name: each.sharding.role for each in held_tensors(module) if each.sharding.role != "weight"}


def test_the_models_know_their_tables_heads_and_routers():
    experts = models.MoEConfig(num_experts=2, top_k=1, ffn_hidden=3, shared_ffn_hidden=3, shared_gate=True)
    decoder = models.build(models.DecoderConfig(**SIZES, rotary=None, moe=experts))
    decoder.head = nn.Linear(8, 11, bias=False)
    expected = {
        "embedding.weight": "embedding",
        "positions.weight": "embedding",
        "layers.0.mlp.router.weight": "router",
        "layers.0.mlp.shared_gate.weight": "router",
        "head.weight": "head",
    }
    assert special(decoder) == special(decoder.pipeline()) == expected
    t5 = special(models.build(models.T5Config(**SIZES, decoder_layers=1, head_dim=4, tie_embeddings=True)))
    assert list(t5.values()) == ["embedding"] * 3  # The tokens, and the two relative biases.


class Own(nn.Module):
    def __init__(self, role="head"):
        super().__init__()
        self.head, self.body, self.table, self.role = (
            nn.Linear(4, 5),
            nn.Linear(4, 4),
            nn.Embedding(5, 4),
            role,
        )

    def weight_roles(self):
        return {self.head: self.role}


def test_a_users_module_names_its_head_and_a_tied_one_counts_as_the_embedding():
    model = Own()
    assert special(model) == {"head.weight": "head", "head.bias": "head", "table.weight": "embedding"}
    model.head.weight = model.table.weight
    assert special(model) == {"head.weight": "embedding", "head.bias": "head"}
    with pytest.raises(pc.ConfigError, match="'output' is not supported"):
        special(Own("output"))
    with pytest.raises(pc.ConfigError, match="'table' is not supported"):
        pc.Sharding.replicated((2, 2), role="table")


@pytest.mark.world(2)
def test_copies_on_two_stages_have_one_role(make_mesh):
    group = make_mesh(pp=2).pp
    stage = nn.Linear(4, 5, bias=False, dtype=torch.float32) if group.rank else nn.Embedding(5, 4)
    pipeline = Pipeline({group.rank: stage}, group=group, global_names=True, tied=["weight"])
    assert special(pipeline) == {"weight": "embedding"}
