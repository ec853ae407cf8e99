"""Starts `torch.distributed` for a job that a launcher has set up, and ends it at exit."""

from __future__ import annotations

import atexit
import os
import sys
import time
import uuid
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from parallel_core.comm import slurm
from parallel_core.comm.connections import connect, raise_file_limit
from parallel_core.errors import CommError


def find_launcher() -> bool:
    """Whether a launcher has set a job up. Under plain `srun`, it first sets the variables that torchrun would."""
    if not {"RANK", "WORLD_SIZE"} <= os.environ.keys():
        os.environ.update(slurm.torchrun_variables(os.environ))
    return {"RANK", "WORLD_SIZE"} <= os.environ.keys()


def start(backend: str, timeout: timedelta) -> None:
    raise_file_limit(int(os.environ["WORLD_SIZE"]))
    try:
        store, rank, world = next(dist.rendezvous("env://", timeout=timeout))
    except dist.DistError as error:
        raise CommError(
            f"Rank {os.environ['RANK']} could not meet all {os.environ['WORLD_SIZE']} ranks at "
            f"{os.environ['MASTER_ADDR']}, port {os.environ['MASTER_PORT']}. See that all have started, or set "
            f"MASTER_ADDR to an address of rank 0's node and MASTER_PORT to a free port. torch said: {error}"
        ) from error
    store.set_timeout(timeout)
    fresh = dist.PrefixStore(name_attempt(store, rank, world), store)

    def make() -> Any:
        dist.init_process_group(backend, store=fresh, rank=rank, world_size=world, timeout=timeout)
        return dist.group.WORLD

    connect(make, world, backend)
    atexit.register(_shut_down)


def name_attempt(store: dist.Store, rank: int, world: int) -> str:
    """Collective. A prefix that no earlier attempt of the job has used.

    torchrun keeps its store through a restart, so a rank could read the address of a peer that has died. Its
    count of restarts would not do as a prefix, since it differs between nodes.
    """
    mine = uuid.uuid4().hex
    keys: Any = dist.PrefixStore("parallel_core", store)  # torch's stubs lack some of its methods.
    try:
        if rank:
            keys.set(f"hello/{rank}", mine)
            name = keys.get(f"reply/{mine}").decode()
            keys.add(f"arrived/{name}", 1)
            return name
        deadline, pause = time.monotonic() + keys.timeout.total_seconds(), 0.002
        while keys.add(f"arrived/{mine}", 0) < world - 1:
            if time.monotonic() > deadline:
                raise TimeoutError
            # Some of these may be an earlier attempt's, so answer again until every rank has heard.
            greetings = keys.multi_get([f"hello/{other}" for other in range(1, world)])
            keys.multi_set([f"reply/{theirs.decode()}" for theirs in greetings], [mine] * len(greetings))
            time.sleep(pause := min(2 * pause, 0.25))
        return mine
    except (dist.DistError, TimeoutError) as error:
        raise CommError(
            f"Rank {rank} gave up waiting for all {world} ranks to call init_mesh. See why the others stopped, "
            "or raise timeout=."
        ) from error


def _shut_down() -> None:
    # NCCL's shutdown waits for the other ranks. After an uncaught exception they are inside a collective,
    # and the launcher ends them only once this rank has exited.
    crashed = getattr(sys, "last_value", None) is not None
    if dist.is_initialized() and not (crashed and torch.cuda.is_initialized()):
        dist.destroy_process_group()
