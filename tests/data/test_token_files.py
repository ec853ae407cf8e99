import os
import pickle
import resource
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import torch

import parallel_core as pc
from parallel_core import data
from tests.data.corpora import ORDINARY, counting, vocabulary, with_empty_documents, write

# Written by megatron-core 0.16.1's IndexedDatasetBuilder, as `build_with_megatron` does, with uint16.
FIXTURE = Path(__file__).parent / "fixtures" / "megatron"
DOCUMENTS = [[[5, 6, 7], [8]], [[65_535, 0]], [[9], [10, 11], [12, 13, 14, 15]]]


def contents(file):
    return [[file[at].tolist() for at in file.sentences(index)] for index in range(file.num_documents)]


def write_documents(prefix, **options):
    with data.TokenWriter(prefix, **options) as writer:
        for document in DOCUMENTS:
            writer.add_sentences(document)


def build_with_megatron(prefix, dtype, documents=DOCUMENTS, **options):
    theirs = pytest.importorskip("megatron.core.datasets.indexed_dataset")
    builder = theirs.IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype, **options)
    for document in documents:
        for sentence in document:
            builder.add_item(torch.tensor(sentence))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")
    return theirs


@pytest.fixture
def pair(tmp_path):
    return [Path(shutil.copy(f"{FIXTURE}{suffix}", tmp_path)) for suffix in (".bin", ".idx")]


def test_megatrons_file_is_read_and_ours_has_the_same_bytes(tmp_path):
    file = data.TokenFile(FIXTURE)
    assert contents(file) == DOCUMENTS
    assert (len(file), file.num_tokens, file[-1].tolist()) == (6, 13, [12, 13, 14, 15])
    assert file.document(0).tolist() == [5, 6, 7, 8]
    assert len(list(file)) == 6
    write_documents(tmp_path / "ours", vocab_size=65_536)
    for suffix in (".bin", ".idx"):
        assert (tmp_path / f"ours{suffix}").read_bytes() == Path(f"{FIXTURE}{suffix}").read_bytes()
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.int64])
def test_files_cross_to_and_from_megatron(tmp_path, dtype):
    theirs = build_with_megatron(tmp_path / "theirs", dtype, multimodal=dtype == np.int64)
    assert contents(data.TokenFile(tmp_path / "theirs")) == DOCUMENTS
    write_documents(tmp_path / "ours", dtype=dtype)
    read = theirs.IndexedDataset(str(tmp_path / "ours"))
    assert [read[at].tolist() for at in range(len(read))] == [s for document in DOCUMENTS for s in document]
    assert read.document_indices.tolist() == [0, 2, 3, 6]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("objective", [data.CausalLM, data.MaskedLM, data.UL2])
def test_the_empty_documents_that_megatron_writes_repeat_no_text(tmp_path, objective, packed):
    write(tmp_path, documents := counting([3, 40, 2, 9]))
    file = with_empty_documents(tmp_path, [0, 0, 1, 1, 1, 2, *[3] * 300, *[4] * 40])
    dataset = objective(file, *[vocabulary()] * (objective is not data.CausalLM), length=24, packed=packed)
    texts = []
    for sample in dataset:
        if objective is data.MaskedLM:
            ids = np.where(sample["targets"] == -100, sample["input_ids"], sample["targets"])
        else:
            ids = np.append(sample["input_ids"], sample.get("decoder_input_ids", 0))
        texts.append(ids[ids >= ORDINARY].tolist())
    assert sorted(token for text in texts for token in text) == np.concatenate(documents).tolist()
    assert texts[-1]
    assert all(texts) or (packed and objective is not data.CausalLM)


@pytest.mark.parametrize("objective", [data.CausalLM, data.MaskedLM, data.SpanCorruption, data.UL2])
def test_an_unpacked_document_that_fits_is_one_sample(tmp_path, objective):
    file = write(tmp_path, counting([60] * 200))
    assert (
        len(objective(file, *[vocabulary()] * (objective is not data.CausalLM), length=64, packed=False))
        == 200
    )


def test_unpacked_documents_are_cut_into_the_fewest_pieces_all_through_a_large_corpus(tmp_path):
    documents = counting(np.random.default_rng(0).integers(1, 8, 9000))
    dataset = data.CausalLM(write(tmp_path, documents).split([1, 89])[1], length=3, packed=False)
    firsts = [
        ids[len(ids) * at // n] for ids in documents[100:] for n in [-(-len(ids) // 3)] for at in range(n)
    ]
    assert len(dataset) == len(firsts)
    assert [dataset[index]["input_ids"][0] for index in range(len(firsts))[::-7]] == firsts[::-7]


def test_an_open_file_holds_no_descriptor_and_its_pages_live_as_long_as_their_views(pair):
    def mapped():
        return str(pair[0]) in Path("/proc/self/maps").read_text()

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 100, limits[1]))
    try:
        views = [file[0] for file in [data.TokenFile(pair[0]) for _ in range(600)]]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert all(view.tolist() == [5, 6, 7] and not view.flags.writeable for view in views)
    assert mapped()
    del views
    assert not mapped()


@pytest.mark.parametrize("kind", [str, Path])
@pytest.mark.parametrize("opener", [data.TokenFile, data.TokenWriter])
def test_a_url_is_refused(tmp_path, monkeypatch, opener, kind):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(pc.ConfigError, match="is a URL"):
        opener(kind("s3://bucket/corpus"))
    assert not list(tmp_path.iterdir())


def test_the_writer_takes_any_iterable_of_ids(tmp_path):
    forms = [
        [1, 2],
        (1, 2),
        range(1, 3),
        iter([1, 2]),
        b"\1\2",
        torch.tensor([1, 2]),
        np.arange(1, 3, 1, "u1"),
    ]
    with data.TokenWriter(tmp_path / "new" / "corpus", end_id=9) as writer:
        for form in [*forms, [], np.array([1, 0, 2])[::2]]:
            writer.add(form)
    assert contents(data.TokenFile(tmp_path / "new" / "corpus.idx")) == [[[1, 2, 9]]] * 8


@pytest.mark.parametrize(
    ("options", "ids", "message"),
    [
        ({"dtype": "uint16"}, [65_536], "uint16 holds at most 65,535"),
        ({"vocab_size": 10}, [10], "vocab_size is 10"),
        ({}, [-1], "start at 0"),
        ({}, [2**70], "integer token ids"),
        ({}, "text", "Tokenize"),
        ({}, [1.5], "integer token ids"),
        ({}, torch.ones(2, 2, dtype=torch.int64), "one row"),
    ],
)
def test_a_refused_document_leaves_no_trace(tmp_path, options, ids, message):
    with data.TokenWriter(tmp_path / "corpus", **options) as writer:
        with pytest.raises(pc.InputError, match=message):
            writer.add_sentences([[3], ids])
        writer.add([4])
    assert contents(data.TokenFile(tmp_path / "corpus")) == [[[4]]]


@pytest.mark.parametrize(("documents", "message"), [([[], []], "is empty"), ([[1], [-1]], "start at 0")])
def test_a_failed_write_keeps_the_old_corpus(pair, documents, message):
    with pytest.raises(pc.InputError, match=message):
        write(pair[0].parent, documents, name="megatron")
    assert sorted(pair[0].parent.iterdir()) == pair
    assert contents(data.TokenFile(pair[0])) == DOCUMENTS


@pytest.mark.parametrize("which", [0, 1])
def test_a_file_of_any_other_length_is_refused(pair, which):
    whole = pair[which].read_bytes()
    for changed in [whole + b"\0\0", *(whole[:size] for size in range(len(whole)))]:
        pair[which].write_bytes(changed)
        with pytest.raises(pc.InputError, match=pair[which].name):
            data.TokenFile(pair[0])
    pair[which].unlink()
    with pytest.raises(pc.InputError, match="A token file is a pair"):
        data.TokenFile(pair[0])


def test_a_changed_byte_of_the_index_is_refused(pair):
    whole = pair[1].read_bytes()
    for at in range(len(whole)):
        pair[1].write_bytes(whole[:at] + bytes([whole[at] ^ 0x81]) + whole[at + 1 :])
        with pytest.raises(pc.InputError):
            data.TokenFile(pair[0]).verify()


def test_damage_that_opening_misses_is_found_on_reading(tmp_path):
    write(tmp_path, counting([3] * 200))
    with (tmp_path / "corpus.idx").open("r+b") as index:
        index.seek(34 + 4 * 7)
        index.write(struct.pack("<i", 2))
    file = data.TokenFile(tmp_path / "corpus")
    for action in (lambda: file[7], file.verify):
        with pytest.raises(pc.InputError, match="damaged at sentence 7"):
            action()


def test_splits_share_no_document_and_survive_a_trip_to_a_worker(tmp_path):
    file = write(tmp_path, counting(range(1, 101)), sentence=4)
    splits = file.split([90, 7, 3])
    assert [split.num_documents for split in splits] == [90, 7, 3]
    sent = pickle.dumps(splits)
    assert len(sent) < 1000
    assert [document for split in pickle.loads(sent) for document in contents(split)] == contents(file)
    assert splits[1].split([6, 1])[1].document(0).tolist() == file.document(96).tolist()
    with pytest.raises(pc.ConfigError, match="gets none of the 100 documents"):
        file.split([9999, 1])
    for weights in ([1, -1], [1, 0], "91", {9: 0.5, 1: 0.5}):
        with pytest.raises(pc.ConfigError, match="positive"):
            file.split(weights)
