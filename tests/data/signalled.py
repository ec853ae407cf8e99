"""A loop with workers, which says when to signal it and leaves them running at exit."""

import multiprocessing
import signal
import sys

import torch

import parallel_core as pc
from parallel_core import data

if __name__ == "__main__":
    method, listening = sys.argv[1:]
    multiprocessing.set_start_method(method)
    early = pc.StopSignal(None, signals=[signal.SIGHUP] if listening == "yes" else [])
    samples = [{"input_ids": torch.tensor([index])} for index in range(20)]
    batches = iter(data.Loader(samples, group=None, batch_size=1, shuffle=False, workers=1))
    next(batches)
    stop = pc.StopSignal(None, signals=[signal.SIGTERM, signal.SIGUSR1] if listening == "yes" else [])
    print("running", flush=True)
    input()
    later = [next(batches).microbatches[0]["input_ids"].item() for _ in range(8)]
    print(later, stop.requested(), stop.requested())
