"""A step of residual MLP blocks under each schedule, beside torch.distributed.pipelining."""

from __future__ import annotations

import time
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import parallel_core as pc
from benchmarks.harness import Bench, Contender, peer
from benchmarks.workloads import seeded, weight
from parallel_core import pipeline_parallel as pp

# Ours, and the class of torch's that runs the same schedule. The others have no twin there.
_TWINS = {
    "gpipe": "ScheduleGPipe",
    "1f1b": "Schedule1F1B",
    "interleaved": "ScheduleInterleaved1F1B",
    "zero_bubble": None,
    "zero_bubble x2": "ScheduleInterleavedZeroBubble",
    "zero_bubble_v": "ScheduleZBVZeroBubble",
}


class _Blocks(nn.Module):
    def __init__(self, indices: range, hidden: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleDict()
        for index in indices:
            layers = nn.Linear(hidden, 4 * hidden), nn.GELU(), nn.Linear(4 * hidden, hidden)
            self.blocks[str(index)] = nn.Sequential(*layers)
        self.load_state_dict({name: weight(name, *old.shape) for name, old in self.state_dict().items()})

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks.values():
            x = x + block(x)
        return x


def _loss(output: Tensor, target: Tensor) -> Tensor:
    return (output - target).square().mean()


def _shapes(stage: int, microbatch: tuple[Tensor, Tensor]) -> Tensor:
    """Declared, as torch's pipelines fix theirs."""
    return torch.empty_like(microbatch[0], device="meta", requires_grad=True)


class _Stage(nn.Module):
    def __init__(self, blocks: _Blocks, *, last: bool) -> None:
        super().__init__()
        self.blocks, self.last = blocks, last

    def forward(self, previous: Tensor | None, microbatch: tuple[Tensor, Tensor]) -> Tensor:
        output = self.blocks(microbatch[0] if previous is None else previous)
        return _loss(output, microbatch[1]) if self.last else output


class _Case:
    """The same weights and data for every contender. Each is checked against one process before it is timed."""

    def __init__(self, mesh: pc.Mesh, hidden: int, tokens: int, count: int) -> None:
        self.mesh, self.hidden, self.count, self.layers = mesh, hidden, count, 2 * mesh.pp.size
        self.x, self.y = (seeded(name, count * tokens, hidden).to(mesh.device) for name in "xy")
        self.microbatches = list(zip(self.x.chunk(count), self.y.chunk(count), strict=True))
        self.whole = _Blocks(range(self.layers), hidden).to(mesh.device)
        for x, y in self.microbatches:
            _loss(self.whole(x), y).backward()

    def blocks(self, schedule: str) -> dict[int, _Blocks]:
        name, _, chunks = schedule.partition(" x")
        group = self.mesh.pp
        ids = pp.stage_ids(name, ranks=group.size, rank=group.rank, chunks=int(chunks) if chunks else None)
        each = 2 // len(ids)
        return {i: _Blocks(range(i * each, (i + 1) * each), self.hidden).to(self.mesh.device) for i in ids}

    def checked(self, run: Any, blocks: dict[int, _Blocks], note: str = "") -> Contender:
        run()
        for part in blocks.values():
            for name, parameter in part.named_parameters():
                expected = self.whole.get_parameter(name).grad
                torch.testing.assert_close(parameter.grad, expected, rtol=0, atol=1e-4 * expected.abs().max())
        return Contender(run, setup=nn.ModuleList(blocks.values()).zero_grad, note=note)

    def ours(self, schedule: str, *, defer: bool = True, declare: bool = True, note: str = "") -> Contender:
        blocks = self.blocks(schedule)
        last = len(blocks) * self.mesh.pp.size - 1
        stages = {i: _Stage(part, last=i == last) for i, part in blocks.items()}
        name, shapes = schedule.partition(" x")[0], _shapes if declare else None
        pipeline = pp.Pipeline(stages, group=self.mesh.pp, schedule=name, shapes=shapes)
        if defer:
            pp.defer_weight_grads(pipeline)
        return self.checked(partial(pipeline.step, self.microbatches), blocks, note)

    def theirs(self, schedule: str) -> Contender:
        from torch.distributed import pipelining

        blocks, group = self.blocks(schedule), self.mesh.pp
        total = len(blocks) * group.size
        stages = [
            pipelining.PipelineStage(part, i, total, self.mesh.device, group=group.process_group)
            for i, part in blocks.items()
        ]
        if self.mesh.device.type == "cpu":
            # Only NCCL needs this greeting. In a V, torch 2.11 sends it to its own rank, which gloo refuses.
            for stage in stages:
                stage._get_init_p2p_neighbors_ops = list
        runner = getattr(pipelining, _TWINS[schedule])(
            stages if len(stages) > 1 else stages[0], self.count, loss_fn=_loss, scale_grads=False
        )
        inputs, target = (self.x,) if 0 in blocks else (), self.y if total - 1 in blocks else None
        return self.checked(partial(runner.step, *inputs, target=target, return_outputs=False), blocks)

    def floor(self) -> Contender:
        stage = pp.defer_weight_grads(_Stage(_Blocks(range(2), self.hidden).to(self.mesh.device), last=True))
        alone = pp.Pipeline({0: stage}, group=None)
        batch = [(x.clone().requires_grad_(), y) for x, y in self.microbatches]
        note = "each rank's arithmetic, with no bubble and nothing sent"
        return Contender(partial(alone.step, batch), setup=alone.zero_grad, role="reference", note=note)


def _steps(bench: Bench) -> None:
    mesh = pc.init_mesh(pp=bench.world.size)
    hidden, tokens = (32, 8) if bench.quick else (2048, 2048) if mesh.device.type == "cuda" else (512, 128)
    count = 4 * mesh.pp.size
    title = f"Step: {2 * mesh.pp.size} MLP blocks of hidden {hidden}, {count} microbatches of {tokens} tokens"
    if not bench.wants(title):
        return
    case = _Case(mesh, hidden, tokens, count)
    contenders = {name: case.ours(name) for name in _TWINS}
    plain = "without defer_weight_grads, so autograd adds each weight gradient in a pass of its own"
    contenders["1f1b, plain linears"] = case.ours("1f1b", defer=False, note=plain)
    contenders["zero_bubble_v, headers"] = case.ours(
        "zero_bubble_v", declare=False, note="shapes not declared"
    )
    contenders |= {twin: peer(partial(case.theirs, name)) for name, twin in _TWINS.items() if twin}
    timing = bench.time(title, contenders | {"floor": case.floor()}, repeats=40, warmup=0)
    best = min(_TWINS, key=timing.median)
    bench.target(f"Our best ({best}) over torch's best", timing.ratio(best), at_most=0.92)
    for name, twin in _TWINS.items():
        if twin:
            bench.target(f"{name} over {twin}", timing.ratio(name, twin), at_most=1)


def _planning(bench: Bench) -> None:
    title = "Planning: seconds to build and verify"
    if not bench.wants(title):
        return
    sizes = [(2, 8), (4, 16)] if bench.quick else [(32, 256), (64, 512)]
    for name in ("1f1b", "zero_bubble_v"):
        seconds = {}
        for ranks, count in sizes:
            start = time.perf_counter()
            pp.verify(pp.build_schedule(name, ranks=ranks, microbatches=count))
            seconds[f"{ranks} ranks × {count} microbatches"] = time.perf_counter() - start
        bench.record(f"{title} {name}", seconds, unit="s")
        small, large = seconds.values()
        bench.target(f"Planning {name}: time for 4 times the actions", large / small, at_most=5)


def main() -> None:
    bench = Bench("pipeline", __doc__)
    _steps(bench)
    _planning(bench)
    bench.finish()


if __name__ == "__main__":
    main()
