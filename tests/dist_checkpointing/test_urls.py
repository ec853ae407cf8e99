"""URLs that need no server: fsspec's other file systems, and the functions that take only local paths."""

import os
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem

import parallel_core as pc
from parallel_core import dist_checkpointing as ckpt
from parallel_core import metrics, models
from tests.dist_checkpointing.crashes import state
from tests.dist_checkpointing.runs import assert_same


class FileServer(LocalFileSystem):
    """Real folders behind a URL, as SFTP and HDFS have."""

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("server://"))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fsspec.register_implementation("server", FileServer)


@pytest.mark.parametrize("scheme", ["memory", "server", "file"])
def test_checkpoints_work_on_any_file_system(tmp_path, scheme):
    root = f"{scheme}://{tmp_path}/new/run"
    fs, name = fsspec.core.url_to_fs(root)
    assert ckpt.latest(root) is None
    with ckpt.AsyncSaver(mesh=None) as saver:
        for step, number in enumerate([1, 2, 3, 3]):
            saver.save(f"{root}/step-{number}", state(step), keep=2)
    with pytest.raises(ZeroDivisionError):
        ckpt.save(f"{root}/step-3", state(9), mesh=None, progress=lambda *_: 1 / 0)
    assert sorted(Path(folder).name for folder in fs.ls(name, detail=False)) == ["step-2", "step-3"]
    assert len(fs.find(name)) == 4
    assert_same(dict(ckpt.load(ckpt.latest(root), {}, mesh=None)), state(3))
    fs.pipe_file(max(fs.find(name)), b"cut short")
    with pytest.warns(UserWarning, match="Passing over a damaged checkpoint"):
        assert str(ckpt.latest(root)).endswith("/step-2")


def test_what_a_dead_job_left_is_cleared_once_its_lock_is_old(tmp_path):
    (tmp_path / ".writer.lock").write_text('{"owner": "dead", "time": 1.0}')
    (tmp_path / f".manifest.json.{'0' * 16}.draft").write_text("{")
    ckpt.save(f"server://{tmp_path}", state(1), mesh=None)
    assert len(os.listdir()) == 2


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("nowhere://bucket/run", "No installed package opens nowhere://"),
        ("simplecache::memory://bucket/run", "chain of URLs"),
        ("zip://run::memory://bucket/all.zip", "chain of URLs"),
        ("memory://bucket/a/../run", "must name a folder in full"),
        ("memory://", "must name a folder in full"),
        ("memory://user@host/run", "has a user, a password or a query"),
        (Path("memory://bucket/run"), "Pass it as a string"),
        (" memory://bucket/run", "nothing in front"),
        (Path("'memory://bucket/run'"), "nothing in front"),
        ("out=memory://bucket/run", "nothing in front"),
        ("memory://bucket/run::v2/step-1", "has :: in it"),
        ("memory://bucket/run[lr=1]/step-1", "a chain or a pattern"),
        ("memory://bucket/run/step-*", "a chain or a pattern"),
    ],
)
def test_a_url_that_cannot_work_is_refused(url, message):
    with pytest.raises(pc.ConfigError, match=message):
        ckpt.save(url, {}, mesh=None)
    assert not os.listdir()


class CloudPath:
    """As cloudpathlib's: to the system, it is a file in a local cache."""

    def __init__(self, url):
        self.url = url

    def __str__(self):
        return self.url

    def __fspath__(self):
        return "cache"


def test_a_cloud_path_is_saved_to_its_store_and_not_to_its_cache(tmp_path):
    ckpt.save(CloudPath(f"memory://{tmp_path}/step-1"), state(1), mesh=None)
    assert ckpt.latest(f"memory://{tmp_path}") == f"memory://{tmp_path}/step-1"
    assert not os.listdir()


def test_a_file_url_may_name_localhost(tmp_path):
    ckpt.save(f"file://localhost{tmp_path}/step-1", state(1), mesh=None)
    assert os.listdir() == ["step-1"]


@pytest.mark.parametrize("kind", [str, Path, CloudPath])
def test_what_takes_only_local_paths_refuses_a_url(kind):
    model = models.build(models.DecoderConfig(vocab_size=9, hidden=8, layers=1, heads=2, ffn_hidden=8))
    calls = [
        metrics.JsonLinesSink,
        lambda path: ckpt.from_torch(path, {"step": torch.ones(1)}, mesh=None),
        lambda path: models.export_onnx(model, path),
        lambda path: models.load_adapter(model, path),
    ]
    for call in calls + [metrics.TensorBoardSink] * (kind is Path):
        with pytest.raises(pc.ConfigError, match="is a URL"):
            call(kind("memory://bucket/file"))
    assert not os.listdir()


def test_tensorboard_writes_to_a_url_itself(tmp_path):
    sink = metrics.TensorBoardSink(f"memory://{tmp_path}")
    sink({"steps": 1, "loss": 2.0})
    assert fsspec.filesystem("memory").find(str(tmp_path))
    assert not os.listdir()
