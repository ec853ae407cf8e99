"""Runs a peer in a process of its own, so that the patches it needs reach nobody else.

Every rank starts one worker, and the workers form a second `torch.distributed` job. A worker waits on a pipe
while the others are timed, so that repeats can still be interleaved.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.harness import Bench, Contender, Seconds, UnavailableError, excuse, synchronize
from benchmarks.workloads import Workload
from parallel_core.comm.values import gather_values

_TIMEOUT = timedelta(seconds=300)


class Worker:
    """Calls the functions of one module in the worker. Arguments and results travel as JSON."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self._process = process

    def call(self, function: str, **arguments: Any) -> Any:
        """`function(device, **arguments)`."""
        return self._ask({"function": function, "arguments": arguments})

    def workload(self, function: str, **arguments: Any) -> Workload:
        """Stands for the `Workload` that a function builds in the worker."""
        ask = partial(self._use, self.call(function, **arguments))
        contender = Contender(lambda: Seconds(ask("run")), partial(ask, "setup"))
        return Workload(contender, partial(ask, "answers"), partial(ask, "peak_bytes"))

    def _use(self, index: int, action: str) -> Any:
        return self._ask({"workload": index, "action": action})

    def _ask(self, request: dict[str, Any]) -> Any:
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps(request), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        reply = json.loads(line) if line else {"error": "failed: its process has ended"}
        if "error" in reply:
            raise UnavailableError(reply["error"])
        return reply["result"]


@contextlib.contextmanager
def start_worker(bench: Bench, module: str) -> Iterator[Worker]:
    """A worker for the functions of `module`, which this process never imports. Every rank calls this."""
    job = gather_values(uuid.uuid4().hex, bench.world)[0]
    backend = bench.world._backends.get(bench.device.type, "nccl" if bench.device.type == "cuda" else "gloo")
    settings = [
        module,
        bench.device,
        backend,
        job,
        bench.world.rank,
        bench.world.size,
        torch.get_num_threads(),
    ]
    command = [sys.executable, "-m", __name__, *map(str, settings)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = subprocess.Popen(command, cwd=Path(__file__).parents[1], **pipes)
    try:
        yield Worker(process)
    finally:
        with contextlib.suppress(BrokenPipeError):
            process.stdin.close()
        try:
            process.wait(timeout=10)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
        process.stdout.close()


def _serve(
    module: str, device_name: str, backend: str, job: str, rank: str, world: str, threads: str
) -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever the peer prints must stay out of the replies.
    torch.set_num_threads(int(threads))
    device = torch.device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store: dist.Store = dist.HashStore()
    if int(world) > 1:
        shared = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=_TIMEOUT)
        store = dist.PrefixStore(job, shared)
    dist.init_process_group(backend, store=store, rank=int(rank), world_size=int(world), timeout=_TIMEOUT)
    built: list[Workload] = []

    def answer(request: dict[str, Any]) -> Any:
        if "function" in request:
            function = getattr(importlib.import_module(module), request["function"])
            result = function(device, **request["arguments"])
            if not isinstance(result, Workload):
                return result
            built.append(result)
            return len(built) - 1
        workload = built[request["workload"]]
        if request["action"] in ("answers", "peak_bytes"):
            return getattr(workload, request["action"])()
        start = time.perf_counter()
        result = getattr(workload.contender, request["action"])()
        synchronize(device)
        return float(result) if isinstance(result, Seconds) else time.perf_counter() - start

    for line in sys.stdin:
        try:
            reply = {"result": answer(json.loads(line))}
        except Exception as error:
            reply = {"error": excuse(error)}
        print(json.dumps(reply), file=replies, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    _serve(*sys.argv[1:])
