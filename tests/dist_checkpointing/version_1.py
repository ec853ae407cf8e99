"""The states in the folders version-N, which 2 ranks saved, and version-N-plain and -model, which one did.

Every release must load them, so never save them again. A new format version gets folders of its own:

    torchrun --nproc-per-node 2 -m tests.dist_checkpointing.version_1 PATH
    python -m tests.dist_checkpointing.version_1 PATH
"""

import math
import os
import sys
from collections import Counter

import numpy as np
import torch
from torch import nn

import parallel_core as pc
from parallel_core import dist_checkpointing as ckpt
from parallel_core import models
from parallel_core import tensor_parallel as tp
from parallel_core.data_parallel import DistributedOptimizer

WEIGHTS = {
    "0.weight": torch.arange(15.0).view(5, 3).bfloat16(),
    "0.bias": torch.arange(5.0).bfloat16(),
    "2.weight": -torch.arange(10.0).view(2, 5).bfloat16(),
    "2.bias": torch.ones(2).bfloat16(),
}
VALUES = {
    "step": 1,
    "odd": {1: (math.inf, None), "set": {b"\0"}, "counter": Counter("aab"), "type": torch.int8},
}


def build(mesh):
    model = nn.Sequential(
        tp.ColumnParallelLinear(3, 5, group=mesh.tp),
        pc.Dropout(0.5),
        tp.RowParallelLinear(5, 2, group=mesh.tp),
    ).bfloat16()
    optimizer = DistributedOptimizer(model, torch.optim.Adam, mesh=mesh, lr=2**-12, betas=(0.5, 0.75))
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5),
    }


class Noting(nn.Linear):
    note = None

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def build_plain(*, filled):
    """What the sharded state lacks: a tie, a frozen weight, extra state, and the other kinds of field."""
    model = nn.Sequential(Noting(2, 2, bias=False), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    model[1].bias.requires_grad_(False).zero_()
    optimizer = torch.optim.SGD([model[0].weight])
    if filled:
        model[0].weight.data = torch.arange(4.0).view(2, 2)
        model[0].note = [torch.arange(3), frozenset([1])]
        fields = {"wide": torch.eye(2, dtype=torch.float64), "rows": torch.ones(2, 1), "count": 5}
        optimizer.state[model[0].weight] = fields
    return {"model": model, "optimizer": optimizer}


def build_model():
    """From version 2 on: a model with a config, special tokens and a source file."""
    values = {
        "model_type": "llama",
        "vocab_size": 5,
        "hidden_size": 4,
        "intermediate_size": 3,
        "rope_theta": 50.0,
    }
    model = models.build(values | {"num_hidden_layers": 1, "num_attention_heads": 2, "eos_token_id": 3})
    whole = pc.full_state_dict(model)
    pc.load_full_state_dict(model, {k: torch.arange(v.numel()).view_as(v) / 8 for k, v in whole.items()})
    return model


def save_sharded(path):
    mesh = pc.init_mesh(tp=2, device="cpu")
    state = build(mesh)
    pc.load_full_state_dict(state["model"], WEIGHTS)
    state["model"][1]._reseed(-12345, calls=7)
    sum(parameter.float().square().sum() / 2 for parameter in state["model"].parameters()).backward()
    state["optimizer"].step()
    state["scheduler"].step()
    own = {"own": ckpt.PerRank([mesh.world.rank, np.arange(2)]), "alike": ckpt.PerRank(torch.ones(2))}
    ckpt.save(path, state | VALUES | own, mesh=mesh)


if __name__ == "__main__":
    if "RANK" in os.environ:
        save_sharded(sys.argv[1])
    else:
        ckpt.save(f"{sys.argv[1]}-plain", build_plain(filled=True), mesh=None, trainable_only=True)
        ckpt.save(f"{sys.argv[1]}-model", {"model": build_model()}, mesh=None)
