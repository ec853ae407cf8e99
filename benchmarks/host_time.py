"""The host's time for one layer's forward and backward, with kernels that do nothing.

With --baseline, a checkout of another commit is measured beside this one.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Bench, Contender, Seconds

_ROOT = Path(__file__).parents[1]


@contextlib.contextmanager
def idle_layers(source: Path, kind: str) -> Iterator[Contender]:
    """Each source runs in a process of its own, which waits on a pipe while the other is timed."""
    path = os.pathsep.join([str(source), str(source / "kernels")])
    command = [sys.executable, str(_ROOT / "benchmarks/idle_device.py"), kind]
    environment = os.environ | {"PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as process:

        def run() -> Seconds:
            print(file=process.stdin, flush=True)
            return Seconds(process.stdout.readline())

        yield Contender(run, role="ours" if source == _ROOT else "peer")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--baseline", type=Path, help="a checkout of the commit to compare with")
    bench = Bench("host_time", __doc__, parser)
    sources = {"parallel-core": _ROOT} | (
        {"baseline": bench.args.baseline.resolve()} if bench.args.baseline else {}
    )
    layers = {"llama": "A Llama layer", "qk_norm": "With norms of queries and keys"}
    for kind, title in list(layers.items())[: 1 if bench.quick else None]:
        with contextlib.ExitStack() as stack:
            contenders = {
                name: stack.enter_context(idle_layers(path, kind)) for name, path in sources.items()
            }
            timing = bench.time(title, contenders, warmup=1)
        if bench.args.baseline:
            bench.target(f"{title}: time over the baseline's", timing.ratio(), at_most=0.5)
    bench.finish()


if __name__ == "__main__":
    main()
