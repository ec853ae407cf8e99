"""Runs a program of its own under torchrun, from a test that is not distributed."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def start(*args, env=None):
    """A running torchrun, for `finish`."""
    paths = os.pathsep.join([str(ROOT), str(ROOT / "kernels")])
    env = {**os.environ, "PYTHONPATH": paths, "OMP_NUM_THREADS": "1", **(env or {})}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [sys.executable, "-m", "torch.distributed.run", *map(str, args)]
    return subprocess.Popen(command, cwd=ROOT, env=env, **pipes)


def finish(process, timeout=240):
    """The finished process, with stdout and stderr together as text in `.stdout`."""
    with process:
        try:
            output, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.terminate()  # Not kill: torchrun must get to end its workers.
            raise AssertionError(f"Still running after {timeout} s:\n{process.communicate()[0]}") from None
    return subprocess.CompletedProcess(process.args, process.returncode, output)


def torchrun(ranks, *args, timeout=240, env=None):
    return finish(start("--standalone", f"--nproc-per-node={ranks}", *args, env=env), timeout)
