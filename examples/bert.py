"""Pretrain a small BERT on whole-word masks and sentence order, with sequence parallelism.

    torchrun --nproc-per-node 2 examples/bert.py --tp 2

The losses are the same at every layout.
"""

import pretraining
import torch

import parallel_core as pc
from parallel_core import data, data_parallel, models

parser = pretraining.options("Pretrain a small BERT across ranks.", steps=60, length=128)
parser.add_argument(
    "--tokenizer", help="such as google-bert/bert-base-uncased; by default, one from the text"
)
parser.add_argument("--batch", type=int, default=16, help="rows in each step, over all ranks")
args = parser.parse_args()
mesh = pc.init_mesh(tp=args.tp, pp=args.pp)

# 1. The data. Each data rank builds only its own rows.
sentences = pretraining.read_sentences(args.text)
tokenizer = pretraining.load_tokenizer(args.tokenizer, sentences)
vocabulary = data.Vocabulary.from_tokenizer(tokenizer)
training, held_out = (
    data.MaskedLM(split, vocabulary, length=args.length)
    for split in pretraining.write_corpus(sentences, tokenizer)
)
sizes = {"group": mesh.dp, "batch_size": args.batch, "microbatch_size": 8, "trim": 8}
loader = data.Loader(training, steps=args.steps, **sizes)
validation = data.Loader(held_out, steps=2, shuffle=False, **sizes)

# 2. The model. Between its layers, the tp ranks each hold a share of the tokens.
config = models.BertConfig(
    vocab_size=vocabulary.size, hidden=64, layers=2, heads=4, ffn_hidden=256, max_positions=args.length
)
model = models.build(config, mesh=mesh, sequence_parallel=True)
pipeline = model.pipeline()
optimizer = data_parallel.DistributedOptimizer(
    model, torch.optim.AdamW, mesh=mesh, max_grad_norm=1.0, lr=3e-3
)
run = pretraining.start_metrics(mesh, loader)

# 3. The loop. The training loss is that of the masked tokens plus that of the pairs.
pretraining.validate(pipeline, validation, run)
for batch in loader:
    flops = model.flops(batch.num_samples, batch.num_tokens / batch.num_samples)
    with run.train_step(samples=batch.num_samples, tokens=batch.num_tokens, flops=flops):
        with optimizer.last_backward():
            result = pipeline.step(batch.microbatches, scale=optimizer.loss_scale / batch.num_targets)
        optimizer.step()
        optimizer.zero_grad()
    run.report(sums={"loss": result.loss})
pretraining.validate(pipeline, validation, run)
