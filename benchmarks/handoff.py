"""Handing weights to another layout, and planning that for a large job."""

from __future__ import annotations

import json
import time
from types import SimpleNamespace
from typing import Any

import torch

import parallel_core as pc
from benchmarks.handoff_planning import NOTHING, records
from benchmarks.harness import Bench, Contender
from parallel_core import models
from parallel_core._weights.handoff import _Plan
from parallel_core._weights.inventory import match

TRAINERS: dict[str, dict[str, Any]] = {
    "tp=4, pp=8, dp=24": {"tp": 4, "pp": 8, "dp": 24},
    "FSDP2 over 768": {"tp": 1, "pp": 1, "dp": 768, "fsdp": True},
}


def planning_seconds(trainer: dict[str, Any]) -> float:
    """Rank 0's matching, and then the routes of one rollout rank."""
    reports = [(text, NOTHING) for text in records(layers=80, **trainer)]
    reports += [(NOTHING, text) for text in records(tp=8, pp=1, dp=32, layers=80)]
    group: Any = SimpleNamespace(rank=1023, size=1024)
    start = time.perf_counter()
    _Plan(json.loads(json.dumps(match(reports, trainable_only=False))), group, torch.device("meta"))
    return time.perf_counter() - start


def main() -> None:
    bench = Bench("handoff", __doc__)
    size, hidden = bench.world.size, 32 if bench.quick else 768
    config = models.DecoderConfig(vocab_size=8000, hidden=hidden, layers=8, heads=8, ffn_hidden=3 * hidden)
    source = models.build(config, mesh=pc.init_mesh(tp=size))
    target = models.build(config, mesh=pc.init_mesh(pp=size), dtype=torch.bfloat16, seed=1)
    millions = sum(p.numel() for p in models.build(config, device="meta").parameters()) / 1e6
    whole = Contender(lambda: pc.load_full_state_dict(target, pc.full_state_dict(source)), role="peer")
    timing = bench.time(
        f"{millions:.0f}M parameters from fp32 at tp={size} to bf16 at pp={size}",
        {
            "copy_weights": Contender(lambda: pc.copy_weights(source, target)),
            "whole tensors on every rank": whole,
        },
    )
    bench.target("Time over that through whole tensors", timing.ratio(), at_most=0.5)
    trainers = {} if bench.quick or bench.world.rank else TRAINERS
    seconds = {name: planning_seconds(trainer) for name, trainer in trainers.items()}
    bench.record("Planning 70B parameters from 768 ranks to 256 others at tp=8", seconds, unit="seconds")
    bench.target("Seconds to plan", max(seconds.values(), default=None), at_most=10)
    bench.finish()


if __name__ == "__main__":
    main()
