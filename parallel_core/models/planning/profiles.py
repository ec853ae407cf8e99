"""What one microbatch costs on a stage: measured on the meta device, or put together from its layers'."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from parallel_core._autograd.grad_owners import accumulated_grad, owner_of
from parallel_core._autograd.weight_grads import WeightGradQueue
from parallel_core.models.planning.clock import Clock
from parallel_core.models.planning.device import Meter
from parallel_core.pipeline_parallel.runtime import boundary

Tensors = dict[str, Tensor]


class Pass(NamedTuple):
    """One pass of one microbatch. Its bytes include what the earlier passes have left.

    Attributes:
        peak: The most that it holds, with its input.
        left: What it leaves for the next pass, without its output.
        seconds: Its time on the device, by part.
        host_seconds: The time that launching it takes. It is no faster than that.
    """

    peak: int
    left: int
    flops: int
    seconds: Mapping[str, float]
    host_seconds: float = 0

    @property
    def time(self) -> float:
        return max(sum(self.seconds.values()), self.host_seconds)


class Profile(NamedTuple):
    """A stage's passes. Where backward is not split, `input_grad` is all of it."""

    forward: Pass
    backward: Pass
    input_grad: Pass
    weight_grad: Pass
    output_bytes: int

    def unsplit(self) -> Profile:
        return self._replace(input_grad=self.backward, weight_grad=Pass(0, 0, 0, {}))


def empty_like(output: Tensors, *_: object) -> Tensors:
    return {name: torch.empty_like(x, requires_grad=x.requires_grad) for name, x in output.items()}


def measure(
    stage: nn.Module,
    previous: Tensors | None,
    microbatch: Tensors,
    meter: Meter,
    clock: Clock,
    *,
    split: bool,
    at_once: Collection[int] = (),
) -> tuple[Tensors, Profile]:
    """Run a stage as the executor does. Returns tensors like its output, too."""
    for parameter in stage.parameters():
        accumulated_grad(parameter)  # A bucket is cleared once in a step, and not for each microbatch.

    def passes(queue: WeightGradQueue) -> tuple[Tensors, Pass, Pass, Pass]:
        base = meter.held

        def timed(work: Callable[[], object]) -> Pass:
            meter.peak, flops = meter.held, meter.flops
            clock.lap()
            with clock.started():
                work()
            return Pass(meter.peak - base, meter.held - base, meter.flops - flops, *clock.lap())

        def forward() -> None:
            value = None
            if previous is not None:
                value, state["grads"] = boundary.enter(*boundary.flatten(empty_like(previous), training=True))
            output = stage(value, microbatch)
            state["roots"] = {name: get_gradient_edge(x) for name, x in output.items() if x.requires_grad}
            state["forms"] = {name: (x.shape, x.dtype) for name, x in output.items()}

        def backward() -> None:
            roots, like = state["roots"], outputs()
            names = ["loss"] if "loss" in roots else list(roots)
            torch.autograd.backward([roots[name] for name in names], [like[name].detach() for name in names])
            state["grads"].clear()

        def outputs() -> Tensors:
            return {
                name: torch.empty(shape, dtype=dtype, device="meta", requires_grad=name in state["roots"])
                for name, (shape, dtype) in state["forms"].items()
            }

        state: dict[str, Any] = {"grads": []}
        with queue.collecting():
            first, second = timed(forward), timed(backward)
        third = timed(queue.run)
        for parameter in stage.parameters():
            if owner_of(parameter) is None:
                parameter.grad = None
        return outputs(), first, second, third

    output, forward, backward, _ = passes(WeightGradQueue(defer=False))
    profile = Profile(forward, backward, backward, backward, sum(x.nbytes for x in output.values())).unsplit()
    if split:
        _, _, input_grad, weight_grad = passes(WeightGradQueue(at_once=at_once))
        profile = profile._replace(input_grad=input_grad, weight_grad=weight_grad)
    return output, profile


def total_seconds(passes: Iterable[Pass]) -> dict[str, float]:
    total: defaultdict[str, float] = defaultdict(float)
    for each in passes:
        for part, seconds in each.seconds.items():
            total[part] += seconds
    return dict(total)


def difference(more: Pass, less: Pass) -> Profile:
    """The profile of what one forward does beyond another."""
    kept, nothing = max(0, more.left - less.left), Pass(0, 0, 0, {})
    seconds = {part: max(0, time - less.seconds.get(part, 0)) for part, time in more.seconds.items()}
    forward = Pass(kept, kept, 0, seconds, max(0, more.host_seconds - less.host_seconds))
    return Profile(forward, nothing, nothing, nothing, 0)


def joined(units: Sequence[Profile]) -> Profile:
    """The profile of a stage that runs these one after another."""
    kept_before = list(accumulate((unit.forward.left for unit in units), initial=0))[:-1]
    output_bytes = units[-1].output_bytes

    def together(passes: Sequence[Pass], beside: Iterable[int]) -> Pass:
        peak = max(each.peak + others for each, others in zip(passes, beside, strict=True))
        left, flops = sum(each.left for each in passes), sum(each.flops for each in passes)
        return Pass(peak, left, flops, total_seconds(passes), sum(each.host_seconds for each in passes))

    def backwards(passes: Sequence[Pass]) -> Pass:
        # The gradient that came in stays until the whole stage is done.
        later = list(accumulate((each.left for each in passes[:0:-1]), initial=output_bytes))[::-1]
        later[-1] = 0
        return together(passes, map(sum, zip(kept_before, later, strict=True)))

    waiting_before = list(accumulate((unit.input_grad.left for unit in units), initial=0))[:-1]
    return Profile(
        together([unit.forward for unit in units], kept_before),
        backwards([unit.backward for unit in units]),
        backwards([unit.input_grad for unit in units]),
        together([unit.weight_grad for unit in units], waiting_before),
        output_bytes,
    )
