"""Fine-tune a language model with tensor, sequence, pipeline and data parallelism.

    torchrun --nproc-per-node 2 examples/finetune.py --tp 2
    torchrun --nproc-per-node 2 examples/finetune.py --pp 2 --schedule zero_bubble_v

The ranks that --tp and --pp leave over divide the batch. The losses are the same at every layout.
With --checkpoints FOLDER a run saves there, and resumes from there at whatever layout it now has.
"""

import argparse
import time

import torch
import torch.distributed as dist
from corpus import read_text, tokenize
from tqdm import tqdm

import parallel_core as pc
from parallel_core import data_parallel, models
from parallel_core import dist_checkpointing as ckpt

parser = argparse.ArgumentParser(description="Fine-tune a language model across ranks.")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name, a folder, or 'tiny'")
parser.add_argument("--text", help="a text file; by default, Python's reference manual")
parser.add_argument("--tp", type=int, default=1, help="ranks that split each layer")
parser.add_argument("--pp", type=int, default=1, help="ranks that hold different layers")
parser.add_argument("--schedule", default="1f1b", help="the pipeline's schedule, such as zero_bubble_v")
parser.add_argument("--microbatch", type=int, help="sequences at a time; by default 1 with --pp, else all")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--batch", type=int, default=4, help="sequences in each step, over all ranks")
parser.add_argument("--length", type=int, default=128, help="tokens in each sequence")
parser.add_argument("--lr", type=float, help="the learning rate; by default 1e-4, or 3e-3 for 'tiny'")
parser.add_argument("--checkpoints", help="a folder to save to, and to resume from")
parser.add_argument("--save-every", type=int, default=10, help="steps between checkpoints")
args = parser.parse_args()
if args.save_every < 1:
    parser.error("--save-every must be at least 1")
if args.microbatch is None:
    args.microbatch = 1 if args.pp > 1 else args.batch
if min(args.tp, args.pp, args.microbatch, args.steps, args.batch, args.length) < 1:
    parser.error("--tp, --pp, --microbatch, --steps, --batch and --length must be at least 1")

# 1. The layout. It picks a GPU for each rank where there are some, and the kernels then run on Triton.
mesh = pc.init_mesh(tp=args.tp, pp=args.pp)
if args.batch < mesh.dp.size:
    parser.error(f"--batch {args.batch} leaves some of the {mesh.dp.size} data ranks idle; raise it, or --tp")
log = tqdm.write if mesh.world.rank == 0 else lambda line: None

# 2. The model. Each rank reads or draws only its own share of the weights.
dropout = {"hidden_dropout": 0.1, "attention_dropout": 0.0}
if args.model == "tiny":
    config = models.DecoderConfig(vocab_size=256, hidden=64, layers=2, heads=4, ffn_hidden=192, **dropout)
    model = models.build(config, mesh=mesh, schedule=args.schedule, seed=0)
else:
    model = models.from_pretrained(args.model, mesh=mesh, schedule=args.schedule, seed=0, **dropout)
pipeline = model.pipeline()
lr = args.lr or (3e-3 if args.model == "tiny" else 1e-4)
optimizer = data_parallel.DistributedOptimizer(
    model, torch.optim.AdamW, mesh=mesh, max_grad_norm=1.0, lr=lr, fused=True
)

# 3. The data: shuffled windows of text, the first few held out. Every rank cuts the same ones.
ids = tokenize(read_text(args.text), args.model)
if len(ids) <= 2 * args.batch * args.length:
    parser.error(f"the text has {len(ids)} tokens, too few for two batches; lower --batch or --length")
windows = ids.unfold(0, args.length + 1, args.length)
windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
held_out, training = windows[: args.batch], windows[args.batch :]
num_targets = args.batch * args.length


def microbatches(source: torch.Tensor, samples: torch.Tensor) -> list[dict[str, torch.Tensor]]:
    """This data rank's share of the samples, whose ids also fix the dropout masks."""
    mine = samples.tensor_split(mesh.dp.size)[mesh.dp.rank].split(args.microbatch)
    pairs = [(ids, source[ids % len(source)]) for ids in mine]
    return [{"input_ids": rows[:, :-1], "targets": rows[:, 1:], "sample_ids": ids} for ids, rows in pairs]


def total(loss: torch.Tensor) -> float:
    """The sum over the data ranks, for the log."""
    loss = loss.detach().clone()
    if mesh.dp_cp.size > 1:
        dist.all_reduce(loss, group=mesh.dp_cp.process_group)
    return loss.item()


def held_out_loss() -> float:
    model.eval()
    outputs = pipeline.evaluate(microbatches(held_out, torch.arange(args.batch)), broadcast=True)
    return total(sum(output.loss_sum for output in outputs)) / num_targets


# 4. The loop. Gradients are summed over the data ranks, so each divides by the whole batch's targets.
log(f"{args.model} on {mesh}")
state, done = {"model": model, "optimizer": optimizer}, 0
saver = ckpt.AsyncSaver(mesh=mesh)
if args.checkpoints and (latest := ckpt.latest(args.checkpoints)):
    done = ckpt.load(latest, state, mesh=mesh)["step"]
    log(f"resumed from {latest}, with its learning rate")
before = held_out_loss()
model.train()
for step in tqdm(range(done, args.steps), disable=mesh.world.rank > 0, unit="step"):
    start = time.perf_counter()
    batch = microbatches(training, torch.arange(args.batch) + step * args.batch)
    with optimizer.last_backward():
        result = pipeline.step(batch, scale=optimizer.loss_scale / num_targets)
    loss = result.metrics["loss_sum"] / num_targets
    optimizer.step()
    optimizer.zero_grad()
    log(
        f"step {step + 1:3}  loss {total(loss):.4f}  {num_targets / (time.perf_counter() - start):,.0f} tokens/s"
    )
    if args.checkpoints and ((step + 1) % args.save_every == 0 or step + 1 == args.steps):
        saver.save(f"{args.checkpoints}/step-{step + 1}", state | {"step": step + 1}, keep=2)
saver.wait()
log(f"held-out loss {before:.4f} -> {held_out_loss():.4f}")
