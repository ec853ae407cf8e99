"""Loader states and token files that the first release wrote."""

import gzip
import json
from itertools import islice

import pytest

import parallel_core as pc
from parallel_core import data
from tests.data.corpora import END, counting, stored
from tests.data.released_runs import FOLDER, RUNS, causal, file, make_loader, plain, rows


@pytest.fixture(scope="module")
def runs():
    files = (json.loads(gzip.decompress(path.read_bytes())) for path in FOLDER.glob("*.json.gz"))
    return {name: run for runs in files for name, run in runs.items()}


def test_its_token_files_open():
    documents = [[*ids, END] for ids in counting([14, 3, 40, 15, 1, 22, 9])]
    assert [file().document(index).tolist() for index in range(file().num_documents)] == documents


@pytest.mark.parametrize("name", RUNS)
def test_its_states_resume_on_the_same_batches_also_after_another_save(runs, name):
    states, batches = runs[name]["states"], runs[name]["batches"]
    first, second = make_loader(name), make_loader(name)
    for done, state in enumerate(states):
        first.load_state_dict(state)
        assert len(first) == len(batches)
        assert [*map(plain, islice(first, 1))] == batches[done : done + 1]
        if done % 5 == 0 and done + 1 < len(batches):
            second.load_state_dict(stored(first))
            assert [*map(plain, islice(second, 4))] == batches[done + 1 : done + 5]


def test_its_blend_takes_new_weights_and_a_new_source(runs):
    run = runs["a blend"]
    ids = [row[0] for batch in run["batches"] for row in batch["microbatches"][0]["input_ids"]]
    blend = data.Blend([rows(5, 200), rows(7), rows(11, 100)], [1, 1, 2])
    loader = data.Loader(blend, group=None, batch_size=16, samples=36, seed=1)
    loader.load_state_dict(run["states"][6])
    assert loader.samples_done == 20
    (batch,) = loader
    taken = batch.microbatches[0]["input_ids"].flatten().tolist()
    assert batch.source_samples == (4, 4, 8)
    assert [at for at in taken if at < 100] == [at for at in ids[20:] if at < 100][:4]
    assert [at for at in taken if 100 <= at < 200] == [at for at in ids[20:] if 100 <= at < 200][:8]


def test_only_the_sources_of_its_state_keep_the_old_cutting(runs):
    loader = data.Loader(data.Blend([causal(), causal("gaps")]), group=None, batch_size=1)
    assert len(loader) == 10 + 5
    loader.load_state_dict(runs["causal, text, unpacked"]["states"][3])
    assert len(loader) == 13 + 5
    loader.load_state_dict({"samples": 0, "steps": 0})
    assert len(loader) == 10 + 5


@pytest.mark.parametrize(
    ("sources", "message"),
    [([11, 7], "in the order"), ([7, 12], "instead"), ([7, 7, 11], "which of them came or went")],
)
def test_its_state_is_refused_by_other_sources(runs, sources, message):
    loader = data.Loader(data.Blend([*map(rows, sources)]), group=None, batch_size=2, seed=1)
    with pytest.raises(pc.CheckpointError, match=message):
        loader.load_state_dict(runs["a blend"]["states"][3])
