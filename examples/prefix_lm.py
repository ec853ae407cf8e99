"""Go on training a pretrained decoder with UL2, as a prefix LM (UL2R, Tay et al. 2022).

    torchrun --nproc-per-node 2 examples/prefix_lm.py --tp 2

Its vocabulary grows by the three mode tokens and 100 sentinels.
"""

import pretraining
import torch

import parallel_core as pc
from parallel_core import data, data_parallel, models

parser = pretraining.options("Train a pretrained decoder with UL2 across ranks.", steps=30, length=128)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
parser.add_argument("--batch", type=int, default=4, help="rows in each step, over all ranks")
args = parser.parse_args()
mesh = pc.init_mesh(tp=args.tp, pp=args.pp)

# 1. The data. A row is the corrupted text, whose tokens all see each other, and then the target.
sentences = pretraining.read_sentences(args.text)
tokenizer = pretraining.load_tokenizer(args.model, sentences)
vocabulary = data.Vocabulary.from_tokenizer(tokenizer, grow=True)
training, held_out = (
    data.UL2(split, vocabulary, length=args.length, architecture="prefix_lm", packed=True)
    for split in pretraining.write_corpus(sentences, tokenizer)
)
sizes = {"group": mesh.dp, "batch_size": args.batch, "microbatch_size": 4, "trim": 8}
loader = data.Loader(training, steps=args.steps, **sizes)
validation = data.Loader(held_out, steps=2, shuffle=False, **sizes)

# 2. The model. The rows of the new tokens start near the mean of the others.
model = models.from_pretrained(args.model, mesh=mesh, vocab_size=vocabulary.size)
pipeline = model.train().pipeline()
optimizer = data_parallel.DistributedOptimizer(
    model, torch.optim.AdamW, mesh=mesh, max_grad_norm=1.0, lr=2e-4, fused=True
)
run = pretraining.start_metrics(mesh, loader)

# 3. The loop.
pretraining.validate(pipeline, validation, run)
for batch in loader:
    with run.train_step(samples=batch.num_samples, tokens=batch.num_tokens):
        result = pipeline.step(batch.microbatches, scale=optimizer.loss_scale / batch.num_targets)
        optimizer.step()
        optimizer.zero_grad()
    run.report(sums={"loss": result.loss})
pretraining.validate(pipeline, validation, run)
