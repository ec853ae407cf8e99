"""What fsspec's file systems can do to a save, shown with stand-ins in this process."""

import errno

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import parallel_core as pc
from parallel_core import dist_checkpointing as ckpt


class Bucket(MemoryFileSystem):
    """As on S3, names have no leading slash, and one name can be both an object and a folder."""

    root_marker, cachable = "", False

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("bucket://"))

    def ls(self, path, detail=True, **options):
        inside = {name for name in self.store if name.startswith(f"{self._strip_protocol(path)}/")}
        depth = self._strip_protocol(path).count("/") + 2
        names = {"/".join(name.split("/")[:depth]) for name in inside}
        return [
            {"name": name, "type": "directory", "size": 0}
            if any(other.startswith(f"{name}/") for other in inside)
            else self.info(name)
            for name in names
        ]

    def info(self, path, **options):
        if (name := self._strip_protocol(path)) in self.store:
            return {"name": name, "type": "file", "size": self.store[name].size}
        return super().info(path, **options)


@pytest.fixture
def root(tmp_path):
    fsspec.register_implementation("bucket", Bucket)
    return f"bucket://{tmp_path.name}"


def saved_step(root):
    return ckpt.load(ckpt.latest(root), {}, mesh=None)["step"]


def test_a_move_whose_answer_is_lost_counts_as_done(root, monkeypatch):
    def mv(fs, source, target):
        MemoryFileSystem.mv(fs, source, target)
        raise ConnectionResetError

    monkeypatch.setattr(Bucket, "mv", mv)
    ckpt.save(f"{root}/step-1", {"step": 1}, mesh=None)
    assert saved_step(root) == 1


@pytest.mark.parametrize("method", ["__init__", "ls"])
def test_a_missing_key_file_is_an_error_and_no_fresh_start(root, tmp_path, monkeypatch, method):
    def fail(*_, **__):
        raise FileNotFoundError(errno.ENOENT, "No such file", str(tmp_path / "token"))

    ckpt.save(f"{root}/step-1", {"step": 1}, mesh=None)
    monkeypatch.setattr(Bucket, method, fail)
    with pytest.raises(pc.CheckpointError, match="such as a key or a token"):
        ckpt.latest(root)


def test_keep_spares_an_object_with_the_name_of_a_folder_that_it_removes(root):
    fs, name = fsspec.core.url_to_fs(f"{root}/step-1")
    ckpt.save(f"{root}/step-1", {"step": 1}, mesh=None)
    fs.pipe_file(f"{name}.txt", b"mine")
    fs.store[name] = fs.store.pop(f"{name}.txt")
    # The memory file system refuses to write below a file, so the lock's writes skip its check.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Bucket, "isfile", lambda fs, path: path != name and path in fs.store)
        ckpt.save(f"{root}/step-2", {"step": 2}, mesh=None, keep=1)
    assert fs.ls(name) == []
    assert fs.cat_file(name) == b"mine"
