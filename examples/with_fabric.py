"""Train, save and resume a tensor-parallel decoder under Lightning Fabric.

    torchrun --nproc-per-node 2 examples/with_fabric.py --out run --steps 10
    torchrun --nproc-per-node 2 examples/with_fabric.py --out run --steps 20 --tp 1

The second command resumes, at another layout. Apart from the strategy, this is an ordinary Fabric script.
"""

import argparse
import os
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from corpus import read_text
from lightning.fabric import Fabric
from lightning.fabric.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader

import parallel_core as pc
from parallel_core import data_parallel, models
from parallel_core import dist_checkpointing as ckpt

CONFIG = models.DecoderConfig(vocab_size=256, hidden=32, layers=2, heads=4, ffn_hidden=64)
BATCH_SIZE, LENGTH = 8, 32


class MeshStrategy(DDPStrategy):
    """Launches as DDP does, but knows that only the data-parallel ranks are copies of each other."""

    def __init__(self, **sizes: int) -> None:
        super().__init__()
        self.sizes = sizes

    def setup_environment(self) -> None:
        super().setup_environment()
        self.mesh = pc.init_mesh(**self.sizes, device=self.root_device)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.mesh.dp.size, "rank": self.mesh.dp.rank}

    def setup_module(self, module: nn.Module) -> Any:
        return module  # DistributedOptimizer sums the gradients, so there is no DDP.

    def save_checkpoint(self, path: Any, state: Any, storage_options: Any = None, filter: Any = None) -> None:
        if filter is not None:
            raise ValueError("Sharded checkpoints take no filter. Leave the entry out of the state.")
        ckpt.save(path, state, mesh=self.mesh)

    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: Any = None
    ) -> Any:
        values = ckpt.load(path, state, mesh=self.mesh, strict=strict)
        state.update({key: values.pop(key) for key in list(values) if key in state})
        return values


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train a small decoder under Lightning Fabric.")
    parser.add_argument("--out", type=Path, required=True, help="the folder for checkpoints")
    parser.add_argument("--tp", type=int, default=2)
    parser.add_argument("--steps", type=int, default=20, help="the step to end at")
    parser.add_argument("--precision", default="32-true", help="as Fabric's, such as bf16-mixed")
    args = parser.parse_args(arguments)

    devices = int(os.environ.get("LOCAL_WORLD_SIZE", args.tp))
    nodes = int(os.environ.get("WORLD_SIZE", devices)) // devices
    strategy, accelerator = MeshStrategy(tp=args.tp), "cuda" if torch.cuda.is_available() else "cpu"
    fabric = Fabric(
        accelerator=accelerator, strategy=strategy, devices=devices, num_nodes=nodes, precision=args.precision
    )
    fabric.launch()
    mesh = strategy.mesh
    if BATCH_SIZE % mesh.dp.size:
        parser.error(f"{mesh.dp.size} data ranks can't share a batch of {BATCH_SIZE}")

    # Fabric may cast the model, so it comes before the optimizer. That one clips: skip fabric.clip_gradients.
    model = fabric.setup_module(models.build(CONFIG, mesh=mesh))
    optimizer = fabric.setup_optimizers(
        data_parallel.DistributedOptimizer(model, torch.optim.AdamW, mesh=mesh, max_grad_norm=1.0, lr=3e-3)
    )
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=10)
    rows = torch.tensor(list(read_text(None).encode())).unfold(0, LENGTH + 1, LENGTH)
    loader = fabric.setup_dataloaders(DataLoader(rows, BATCH_SIZE // mesh.dp.size, drop_last=True))

    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "step": 0}
    if newest := ckpt.latest(args.out):
        fabric.load(newest, state)
    for ids in islice(loader, state["step"], args.steps):
        loss = model(ids[:, :-1], targets=ids[:, 1:]).loss_sum / (BATCH_SIZE * LENGTH)  # The global count.
        fabric.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        state["step"] += 1
        total = fabric.all_reduce(loss.detach(), mesh.dp.process_group, "sum")
        fabric.print(f"step {state['step']:3}  loss {total:.4f}")
    fabric.save(args.out / f"step-{state['step']}", state)


if __name__ == "__main__":
    main()
