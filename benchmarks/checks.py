"""The share of 1,000 training steps of a small model that goes to the checks between ranks."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

import parallel_core as pc
from benchmarks.harness import Bench, synchronize
from parallel_core import models
from parallel_core._weights.drift import ModelChecks
from parallel_core.data_parallel import DistributedOptimizer
from parallel_core.data_parallel.agreement import Agreement

CONFIG = models.DecoderConfig(vocab_size=1001, hidden=96, layers=2, heads=4, ffn_hidden=250)


def percent_in_checks(mesh: pc.Mesh, steps: int, *, ddp: bool) -> float:
    """Timed from inside, since two whole runs differ by more than the checks take. Waits for other ranks count."""
    spent = [0.0]

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = function(*args, **kwargs)
            spent[0] += time.perf_counter() - start
            return result

        return run

    model: nn.Module = models.build(CONFIG, mesh=mesh)
    optimizer: torch.optim.Optimizer
    if ddp:
        model = nn.parallel.DistributedDataParallel(model, process_group=mesh.dp_cp.process_group)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    else:
        optimizer = DistributedOptimizer(model, torch.optim.AdamW, mesh=mesh)
    ids = torch.arange(4 * 129, device=mesh.device).view(4, 129) + mesh.dp.rank
    with (
        patch.object(ModelChecks, "before_call", timed(ModelChecks.before_call)),
        patch.object(Agreement, "before_step", timed(Agreement.before_step)),
    ):
        start = time.perf_counter()
        for _ in range(steps):
            model(ids[:, :-1], targets=ids[:, 1:]).loss_sum.backward()
            optimizer.step()
            optimizer.zero_grad()
        synchronize(mesh.device)
        return 100 * spent[0] / (time.perf_counter() - start)


def main() -> None:
    bench = Bench("checks", __doc__)
    steps, size = 4 if bench.quick else 1000, bench.world.size
    data, tensor = pc.init_mesh(), pc.init_mesh(tp=size)
    shares = {
        f"DistributedOptimizer, dp={size}": percent_in_checks(data, steps, ddp=False),
        f"DistributedOptimizer, tp={size}": percent_in_checks(tensor, steps, ddp=False),
        f"DDP and AdamW, dp={size}": percent_in_checks(data, steps, ddp=True),
    }
    bench.record(
        f"Time in the checks: {steps} steps, 2 layers of hidden 96, 512 tokens a rank", shares, unit="%"
    )
    bench.target("The checks' largest share of the time, in %", max(shares.values()), at_most=0.5)
    bench.finish()


if __name__ == "__main__":
    main()
