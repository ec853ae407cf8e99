"""Runs a script, and kills one of its workers in its sixth step, unless the file `mark` says that has been done."""

import itertools
import os
import runpy
import signal
import sys
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

from parallel_core.data_parallel import DistributedOptimizer

steps = itertools.count(1)


def kill(optimizer, *_):
    if isinstance(optimizer, DistributedOptimizer) and next(steps) == 6:
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    mark, sys.argv = Path(sys.argv[1]), sys.argv[2:]
    if os.environ["RANK"] == "1" and not mark.exists():
        register_optimizer_step_post_hook(kill)
    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    runpy.run_path(sys.argv[0], run_name="__main__")
