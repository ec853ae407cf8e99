"""Each kernel, forward and backward, beside Liger, torch.compile and eager torch; and the optimizer's pass.

"Share of copy" is the least traffic that the operation needs, over its time, over the bandwidth of a plain
copy. On a CPU this times the torch twins, and the targets, which are for GPUs, stay unmeasured.
"""

from __future__ import annotations

import argparse
import statistics
import traceback
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

import parallel_kernels as kernels
from benchmarks.harness import Bench, Contender, peer
from benchmarks.kernel_cases import CASES, AdamWPass, Case, Function, Shape
from benchmarks.workloads import Answers, compiled, require_liger, require_same, samples

# In bf16, five times the 50 MB of an H100's L2 cache, and twice a CPU's usual 32 MB.
_ELEMENTS = {"cuda": 2**27, "cpu": 2**25}
_QUICK_WIDTH = 768
_TOLERANCE = 0.03


@dataclass(frozen=True)
class Result:
    """Our share of the copy bandwidth and our time over the best peer's, for one shape and direction."""

    title: str
    forward: bool
    share: float
    ratio: float | None


class Passes:
    """Forward and backward on fresh copies of one set of inputs, since Liger overwrites what it is given."""

    def __init__(self, case: Case, shape: Shape) -> None:
        self._together = case.gradient_in_forward
        self._inputs = case.inputs(shape)
        self._fresh_inputs(gradients=False)
        self._forward(case.eager)
        # A loss gets the gradient 1, for which Liger has a shortcut.
        self._grads = [torch.randn_like(out) if out.ndim else torch.ones_like(out) for out in self._outputs]

    def contender(self, function: Function, *, forward: bool) -> Contender:
        if forward:
            return Contender(
                partial(self._forward, function), partial(self._fresh_inputs, not self._together)
            )

        def setup() -> None:
            self._fresh_inputs(gradients=True)
            if not self._together:
                self._forward(function)
            self._given = [grad.clone() for grad in self._grads]

        def run() -> Any:
            if self._together:
                self._forward(function)
            leaves = [x for x in self._args if x.requires_grad]
            return torch.autograd.grad(
                self._outputs,
                leaves,
                [g.to(o.dtype) for g, o in zip(self._given, self._outputs, strict=True)],
            )

        return Contender(run, setup)

    def answers(self, function: Function) -> Answers:
        forward, backward = (self.contender(function, forward=which) for which in (True, False))
        forward.setup()
        found = {f"output {i}": samples(out) for i, out in enumerate(forward.run())}
        backward.setup()
        return found | {f"gradient {i}": samples(grad) for i, grad in enumerate(backward.run())}

    def _fresh_inputs(self, gradients: bool) -> None:
        self._outputs: tuple[Tensor, ...] = ()
        self._args = [x.detach().clone().requires_grad_(gradients and x.requires_grad) for x in self._inputs]

    def _forward(self, function: Function) -> tuple[Tensor, ...]:
        result = function(*self._args)
        self._outputs = result if isinstance(result, tuple) else (result,)
        return self._outputs


def copy_bandwidth(bench: Bench, elements: int) -> float:
    """Bytes read and written in a second."""
    source = torch.ones(elements, dtype=torch.bfloat16, device=bench.device)
    moved, copy = 2 * source.nbytes, partial(torch.empty_like(source).copy_, source)
    timing = bench.time(
        f"Copy of {source.nbytes / 1e6:,.1f} MB",
        {"copy": copy},
        columns=lambda _, seconds: {"GB/s": moved / seconds / 1e9},
        device_only=True,
    )
    return moved / timing.median()


def _in_fp32(function: Function, *args: Tensor) -> Any:
    """bf16 is no reference: on a CPU, torch's LayerNorm gets its weight's gradient 7% wrong in it."""
    return function(*(x.float() if x.is_floating_point() else x for x in args))


def time_case(bench: Bench, case: Case, shape: Shape, title: str, bandwidth: float) -> list[Result]:
    torch.compiler.reset()  # Or the cases would use up the recompilations allowed to a shared function.
    passes = Passes(case, shape)
    expected = passes.answers(partial(_in_fp32, case.eager))

    def checked(function: Function) -> Function:
        if function is case.liger:
            require_liger(bench.device)
        answers = passes.answers(function)
        require_same(answers, {} if case.random else expected, _TOLERANCE)
        return function

    checked(case.ours)
    functions = {
        "Liger": case.liger,
        "torch.compile": compiled(case.eager, quick=bench.quick),
        "eager": case.eager,
    }
    peers = {name: peer(partial(checked, function)) for name, function in functions.items() if function}
    backend = kernels.backend_for(shape.normal(1))

    def time_direction(forward: bool) -> Result:
        together = case.gradient_in_forward and not forward
        count = sum(case.passes) if together else case.passes[not forward]
        at_copy_speed = count * shape.rows * shape.width * shape.dtype.itemsize / bandwidth
        make = partial(passes.contender, forward=forward)
        contenders = {f"parallel-core ({backend})": make(case.ours)}
        contenders |= {name: peer(partial(make, c.run)) if c.run else c for name, c in peers.items()}
        name = f"{title}, {'forward' if forward else 'forward and backward' if together else 'backward'}"
        timing = bench.time(
            name,
            contenders,
            repeats=20 if bench.device.type == "cuda" else 5,
            warmup=1,
            columns=lambda _, seconds: {"share of copy": at_copy_speed / seconds},
            device_only=True,
        )
        return Result(name, forward, at_copy_speed / timing.median(), timing.ratio())

    return [time_direction(True), time_direction(False)]


def time_optimizer(bench: Bench, elements: int, title: str, bandwidth: float) -> Result:
    """Each share is of the contender's own least traffic, since torch's step alone does less than ours."""
    case = AdamWPass(elements, getattr(torch, bench.args.dtype), bench.device)
    expected = {"masters": samples(case.first_step(case.torch_whole))}
    require_same({"masters": samples(case.first_step(case.ours))}, expected, 1e-3)
    alone = "torch's fused AdamW alone"
    timing = bench.time(
        title,
        {
            f"parallel-core ({kernels.backend_for(case.grad)})": case.ours,
            "torch's fused AdamW and a cast": peer(lambda: case.torch_whole),
            alone: Contender(case.torch_alone, role="reference", note="no clipping, and no 16-bit weights"),
        },
        repeats=20 if bench.device.type == "cuda" else 5,
        warmup=1,
        columns=lambda name, seconds: {
            "share of copy": (28 * elements if name == alone else case.least_bytes) / bandwidth / seconds
        },
        device_only=True,
    )
    return Result(title, True, case.least_bytes / bandwidth / timing.median(), timing.ratio())


def judge(bench: Bench, results: list[Result]) -> None:
    for direction, least in (("forward", 0.85), ("backward", 0.75)):
        some = [result for result in results if result.forward == (direction == "forward")]
        worst = min(some, key=lambda result: result.share, default=None)
        where = f" ({worst.title})" if worst else ""
        bench.target(f"Lowest {direction} share of copy{where}", worst and worst.share, at_least=least)
    compared = [result for result in results if result.ratio]
    worst = max(compared, key=lambda result: result.ratio, default=None)
    where = f" ({worst.title})" if worst else ""
    bench.target(f"Highest time over the best peer's{where}", worst and worst.ratio, at_most=1.03)
    gains = [1 / result.ratio for result in compared if result.share * result.ratio < 0.8]
    bench.target(
        "Geometric mean of speed over the best peer's, where that is below 0.8 of copy",
        statistics.geometric_mean(gains) if gains else None,
        at_least=1.15,
    )


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    bench = Bench("kernel_speed", __doc__, parser)
    on_gpu = bench.device.type == "cuda"
    elements = 4 * _QUICK_WIDTH if bench.quick else _ELEMENTS[bench.device.type]
    bandwidth = copy_bandwidth(bench, elements)
    # Every kernel gets its first width before any gets a second, in case the time runs out.
    rounds = list(zip_longest(*([(case, width) for width in case.widths] for case in CASES)))
    shapes = list(filter(None, sum(rounds if on_gpu and not bench.quick else rounds[:1], ())))
    results, failures, optimizer = [], [], None
    # An element takes 18 bytes here, so a quarter as many are still far more than the caches hold.
    title = f"AdamW's pass: {elements // 4:,} parameters, {bench.args.dtype}"
    if bench.wants(title):
        try:
            optimizer = time_optimizer(bench, elements // 4, title, bandwidth)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)
            failures.append(error)
    for case, width in shapes:
        width = _QUICK_WIDTH if bench.quick else width
        rows = 1 << (elements // width - 1).bit_length()
        title = f"{case.name}: {rows:,} × {width:,}, {bench.args.dtype}"
        if not bench.wants(title):
            continue
        shape = Shape(rows, width, getattr(torch, bench.args.dtype), bench.device)
        try:
            results += time_case(bench, case, shape, title, bandwidth)
        except Exception as error:  # One broken kernel must not cost the figures of the others.
            error.add_note(title)
            traceback.clear_frames(error.__traceback__)
            failures.append(error)
    bench.target("Shapes timed", len(results) // 2, at_least=len(shapes))
    bench.target(
        "The optimizer's share of copy", optimizer.share if optimizer and on_gpu else None, at_least=0.9
    )
    judge(bench, results if on_gpu or bench.quick else [])
    bench.finish()
    if failures:
        raise ExceptionGroup("Some of our kernels failed", failures)


if __name__ == "__main__":
    main()
