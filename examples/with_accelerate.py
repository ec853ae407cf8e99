"""Train, save and resume a tensor-parallel decoder under accelerate, with gradient accumulation.

    torchrun --nproc-per-node 2 examples/with_accelerate.py --out run --steps 10
    torchrun --nproc-per-node 2 examples/with_accelerate.py --out run --steps 20 --tp 1

The second command resumes, at another layout. accelerate takes every rank for a data rank, so the model, the
loader and the scheduler are each prepared in a way that does not count on that.
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from corpus import read_text
from torch.utils.data import DataLoader

import parallel_core as pc
from parallel_core import data_parallel, models
from parallel_core import dist_checkpointing as ckpt

CONFIG = models.DecoderConfig(vocab_size=256, hidden=32, layers=2, heads=4, ffn_hidden=64)
MICROBATCH_SIZE, ACCUMULATION, LENGTH = 4, 2, 32


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train a small decoder under accelerate.")
    parser.add_argument("--out", type=Path, required=True, help="the folder for checkpoints")
    parser.add_argument("--tp", type=int, default=2)
    parser.add_argument("--steps", type=int, default=20, help="the step to end at")
    parser.add_argument("--precision", default="no", help="as accelerate's mixed_precision, such as bf16")
    args = parser.parse_args(arguments)

    mesh = pc.init_mesh(tp=args.tp)
    if MICROBATCH_SIZE % mesh.dp.size:
        parser.error(f"{mesh.dp.size} data ranks can't share a microbatch of {MICROBATCH_SIZE}")
    accelerator = Accelerator(
        cpu=mesh.device.type == "cpu",
        mixed_precision=args.precision,
        gradient_accumulation_steps=ACCUMULATION,
    )

    # evaluation_mode leaves out DDP and nothing else. The optimizer clips: skip accelerator.clip_grad_norm_.
    model = accelerator.prepare_model(models.build(CONFIG, mesh=mesh), evaluation_mode=True)
    optimizer = accelerator.prepare(
        data_parallel.DistributedOptimizer(model, torch.optim.AdamW, mesh=mesh, max_grad_norm=1.0, lr=3e-3)
    )
    # A prepared scheduler would take one step for each rank of the world.
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=10)
    rows = torch.tensor(list(read_text(None).encode())).unfold(0, LENGTH + 1, LENGTH)
    loader = DataLoader(rows, MICROBATCH_SIZE // mesh.dp.size, drop_last=True)
    loader = prepare_data_loader(loader, mesh.device, mesh.dp.size, mesh.dp.rank, put_on_device=True)

    state, step = {"model": model, "optimizer": optimizer, "scheduler": scheduler}, 0
    if newest := ckpt.latest(args.out):
        step = ckpt.load(newest, state, mesh=mesh)["step"]
    for ids in accelerator.skip_first_batches(loader, step * ACCUMULATION):
        if step >= args.steps:
            break
        with accelerator.accumulate(model):
            # The count is that of all data ranks. accelerator.backward divides by ACCUMULATION.
            loss = model(ids[:, :-1], targets=ids[:, 1:]).loss_sum / (MICROBATCH_SIZE * LENGTH)
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:
            scheduler.step()
            step += 1
            accelerator.print(f"step {step:3}  rank 0's last loss {loss.item() * mesh.dp.size:.4f}")
    ckpt.save(args.out / f"step-{step}", {**state, "step": step}, mesh=mesh)


if __name__ == "__main__":
    main()
