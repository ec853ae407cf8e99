"""Train a small mixture of experts from scratch, on bytes of text, and show each expert's load.

    torchrun --nproc-per-node 2 examples/moe.py

Each rank holds its share of the experts and of the batch. The losses and loads are those of one process.
"""

import argparse
import os

import torch
import torch.distributed as dist
from corpus import read_text, tokenize
from tqdm import tqdm

import parallel_core as pc
from parallel_core import data_parallel, models, moe

BALANCING = {"loss": {}, "bias": {"balance_loss": 0.0, "bias_rate": 0.01}, "none": {"balance_loss": 0.0}}

parser = argparse.ArgumentParser(description="Train a small mixture of experts across ranks.")
parser.add_argument("--text", help="a text file; by default, Python's reference manual")
parser.add_argument("--ep", type=int, help="ranks that hold different experts; by default all")
parser.add_argument("--experts", type=int, default=8)
parser.add_argument("--top-k", type=int, default=2)
parser.add_argument("--balance", choices=BALANCING, default="loss", help="what evens out the load")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--batch", type=int, default=8, help="sequences in each step, over all ranks")
parser.add_argument("--length", type=int, default=64, help="bytes in each sequence")
args = parser.parse_args()
if min(args.top_k, args.steps, args.batch, args.length) < 1 or args.top_k > args.experts:
    parser.error("--top-k, --steps, --batch and --length must be at least 1, and --experts at least --top-k")

mesh = pc.init_mesh(ep=int(os.environ.get("WORLD_SIZE", 1)) if args.ep is None else args.ep)
log = tqdm.write if mesh.world.rank == 0 else lambda line: None
experts = models.MoEConfig(num_experts=args.experts, top_k=args.top_k, **BALANCING[args.balance])
config = models.DecoderConfig(vocab_size=256, hidden=64, layers=2, heads=4, ffn_hidden=96, moe=experts)
model = models.build(config, mesh=mesh, seed=0)
optimizer = data_parallel.DistributedOptimizer(
    model, torch.optim.AdamW, mesh=mesh, max_grad_norm=1.0, lr=3e-3
)

ids = tokenize(read_text(args.text), "tiny")
if len(ids) <= args.length:
    parser.error(f"the text has {len(ids)} bytes, too few for one sequence; lower --length")
windows, order = ids.unfold(0, args.length + 1, 1), torch.Generator().manual_seed(0)
num_targets = args.batch * args.length


def total(value: torch.Tensor) -> torch.Tensor:
    """The sum over the data ranks, for the log."""
    value = value.detach().clone()
    if mesh.dp_cp.size > 1:
        dist.all_reduce(value, group=mesh.dp_cp.process_group)
    return value.cpu()


log(f"{args.experts} experts, top-{args.top_k}, on {mesh}")
recent = torch.zeros(config.layers, args.experts)
for step in tqdm(range(1, args.steps + 1), disable=mesh.world.rank > 0, unit="step"):
    batch = windows[torch.randint(len(windows), (args.batch,), generator=order)]
    mine = batch.tensor_split(mesh.dp.size)[mesh.dp.rank]
    output = model(mine[:, :-1], targets=mine[:, 1:])
    # The balance loss is a sum over tokens, as the cross entropy is, so one division serves both.
    with optimizer.last_backward():
        ((output.loss_sum + output.aux_loss_sum) / num_targets).backward()
    optimizer.step()
    optimizer.zero_grad()
    moe.update_biases(model, mesh=mesh)

    load = total(output.tokens_per_expert).float()
    if step > args.steps - 10:
        recent += load
    if step % 10 == 0 or step in (1, args.steps):
        loss, busiest = total(output.loss_sum) / num_targets, load.max() / load.mean()
        log(f"step {step:4}  loss {loss:.4f}  busiest expert {busiest:.2f} x the mean")

for layer, counts in enumerate(recent):
    log(f"layer {layer}: share of the choices in the last {min(args.steps, 10)} steps")
    for expert, share in enumerate((counts / counts.sum()).tolist()):
        log(f"  expert {expert:2} {share:6.1%} {'#' * round(share * 100)}")
