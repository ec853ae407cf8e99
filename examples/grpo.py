"""GRPO (Shao et al. 2024) on a toy task: given a digit, count down to 0. A copy at another layout writes the answers.

    torchrun --nproc-per-node 2 examples/grpo.py --tp 2
    torchrun --nproc-per-node 4 examples/grpo.py --pp 2 --rollout-ranks 2 --rollout-tp 2

The rewards and losses are those of one process.
"""

import argparse
import os

import torch
import torch.distributed as dist

import parallel_core as pc
from parallel_core import data, data_parallel, models

parser = argparse.ArgumentParser(description="Teach a tiny model to count down, by GRPO.")
parser.add_argument("--tp", type=int, default=1)
parser.add_argument("--pp", type=int, default=1)
parser.add_argument("--rollout-tp", type=int, default=1)
parser.add_argument(
    "--rollout-ranks", type=int, default=0, help="ranks that only generate; by default all do both"
)
parser.add_argument("--steps", type=int, default=30)
args = parser.parse_args()
DIGITS, ANSWERS, TEMPERATURE, CLIP, ENTROPY_BONUS = 8, 16, 1.2, 0.2, 0.01

ranks = range(int(os.environ.get("WORLD_SIZE", 1)))
trainers = pc.init_mesh(tp=args.tp, pp=args.pp, ranks=ranks[: len(ranks) - args.rollout_ranks])
generators = pc.init_mesh(tp=args.rollout_tp, ranks=ranks[-args.rollout_ranks :])
config = models.DecoderConfig(vocab_size=DIGITS, hidden=32, layers=2, heads=4, ffn_hidden=64)
policy = models.build(config, mesh=trainers) if trainers else None
rollout = models.build(config, mesh=generators) if generators else None
prompts = torch.arange(1, DIGITS).repeat_interleave(ANSWERS)[:, None]


def generate(step: int) -> list[torch.Tensor]:
    """Every prompt with a sampled answer, up to its first 0. All ranks get all of them."""
    rows = torch.zeros(len(prompts), 1 + DIGITS, dtype=torch.int64, device=(trainers or generators).device)
    if rollout is not None:
        mine = torch.arange(len(prompts))[generators.dp.rank :: generators.dp.size]
        settings = {"do_sample": True, "temperature": TEMPERATURE, "eos_token_id": 0, "seed": step}
        tokens = models.generate(rollout, prompts[mine], max_new_tokens=DIGITS, sample_ids=mine, **settings)
        rows[mine, : tokens.shape[1]] = tokens
    if dist.is_initialized():
        dist.all_reduce(rows, dist.ReduceOp.MAX)
    return [row[: 1 + int(row.count_nonzero())] for row in rows.cpu()]


def clipped_loss(output: models.ModelOutput, microbatch: dict) -> dict[str, torch.Tensor]:
    ratio = (output.log_probs - microbatch["old_log_probs"].to(trainers.device)).exp()
    advantages = microbatch["advantages"].to(trainers.device)
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages).sum()
    return {"loss": -gain - ENTROPY_BONUS * output.entropy.sum()}


def train(rows: list[torch.Tensor], rewards: torch.Tensor) -> float:
    """Two steps on these answers, each judged against the others to its prompt. Returns the second's loss."""
    groups = rewards.view(-1, ANSWERS)
    advantages = ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)).flatten()
    samples = [
        {"input_ids": row[:-1], "targets": row[1:], "advantages": advantage.expand(len(row) - 1)}
        for row, advantage in zip(rows, advantages, strict=True)
    ]
    batch = data.pack(samples, group=trainers.dp, max_tokens=256)
    microbatches = [each | {"temperature": TEMPERATURE, "log_probs": True} for each in batch.microbatches]
    olds = scoring.evaluate(microbatches)
    microbatches = [each | old | {"entropy": True} for each, old in zip(microbatches, olds, strict=True)]
    for _ in range(2):
        with optimizer.last_backward():
            loss = training.step(microbatches, scale=1 / batch.num_targets).loss
        optimizer.step()
        optimizer.zero_grad()
    if trainers.dp.size > 1:
        dist.all_reduce(loss, group=trainers.dp.process_group)
    return float(loss)


if policy is not None:
    training = policy.pipeline(clipped_loss)
    scoring = policy.pipeline(lambda output, _: {"old_log_probs": output.log_probs})
    optimizer = data_parallel.DistributedOptimizer(policy, torch.optim.AdamW, mesh=trainers, lr=3e-3)

for step in range(1, args.steps + 1):
    pc.copy_weights(policy, rollout)
    rows = generate(step)
    if policy is not None:
        # The share of an answer's digits that are one less than the digit before.
        rewards = torch.stack([(row.diff() == -1).float().mean() for row in rows])
        loss = train(rows, rewards)
        if trainers.world.rank == 0:
            print(f"step {step:3}  reward {rewards.mean():.4f}  loss {loss:.6f}", flush=True)
