"""Two real processes that save over a checkpoint, while one of them is killed or runs out of room.

    python -m tests.dist_checkpointing.crashes FOLDER

Each case forks its ranks from this process, so that torch is imported once. The outcomes go to stdout as JSON.
"""

import json
import multiprocessing
import os
import resource
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import parallel_core as pc
from parallel_core import _storage
from parallel_core import dist_checkpointing as ckpt
from parallel_core.comm.pending import Pending
from parallel_core.comm.values import gather_values
from parallel_core.dist_checkpointing import background, folders

DISK_CALLS = ("mkdir", "open", "pwrite", "fsync", "replace", "unlink", "rmdir")


def state(step):
    return {"step": step, "a": torch.full((4096,), step), "b": torch.full((4096,), -step)}


def die_at(number):
    """Kill this process before its `number`th call that touches the disk, or that follows a collective."""
    calls, after_collective = [], [False]

    def count(name):
        calls.append(name)
        if len(calls) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    def disk(name, call):
        def counted(*arguments, **options):
            if name != "open" or arguments[1] & os.O_WRONLY:
                after_collective[0] = False
                count(name)
            return call(*arguments, **options)

        return counted

    def wait(self, wait=Pending.wait):
        if not after_collective[0]:
            after_collective[0] = True
            count("collective")
        return wait(self)

    for name in DISK_CALLS:
        setattr(os, name, disk(name, getattr(os, name)))
    Pending.wait = wait


def fill_disk(_):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8192, resource.RLIM_INFINITY))


def join(folder, rank):
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=30))
    world = pc.Group(dist.group.WORLD, name="world")
    mesh = pc.Mesh(**vars(pc.Mesh.single()) | {"world": world, "dp": world})
    gather_values(None, world)
    return mesh


def work(folder, rank, case, harm, padding):
    mesh, path = join(folder, rank), f"{case['root']}/{case['name']}"
    saved = state(2) | {
        f"padding-{n}": torch.zeros(size, dtype=torch.uint8) for n, size in enumerate(padding)
    }
    if rank == case["victim"]:
        harm(case["number"])
    try:
        if case["background"]:
            with ckpt.AsyncSaver(mesh=mesh) as saver:
                saver.save(path, saved, keep=1)
        else:
            ckpt.save(path, saved, mesh=mesh, keep=1)
    except pc.ParallelCoreError as error:
        return f"{type(error).__name__}: {error}"
    return "saved"


def run(root, harm, *, url=None, padding=(), **case):
    folder = root / "-".join(map(str, [harm.__name__, *case.values()]))
    folder.mkdir()
    case |= {"harm": harm.__name__, "root": f"{url}/{folder.name}" if url else str(folder / "run")}
    ckpt.save(f"{case['root']}/step-1", state(1), mesh=None)
    return case | {"outcomes": on_two_ranks(lambda rank: work(folder, rank, case, harm, padding))}


def on_two_ranks(program):
    """The text that each returns, or else what ended it."""
    ranks = []
    for rank in range(2):
        reading, writing = os.pipe()
        if (pid := os.fork()) == 0:
            try:
                signal.alarm(60)
                os.write(writing, program(rank).encode())
            except BaseException as error:
                os.write(writing, repr(error).encode())
            finally:
                os._exit(0)
        os.close(writing)
        ranks.append((pid, reading))
    outcomes = []
    for pid, reading in ranks:
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        with open(reading) as pipe:
            outcomes.append(pipe.read() or signal.Signals(-status).name)
    return outcomes


def start(target, *arguments):
    """A process that ends as a program does: it waits for its threads."""
    process = multiprocessing.get_context("fork").Process(target=target, args=arguments)
    process.start()
    return process


def end_without_waiting(folder, delay):
    """Both programs end during a background save. Rank 1's write takes `delay` seconds, or with `None` kills it."""

    def program(rank):
        def write(done, total):
            if rank and done == total:
                os.kill(os.getpid(), signal.SIGKILL) if delay is None else time.sleep(delay)

        background._SILENCE, background._START_DELAY = 0.6, 0.2
        ckpt.AsyncSaver(mesh=join(folder, rank)).save(folder / "run", state(2), progress=write)

    folder.mkdir()
    ranks = [start(program, rank) for rank in range(2)]
    for process in ranks:
        process.join(20)
        process.kill()
    return [ranks[0].exitcode, len(os.listdir(folder / "run"))]


def rival_writers(root):
    """A job stops just after its commit, with a forked worker beside it. Another saves, before and after its death."""
    (stopped, stopping), (ended, ending) = os.pipe(), os.pipe()

    def first():
        def pause(folder, manifest):
            if manifest is not None:
                if os.fork() == 0:
                    os.read(ended, 1)
                    os._exit(0)
                os.write(stopping, b".")
                signal.pause()

        folders._remove_leftovers = pause
        ckpt.save(root / "step-3", state(1), mesh=None, keep=1)

    def second():
        try:
            ckpt.save(root / "step-3", state(2), mesh=None, keep=1)
        except pc.CheckpointError as error:
            return str(error)
        return "saved"

    _storage.disk._PATIENCE, process = 0.1, start(first)
    os.read(stopped, 1)
    outcomes = [second(), ckpt.Checkpoint(root / "step-3").values()["step"]]
    process.kill()
    os.waitpid(process.pid, 0)
    outcomes += [second(), ckpt.Checkpoint(root / "step-3").values()["step"]]
    os.write(ending, b".")
    return outcomes


def main(root):
    torch.set_num_threads(1)
    results = []
    for name, in_background in (("step-1", False), ("step-2", True)):
        for victim in (0, 1):
            case = {"name": name, "background": in_background, "victim": victim}
            results.append(run(root, fill_disk, **case, number=0))
            for number in range(1, 100):
                results.append(run(root, die_at, **case, number=number))
                if results[-1]["outcomes"][victim] != "SIGKILL":
                    break
    ends = {"dead": end_without_waiting(root / "dead", None), "slow": end_without_waiting(root / "slow", 1.5)}
    print(json.dumps({"cases": results, "rivals": rival_writers(root / "rivals"), **ends}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
