"""Drawn sequences of saves, resumes, rivals and mishaps in one root, beside a record of what truly happened.

`make test-all` runs more of them. Every third is on the disk, and the others are in a `MemoryStore`.
Jobs take turns in one process: a rival runs inside one of another's operations, and a killed job's all fail.
"""

import errno
import os
import random
import re
import threading
import time
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from torch import nn

import parallel_core as pc
from parallel_core import _storage
from parallel_core import dist_checkpointing as ckpt
from parallel_core.dist_checkpointing import background
from parallel_core.dist_checkpointing.manifest import read_bytes
from tests.dist_checkpointing.stores import MemoryStore, Watched
from tests.harness.sampling import ALL

SEQUENCES = 1000 if ALL else 9
STEPS = 24
PARTS = {
    "all": {"base", "head", "step"},
    "trainable": {"head", "step"},
    "weights": {"base", "head"},
}


class Killed(BaseException):
    pass


@dataclass(eq=False)
class Save:
    folder: Path
    number: int
    keep: int | None
    holds: set
    finite: bool
    ancestors: set
    damage: str | None = None

    @property
    def looks_complete(self):
        return self.damage in (None, "flip data")

    def supersedes(self, other):
        return other in self.ancestors and self.holds >= other.holds and self.finite and self.looks_complete


@dataclass(eq=False)
class Job:
    model: nn.Module = field(
        default_factory=lambda: nn.ParameterDict({"base": torch.ones(4), "head": torch.ones(4)})
    )
    past: set = field(default_factory=set)
    step: int = 0
    finite: bool = True
    pending: tuple | None = None

    def __post_init__(self):
        self.model["base"].requires_grad_(False)


@dataclass
class Attempt:
    """A save at work, and what befalls it at which operation."""

    save: Save
    mishap: str | None
    countdown: int
    rivalled: bool = False


class Machine:
    def __init__(self, seed, root, store, seen):
        self.random, self.root, self.store, self.seen = random.Random(seed), root, store, seen
        self.jobs, self.live, self.attempts, self.touched, self.numbers = [Job()], {}, [], set(), 0

    def before(self, operation, path):
        if not self.attempts:
            return
        attempt = self.attempts[-1]
        attempt.countdown -= 1
        if attempt.countdown < 0 and attempt.mishap == "kill":
            raise Killed
        if (
            attempt.countdown < 0
            and attempt.mishap == "full"
            and operation in ("append", "finish", "publish")
        ):
            raise OSError(errno.ENOSPC, "No space left on device")
        if attempt.countdown < 0 and attempt.mishap == "rival" and not attempt.rivalled:
            attempt.rivalled = True
            rival = self.resume() if self.random.random() < 0.7 else Job()
            self.save(rival, folder=attempt.save.folder if self.random.random() < 0.3 else None)
            self.jobs.append(rival)
            self.seen["rival"] += 1

    def after(self, operation, path):
        if operation not in ("publish", "delete"):
            return
        folder, attempt = path.parent, self.attempts[-1]
        self.touched.add(folder)
        old = self.live.get(folder)
        if operation == "publish":
            assert attempt.save.finite or not (old and old.finite and old.damage is None), (
                "NaN replaced a sound one"
            )
            self.live[folder] = attempt.save
            attempt.save.files = {path.name, *(name for name in self.store.list(folder) if self.is_new(name))}
        elif old is not None and path.name in old.files:
            successors = sum(new.supersedes(old) for new in self.live.values() if new.folder.name != "best")
            # A rival may replace or remove some successors after they were counted, but never the locked one.
            needed = 1 if attempt.rivalled else attempt.save.keep
            assert attempt.save.keep, f"{path} was removed by a save with no keep="
            assert successors >= needed, f"{path} was removed with {successors} successors"
            assert old.damage not in ("flip manifest", "lose manifest")
            assert folder.name != "best"
            old.damage = "removed"
            if path.name == "manifest.json":
                del self.live[folder]
                self.seen["removed"] += 1

    def is_new(self, name):
        folder = self.attempts[-1].save.folder
        return name.endswith(".safetensors") and name.encode() in self.read(folder / "manifest.json")

    def read(self, path):
        with self.store.read(path) as reader:
            return read_bytes(reader, 0, reader.size)

    @contextmanager
    def attempting(self, job, save, mishaps=(None,)):
        attempt = Attempt(save, self.random.choice(mishaps), self.random.randrange(45))
        self.attempts.append(attempt)
        try:
            yield attempt
        except Killed:
            self.seen["killed"] += 1
            job.pending = job.pending and self.finish(job, kill=True)
            self.jobs = [other for other in self.jobs if other is not job]
        except pc.CheckpointError as error:
            (cause,) = re.findall("No space left|Another job|is not finite|not overwritten", str(error))
            assert cause != "No space left" or attempt.mishap == "full"
            assert cause != "not overwritten" or self.live[save.folder].damage
            assert self.live.get(save.folder) is not save
            self.seen[cause] += 1
        finally:
            self.attempts.pop()

    def save(self, job, *, folder=None, mishaps=(None,), in_background=False):
        draw = self.random
        job.step, self.numbers = job.step + 1, self.numbers + 1
        folder = folder or self.root / ("best" if draw.random() < 0.1 else f"step-{job.step}")
        part, keep = draw.choice(["all"] * 6 + [*PARTS]), draw.choice([1, 1, 2, 3, None])
        save = Save(folder, self.numbers, keep, PARTS[part], job.finite, set(job.past))
        job.model["head"].data = torch.tensor([save.number] * 3 + [0.0 if job.finite else torch.nan])
        state = {"model": job.model} | ({"step": job.step} if "step" in save.holds else {})
        options = {"keep": keep, "trainable_only": part == "trainable"}
        job.past.add(save)
        if in_background:
            saver, waiting, go = ckpt.AsyncSaver(mesh=None), threading.Event(), threading.Event()
            with self.attempting(job, save):
                saver.save(folder, state, **options, progress=lambda *_: (waiting.set(), go.wait(60)))
                assert waiting.wait(60)
                job.pending = save, saver, go
            return
        with self.attempting(job, save, mishaps) as attempt:
            ckpt.save(folder, state, mesh=None, **options)
            assert self.live[folder] is save
        if self.live.get(folder) is save and not self.attempts and attempt.mishap is None:
            self.check_after_a_plain_save(save)

    def finish(self, job, *, mishaps=(None,), kill=False):
        (save, saver, go), job.pending = job.pending, None
        with self.attempting(job, save, mishaps) as attempt:
            if kill:
                attempt.mishap, attempt.countdown = "kill", 0
            go.set()
            saver.wait()
            self.seen["background"] += 1

    def resume(self, *, latest=False):
        """From `latest`, or as a rollback or a fork from any checkpoint. With none, it is a fresh start."""
        job, usable = Job(), [save for save in self.live.values() if save.damage is None]
        save = self.live.get(self.latest()) if latest else self.random.choice(usable or [None])
        if save in usable:
            job.step = self.load(save, job).get("step", 0)
            job.past, job.finite = save.ancestors | {save}, save.finite
        return job

    @contextmanager
    def unwatched(self):
        attempts, self.attempts = self.attempts, []
        try:
            yield
        finally:
            self.attempts = attempts

    def load(self, save, job):
        with self.unwatched():
            values = ckpt.load(save.folder, {"model": job.model}, mesh=None)
        assert job.model["head"][0] == save.number
        return values

    def latest(self):
        with self.unwatched():
            return ckpt.latest(self.root)

    def damage(self):
        if not (intact := [save for save in self.live.values() if save.damage is None]):
            return
        save = self.random.choice(intact)
        save.damage = self.random.choice(
            ["flip manifest", "lose manifest", "cut shard", "lose shard", "flip data"]
        )
        path = save.folder / (min if "manifest" in save.damage else max)(save.files)
        data = bytearray(self.read(path))
        if save.damage == "flip manifest":
            digits = [at for at, byte in enumerate(data) if chr(byte).isdigit()]
            data[self.random.choice(digits[1:])] ^= 1  # The first is the version.
        elif save.damage == "flip data":
            data[8 + int.from_bytes(data[:8], "little")] ^= 1
        self.store.delete(path)
        if not save.damage.startswith("lose"):
            writer = self.store.write(path, len(data))
            writer.append(memoryview(data[:-1] if save.damage == "cut shard" else data))
            writer.finish()
        if save.damage == "lose manifest":
            for name in self.store.list(save.folder):
                if name.endswith(".partial") and name.split(".")[1] in max(save.files):
                    self.store.delete(save.folder / name)  # What a kill just after the commit left.
        self.seen["damaged"] += 1

    def check_after_a_plain_save(self, save):
        """The other direction: `latest` finds it, and `keep=` does remove what it may."""
        assert not save.finite or self.latest() == save.folder
        series = [other for other in self.live.values() if other.folder.name != "best"]
        busy = {job.pending[0].folder for job in self.jobs if job.pending}
        for old in series if save.keep and save in series else ():
            if save.supersedes(old) and old.folder not in busy and "manifest" not in (old.damage or ""):
                assert sum(new.supersedes(old) for new in series) < save.keep, f"{old.folder} was not removed"

    def check(self):
        """`after` has judged every removal. All else that was committed must load, each run's last among it."""
        for folder in self.touched:
            if (save := self.live.get(folder)) and save.damage is None:
                self.load(save, Job())
        self.touched.clear()
        complete = [save for save in self.live.values() if save.looks_complete]
        newest = self.live.get(self.latest())
        assert newest in complete if complete else newest is None
        if newest is not None:
            later = [other for other in complete if newest in other.ancestors]
            assert not later or not all(other.finite for other in later)
            assert newest.finite or not any(other.finite for other in newest.ancestors if other in complete)

    def step(self):
        job, draw = self.random.choice(self.jobs[-2:] or [None]), self.random.random()
        mishaps = (None, None, None, "kill", "full", "rival")
        if job is None or draw < 0.08:
            self.jobs.append(self.resume(latest=True))
        elif draw < 0.13:
            self.jobs.append(self.resume())
        elif draw < 0.17:
            self.jobs.append(Job())
        elif draw < 0.20:
            job.finite = False
        elif draw < 0.26:
            self.damage()
        elif draw < 0.45 and job.pending:
            self.finish(job, mishaps=mishaps)
        else:
            self.save(job, mishaps=mishaps, in_background=draw < 0.45)

    def run(self):
        try:
            for _ in range(STEPS):
                self.step()
                self.check()
        finally:
            for job in [job for job in self.jobs if job.pending]:
                self.finish(job)
        self.touched.update(self.live)
        self.check()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_no_sequence_of_saves_and_mishaps_loses_a_checkpoint(tmp_path, monkeypatch, caplog):
    caplog.set_level("CRITICAL", "parallel_core.dist_checkpointing")
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(background, "_START_DELAY", 0)
    disk, seen = _storage.storage_of(tmp_path), Counter()
    for seed in range(SEQUENCES):
        machine = Machine(seed, tmp_path / str(seed), MemoryStore() if seed % 3 else disk, seen)
        store, clock = Watched(machine.store, machine.before, machine.after), random.Random(seed)
        monkeypatch.setattr(_storage, "storage_of", lambda path, store=store: store)
        monkeypatch.setattr(time, "time_ns", lambda clock=clock: clock.randrange(10**18))
        try:
            machine.run()
        except BaseException as error:
            error.add_note(f"In sequence {seed}.")
            raise
        assert machine.store is disk or not machine.root.exists()
    print(dict(seen))
    assert all(
        seen[event] for event in ("removed", "killed", "rival", "damaged", "background", "No space left")
    )
