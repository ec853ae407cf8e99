"""One training run, twice: on a mesh with the distributed optimizer, and in plain torch in one process."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import nn

import parallel_core as pc
from parallel_core import models
from parallel_core.data_parallel import DistributedOptimizer
from tests.harness import reference
from tests.harness.compare import randomize

# A large eps keeps Adam from blowing up gradients that are zero but for rounding, and makes it see their scale.
ADAM = {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-3}


def decoder(config, mesh, **options):
    """A float64 model, and its whole weights for the reference."""
    model = models.build(config, mesh=mesh, dtype=torch.float64, **options)
    return model, randomize(model)


def tokens(step, samples=6):
    return torch.randint(37, (samples, 6), generator=torch.Generator().manual_seed(step))


def backward(model, optimizer, mesh, step, *, overlap=False, microbatches=2):
    batch = tokens(step)
    parts = batch.tensor_split(mesh.dp.size)[mesh.dp.rank].tensor_split(microbatches)
    for part in parts:
        with optimizer.last_backward() if overlap and part is parts[-1] else nullcontext():
            (model(part[:, :-1], targets=part[:, 1:]).loss_sum / batch[:, 1:].numel()).backward()


def reference_backward(weights, config, step):
    batch = tokens(step)
    logits = reference.decoder(weights, config, batch[:, :-1])
    F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten()).backward()


def grads_of(weights):
    return {name: weight.grad for name, weight in weights.items()}


def mlp(dtype=torch.float64, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3)).to(dtype)


def rows(step, mesh=None, dtype=torch.float64):
    """This data rank's rows of a step's batch, or with no mesh all of them."""
    x = torch.randn(6, 5, generator=torch.Generator().manual_seed(step)).to(dtype)
    return x if mesh is None else x.tensor_split(mesh.dp.size)[mesh.dp.rank]


def train(model, optimizer, mesh, steps):
    for step in steps:
        dtype = next(model.parameters()).dtype
        (model(rows(step, mesh, dtype)).square().sum() * getattr(optimizer, "loss_scale", 1)).backward()
        optimizer.step()
        optimizer.zero_grad()


def pair(mesh, kind=torch.optim.AdamW, inner=ADAM, **options):
    """A small model with the distributed optimizer, and its twin with the plain one."""
    model, twin = mlp(), mlp()
    ours = DistributedOptimizer(model, kind, mesh=mesh, **{"bucket_bytes": 200, **inner, **options})
    return model, ours, twin, kind(twin.parameters(), **inner)


def assert_same_weights(model, twin):
    torch.testing.assert_close(pc.full_state_dict(model), twin.state_dict(), rtol=1e-10, atol=1e-10)
