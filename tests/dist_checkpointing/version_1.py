"""The state in the folder version-1, which 2 ranks saved. Every release must load it, so never save it again.

A new format version gets a folder of its own: torchrun --nproc-per-node 2 -m tests.dist_checkpointing.version_1 PATH
"""

import math
import sys
from collections import Counter

import numpy as np
import torch
from torch import nn

import parallel_core as pc
from parallel_core import dist_checkpointing as ckpt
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


if __name__ == "__main__":
    mesh = pc.init_mesh(tp=2, device="cpu")
    state = build(mesh)
    pc.load_full_state_dict(state["model"], WEIGHTS)
    state["model"][1].reseed(-12345, calls=7)
    sum(parameter.float().square().sum() / 2 for parameter in state["model"].parameters()).backward()
    state["optimizer"].step()
    state["scheduler"].step()
    own = {"own": ckpt.PerRank([mesh.world.rank, np.arange(2)]), "alike": ckpt.PerRank(torch.ones(2))}
    ckpt.save(sys.argv[1], state | VALUES | own, mesh=mesh)
