"""Tokenise text into token files on all ranks, and pretrain a small decoder on them with Muon.

    torchrun --nproc-per-node 2 examples/decoder.py --out tokens

`--optimizer adamw` trains the same model on the same batches, for comparison.
"""

import pretraining
import torch

import parallel_core as pc
from parallel_core import data, data_parallel, models

parser = pretraining.options("Pretrain a decoder with Muon across ranks.", steps=100, length=64)
parser.add_argument("--out", required=True, help="a folder for the token files, which all ranks can read")
parser.add_argument("--tokenizer", help="a hub name or a folder; by default, one is made from the text")
parser.add_argument("--optimizer", choices=["muon", "adamw"], default="muon")
parser.add_argument("--lr", type=float, default=0.02, help="the peak learning rate")
parser.add_argument("--warm-up", type=float, default=0.1, help="the share of the steps in which it rises")
parser.add_argument("--batch", type=int, default=16, help="rows in each step, over all ranks")
parser.add_argument("--hidden", type=int, default=64)
args = parser.parse_args()
mesh = pc.init_mesh(tp=args.tp, pp=args.pp)

# 1. The data. Each rank writes some of the shards, and a tenth of each is held out.
sentences = pretraining.read_sentences(args.text)
tokenizer = pretraining.load_tokenizer(args.tokenizer, sentences)
splits = [shard.split([9, 1]) for shard in pretraining.write_shards(sentences, tokenizer, args.out, mesh)]
training, held_out = (
    data.Blend([data.CausalLM(part, length=args.length) for part in parts])
    for parts in zip(*splits, strict=True)
)
sizes = {"group": mesh.dp, "batch_size": args.batch, "microbatch_size": 8}
loader = data.Loader(training, steps=args.steps, **sizes)
validation = data.Loader(held_out, steps=-(-len(held_out) // args.batch), shuffle=False, **sizes)

# 2. The model and the optimizer. With match_rms_adamw, one rate suits both the matrices and AdamW's parameters.
widths = {"vocab_size": tokenizer.get_vocab_size(), "hidden": args.hidden, "ffn_hidden": 3 * args.hidden}
model = models.build(models.DecoderConfig(**widths, layers=2, heads=4), mesh=mesh)
pipeline = model.pipeline()
if args.optimizer == "muon":
    kind = data_parallel.Muon
    options = {"adjust_lr_fn": "match_rms_adamw", "adamw_betas": (0.9, 0.95), "qk_clip": 100}
else:
    kind, options = torch.optim.AdamW, {"betas": (0.9, 0.95)}
optimizer = data_parallel.DistributedOptimizer(
    model,
    kind,
    mesh=mesh,
    param_groups=data_parallel.weight_decay_groups(model),
    max_grad_norm=1.0,
    skip_grad_norm=100.0,
    lr=args.lr,
    weight_decay=0.1,
    **options,
)
warm_up = max(int(args.steps * args.warm_up), 1)  # Then the rate falls to 0, in a straight line.
scheduler = torch.optim.lr_scheduler.LambdaLR(
    optimizer, lambda step: min((step + 1) / warm_up, (args.steps - step) / max(args.steps - warm_up, 1))
)
run = pretraining.start_metrics(mesh, loader)

# 3. The loop.
for batch in loader:
    with run.train_step(samples=batch.num_samples, tokens=batch.num_tokens):
        with optimizer.last_backward():
            result = pipeline.step(batch.microbatches, scale=optimizer.loss_scale / batch.num_targets)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    run.report(sums={"loss": result.loss})
run.report(validation_loss=models.validation_loss(model, validation))
