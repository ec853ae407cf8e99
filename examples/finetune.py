"""Fine-tune a language model with tensor, sequence, pipeline and data parallelism.

    torchrun --nproc-per-node 2 examples/finetune.py --tp 2
    torchrun --nproc-per-node 2 examples/finetune.py --pp 2 --schedule zero_bubble_v

The ranks that --tp and --pp leave over divide the batch. The losses are the same at every layout.
With --checkpoints FOLDER a run saves there, and resumes from there at whatever layout it now has.
"""

import argparse

import torch
from corpus import documents, read_text, token_file, tokenize_each
from tqdm import tqdm

import parallel_core as pc
from parallel_core import data, data_parallel, metrics, models
from parallel_core import dist_checkpointing as ckpt
from parallel_kernels import capabilities

parser = argparse.ArgumentParser(description="Fine-tune a language model across ranks.")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name, a folder, or 'tiny'")
parser.add_argument("--text", help="a text file; by default, Python's reference manual")
parser.add_argument("--tp", type=int, default=1, help="ranks that split each layer")
parser.add_argument("--pp", type=int, default=1, help="ranks that hold different layers")
parser.add_argument("--schedule", default="1f1b", help="the pipeline's schedule, such as zero_bubble_v")
parser.add_argument("--microbatch", type=int, help="rows at a time; by default 1 with --pp, else all")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--batch", type=int, default=4, help="rows in each step, over all ranks")
parser.add_argument("--length", type=int, default=128, help="tokens in each row")
parser.add_argument("--lr", type=float, help="the learning rate; by default 1e-4, or 3e-3 for 'tiny'")
parser.add_argument(
    "--dtype", choices=["bfloat16", "float32"], help="by default bfloat16 on a GPU that has it"
)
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
dtype = getattr(torch, args.dtype or ("bfloat16" if capabilities(mesh.device).bf16 else "float32"))
options = {"mesh": mesh, "dtype": dtype, "schedule": args.schedule, "seed": 0}
dropout = {"hidden_dropout": 0.1, "attention_dropout": 0.0}
if args.model == "tiny":
    config = models.DecoderConfig(vocab_size=256, hidden=64, layers=2, heads=4, ffn_hidden=192, **dropout)
    model = models.build(config, **options)
else:
    model = models.from_pretrained(args.model, **options, **dropout)
pipeline = model.pipeline()
lr = args.lr or (3e-3 if args.model == "tiny" else 1e-4)
optimizer = data_parallel.DistributedOptimizer(
    model, torch.optim.AdamW, mesh=mesh, max_grad_norm=1.0, lr=lr, fused=True
)

# 3. The data: rows that are packed with documents, which do not see each other. A tenth of those is held out.
ids = tokenize_each(documents(read_text(args.text)), args.model)
if len(ids) < 10:
    parser.error("the text is too short to hold a tenth of it out; it needs some 4,000 characters")
if sum(map(len, ids)) <= 2 * args.batch * args.length:
    parser.error(
        f"the text has {sum(map(len, ids))} tokens, too few for two batches; lower --batch or --length"
    )
training_rows, held_out_rows = (
    data.CausalLM(split, length=args.length)
    for split in token_file(ids, model.config.vocab_size).split([9, 1])
)
sizes = {"group": mesh.dp, "batch_size": args.batch, "microbatch_size": args.microbatch}
training = data.Loader(training_rows, steps=args.steps, **sizes)
held_out = data.Loader(held_out_rows, steps=1, shuffle=False, **sizes)
# A token attends within its document, so for MFU its work is that of the mean length around a token.
span = sum(len(each) * min(len(each), args.length) for each in ids) / sum(map(len, ids))
flops_per_token = model.flops(1, span) / span
run = metrics.RunMetrics(mesh=mesh)


def held_out_loss() -> float:
    (batch,) = held_out
    loss = sum(output.loss_sum for output in pipeline.evaluate(batch.microbatches))
    return run.report(sums={"loss": loss / batch.num_targets})["loss"]


def speed(figures: dict) -> str:
    """MFU is known on a GPU whose peak the library knows."""
    mfu = "" if figures["mfu"] is None else f"  MFU {figures['mfu']:.1%}"
    return f"{figures['recent_tokens_per_second']:,.0f} tokens/s{mfu}"


# 4. The loop. Gradients are summed over the data ranks, so each divides by the whole batch's targets.
log(f"{args.model} in {dtype} on {mesh}")
state = {"model": model, "optimizer": optimizer, "loader": training}
saver = ckpt.AsyncSaver(mesh=mesh)
if args.checkpoints and (latest := ckpt.latest(args.checkpoints)):
    ckpt.load(latest, state, mesh=mesh)
    log(f"resumed from {latest}, with its learning rate")
before = held_out_loss()
model.train()
for batch in tqdm(training, initial=training.steps_done, disable=mesh.world.rank > 0, unit="step"):
    run = metrics.RunMetrics(
        mesh=mesh
    )  # One for each step, so that the first, which compiles, counts in no other.
    with run.train_step(
        samples=batch.num_samples, tokens=batch.num_tokens, flops=flops_per_token * batch.num_tokens
    ):
        with optimizer.last_backward():
            result = pipeline.step(batch.microbatches, scale=optimizer.loss_scale / batch.num_targets)
        optimizer.step()
        optimizer.zero_grad()
    figures = run.report(sums={"loss": result.metrics["loss_sum"] / batch.num_targets})
    log(f"step {batch.step:3}  loss {figures['loss']:.4f}  {speed(figures)}")
    if args.checkpoints and (batch.step % args.save_every == 0 or batch.step == args.steps):
        saver.save(f"{args.checkpoints}/step-{batch.step}", state, keep=2)
saver.wait()
log(f"held-out loss {before:.4f} -> {held_out_loss():.4f}")
