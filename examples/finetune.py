"""Fine-tune a language model with tensor and sequence parallelism.

    torchrun --nproc-per-node 2 examples/finetune.py

The losses are the same on any number of ranks.
"""

import argparse
import os
import time

import torch
from corpus import read_text, tokenize
from tqdm import tqdm

import parallel_core as pc
from parallel_core import models

parser = argparse.ArgumentParser(description="Fine-tune a language model across ranks.")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name, a folder, or 'tiny'")
parser.add_argument("--text", help="a text file; by default, Python's reference manual")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--batch", type=int, default=4, help="sequences in each step")
parser.add_argument("--length", type=int, default=128, help="tokens in each sequence")
parser.add_argument("--lr", type=float, help="the learning rate; by default 1e-4, or 3e-3 for 'tiny'")
args = parser.parse_args()
if min(args.steps, args.batch, args.length) < 1:
    parser.error("--steps, --batch and --length must be at least 1")

# 1. The layout. It picks a GPU for each rank where there are some, and the kernels then run on Triton.
mesh = pc.init_mesh(tp=int(os.environ.get("WORLD_SIZE", "1")))
log = tqdm.write if mesh.world.rank == 0 else lambda line: None

# 2. The model. Each rank reads or draws only its own share of the weights.
dropout = {"hidden_dropout": 0.1, "attention_dropout": 0.0}
if args.model == "tiny":
    config = models.DecoderConfig(vocab_size=256, hidden=64, layers=2, heads=4, ffn_hidden=192, **dropout)
    model = models.build(config, mesh=mesh, seed=0)
else:
    model = models.from_pretrained(args.model, mesh=mesh, seed=0, **dropout)
lr = args.lr or (3e-3 if args.model == "tiny" else 1e-4)
optimizer = torch.optim.AdamW(model.parameters(), lr=lr, fused=True)

# 3. The data: shuffled windows of text, the first few held out. Every rank cuts the same ones.
ids = tokenize(read_text(args.text), args.model)
if len(ids) <= 2 * args.batch * args.length:
    parser.error(f"the text has {len(ids)} tokens, too few for two batches; lower --batch or --length")
windows = ids.unfold(0, args.length + 1, args.length)
windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
held_out, training = windows[: args.batch], windows[args.batch :]
num_targets = args.batch * args.length


@torch.no_grad()
def held_out_loss() -> float:
    return model.eval()(held_out[:, :-1], targets=held_out[:, 1:]).loss_sum.item() / num_targets


# 4. The loop. After backward() every gradient is complete, so a plain optimizer will do.
log(f"{args.model} on {mesh}")
before = held_out_loss()
model.train()
for step in tqdm(range(args.steps), disable=mesh.world.rank > 0, unit="step"):
    start = time.perf_counter()
    samples = torch.arange(step * args.batch, (step + 1) * args.batch)  # These ids fix the dropout masks.
    batch = training[samples % len(training)]
    loss = model(batch[:, :-1], targets=batch[:, 1:], sample_ids=samples).loss_sum / num_targets
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    log(
        f"step {step + 1:3}  loss {loss.item():.4f}  {num_targets / (time.perf_counter() - start):,.0f} tokens/s"
    )
log(f"held-out loss {before:.4f} -> {held_out_loss():.4f}")
