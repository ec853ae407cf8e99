import errno
import fcntl
import os
import re
import stat
import threading
import time

import pytest
import torch
from torch import nn

import parallel_core as pc
from parallel_core import _storage, comm
from parallel_core import dist_checkpointing as ckpt
from parallel_core.comm.values import gather_values
from tests.dist_checkpointing.runs import assert_same, start


def save(path, **options):
    ckpt.save(path, {"name": path.name}, mesh=None, **options)


def names(paths):
    return [path.name for path in paths]


def test_the_latest_is_the_last_saved_even_if_the_clock_goes_back(tmp_path, monkeypatch):
    assert ckpt.latest(tmp_path) is None
    assert ckpt.latest(tmp_path / "nothing") is None
    save(tmp_path / "step-10"), save(tmp_path / "step-9")
    monkeypatch.setattr(time, "time_ns", lambda: 10**12)
    save(tmp_path / "step-11")
    assert names(ckpt.list_checkpoints(tmp_path)) == ["step-10", "step-9", "step-11"]
    assert ckpt.latest(tmp_path) == ckpt.latest(tmp_path / "step-11") == tmp_path / "step-11"


def test_a_damaged_checkpoint_is_passed_over_with_a_warning(tmp_path):
    save(tmp_path / "step-1"), save(tmp_path / "step-2")
    next((tmp_path / "step-2").glob("*.safetensors")).unlink()
    with pytest.warns(UserWarning, match="step-2.* is missing"):
        assert ckpt.latest(tmp_path).name == "step-1"
    with pytest.raises(pc.CheckpointError, match=r"is missing\. The newest complete checkpoint is .*step-1"):
        ckpt.load(tmp_path / "step-2", {}, mesh=None)


def test_keeping_the_last_removes_only_our_own_series_and_counts_only_good_ones(tmp_path):
    root = tmp_path / "run"
    for path in (
        tmp_path / "elsewhere",
        *(root / name for name in ("best", "step-1", "step-2", "step-3", "step-4")),
    ):
        save(path)
    (root / "step-0").symlink_to(tmp_path / "elsewhere")
    (root / "step-1" / "notes.txt").write_text("mine")
    next((root / "step-4").glob("*.safetensors")).unlink()
    (root / "step-5").mkdir()
    (root / "step-5" / "manifest.json").write_text("{}")
    (root / "step-6").mkdir()
    save(root / "step-7", keep=2)
    assert sorted(os.listdir(root)) == [
        "best",
        "step-0",
        "step-1",
        "step-3",
        "step-4",
        "step-5",
        "step-6",
        "step-7",
    ]
    assert os.listdir(root / "step-1") == ["notes.txt"]
    for name in ("best", "step-0", "step-3", "step-7"):
        ckpt.Checkpoint(root / name).verify()
    with pytest.raises(pc.ConfigError, match="keep"):
        save(root / "step-8", keep=0)


def test_another_programs_manifest_is_not_overwritten(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "an app"}')
    with pytest.raises(pc.CheckpointError, match="not overwritten"):
        save(tmp_path)
    assert os.listdir(tmp_path) == ["manifest.json"]
    assert ckpt.latest(tmp_path) is None


def test_a_damaged_checkpoint_can_be_saved_over(tmp_path):
    save(tmp_path)
    path = tmp_path / "manifest.json"
    path.write_text(path.read_text().replace("format", "fOrmat"))
    with pytest.warns(UserWarning, match="damaged"):
        assert ckpt.latest(tmp_path) is None
    save(tmp_path)
    ckpt.Checkpoint(tmp_path).verify()
    assert len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize(
    ("path", "message"), [("stpe-1", "does not exist"), (".", "has no manifest"), (None, "None")]
)
def test_a_mistyped_path_raises(tmp_path, path, message):
    with pytest.raises(pc.CheckpointError, match=message):
        ckpt.load(path and tmp_path / path, {}, mesh=None)


def test_everything_is_durable_before_the_rename_and_the_rename_after(tmp_path, monkeypatch):
    events, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda file: events.append(os.fstat(file).st_ino) or fsync(file))
    monkeypatch.setattr(os, "replace", lambda *paths: events.append("rename") or replace(*paths))
    folder = tmp_path / "run" / "step"
    save(folder)
    before = {path.stat().st_ino for path in (tmp_path, *tmp_path.rglob("*"))}
    assert set(events[:-2]) == before
    assert events[-2:] == ["rename", folder.stat().st_ino]


@pytest.mark.world(2)
def test_a_folder_that_not_all_ranks_see_raises_on_all(mesh, shared_path, monkeypatch):
    monkeypatch.setattr(_storage.disk, "_PATIENCE", 0.1)
    own = shared_path / f"disk-{mesh.world.rank}" / "step"
    with pytest.raises(pc.CheckpointError, match="disk-1/step is not the folder that rank 0"):
        ckpt.save(own, {"step": 1}, mesh=mesh)
    if mesh.world.rank == 0:
        assert not os.listdir(own)
        save(own)
    with pytest.raises(pc.CheckpointError, match="disk-1/step does not exist"):
        ckpt.load(own, {}, mesh=mesh)
    save(own)
    with pytest.raises(pc.CheckpointError, match="see different checkpoints"):
        ckpt.load(own, {}, mesh=mesh)


@pytest.mark.world(1, 2)
def test_training_goes_on_during_a_background_save_which_commits_by_itself(mesh, shared_path):
    run, held_back = start(mesh, sharded=True, seed=0), threading.Event()
    run.step(0)
    expected = run.snapshot()
    with ckpt.AsyncSaver(mesh=mesh) as saver:
        saver.save(shared_path / "step-1", run.state, progress=lambda *_: held_back.wait(60))
        run.step(1)
        assert ckpt.latest(shared_path) is None
        gather_values(None, mesh.world)
        with comm.trace(votes=True) as traced:
            held_back.set()
            deadline = time.monotonic() + 30
            while ckpt.latest(shared_path) is None and time.monotonic() < deadline:
                time.sleep(0.01)
        assert not traced.events
        ckpt.load(ckpt.latest(shared_path), run.state, mesh=mesh)
        assert_same(run.snapshot(), expected)
        memory = saver._memory.bytes.data_ptr()
        saver.save(shared_path / "step-2", run.state, keep=1)
        assert saver._memory.bytes.data_ptr() == memory
    assert os.listdir(shared_path) == ["step-2"]


@pytest.mark.world(2)
def test_a_background_error_surfaces_on_every_rank_and_the_saver_recovers(mesh, shared_path):
    def fail(*_):
        if mesh.world.rank == 1:
            raise pc.CheckpointError("The disk fell out.")

    saver, state = ckpt.AsyncSaver(mesh=mesh), {"model": nn.Linear(9, 9), "other": torch.ones(81)}
    saver.save(shared_path, state, progress=fail)
    with pytest.raises(pc.CheckpointError, match="fell out"):
        saver.save(shared_path, state)
    gather_values(None, mesh.world)
    assert not os.listdir(shared_path)
    saver.save(shared_path, state)
    saver.wait()
    ckpt.Checkpoint(shared_path).verify()


@pytest.mark.world(2)
def test_rank_0_gives_up_on_a_rank_that_is_too_slow(mesh, shared_path):
    saver, state = ckpt.AsyncSaver(mesh=mesh, timeout=0.05), {"a": torch.ones(81), "b": torch.ones(81)}
    saver.save(shared_path, state, progress=lambda *_: time.sleep(0.5 * mesh.world.rank))
    with pytest.raises(pc.CheckpointError, match=r"ranks \[1\] had not written"):
        saver.wait()
    assert ckpt.latest(shared_path) is None


def test_a_background_error_is_logged_without_a_wait(tmp_path, caplog):
    saver = ckpt.AsyncSaver(mesh=None)
    saver.save(tmp_path, {}, progress=lambda *_: 1 / 0)
    saver._running._thread.join()
    assert f"save of {tmp_path} failed on rank 0: division by zero" in caplog.text


def test_a_background_save_that_is_overtaken_neither_hides_nor_removes_the_later_one(tmp_path):
    overtaken = threading.Event()
    with ckpt.AsyncSaver(mesh=None) as saver:
        saver.save(tmp_path / "step-1", {}, keep=1, progress=lambda *_: overtaken.wait(60))
        save(tmp_path / "step-2")
        overtaken.set()
    assert names(ckpt.list_checkpoints(tmp_path)) == ["step-1", "step-2"]


def test_a_file_system_that_cannot_sync_folders_takes_checkpoints(tmp_path, monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, "fsync", fsync)
    code = errno.EINVAL
    save(tmp_path / "step-1")
    code = errno.EIO
    with pytest.raises(pc.CheckpointError, match="could not be written"):
        save(tmp_path / "step-2")
    assert ckpt.latest(tmp_path).name == "step-1"


def test_a_file_system_with_no_locks_takes_checkpoints_and_says_so(tmp_path, monkeypatch):
    def lockf(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "lockf", lockf)
    code = errno.EIO
    with pytest.raises(pc.CheckpointError, match="could not be written: Input/output"):
        save(tmp_path / "step-1")
    code = errno.ENOSYS
    with pytest.warns(UserWarning, match="has no locks"):
        save(tmp_path / "step-1"), save(tmp_path / "step-2", keep=1)
    assert os.listdir(tmp_path) == ["step-2"]


def test_a_damaged_time_in_one_manifest_does_not_spoil_the_next(tmp_path):
    save(tmp_path / "step-1")
    path = tmp_path / "step-1" / "manifest.json"
    path.write_text(re.sub(r'"saved_at": \d+', '"saved_at": ' + "9" * 16, path.read_text()))
    save(tmp_path / "step-2")
    with pytest.warns(UserWarning, match="fails its checksum"):
        assert ckpt.latest(tmp_path).name == "step-2"


@pytest.mark.gpu
def test_state_on_a_gpu_is_saved_in_the_background_and_comes_back(tmp_path):
    def run():
        model = nn.Linear(1500, 1000, device="cuda")
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), fused=True)}

    def step(model, optimizer):
        model(torch.ones(1500, device="cuda")).square().sum().backward()
        optimizer.step(), optimizer.zero_grad()
        return model.weight

    saved, resumed = run(), run()
    step(**saved)
    with ckpt.AsyncSaver(mesh=None) as saver:
        saver.save(tmp_path, saved)
        expected = step(**saved)
    ckpt.load(tmp_path, resumed, mesh=None)
    assert_same(step(**resumed), expected)
