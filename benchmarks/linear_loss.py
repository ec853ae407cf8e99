"""The chunked cross entropy, entropy and KL divergence, forward and backward, beside plain torch and Liger."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import parallel_kernels as kernels
from benchmarks.harness import Bench, Contender, Timing, peer
from benchmarks.memory import peak_bytes
from benchmarks.workloads import Workload, forward_backward, require_liger, training_dtype

# Tokens, hidden and classes. A CPU gets a quarter of each, which keeps the tensors' proportions.
_SIZES = {"cuda": (8192, 2048, 128256), "cpu": (2048, 512, 32064), "quick": (32, 16, 96)}
_TIME_TARGETS = {"mean": 1.05, "none": 1.4, "sum": 1.05}
_PLAIN = "linear + F.cross_entropy"
_TOLERANCE = 0.03
_TEMPERATURE = 0.8


def _plain(hidden: Tensor, weight: Tensor, target: Tensor, *, reduction: str) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), target, reduction=reduction)


def _inputs(bench: Bench, tokens: int, width: int, classes: int) -> tuple[Tensor, Tensor, Tensor]:
    placed = {"device": bench.device, "dtype": training_dtype(bench.device)}
    hidden = torch.randn(tokens, width, **placed).requires_grad_()
    weight = (torch.randn(classes, width, **placed) * width**-0.5).requires_grad_()
    return hidden, weight, torch.randint(classes, (tokens,), device=bench.device)


def _measure(
    bench: Bench, title: str, contenders: dict[str, Contender]
) -> tuple[Timing, Callable[[str], int]]:
    peak = cache(lambda name: peak_bytes(contenders[name], bench.device))
    timing = bench.time(
        title,
        contenders,
        repeats=10 if bench.device.type == "cuda" else 5,
        warmup=0,  # The comparisons have run each of them once.
        columns=lambda name, _: {"peak MB": peak(name) / 1e6},
    )
    return timing, peak


def time_reduction(bench: Bench, title: str, reduction: str, tokens: int, width: int, classes: int) -> None:
    hidden, weight, target = _inputs(bench, tokens, width, classes)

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
    timing, peak = _measure(bench, title, contenders)
    versus = f"over the plain form's, reduction={reduction}"
    bench.target(f"Time {versus}", timing.ratio(over=_PLAIN), at_most=_TIME_TARGETS[reduction])
    bench.target(f"Peak memory {versus}", peak("parallel-core") / peak(_PLAIN), at_most=0.25)


def _plain_policy(hidden: Tensor, weight: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    logs = (F.linear(hidden, weight).float() / _TEMPERATURE).log_softmax(-1)
    return logs.gather(1, target[:, None])[:, 0], -(logs.exp() * logs).sum(-1)


def _policy(hidden: Tensor, weight: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    options: dict[str, Any] = {"temperature": _TEMPERATURE, "log_probs": True, "entropy": True}
    return kernels.linear_cross_entropy(hidden, weight, target, **options)[1:3]


def _liger_policy(hidden: Tensor, weight: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    from liger_kernel.ops import LigerFusedLinearScaledCrossEntropyFunction as Function

    losses, entropy = Function.apply(hidden, weight, target, temperature=_TEMPERATURE, return_entropy=True)
    return -losses, entropy


def _plain_kl(hidden: Tensor, weight: Tensor, teacher_hidden: Tensor, teacher_weight: Tensor) -> Tensor:
    pairs = (hidden, weight), (teacher_hidden, teacher_weight)
    student, teacher = ((F.linear(*pair).float() / _TEMPERATURE).log_softmax(-1) for pair in pairs)
    return F.kl_div(student, teacher, reduction="batchmean", log_target=True)


def _liger_kl(*operands: Tensor) -> Tensor:
    """Its generalised Jensen-Shannon divergence at 0. Its `kl_div` takes the teacher's whole probabilities."""
    from liger_kernel.transformers.functional import liger_fused_linear_jsd

    return liger_fused_linear_jsd(*operands, jsd_beta=0.0, temperature=_TEMPERATURE)


def time_post_training(bench: Bench, title: str, kind: str, tokens: int, width: int, classes: int) -> None:
    hidden, weight, target = _inputs(bench, tokens, width, classes)
    rest: Sequence[Tensor] = [target]
    forms: Sequence[Callable[..., Any]] = _policy, _plain_policy, _liger_policy
    if kind == "KL divergence":
        rest = [x.detach() for x in _inputs(bench, tokens, 2 * width, classes)[:2]]
        forms = partial(kernels.linear_kl_divergence, temperature=_TEMPERATURE), _plain_kl, _liger_kl

    def workload(form: Callable[..., Any], *operands: Tensor) -> Workload:
        def step() -> dict[str, Tensor]:
            result = form(hidden, weight, *operands)
            result = result if isinstance(result, Tensor) else torch.stack(result)
            result.sum().backward()
            return {"result": result, "hidden gradient": hidden.grad, "weight gradient": weight.grad}

        return forward_backward(step, [hidden, weight])

    ours, plain, ligers = (workload(form, *rest) for form in forms)
    expected = plain.answers()

    def liger() -> Contender:
        require_liger(bench.device)
        return ligers.checked(expected, _TOLERANCE)

    contenders = {
        "parallel-core": ours.checked(expected, _TOLERANCE),
        "plain torch": replace(plain.contender, role="peer"),
        "Liger": peer(liger),
    }
    timing, peak = _measure(bench, title, contenders)
    floor = peak_bytes(workload(kernels.linear_cross_entropy, target).contender, bench.device)
    bench.target(f"Time over the plain form's, {kind}", timing.ratio(over="plain torch"), at_most=1.4)
    bench.target(
        f"Peak memory over the chunked cross entropy's, {kind}", peak("parallel-core") / floor, at_most=2
    )


def main() -> None:
    bench = Bench("linear_loss", __doc__)
    sizes = _SIZES["quick" if bench.quick else bench.device.type]
    dtype = str(training_dtype(bench.device)).removeprefix("torch.")
    case = "{:,} tokens, hidden {:,}, {:,} classes, {}".format(*sizes, dtype)
    for reduction in _TIME_TARGETS:
        if bench.wants(title := f"{case}, reduction={reduction}"):
            time_reduction(bench, title, reduction, *sizes)
    for kind in ("entropy", "KL divergence"):
        if bench.wants(title := f"{case}, {kind}"):
            time_post_training(bench, title, kind, *sizes)
    bench.finish()


if __name__ == "__main__":
    main()
