"""How much of a slow link's time the rings of chunks hide, for each of the two overlapped patterns,
and how much of an expert layer's all-to-alls its chunks hide.

The link is slowed inside these processes. It carries one operation at a time, for a time in proportion to
the bytes that this rank sends, and `wait()` sleeps until then. The bytes still travel, over the real link. The
share hidden is (whole - ring) / (whole - matmul alone). One chunk's matmul has no transfer beside it, so with
n ranks a ring hides at most (n - 1) / n of a transfer that is as long as the matmul; two ranks send halves,
and hide at most 3/4.

For experts the link is set so that the all-to-alls of forward and backward take as long as the layer does on the real
link. The share hidden is (whole - chunks) / (whole - whole on the real link), so it counts what chunks cost.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F

import parallel_core as pc
from benchmarks.harness import Bench, Contender, synchronize
from parallel_core import comm, moe
from parallel_core import tensor_parallel as tp
from parallel_core.comm import collectives, point_to_point
from parallel_core.comm.pending import Pending, launch


@contextmanager
def slowed(seconds_per_byte: float) -> Iterator[None]:
    free_at = 0.0

    def slow_launch(*args: Any, bytes_sent: int = 0, **notes: Any) -> Pending[Any]:
        nonlocal free_at
        free_at = ends = max(free_at, time.perf_counter()) + bytes_sent * seconds_per_byte
        pending = launch(*args, bytes_sent=bytes_sent, **notes)

        def finish() -> Any:
            time.sleep(max(0.0, ends - time.perf_counter()))
            return pending.wait()

        return Pending(finish)

    with ExitStack() as stack:
        for module in (collectives, point_to_point):
            stack.enter_context(mock.patch.object(module, "launch", slow_launch))
        yield


def time_pattern(bench: Bench, mesh: pc.Mesh, name: str, *, tokens: int, hidden: int) -> None:
    title = f"{name}: hidden {hidden}, {tokens:,} tokens, fp32, tp={mesh.tp.size}"
    if not bench.wants(title):
        return
    ranks, gathers = mesh.tp.size, name.startswith("All-gather")
    options = {"bias": False, "group": mesh.tp, "sequence_parallel": True, "device": mesh.device}
    if gathers:
        make = partial(tp.ColumnParallelLinear, hidden, 4 * hidden, **options)
    else:
        make = partial(tp.RowParallelLinear, 4 * hidden, hidden, **options)
    whole, ring = make(), make(overlap_gather=gathers, overlap_scatter=not gathers)
    rows = torch.randn(tokens, whole.weight.shape[1], device=mesh.device)
    x = rows[: tokens // ranks] if gathers else rows
    floor = Contender(partial(F.linear, rows, whole.weight), role="reference")
    matmul = bench.time(f"{title}, to set the link", {"matmul": floor}, repeats=9).median("matmul")
    sent = (ranks - 1) * (tokens // ranks) * hidden * x.itemsize

    def on_link(layer: torch.nn.Module) -> Callable[[], None]:
        def run() -> None:
            with slowed(matmul / sent):
                layer(x)
                synchronize(mesh.device)

        return run

    contenders = {"ring": on_link(ring), "whole": on_link(whole), "matmul alone": floor}
    timing = bench.time(f"{title}; the transfer takes {1e3 * matmul:.1f} ms", contenders, repeats=21)
    seconds = zip(*(timing.seconds[each] for each in ("whole", "ring", "matmul alone")), strict=True)
    hidden_share = statistics.median((a - b) / (a - alone) for a, b, alone in seconds)
    bench.target(f"{name}: share of the transfer hidden", hidden_share, at_least=0.5)


def time_experts(bench: Bench, mesh: pc.Mesh, *, tokens: int, hidden: int, chunks: int = 4) -> None:
    title = f"Experts: hidden {hidden}, 8 experts, top-2, {tokens:,} tokens a rank, fp32, ep={mesh.ep.size}"
    if not bench.wants(title):
        return
    layer = moe.MoE(hidden, 2 * hidden, 8, 2, group=mesh.ep, device=mesh.device)
    pc.initialize(layer, seed=0)
    x = torch.randn(tokens, hidden, device=mesh.device, requires_grad=True)

    def run(count: int, seconds_per_byte: float) -> None:
        layer.chunks, x.grad = count, None
        with slowed(seconds_per_byte):
            layer(x).output.sum().backward()
            synchronize(mesh.device)

    with comm.trace() as trace:
        run(1, 0)
    floor = Contender(partial(run, 1, 0), role="reference")
    alone = bench.time(f"{title}, to set the link", {"real link": floor}, repeats=7).median("real link")
    pace = alone / trace.bytes_sent()
    contenders = {"chunks": partial(run, chunks, pace), "whole": partial(run, 1, pace), "real link": floor}
    timing = bench.time(
        f"{title}, {chunks} chunks; the transfers take {1e3 * alone:.1f} ms", contenders, repeats=11
    )
    seconds = zip(*(timing.seconds[each] for each in ("whole", "chunks", "real link")), strict=True)
    hidden_share = statistics.median((a - b) / (a - fast) for a, b, fast in seconds)
    bench.target("Experts: share of the all-to-alls hidden", hidden_share, at_least=0.5)


def main() -> None:
    bench = Bench("overlap", __doc__)
    mesh = pc.init_mesh(tp=bench.world.size, ep=bench.world.size)
    if mesh.tp.size == 1:
        raise SystemExit("Overlap needs at least 2 ranks: run make bench-overlap.")
    tokens, hidden = (8 * mesh.tp.size, 16) if bench.quick else (512 * mesh.tp.size, 1024)
    with torch.no_grad():
        for name in ("All-gather and matmul", "Matmul and reduce-scatter"):
            time_pattern(bench, mesh, name, tokens=tokens, hidden=hidden)
    time_experts(bench, mesh, tokens=32 if bench.quick else 2048, hidden=16 if bench.quick else 512)
    bench.finish()


if __name__ == "__main__":
    main()
