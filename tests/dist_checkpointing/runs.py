"""Small training runs at any layout, and whole copies of their state that do not go through a checkpoint."""

from dataclasses import dataclass, replace

import torch

import parallel_core as pc
from parallel_core import models
from parallel_core._weights.logical import held_tensors
from parallel_core.comm.values import gather_values
from parallel_core.data_parallel import DistributedOptimizer

# The head size times the heads is not the hidden size, and nothing divides by 3.
DENSE = models.DecoderConfig(
    vocab_size=37,
    hidden=10,
    layers=4,
    heads=8,
    kv_heads=2,
    head_dim=4,
    ffn_hidden=13,
    qkv_bias=True,
    tie_embeddings=True,
    hidden_dropout=0.2,
)
# With ep=4 one rank holds no expert.
SPARSE = replace(DENSE, moe=models.MoEConfig(num_experts=3, top_k=2, layer_ids=(1, 2)))
SAMPLES, LENGTH = 12, 5


@dataclass
class Run:
    mesh: pc.Mesh
    model: torch.nn.Module
    optimizer: torch.optim.Optimizer
    scheduler: torch.optim.lr_scheduler.LRScheduler

    @property
    def state(self):
        return {"model": self.model, "optimizer": self.optimizer, "scheduler": self.scheduler}

    def step(self, number):
        ids = torch.randint(37, (SAMPLES, LENGTH + 1), generator=torch.Generator().manual_seed(number))
        mine = torch.arange(SAMPLES).chunk(self.mesh.dp.size)[self.mesh.dp.rank]
        batch = {"input_ids": ids[mine, :-1], "targets": ids[mine, 1:], "sample_ids": mine + number * SAMPLES}
        self.model.pipeline().step([batch], scale=1 / (SAMPLES * LENGTH))
        if not isinstance(self.optimizer, DistributedOptimizer):
            for entry in held_tensors(self.model):
                entry.tensor.grad = pc._weights.state.local_grad(entry, self.mesh)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()

    def moments(self):
        """Each element of the optimizer's state, placed by an index that is cut as its parameter is."""
        sharded = isinstance(self.optimizer, DistributedOptimizer)
        states = self.optimizer._parameter_states() if sharded else self.optimizer.state
        mine = []
        for entry in held_tensors(self.model):
            if not (state := states.get(entry.tensor)):
                continue
            if sharded:
                span, fields = state.span, {**state.moments, **state.scalars, "master": state.master}
            else:
                span, fields = range(entry.tensor.numel()), state
            local = torch.arange(entry.tensor.numel()).view(entry.tensor.shape)
            for box in entry.sharding.boxes:
                logical = torch.arange(torch.Size(box.shape).numel()).view(box.shape)[box.slices].flatten()
                at = box.view(local).flatten()
                owned = (at >= span.start) & (at < span.stop)
                for field, values in fields.items():
                    if field == "step":
                        mine.append([f"{box.name}/step", [], [0], [values.item()]])
                    elif values is not None:
                        held = values.flatten()[at[owned] - span.start]
                        mine.append(
                            [f"{box.name}/{field}", box.shape, logical[owned].tolist(), held.tolist()]
                        )
        whole = {}
        for parts in gather_values(mine, self.mesh.world):
            for name, shape, index, values in parts:
                flat = whole.setdefault(name, torch.full(shape, torch.nan, dtype=torch.float64)).view(-1)
                values = torch.tensor(values, dtype=torch.float64)
                assert (flat[index].isnan() | (flat[index] == values)).all(), f"copies of {name} differ"
                flat[index] = values
        return whole

    def snapshot(self):
        rates = {"rates": torch.tensor(sorted(self.scheduler.get_last_lr()))}
        return pc.full_state_dict(self.model) | self.moments() | rates


def start(mesh, *, sharded, seed, config=DENSE, dtype=torch.float64, swap_groups=False, **options):
    model = models.build(config, mesh=mesh, seed=seed, dtype=dtype, **options)
    flat = {entry.tensor for entry in held_tensors(model) if "norm" in entry.name}
    groups = [
        {"params": [p for p in model.parameters() if p not in flat], "weight_decay": 0.1 + seed},
        {"params": [p for p in model.parameters() if p in flat], "weight_decay": 0.0, "lr": 0.03 + seed},
    ][:: -1 if swap_groups else 1]
    if sharded:
        optimizer = DistributedOptimizer(
            model, torch.optim.AdamW, mesh=mesh, param_groups=groups, lr=0.01 + seed, bucket_bytes=6000
        )
    else:
        optimizer = torch.optim.AdamW(groups, lr=0.01 + seed)
    return Run(mesh, model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.8**step))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
