"""The other ranks of a dry run.

On every axis but the pipeline's, they do what this rank does, so torch's fake process group stands for them: it
sends nothing, and answers a gather with copies. Pipeline ranks hold different layers and must be asked. Each
runs on a thread, and what the library sends between hosts really passes among those.
"""

from __future__ import annotations

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from parallel_core import _torch
from parallel_core.comm.group import Group
from parallel_core.comm.mesh import Mesh, lay_out
from parallel_core.comm.pending import Pending
from parallel_core.comm.strictness import open_checkers
from parallel_core.comm.tracing import Event, open_traces
from parallel_core.errors import CommError
from parallel_core.models.planning.clock import running

T = TypeVar("T")
_names = itertools.count()


class RankThreads:
    """The threads of one pipeline. Only one runs at a time, since some of torch's state is the process's."""

    def __init__(self) -> None:
        self._turn = threading.Condition()
        self._posted: dict[Hashable, Any] = {}
        self._failures: list[BaseException] = []

    def run(self, jobs: Sequence[Callable[[], T]]) -> list[T]:
        """Give each job a thread, which has none of the caller's grad mode, autocast or default device."""
        results: dict[int, T] = {}

        def work(index: int) -> None:
            with self._turn:
                try:
                    results[index] = jobs[index]()
                except BaseException as error:
                    self._failures.append(error)
                    self._turn.notify_all()

        threads = [threading.Thread(target=work, args=(index,), daemon=True) for index in range(len(jobs))]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        except BaseException as interruption:
            self._failures.append(interruption)
            with self._turn:
                self._turn.notify_all()
            for thread in filter(threading.Thread.is_alive, threads):
                thread.join()
        if self._failures:
            raise self._failures[0]
        return [results[index] for index in range(len(jobs))]

    def put(self, key: Hashable, value: Any) -> None:
        self.check()
        with self._turn:
            self._posted[key] = value
            self._turn.notify_all()

    def take(self, key: Hashable) -> Any:
        """Let the other threads run until one has put `key`."""
        self.check()
        with self._turn:
            self._turn.wait_for(lambda: key in self._posted or self._failures)
            self.check()
            return self._posted.pop(key)

    def check(self) -> None:
        if self._failures:
            raise CommError("The dry run has stopped.")


class _MirroredGroup(Group):
    def _post(
        self, event: Event, post: Callable[..., Sequence[Any]], *buffers: Sequence[Any]
    ) -> Sequence[Any]:
        if not any(tensor.is_meta for tensor in itertools.chain(*buffers)):
            return post(*buffers)
        return [Pending(clock.transfer(event))] if (clock := running.get()) else []


class _ThreadedGroup(_MirroredGroup):
    def __init__(self, group: Group, threads: RankThreads) -> None:
        super().__init__(group.process_group, name=group.name)
        self._backends = {"cpu": "threads"}
        self._threads = threads
        self._sent: Counter[int] = Counter()
        self._received: Counter[int] = Counter()

    def _post(
        self, event: Event, post: Callable[..., Sequence[Any]], *buffers: Sequence[Any]
    ) -> Sequence[Any]:
        inputs, outputs = buffers
        if (*inputs, *outputs)[0].is_meta:
            return []
        if event.kind == "all_gather":
            targets = sources = self.ranks
            inputs, outputs = [inputs[0]] * self.size, outputs[0].tensor_split(self.size)
        elif event.transfers:
            targets = tuple(transfer.peer for transfer in event.transfers if transfer.sending)
            sources = tuple(transfer.peer for transfer in event.transfers if not transfer.sending)
        else:
            raise CommError(f"A dry run can't pass {event} between the pipeline's hosts.")
        me, arrivals = self.ranks[self.rank], []
        for tensor, target in zip(inputs, targets, strict=True):
            self._sent[target] += 1
            self._threads.put((me, target, self._sent[target]), tensor.clone())
        for tensor, source in zip(outputs, sources, strict=True):
            self._received[source] += 1
            arrivals.append(Pending(partial(self._receive, tensor, (source, me, self._received[source]))))
        return arrivals

    def _receive(self, out: Tensor, key: Hashable) -> None:
        out.copy_(self._threads.take(key))


@contextmanager
def fake_mesh(
    grid: np.ndarray, ep: int, expert_tp: int, rank: int, threads: RankThreads, node_size: int
) -> Iterator[Mesh]:
    """The mesh of global rank `rank`, on the meta device. It neither needs nor touches torch's default group."""

    with ExitStack() as cleanup:

        def join(rows: np.ndarray) -> dist.ProcessGroup:
            ranks = rows[(rows == rank).any(1)][0].tolist()
            group = _torch.new_fake_group(ranks, rank, f"dry-run-{next(_names)}")
            cleanup.callback(dist.destroy_process_group, group)
            return group

        mesh = lay_out(grid, ep, expert_tp, torch.device("meta"), join, _MirroredGroup)
        mesh.ep._nodes = tuple(each // node_size for each in mesh.ep.ranks)
        yield replace(mesh, pp=_ThreadedGroup(mesh.pp, threads))


@contextmanager
def unwatched() -> Iterator[None]:
    """Keep imaginary traffic from the caller's traces and strict mode."""
    traces, checks = open_traces[:], open_checkers[:]
    open_traces.clear()
    open_checkers.clear()
    try:
        yield
    finally:
        open_traces[:], open_checkers[:] = traces, checks
