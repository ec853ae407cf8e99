"""Pretrain a small T5 with UL2, a batch-size ramp-up, and a checkpoint at each change of size.

    torchrun --nproc-per-node 2 examples/t5.py --out run --stop-after 20
    torchrun --nproc-per-node 2 examples/t5.py --out run --tp 2

The second command resumes from the newest checkpoint, at another layout, and repeats the unbroken run. SIGTERM, or
the end of `--minutes`, also leaves a checkpoint.
"""

from pathlib import Path

import pretraining
import torch

import parallel_core as pc
from parallel_core import data, data_parallel, metrics, models
from parallel_core import dist_checkpointing as ckpt

parser = pretraining.options("Pretrain a small T5 with UL2 across ranks.", steps=60, length=128)
parser.add_argument("--tokenizer", help="such as google-t5/t5-small; by default, one from the text")
parser.add_argument("--out", type=Path, required=True, help="the folder for checkpoints and metrics.jsonl")
parser.add_argument("--ramp", type=int, default=120, help="samples over which the batch grows from 4 to 16")
parser.add_argument(
    "--stop-after", type=int, help="end after this step without saving, as a killed job would"
)
parser.add_argument("--minutes", type=float, help="save and end after training for so long")
parser.add_argument("--workers", type=int, default=0, help="processes that build each rank's batches ahead")
args = parser.parse_args()
mesh = pc.init_mesh(tp=args.tp, pp=args.pp)

# 1. The data. The tokenizer gains whichever mode tokens and sentinels it lacks.
sentences = pretraining.read_sentences(args.text)
tokenizer = pretraining.load_tokenizer(args.tokenizer, sentences)
vocabulary = data.Vocabulary.from_tokenizer(tokenizer, grow=True)
training, held_out = (
    data.UL2(split, vocabulary, length=args.length, packed=True)
    for split in pretraining.write_corpus(sentences, tokenizer)
)
ramp = data.BatchRamp.linear(4, 16, increment=4, samples=args.ramp)
sizes = {"group": mesh.dp, "microbatch_size": 4, "trim": 8}
loader = data.Loader(training, batch_size=ramp, steps=args.steps, workers=args.workers, **sizes)
validation = data.Loader(held_out, batch_size=16, steps=1, shuffle=False, **sizes)

# 2. The model.
config = models.T5Config(
    vocab_size=vocabulary.size,
    hidden=64,
    layers=2,
    decoder_layers=2,
    heads=4,
    head_dim=16,
    ffn_hidden=256,
    hidden_dropout=0.1,
)
model = models.build(config, mesh=mesh)
pipeline = model.pipeline()
optimizer = data_parallel.DistributedOptimizer(
    model, torch.optim.AdamW, mesh=mesh, max_grad_norm=1.0, lr=3e-3
)
run = pretraining.start_metrics(mesh, loader, metrics.JsonLinesSink(args.out / "metrics.jsonl"))

# 3. Resume, if there is a checkpoint. It may be from any layout.
state = {"model": model, "optimizer": optimizer, "loader": loader, "run": run}
if newest := ckpt.latest(args.out):
    ckpt.load(newest, state, mesh=mesh)
saved: set[int] = set()


def save() -> None:
    if loader.steps_done not in saved:  # A stop may come at a step that saves anyway.
        with run.checkpoint():
            ckpt.save(args.out / f"step-{loader.steps_done}", state, mesh=mesh)
        saved.add(loader.steps_done)


# 4. The loop.
pretraining.validate(pipeline, validation, run)
for batch in pretraining.until_stopped(loader, mesh, save, args.minutes):
    rows, targets = batch.num_samples, batch.num_targets
    flops = model.flops(rows, (batch.num_tokens - targets) / rows, decoder_length=targets / rows)
    with run.train_step(samples=rows, tokens=batch.num_tokens, flops=flops):
        with optimizer.last_backward():
            result = pipeline.step(batch.microbatches, scale=optimizer.loss_scale / targets)
        optimizer.step()
        optimizer.zero_grad()
    run.report(sums={"loss": result.loss}, batch_size=rows)
    if batch.size_changes or batch.step == len(loader):
        save()
    if batch.step == args.stop_after:
        raise SystemExit
pretraining.validate(pipeline, validation, run)
