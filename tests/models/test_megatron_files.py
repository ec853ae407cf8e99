"""Checkpoints of megatron-core that are damaged, or whose pickles ask for more than data."""

import argparse
import io
import os
import pickle
import random
import re
import shutil
import tracemalloc
import zipfile
from contextlib import suppress
from functools import reduce

import pytest
import torch

from parallel_core import models
from parallel_core.errors import CheckpointError
from parallel_core.models.megatron import pickles
from parallel_core.models.megatron.folder import TorchDist
from parallel_core.models.megatron.pickles import parse
from tests.models.megatron_cases import CONFIGS, FOLDER

NAME, KEY = "gpt-tp2-0.16", "decoder.layers.mlp.linear_fc1.weight"
TRACKER = "latest_checkpointed_iteration.txt"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FOLDER / NAME, tmp_path / "run") / "iter_0000100"


def load(folder, **options):
    return models.from_megatron(folder, CONFIGS[NAME], **options)


def refused(folder, message):
    with pytest.raises(CheckpointError, match=message):
        load(folder)


def edit(folder, change):
    """Calls `change` with the metadata, its entry of one tensor and the places of that tensor's chunks."""
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    places = [place for index, place in metadata.storage_data.items() if index.fqn == KEY]
    change(metadata, metadata.state_dict_metadata[KEY], places)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))


def replace_chunk(folder, data):
    (folder / "other.distcp").write_bytes(data)
    edit(
        folder, lambda _, __, at: vars(at[0]).update(relative_path="other.distcp", offset=0, length=len(data))
    )


def saved(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


class Marker:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("place", ["metadata", "common", "chunk"])
def test_a_pickle_that_names_anything_else_is_refused_and_does_not_run(folder, tmp_path, place):
    marker = Marker(tmp_path / "ran")
    if place == "metadata":
        edit(folder, lambda metadata, *_: setattr(metadata, "planner_data", marker))
    elif place == "common":
        torch.save({"args": argparse.Namespace(hook=marker)}, folder / "common.pt")
    else:
        replace_chunk(folder, saved(marker))
    refused(folder, r"names 'posix\.mkdir'")
    if place == "common":
        load(folder, check_arguments=False)
    assert not marker.path.exists()
    pickle.loads(pickle.dumps(marker))
    assert marker.path.exists()


def test_even_an_allowed_name_is_not_called(tmp_path):
    marker = Marker(tmp_path / "ran")
    assert parse(pickle.dumps(marker), re.compile(".*")).args == (str(marker.path),)
    assert not marker.path.exists()


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_plain_values_are_those_of_pickle(protocol):
    shared = [1.5, None, True, False, -1, 300, 70_000, 1 << 70, "é" * 300]
    value = {"a": shared, "b": (shared, (), (1,), (1, 2, 3), (1, 2, 3, 4)), "c": [[n] for n in range(2000)]}
    assert parse(pickle.dumps(value, protocol), re.compile("")) == value


@pytest.mark.parametrize("name", ["../__0_0.distcp", "{folder}/__0_0.distcp", "a/../../b", "..", "", "a\0"])
def test_a_chunk_must_lie_directly_in_the_folder(folder, name):
    edit(folder, lambda _, __, places: setattr(places[0], "relative_path", name.format(folder=folder)))
    refused(folder, "not directly in its folder")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m, entry, at: entry.chunks.pop(), f"the chunks of {KEY} do not cover it"),
        (lambda m, entry, at: entry.chunks.append(entry.chunks[0]), "listed twice"),
        (
            lambda m, entry, at: setattr(entry.chunks[0], "sizes", torch.Size([2, 6, 16])),
            "overlap, and leave a gap",
        ),
        (lambda m, entry, at: setattr(entry.chunks[0], "offsets", torch.Size([0, 1, 0])), "is in no file"),
        (lambda m, entry, at: setattr(entry, "size", (2, -24, 16)), "whole numbers"),
        (lambda m, entry, at: setattr(entry.properties, "dtype", torch.int8), "is torch.int8"),
        (
            lambda m, entry, at: setattr(entry.properties, "dtype", torch.float16),
            "holds a torch.FloatStorage",
        ),
        (lambda m, entry, at: setattr(at[0], "length", 100), "too few bytes"),
        (lambda m, entry, at: setattr(at[0], "offset", 1 << 40), "bytes, and needs"),
        (lambda m, entry, at: setattr(at[0], "transform_descriptors", ["stream.zstd/1"]), "compressed"),
        (lambda m, entry, at: setattr(at[0], "relative_path", "gone.distcp"), "gone.distcp is missing"),
    ],
)
def test_metadata_that_does_not_describe_whole_tensors_is_refused(folder, change, message):
    edit(folder, change)
    refused(folder, message)


def test_a_chunk_that_differs_from_the_metadata_is_refused(folder):
    replace_chunk(folder, saved(torch.zeros(16, 12)))
    refused(folder, r"shape \[16, 12\], and not")
    with (
        zipfile.ZipFile(io.BytesIO(saved(torch.zeros(12, 16)))) as old,
        zipfile.ZipFile(out := io.BytesIO(), "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name)[: -4 if name.endswith("data/0") else None])
    replace_chunk(folder, out.getvalue())
    refused(folder, "reaches past the end")


def test_a_file_that_was_cut_short_is_refused(folder):
    os.truncate(folder / "__1_0.distcp", 1000)
    refused(folder, "__1_0.distcp is refused: it has 1,000 bytes")


def test_each_limit_is_named(folder):
    def stack_many(metadata, entry, places):
        entry.size = entry.chunks[0].sizes = torch.Size([1 << 30, 24, 16])
        del entry.chunks[1:]
        for place in places:
            place.length = 1 << 50

    edit(folder, stack_many)
    refused(folder, "the limit is 500,000")
    torch.save({"args": "x" * (16 << 20)}, folder / "common.pt")
    refused(folder, "the limit is 16,777,216")
    (folder / ".metadata").write_bytes(b"(" * 200_000)
    refused(folder, "over 100,000 unfinished values")
    os.truncate(folder / ".metadata", 1 << 30)
    refused(folder, "the limit is 268,435,456")
    (folder / "metadata.json").write_text(" " * 5000)
    refused(folder, "the limit is 4,096")


@pytest.mark.parametrize(
    "data",
    [
        b"Nr\xff\xff\xff\x7f.",  # Python's unpickler would make room for every place in the memo up to this one.
        b"})" + b"\x85" * 100_000 + b"Ns.",  # A key so deep that hashing it overflows the stack.
        b"})" + b"q\x00h\x00\x86" * 200 + b"Ns.",  # A key of 2 ** 200 parts.
        b"\x82\x01.",  # A class by its number in copyreg.
        b"B\xff\xff\xff\x7f",
        b"",
    ],
    ids=range(6),
)
def test_a_pickle_costs_no_more_than_its_length(folder, data):
    (folder / ".metadata").write_bytes(data)
    refused(folder, ".metadata is refused")


@pytest.mark.parametrize(
    ("start", "repeated"),
    [(b"N", b"\x94"), (b"]", b"(" + b"}" * 100 + b"e"), (b"}", b"(" + b"NN" * 50 + b"u")],
    ids=["memo", "dicts", "keys"],
)
def test_a_dense_pickle_takes_little_more_memory_than_real_metadata(start, repeated, monkeypatch):
    monkeypatch.setattr(pickles, "_FREE_OBJECTS", 0)
    real = (FOLDER / NAME / "iter_0000100/.metadata").read_bytes()
    assert parse(real, re.compile(".*")).state["storage_data"]
    data = start + repeated * (len(real) // len(repeated)) + b"."
    tracemalloc.start()
    try:
        with suppress(ValueError):
            parse(data, re.compile(""))
        assert tracemalloc.get_traced_memory()[1] < 20 * len(data)
    finally:
        tracemalloc.stop()


def test_nested_arguments_are_not_compared(folder):
    def nest():
        return reduce(lambda inner, _: [inner, inner], range(8), [])

    torch.save({"args": argparse.Namespace(a=nest(), b={"c": nest()}, flat=[1, 0])}, folder / "common.pt")
    found = TorchDist(folder).arguments()
    assert found.pop("flat") == [1, 0]
    assert [type(value) for value in found.values()] == [pickles.Record] * 2


def test_damaged_metadata_gives_our_error_or_none(folder):
    data, draw, failures = (folder / ".metadata").read_bytes(), random.Random(0), 0
    for _ in range(40):
        at = draw.randrange(len(data))
        (folder / ".metadata").write_bytes(data[:at] + draw.randbytes(1) + data[at + 1 :])
        try:
            TorchDist(folder)
        except CheckpointError:
            failures += 1
    assert failures


@pytest.mark.parametrize("text", ["100\n", " 0000100\r\n", "\ufeff100", "release\n"])
def test_a_training_folder_gives_the_iteration_that_it_names(folder, text):
    (folder.parent / "iter_0000200").mkdir()
    (folder.parent / TRACKER).write_text(text, encoding="utf-8")
    if "release" in text:
        folder.rename(folder.with_name("release"))
    assert load(folder.parent).config == CONFIGS[NAME]


def test_other_folders_are_refused_with_the_cause(folder):
    for text, message in (("../run", "needs an iteration's number"), ("7", "iter_0000007 is missing")):
        (folder.parent / TRACKER).write_text(text)
        refused(folder.parent, message)
    (folder / "metadata.json").write_text('{"sharded_backend": "zarr", "sharded_backend_version": 1}')
    refused(folder, "zarr")
    (folder / "metadata.json").unlink()
    refused(folder, "finished saving")
    (folder / "mp_rank_00").mkdir()
    refused(folder, "older format")
