"""Saves that finish on a thread while training goes on.

The thread runs no collective, so it can't get in the way of the training step's. Each rank leaves its receipt in
the job's key-value store, where the thread of rank 0 finds them all and commits. While a rank writes it also
counts up there, so that rank 0 can tell a slow rank from a dead one.
"""

from __future__ import annotations

import json
import logging
import os
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from torch import Tensor

from parallel_core import _devices as devices
from parallel_core._geometry.partition import round_up
from parallel_core.comm.group import Group
from parallel_core.comm.mesh import Mesh, check_mesh
from parallel_core.comm.values import fail_together
from parallel_core.dist_checkpointing.progress import Report
from parallel_core.dist_checkpointing.saving import SaveJob, prepare_save
from parallel_core.dist_checkpointing.shard_writer import Receipt
from parallel_core.dist_checkpointing.staging import StagingMemory
from parallel_core.errors import CheckpointError, ConfigError
from parallel_kernels.hardware import capabilities

_ALIGNMENT = 64
_START_DELAY = 0.01  # Seconds. On few cores, a busy thread would hold up ranks that are still in save().
_MAX_POLL_INTERVAL = 0.05  # Seconds between looks at the store.
_SILENCE = 20.0  # Seconds without a heartbeat after which a process that is ending takes a rank for dead.
_BEATS = 5  # Heartbeats in that time.


class AsyncSaver:
    """Saves in the background, after one copy of this rank's share into host memory that it keeps and reuses.

    A checkpoint is committed as soon as every rank has written, with no further call. An error is logged at
    once, and raised on every rank by the next `save` or `wait`. So call `wait` before the job ends, or use a `with`.

    Args:
        mesh: The layout, or `None` for this process alone.
        timeout: Seconds that rank 0, having written its own share, waits for the others. Once its program has
            ended, it waits only for ranks that still show signs of life.
    """

    def __init__(self, *, mesh: Mesh | None, timeout: float = 3600.0) -> None:
        if not isinstance(timeout, int | float) or not timeout > 0:
            raise ConfigError(f"timeout must be a positive number of seconds, but is {timeout!r}.")
        self._mesh, self._timeout = check_mesh(mesh), timeout
        self._memory = StagingMemory(0, pinned=False)
        self._running: _BackgroundSave | None = None

    def save(
        self,
        path: str | os.PathLike[str],
        state: Mapping[str, Any],
        *,
        keep: int | None = None,
        trainable_only: bool = False,
        progress: Report | None = None,
    ) -> None:
        """Collective. Wait for the last save, then start one as `save` does. The state may change at once.

        `progress` is called on the background thread.
        """
        self.wait()
        job = prepare_save(
            path,
            state,
            self._mesh,
            keep=keep,
            trainable_only=trainable_only,
            progress=progress,
            stage=self._stage,
        )
        self._running = _BackgroundSave(job, self._mesh.world, self._timeout)

    def wait(self) -> None:
        """Collective. Return once the last save is committed, or raise its error."""
        running, self._running = self._running, None
        if running is not None:
            running.wait()

    def __enter__(self) -> AsyncSaver:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        # After an error the ranks may be out of step, so a collective could hang. The thread finishes by itself.
        if kind is None:
            self.wait()

    def _stage(self, pieces: dict[str, Tensor]) -> dict[str, Tensor]:
        sizes = [round_up(piece.nbytes, _ALIGNMENT) for piece in pieces.values()]
        gpus = {piece.device for piece in pieces.values() if capabilities(piece.device).gpu}
        if sum(sizes) > len(self._memory.bytes):
            self._memory = StagingMemory(0, pinned=False)  # Free the old memory first.
            # Plain values change in length, and some slack keeps that from costing a new allocation.
            size = sum(sizes) + (1 << 16)
            self._memory = StagingMemory(size, pinned=bool(gpus))
        staged, offset = {}, 0
        for (key, piece), size in zip(pieces.items(), sizes, strict=True):
            place = self._memory.bytes[offset : offset + piece.nbytes].view(piece.dtype).view(piece.shape)
            staged[key] = place.copy_(piece, non_blocking=True)
            offset += size
        for gpu in gpus:
            devices.synchronize(gpu)
        return staged


class _BackgroundSave:
    """One save on its thread. That is no daemon, so a process that ends finishes its checkpoint first."""

    def __init__(self, job: SaveJob, world: Group, timeout: float) -> None:
        self._job, self._world, self._timeout = job, world, timeout
        self._store = (
            world.process_group.get_group_store() if world.process_group and world.size > 1 else None
        )
        self._written: Future[None] = Future()
        self._committed: Future[None] = Future()
        self._cancelled, self._write_ended = threading.Event(), threading.Event()
        # Both threads start here: Python 3.12.0 to 3.12.2 start none once the main thread has ended.
        if self._store is not None and world.rank:
            self._heart = threading.Thread(
                target=self._beat, args=[self._store], name="parallel-core checkpoint heartbeat", daemon=True
            )
            self._heart.start()
        self._thread = threading.Thread(target=self._run, name="parallel-core checkpoint")
        self._thread.start()

    def _key(self, rank: int | str) -> str:
        return f"checkpoint/{self._job.identity}/{rank}"

    def _run(self) -> None:
        time.sleep(_START_DELAY)
        try:
            with self._job.guarded():
                receipt = self._write()
                if self._world.rank == 0:
                    self._job.commit(self._receipts(receipt))
            self._committed.set_result(None)
        except BaseException as error:
            self._committed.set_exception(error)
        # The next save may be hours away, and a job may end without waiting.
        if (
            failure := self._written.exception() or self._committed.exception()
        ) and not self._cancelled.is_set():
            logging.getLogger("parallel_core.dist_checkpointing").error(
                "The background save of %s failed on rank %d: %s", self._job.folder, self._world.rank, failure
            )

    def _beat(self, store: Any) -> None:
        """It has a thread of its own, since one write or sync can block for minutes."""
        with suppress(RuntimeError):  # If the store is gone, leaving the receipt will say so.
            while not self._write_ended.wait(_SILENCE / _BEATS):
                store.add(self._key(f"beats/{self._world.rank}"), 1)

    def _write(self) -> Receipt | None:
        receipt, failure = None, None
        try:
            try:
                receipt = self._job.write()
            finally:
                if self._store is not None and self._world.rank:
                    self._write_ended.set()
                    self._heart.join()
                    self._store.set(self._key(self._world.rank), json.dumps(receipt))
                    self._store.add(self._key("count"), 1)
        except BaseException as error:
            failure = error
        if failure is None:
            self._written.set_result(None)
        else:
            self._written.set_exception(failure)
        return receipt

    def _receipts(self, mine: Receipt | None) -> list[Receipt]:
        """Every rank's."""
        receipts = [mine]
        if self._store is not None:
            others = range(1, self._world.size)
            self._await_ranks(self._store, others)
            receipts += map(Receipt.parse, self._store.multi_get([self._key(rank) for rank in others]))
            for name in (*others, *(f"beats/{rank}" for rank in others), "count"):
                self._store.delete_key(self._key(name))
        if None in receipts:
            raise CheckpointError(
                f"{self._job.folder} was not saved: rank {receipts.index(None)} could not write."
            )
        return [receipt for receipt in receipts if receipt is not None]

    def _await_ranks(self, store: Any, ranks: range) -> None:
        """This polls, since a blocking wait would hold up the store's other users."""

        def late() -> list[int]:
            return [rank for rank in ranks if not store.check([self._key(rank)])]

        deadline, interval = time.monotonic() + self._timeout, 0.001
        beats, next_count = dict[int, int](), 0.0
        while store.add(self._key("count"), 0) < len(ranks):
            if self._cancelled.wait(interval) or time.monotonic() > deadline:
                raise CheckpointError(
                    f"{self._job.folder} was not saved: ranks {late()[:16]} had not written their shares "
                    f"{self._timeout:g} s after rank 0. Look for an error there, or raise timeout=."
                )
            interval = min(2 * interval, _MAX_POLL_INTERVAL)
            # While the program runs, its next collective finds a dead rank, and a paused one costs no checkpoint.
            if not threading.main_thread().is_alive() and time.monotonic() >= next_count:
                earlier, beats = beats, {rank: store.add(self._key(f"beats/{rank}"), 0) for rank in late()}
                if dead := [rank for rank, count in beats.items() if earlier.get(rank) == count]:
                    raise CheckpointError(
                        f"{self._job.folder} was not saved: ranks {dead[:16]} had not written their shares, and "
                        f"gave no sign of life for {_SILENCE:g} s. Look for an error there."
                    )
                next_count = time.monotonic() + _SILENCE

    def wait(self) -> None:
        """Collective. A rank that died shows here as a failed collective, which ends the wait for its receipt."""
        try:
            with fail_together(self._world):
                self._written.result()
        except BaseException:
            self._cancelled.set()
            raise
        finally:
            self._thread.join()
        with fail_together(self._world):
            self._committed.result()
