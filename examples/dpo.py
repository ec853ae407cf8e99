"""Direct preference optimisation (Rafailov et al. 2023) of LoRA adapters, with the base model as the reference.

    torchrun --nproc-per-node 2 examples/dpo.py --pp 2
    torchrun --nproc-per-node 2 examples/dpo.py --cp 2 --model HuggingFaceTB/SmolLM2-135M-Instruct

The preferred answer is how a passage of Python's reference manual goes on; the other has its tokens in reverse.
The losses are the same at every layout.
"""

import argparse

import torch
import torch.nn.functional as F
from corpus import documents, read_text, tokenize_each

import parallel_core as pc
from parallel_core import data, data_parallel, lora, metrics, models

parser = argparse.ArgumentParser(
    description="Train a language model on pairs of a better and a worse answer."
)
parser.add_argument("--model", default="tiny", help="a hub name, a folder, or 'tiny'")
parser.add_argument("--tp", type=int, default=1, help="ranks that split each layer")
parser.add_argument("--cp", type=int, default=1, help="ranks that split each sequence")
parser.add_argument("--pp", type=int, default=1, help="ranks that hold different layers")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--pairs", type=int, default=8, help="pairs in each step, over all ranks")
parser.add_argument(
    "--beta", type=float, default=0.1, help="how strongly the reference holds the policy back"
)
parser.add_argument("--lr", type=float, default=1e-3)
args = parser.parse_args()

mesh = pc.init_mesh(tp=args.tp, cp=args.cp, pp=args.pp)
if args.model == "tiny":
    config = models.DecoderConfig(vocab_size=256, hidden=64, layers=2, heads=4, ffn_hidden=192)
    model = models.build(config, mesh=mesh).eval()  # Dropout would part the policy from its reference.
else:
    model = models.from_pretrained(args.model, mesh=mesh)
lora.apply(model, rank=8)
optimizer = data_parallel.DistributedOptimizer(model, torch.optim.AdamW, mesh=mesh, lr=args.lr)


def sample(prompt: torch.Tensor, answer: torch.Tensor) -> dict:
    """Only the answer has targets."""
    targets = F.pad(answer, (len(prompt) - 1, 0), value=-100)
    return {"input_ids": torch.cat([prompt, answer[:-1]]), "targets": targets}


def dpo_loss(output: models.ModelOutput, microbatch: dict) -> dict:
    """The two samples of a pair lie side by side."""
    ratios = data.sum_by_sample(output.log_probs - microbatch["reference"], microbatch)
    chosen, rejected = ratios.view(-1, 2).unbind(1)
    return {"loss": -F.logsigmoid(args.beta * (chosen - rejected)).sum(), "wins": (chosen > rejected).sum()}


passages = [torch.as_tensor(ids[:64]).long() for ids in tokenize_each(documents(read_text(None)), args.model)]
pairs = [
    (sample(ids[:16], ids[16:]), sample(ids[:16], ids[16:].flip(0))) for ids in passages if len(ids) > 24
]
loader = data.Loader(pairs, group=mesh.dp, batch_size=args.pairs, max_tokens=256, steps=args.steps)
reference, policy, run = model.pipeline(), model.pipeline(dpo_loss), metrics.RunMetrics(mesh=mesh)

for batch in loader:
    microbatches = [each | {"log_probs": True} for each in batch.microbatches]
    with lora.disabled(model):
        outputs = reference.evaluate(microbatches)
    microbatches = [
        each | {"reference": out.log_probs} for each, out in zip(microbatches, outputs, strict=True)
    ]
    result = policy.step(microbatches, scale=optimizer.loss_scale / args.pairs)
    optimizer.step()
    optimizer.zero_grad()
    figures = run.report(sums={"loss": result.loss, "wins": result.metrics["wins"]})
    if mesh.world.rank == 0:
        print(
            f"step {batch.step:3}  loss {figures['loss']:.4f}  preferred {figures['wins']:.0f} of {args.pairs}"
        )
