"""The training jobs in the folder release-0.1, which the first release saved on 2 ranks. Never save them again.

Each was saved after two steps. `next-steps.json` has the loss and gradient norm of the three that it took next.
"""

import json
import sys
from pathlib import Path

import torch

import parallel_core as pc
from parallel_core import data, data_parallel, metrics, models, moe
from parallel_core import dist_checkpointing as ckpt

FOLDER = Path(__file__).parent / "release-0.1"
SIZES = {"vocab_size": 7, "hidden": 4, "layers": 1, "heads": 2, "ffn_hidden": 3}
COMMON = SIZES | {"hidden_dropout": 0.2, "attention_dropout": 0.2}
EXPERTS = models.MoEConfig(num_experts=3, top_k=2, shared_ffn_hidden=2, bias_rate=0.01)
# For each job, its model and the layout that saved it.
JOBS = {
    "dense": (models.DecoderConfig(**COMMON, kv_heads=1, qk_norm=True, tie_embeddings=True), {"tp": 2}),
    "experts": (models.DecoderConfig(**COMMON, moe=EXPERTS), {"ep": 2}),
    "bert": (models.BertConfig(**COMMON, max_positions=6), {}),
    "t5": (models.T5Config(**COMMON, decoder_layers=1, head_dim=2, buckets=4), {"pp": 2}),
}


def samples(name):
    rows = (torch.arange(11 * 7).view(11, 7) ** 2 // 5) % 7
    columns = {"input_ids": rows[:, :-1], "targets": rows[:, 1:]}
    if name == "bert":
        columns["pair_targets"] = rows[:, 0] % 2
    if name == "t5":
        columns["decoder_input_ids"] = rows[:, :-1]
    return [{key: column[index] for key, column in columns.items()} for index in range(len(rows))]


def start(name, mesh, *, seed):
    model = models.build(JOBS[name][0], mesh=mesh, seed=seed, dtype=torch.float64)
    groups = [
        {"params": [parameter for parameter in model.parameters() if parameter.ndim > 1]},
        {"params": [parameter for parameter in model.parameters() if parameter.ndim == 1], "lr": 0.003},
    ]
    optimizer = data_parallel.DistributedOptimizer(
        model, torch.optim.AdamW, mesh=mesh, param_groups=groups, max_grad_norm=1.0, lr=0.01
    )
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=5),
        "loader": data.Loader(samples(name), group=mesh.dp, batch_size=4, microbatch_size=2, steps=5),
        "run": metrics.RunMetrics(mesh=mesh),
    }


def train(state, mesh):
    """Yields the figures of each step."""
    model, optimizer, run = state["model"], state["optimizer"], state["run"]
    pipeline = model.pipeline()
    for batch in state["loader"]:
        with run.train_step(samples=batch.num_samples, tokens=batch.num_tokens):
            result = pipeline.step(batch.microbatches, scale=1 / batch.num_targets)
            optimizer.step()
            optimizer.zero_grad()
            state["scheduler"].step()
        if getattr(model.config, "moe", None):
            moe.update_biases(model, mesh=mesh)
        figures = run.report(sums={"loss": result.loss}, grad_norm=float(optimizer.grad_norm))
        yield {key: figures[key] for key in ("steps", "tokens", "loss", "grad_norm")}


def save(folder):
    next_steps = {}
    for name, (_, layout) in JOBS.items():
        mesh = pc.init_mesh(device="cpu", **layout)
        state = start(name, mesh, seed=0)
        steps = train(state, mesh)
        next(steps), next(steps)
        ckpt.save(folder / name, state, mesh=mesh)
        next_steps[name] = list(steps)
    if mesh.world.rank == 0:
        (folder / "next-steps.json").write_text(json.dumps(next_steps, indent=1) + "\n")


if __name__ == "__main__":
    save(Path(sys.argv[1]))
