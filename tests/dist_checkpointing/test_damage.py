import copy
import json
import os
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import parallel_core as pc
from parallel_core import dist_checkpointing as ckpt
from parallel_core import tensor_parallel as tp
from parallel_core.comm.values import gather_values
from parallel_core.dist_checkpointing import manifest, saving
from tests.dist_checkpointing.runs import assert_same

JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.floats()
    | st.text(max_size=5)
    | st.sampled_from([-1, 0, 1, 2, 7, 2**40, 2**64]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 4
    path.write_bytes(data)


def edit(folder, change):
    values = json.loads((folder / "manifest.json").read_text())
    change(values)
    values["checksum"] = manifest.checksum_of(values)
    (folder / "manifest.json").write_text(json.dumps(values))


@pytest.mark.world(2)
@pytest.mark.parametrize(
    ("harm", "message", "untouched"),
    [
        (lambda shard: os.truncate(shard, 1000), r"rank-00001.* has 1,000 bytes; the manifest says", True),
        (lambda shard: shard.unlink(), "rank-00001.* is missing", True),
        (lambda shard: (shard.unlink(), os.mkfifo(shard)), "rank-00001.* is not a regular file", True),
        (lambda shard: flip(shard, 6), "rank-00001.* its header", True),
        (lambda shard: flip(shard, 60), "rank-00001.* its header", True),
        (lambda shard: flip(shard, -9), "rank-00001.* its footer", True),
        (
            lambda shard: flip(shard, -999),
            "rank-00001.*model/weight fails its checksum.*partly loaded",
            False,
        ),
        (lambda shard: edit(shard.parent, lambda m: m.update(version=3)), "format version 3.*Upgrade", True),
    ],
)
def test_damage_is_named_on_every_rank(mesh, shared_path, harm, message, untouched):
    saved, model = (tp.ColumnParallelLinear(300, 400, bias=False, group=mesh.tp) for _ in range(2))
    ckpt.save(shared_path, {"model": saved}, mesh=mesh)
    if mesh.world.rank == 0:
        harm(next(shared_path.glob("rank-00001*")))
    gather_values(None, mesh.world)
    before = model.weight.clone()
    with pytest.raises(pc.CheckpointError, match=message):
        ckpt.load(shared_path, {"model": model}, mesh=mesh)
    assert torch.equal(model.weight, before) == untouched
    with pytest.raises(pc.CheckpointError, match=message.removesuffix(".*partly loaded")):
        ckpt.Checkpoint(shared_path).verify()


def test_a_partial_read_checks_the_blocks_that_it_touches_and_no_others(tmp_path):
    whole = torch.randn(1000, 250)
    ckpt.save(tmp_path, {"whole": whole}, mesh=None)
    flip(next(tmp_path.glob("*.safetensors")), 500_000)
    stored = ckpt.Checkpoint(tmp_path)
    assert_same(stored.read("whole", slice(0, 300)), whole[:300])
    for index in ([slice(400, 401)], [slice(300, 420), slice(5, 6)], [slice(510, 800)]):
        with pytest.raises(pc.CheckpointError, match="checksum"):
            stored.read("whole", *index)
    assert (ckpt.load(tmp_path, {}, mesh=None, checksums=False)["whole"] != whole).sum() == 1


def test_a_newer_checkpoint_is_neither_passed_over_nor_overwritten(tmp_path):
    ckpt.save(tmp_path / "step", {}, mesh=None)
    edit(tmp_path / "step", lambda values: values.update(version=3))
    with pytest.raises(pc.CheckpointError, match="version 3"):
        ckpt.latest(tmp_path)
    with pytest.raises(pc.CheckpointError, match="not overwritten"):
        ckpt.save(tmp_path / "step", {}, mesh=None)


def small_state():
    model = nn.Sequential(nn.Linear(2, 3), pc.Dropout(0.1))
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer}


@pytest.fixture
def small(tmp_path):
    state = small_state()
    ckpt.save(tmp_path / "small", state | {"step": (3, ckpt.PerRank(torch.ones(1)))}, mesh=None)
    return tmp_path / "small", state


@pytest.mark.parametrize(
    "name", ["../x.safetensors", "/x.safetensors", "a/x.safetensors", "..", "x\0.safetensors"]
)
def test_a_manifest_cannot_point_outside_its_folder(small, name):
    shutil.copy(next(small[0].glob("*.safetensors")), small[0].parent / "x.safetensors")
    edit(small[0], lambda values: values["files"][0].update(name=name))
    with pytest.raises(pc.CheckpointError, match="a file's name"):
        ckpt.Checkpoint(small[0])


@pytest.mark.parametrize(("size", "message"), [(None, "its files have only"), (2**50, "the manifest says")])
def test_a_manifest_cannot_make_the_reader_allocate_more_than_is_stored(small, size, message):
    def enlarge(values):
        values["tensors"]["/state"] |= {"shape": [2**45], "tiling": len(values["tilings"])}
        values["tilings"].append([[0, [0], [2**45]]])
        values["files"][0]["bytes"] = size or values["files"][0]["bytes"]

    edit(small[0], enlarge)
    with pytest.raises(pc.CheckpointError, match=message):
        ckpt.load(small[0], {}, mesh=None)


def test_a_manifest_past_the_limits_is_refused(small):
    (small[0] / "manifest.json").write_text("[" * 100_000)
    with pytest.raises(pc.CheckpointError, match="JSON"):
        ckpt.Checkpoint(small[0])
    os.truncate(small[0] / "manifest.json", manifest.MAX_MANIFEST_BYTES + 1)
    with pytest.raises(pc.CheckpointError, match="the limit is"):
        ckpt.Checkpoint(small[0])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_that_an_editor_saved_again_still_loads(small, encoding):
    path = small[0] / "manifest.json"
    text = json.dumps(json.loads(path.read_text()), indent="\t", sort_keys=True)
    path.write_text(text, encoding=encoding, newline="\r\n")
    assert ckpt.load(ckpt.latest(small[0].parent), small_state(), mesh=None)["step"][0] == 3


def mutate(values, data):
    """Replace, remove or repeat one node of a JSON value."""

    def places(node):
        for key in (
            list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
        ):
            yield node, key
            yield from places(node[key])

    values = copy.deepcopy(values)
    everywhere = list(places(values))
    (parent, key), (other, other_key) = (
        everywhere[data.draw(st.integers(0, len(everywhere) - 1))] for _ in range(2)
    )
    if data.draw(st.integers(0, 4)) == 4:
        del parent[key]
    else:
        parent[key] = data.draw(JSON | st.just(copy.deepcopy(other[other_key])))
    return json.dumps(values)


def test_a_fuzzed_manifest_gives_our_error_or_the_right_weights(small):
    (folder, saved), path = small, small[0] / "manifest.json"
    text = path.read_bytes()

    @settings(max_examples=150)
    @given(st.data())
    def check(data):
        at, noise = data.draw(st.integers(0, len(text))), data.draw(st.binary(max_size=2))
        mangled = text[:at] + noise + text[at + 1 :]
        path.write_bytes(mangled if data.draw(st.booleans()) else mutate(json.loads(text), data).encode())
        if path.read_bytes() != mangled:
            edit(folder, lambda values: None)  # With its checksum right, the rest of the parser is reached.
        state = small_state()
        try:
            step = ckpt.load(folder, state, mesh=None)["step"]
            ckpt.Checkpoint(folder).verify()
        except pc.CheckpointError:
            return
        assert_same([step, state["model"].state_dict()], [(3, torch.ones(1)), saved["model"].state_dict()])

    check()


def test_a_fuzzed_description_with_right_checksums_gives_no_other_error(small, monkeypatch):
    folder, saved = small
    document = json.loads(bytes(ckpt.Checkpoint(folder).read("/state").tolist()))
    monkeypatch.setattr(os, "fsync", lambda _: None)
    refusals = []

    @settings(max_examples=100)
    @given(st.data())
    def check(data):
        text = mutate(document, data)
        monkeypatch.setattr(saving, "_document", lambda *_: text)
        ckpt.save(folder, saved | {"step": (3, ckpt.PerRank(torch.ones(1)))}, mesh=None)
        try:
            ckpt.load(folder, small_state(), mesh=None)
        except pc.CheckpointError as error:
            refusals.append(error)

    check()
    assert len(refusals) > 25
