"""`linear_cross_entropy`, forward and backward, beside a linear and an fp32 `F.cross_entropy`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

import parallel_kernels as kernels
from benchmarks.harness import Bench, Contender, peer
from benchmarks.memory import peak_bytes
from benchmarks.workloads import Workload, forward_backward, require_liger, training_dtype

# Tokens, hidden and classes. A CPU gets a quarter of each, which keeps the tensors' proportions.
_SIZES = {"cuda": (8192, 2048, 128256), "cpu": (2048, 512, 32064), "quick": (32, 16, 96)}
_TIME_TARGETS = {"mean": 1.05, "none": 1.4, "sum": 1.05}
_PLAIN = "linear + F.cross_entropy"
_TOLERANCE = 0.03


def _plain(hidden: Tensor, weight: Tensor, target: Tensor, *, reduction: str) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), target, reduction=reduction)


def time_reduction(bench: Bench, title: str, reduction: str, tokens: int, width: int, classes: int) -> None:
    placed = {"device": bench.device, "dtype": training_dtype(bench.device)}
    hidden = torch.randn(tokens, width, **placed).requires_grad_()
    weight = (torch.randn(classes, width, **placed) * width**-0.5).requires_grad_()
    target = torch.randint(classes, (tokens,), device=bench.device)

    def workload(loss_of: Callable[..., Tensor]) -> Workload:
        def step() -> dict[str, Tensor]:
            loss = loss_of(hidden, weight, target, reduction=reduction)
            loss.backward(torch.ones_like(loss))
            return {"loss": loss, "hidden gradient": hidden.grad, "weight gradient": weight.grad}

        return forward_backward(step, [hidden, weight])

    def liger() -> Contender:
        require_liger(bench.device)
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        return workload(liger_fused_linear_cross_entropy).checked(expected, _TOLERANCE)

    plain = workload(_plain)
    expected = plain.answers()
    contenders = {
        "parallel-core": workload(kernels.linear_cross_entropy).checked(expected, _TOLERANCE),
        _PLAIN: replace(plain.contender, role="peer"),
        "Liger": peer(liger),
    }
    peak = cache(lambda name: peak_bytes(contenders[name], bench.device))
    timing = bench.time(
        title,
        contenders,
        repeats=10 if bench.device.type == "cuda" else 5,
        warmup=0,  # The comparisons have run each of them once.
        columns=lambda name, _: {"peak MB": peak(name) / 1e6},
    )
    versus = f"over the plain form's, reduction={reduction}"
    bench.target(f"Time {versus}", timing.ratio(over=_PLAIN), at_most=_TIME_TARGETS[reduction])
    bench.target(f"Peak memory {versus}", peak("parallel-core") / peak(_PLAIN), at_most=0.25)


def main() -> None:
    bench = Bench("linear_loss", __doc__)
    sizes = _SIZES["quick" if bench.quick else bench.device.type]
    dtype = str(training_dtype(bench.device)).removeprefix("torch.")
    for reduction in _TIME_TARGETS:
        title = "{:,} tokens, hidden {:,}, {:,} classes, {}, reduction={}".format(*sizes, dtype, reduction)
        if bench.wants(title):
            time_reduction(bench, title, reduction, *sizes)
    bench.finish()


if __name__ == "__main__":
    main()
