"""`keep=` and `latest` go by what the checkpoints record."""

import copy
import os
import re
import shutil
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

import parallel_core as pc
from parallel_core import _storage, models
from parallel_core import dist_checkpointing as ckpt
from parallel_core.comm.values import gather_values
from parallel_core.data_parallel import DistributedOptimizer
from parallel_core.dist_checkpointing.manifest import DTYPES
from tests.dist_checkpointing.runs import DENSE, SPARSE, assert_same
from tests.dist_checkpointing.stores import MemoryStore
from tests.dist_checkpointing.version_1 import build_plain


@pytest.fixture
def save(tmp_path):
    def save(model, *names, extra=(), **options):
        for name in names:
            ckpt.save(tmp_path / name, {"model": model, **dict(extra)}, mesh=None, **options)
        return sorted(os.listdir(tmp_path))

    return save


def fresh():
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))


def resumed(path, **options):
    ckpt.load(path, {"model": (model := fresh())}, mesh=None, **options)
    return model


@pytest.mark.parametrize(
    ("old", "new"),
    [("llama-7b-step-9000", "llama-13b-step-"), ("step-9000", "step-")],
    ids=["model", "start"],
)
def test_another_runs_checkpoint_stays_and_latest_says_that_it_is_there(save, tmp_path, old, new):
    save(fresh(), old)
    assert save(fresh(), f"{new}1", f"{new}2", f"{new}3", keep=2) == sorted([old, f"{new}2", f"{new}3"])
    with pytest.warns(UserWarning, match=f"several runs.*other runs saved {old}"):
        assert ckpt.latest(tmp_path).name == f"{new}3"


@pytest.mark.filterwarnings("error")
def test_a_run_goes_on_through_resumes_wrappers_and_copies(save, tmp_path):
    save(fresh(), "step-1", "step-2")
    run, model = ckpt.Checkpoint(tmp_path / "step-1").run, resumed(tmp_path / "step-2")
    assert save(model, "step-3", keep=2) == ["step-2", "step-3"]
    assert save(nn.Sequential(*copy.deepcopy(model)), "step-4", keep=1) == ["step-4"]
    assert ckpt.Checkpoint(ckpt.latest(tmp_path)).run == run


def test_forks_and_rollbacks_remove_only_their_own_past(save, tmp_path):
    first = fresh()
    save(first, "step-1")
    twin, second = copy.deepcopy(first), resumed(tmp_path / "step-1")
    save(first, "step-10", "step-11"), save(twin, "step-20")
    assert save(second, "step-30", "step-31", keep=1) == ["step-10", "step-11", "step-20", "step-31"]
    assert save(resumed(tmp_path / "step-10"), "step-2", keep=1) == [
        "step-11",
        "step-2",
        "step-20",
        "step-31",
    ]
    assert ckpt.latest(tmp_path).name == "step-2"


def test_weights_alone_or_a_new_head_begin_a_new_run(save, tmp_path):
    save(model := fresh(), "step-1")
    save(resumed(tmp_path / "step-1", modules_only=True), "step-2", keep=1)
    assert save(nn.Sequential(model[0], nn.Linear(2, 2)), "step-3", keep=1) == ["step-1", "step-2", "step-3"]


def test_initializing_a_model_again_begins_a_new_run(save):
    model = fresh()
    for fold in (0, 1):
        pc.initialize(model, seed=fold)
        kept = save(model, f"fold-{fold}-step-1", f"fold-{fold}-step-2", keep=1)
    assert kept == ["fold-0-step-2", "fold-1-step-2"]


def test_a_checkpoint_is_not_removed_for_one_that_holds_less(save, tmp_path):
    model = fresh()
    model[0].requires_grad_(False)
    save(model, "step-1", extra={"step": 1})
    save(model, "step-2", keep=1)
    assert save(model, "step-3", "step-4", keep=1, trainable_only=True) == ["step-1", "step-2", "step-4"]
    assert [ckpt.Checkpoint(path).whole for path in ckpt.list_checkpoints(tmp_path)] == [True, True, False]
    assert save(model.bfloat16(), "step-5", extra={"step": 5}, keep=1) == [
        "step-1",
        "step-2",
        "step-4",
        "step-5",
    ]
    assert save(model.float(), "step-6", extra={"step": 6}, keep=1) == ["step-5", "step-6"]


@pytest.mark.parametrize(
    ("old", "new", "width", "stays"),
    [
        ("step-9000", "step-", 2, True),
        ("llama-7b-step-9000", "llama-13b-step-", 3, True),
        ("epoch-1-step-9000", "epoch-2-step-", 2, False),
        ("step-0", "step-", 3, False),
    ],
)
def test_state_dicts_of_a_fresh_start_or_another_model_remove_nothing(save, old, new, width, stays):
    save(nn.Linear(2, 2).state_dict(), old)
    left = save(nn.Linear(2, width).state_dict(), f"{new}1", f"{new}2", f"{new}3", keep=2)
    assert left == sorted([old] * stays + [f"{new}2", f"{new}3"])


def test_lists_and_tables_of_tensors_whose_items_come_and_go_do_not_pile_up(save):
    model, one = fresh(), torch.ones(1)
    for step in range(1, 4):
        left = save(
            model, f"step-{step}", extra={"losses": {f"at-{step}": one}, "queue": [one] * (4 - step)}, keep=1
        )
    assert left == ["step-3"]


def test_checkpoints_that_pile_up_are_logged_with_the_reason(save, caplog):
    model = fresh()
    for step in range(6):
        save(model, f"turn-{step}", extra={"step": step} if step % 2 else {}, keep=1)
    assert not caplog.text
    for step in range(3):
        save(fresh(), f"copy-{step}", keep=1), save(model, f"keys-{step}", extra={f"at-{step}": 0}, keep=1)
    copies, keys = caplog.messages
    assert re.search("keep=1 does not remove.*another run.*copy-0.*copy-1", copies)
    assert re.search("that keys-2 lacks.*keys-0.*keys-1", keys)


def test_a_resume_from_a_model_only_save_names_the_runs_full_one(save, tmp_path):
    state = {"model": (model := fresh()), "optimizer": torch.optim.SGD(model.parameters())}
    save(model, "step-1", extra=state)
    save(other := fresh(), "step-7", extra={"optimizer": torch.optim.SGD(other.parameters())})
    save(model, "step-2")
    with pytest.raises(
        pc.CheckpointError, match=r"optimizer is missing.*all of the state's keys is .*step-1\.$"
    ):
        ckpt.load(tmp_path / "step-2", state, mesh=None)


def test_the_last_finite_checkpoint_stays_and_is_the_one_to_resume_from(save, tmp_path):
    save(model := fresh(), "step-1", "step-2")
    model[1].bias.data[0] = torch.nan
    assert "step-2" in save(model, "step-3", "step-4", keep=2)
    with pytest.warns(UserWarning, match="step-4, which is not finite"):
        assert ckpt.latest(tmp_path).name == "step-2"
    with pytest.raises(pc.CheckpointError, match=r"model/1\.bias is not finite, so the sound checkpoint"):
        save(model, "step-2")
    assert resumed(tmp_path / "step-2")[1].bias.isfinite().all()


@pytest.mark.parametrize("dtype", [kind for kind in DTYPES.values() if kind.is_floating_point], ids=str)
def test_every_type_is_searched_and_only_a_parameter_is_spoiled_by_infinity(tmp_path, dtype):
    most = torch.finfo(dtype).max
    for number, value in enumerate((most, -most, torch.inf, -torch.inf, torch.nan, -torch.nan)):
        values = torch.tensor([[-1, 0], [value, 1]], dtype=torch.float64).to(dtype)
        for holder, spoiled in (
            (nn.Parameter, not values.double().isfinite().all()),
            (nn.Buffer, values.double().isnan().any()),
        ):
            model, path = nn.Module(), tmp_path / f"{holder.__name__}{number}"
            model.values = holder(values.t())
            ckpt.save(path, {"model": model, "loss": torch.tensor(torch.nan)}, mesh=None)
            assert ckpt.Checkpoint(path).finite == (not spoiled)


def test_a_checkpoint_that_a_link_leads_to_stays(save, tmp_path):
    (tmp_path / "real").mkdir()
    (root := tmp_path / "root").symlink_to("real")
    save(model := fresh(), "root/step-1")
    (root / "best").symlink_to("step-1")
    save(model, "root/step-2", "root/step-3", keep=1)
    assert sorted(os.listdir(root)) == ["best", "step-1", "step-3"]
    resumed(root / "best")


def test_a_changed_digit_is_noticed_and_costs_no_other_checkpoint(save, tmp_path):
    save(model := fresh(), "step-1", "step-2")
    path = tmp_path / "step-1" / "manifest.json"
    path.write_text(re.sub(r'"saved_at": \d', '"saved_at": 3', path.read_text()))
    with pytest.warns(UserWarning, match="step-1.* fails its checksum"):
        assert ckpt.latest(tmp_path).name == "step-2"
    assert save(model, "step-3", keep=2) == ["step-1", "step-2", "step-3"]


def test_a_lost_manifest_is_reported_and_its_shards_stay(save, tmp_path):
    save(model := fresh(), "step-1", "step-2")
    (tmp_path / "step-2" / "manifest.json").unlink()
    with pytest.warns(UserWarning, match="step-2 has the shards of a finished save, but no manifest"):
        assert ckpt.latest(tmp_path).name == "step-1"
    save(model, "step-3", keep=1)
    with pytest.raises(ZeroDivisionError):
        save(model, "step-2", progress=lambda *_: 1 / 0)
    assert [path.suffix for path in (tmp_path / "step-2").iterdir()] == [".safetensors"]


@pytest.mark.parametrize("name", ["step-2", "step-1"])
def test_a_plain_save_during_a_background_one_lets_both_commit(save, tmp_path, name):
    go, model = threading.Event(), fresh()
    with ckpt.AsyncSaver(mesh=None) as saver:
        saver.save(tmp_path / "step-1", {"model": model}, progress=lambda *_: go.wait(60))
        if name == "step-1":
            threading.Timer(0.1, go.set).start()  # The second save waits for the folder.
        save(model, name, extra={"later": True}, keep=1)
        go.set()
    assert len(ckpt.list_checkpoints(tmp_path)) == len({name, "step-1"})
    assert ckpt.Checkpoint(ckpt.latest(tmp_path)).values() == {"later": True}


@pytest.mark.filterwarnings("error")
def test_version_1_checkpoints_are_resumed_from_and_never_removed(tmp_path):
    for name in ("step-1", "step-2"):
        shutil.copytree(Path(__file__).parent / "version-1-plain", tmp_path / name)
    ckpt.load(ckpt.latest(tmp_path), state := build_plain(filled=False), mesh=None)
    for name in ("step-3", "step-4"):
        ckpt.save(tmp_path / name, state, mesh=None, keep=1)
    assert sorted(os.listdir(tmp_path)) == ["step-1", "step-2", "step-4"]
    assert ckpt.latest(tmp_path).name == "step-4"


@pytest.mark.parametrize("url", [Path("s3://bucket/x"), Path("gs://bucket/x").absolute()])
def test_a_url_that_path_has_mangled_is_refused(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    for call in (ckpt.save, ckpt.load):
        with pytest.raises(pc.ConfigError, match="is a URL"):
            call(url, {}, mesh=None)
    with pytest.raises(pc.ConfigError, match="is a URL"):
        ckpt.latest(url)
    assert not os.listdir()


def test_checkpoints_work_on_a_store_that_can_neither_seek_nor_rename(save, tmp_path, monkeypatch):
    store, model = MemoryStore(), fresh()
    monkeypatch.setattr(_storage, "storage_of", lambda path: store)
    assert save(model, "step-1", "step-2", "step-3", extra={"big": torch.arange(10**5)}, keep=2) == []
    assert {key.parent.name for key in store.objects} == {"step-2", "step-3"}
    assert ckpt.latest(tmp_path).name == "step-3"
    assert_same(resumed(tmp_path / "step-3").state_dict(), model.state_dict())
    assert_same(ckpt.Checkpoint(tmp_path / "step-2").read("big"), torch.arange(10**5))


@pytest.mark.world(2)
@pytest.mark.parametrize("axis", ["pp", "ep", "dp"])
def test_a_save_by_one_rank_of_a_divided_state_is_refused(make_mesh, shared_path, axis):
    mesh = make_mesh(**{} if axis == "dp" else {axis: 2})
    state = {"model": models.build(SPARSE if axis == "ep" else DENSE, mesh=mesh)}
    if axis == "dp":
        state["optimizer"] = DistributedOptimizer(state["model"], torch.optim.Adam, mesh=mesh)
    for name in ("step-1", "step-2"):
        ckpt.save(shared_path / name, state, mesh=mesh, keep=1)
    with pytest.raises(pc.CheckpointError, match=rf"divided over {axis}.*ranks \[\d\] take no part"):
        ckpt.save(shared_path / "step-3", state, mesh=None, keep=1)
    assert os.listdir(shared_path) == ["step-2"]


@pytest.mark.world(2)
def test_a_run_is_followed_across_layouts_and_any_ranks_nan_counts(make_mesh, shared_path):
    staged, split = (models.build(DENSE, mesh=make_mesh(**{axis: 2})) for axis in ("pp", "tp"))
    for name in ("step-1", "step-2"):
        ckpt.save(shared_path / name, {"model": staged.pipeline()}, mesh=staged.mesh, keep=1)
    ckpt.load(shared_path / "step-2", {"model": split}, mesh=split.mesh)
    ckpt.save(shared_path / "step-3", {"model": split}, mesh=split.mesh, keep=1)
    if split.mesh.world.rank == 1:
        split.embedding.weight.data[0, 0] = torch.inf
    with ckpt.AsyncSaver(mesh=split.mesh) as saver:
        saver.save(shared_path / "step-4", {"model": split}, keep=1)
    gather_values(None, split.mesh.world)
    found = {path.name: ckpt.Checkpoint(path).finite for path in shared_path.iterdir()}
    assert found == {"step-3": True, "step-4": False}
