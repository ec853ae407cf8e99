from collections import Counter
from itertools import groupby

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import parallel_core as pc
from parallel_core import data
from tests.data.corpora import (
    END,
    FIRST,
    MASK,
    SEPARATOR,
    UNKNOWN,
    WORD_STARTS,
    counting,
    parts,
    vocabulary,
    write,
)

LENGTHS = st.lists(st.integers(1, 4) | st.integers(1, 200), min_size=1, max_size=20)


def segments_of(sample):
    """Each document's segments as they were before masking, in the text's order."""
    sample = sample | {"text": np.where(sample["targets"] == -100, sample["input_ids"], sample["targets"])}
    documents = list(zip(parts(sample, "text"), parts(sample, "token_type_ids"), strict=True))
    result = []
    for (text, types), order in zip(
        documents, sample.get("pair_targets", [-100] * len(documents)), strict=True
    ):
        cut = text.index(SEPARATOR)
        assert (text[0], text[-1]) == (FIRST, SEPARATOR)
        assert types == [0] * (cut + 1) + [1] * (len(text) - cut - 1)
        halves = [text[1:cut], text[cut + 1 : -1]]
        assert all(halves) == (order != -100)
        result.append(halves[::-1] if order == 1 else halves)
    return result


@settings(max_examples=80)
@given(
    LENGTHS, st.integers(5, 64) | st.just(1024), st.booleans(), st.booleans(), st.sampled_from([None, 1, 7])
)
def test_bert_samples_fit_and_rebuild_the_corpus(tmp_path_factory, lengths, length, packed, pairs, sentence):
    documents = counting(lengths)
    file = write(tmp_path_factory.mktemp("corpus"), documents, sentence=sentence)
    seen = []
    for sample in data.MaskedLM(file, vocabulary(), length=length, packed=packed, pairs=pairs):
        assert len(sample["input_ids"]) == length
        assert (sample["targets"] != -100).any()
        assert not {FIRST, SEPARATOR, 0} & set(sample["targets"])
        seen += [token for first, second in segments_of(sample) for token in first + second]
    assert seen == np.concatenate(documents).tolist()


@pytest.fixture(scope="module")
def bert_samples(tmp_path_factory):
    file = write(tmp_path_factory.mktemp("bert"), counting([5000] * 10), sentence=10)
    dataset = data.MaskedLM(file, vocabulary(), length=512)
    return [dataset.sample(index, epoch=epoch) for epoch in range(8) for index in range(len(dataset))]


def test_bert_keeps_its_rate_and_its_three_fates(bert_samples):
    inputs, targets = (
        np.concatenate([sample[key] for sample in bert_samples]) for key in ("input_ids", "targets")
    )
    chosen = targets != -100
    assert chosen.sum() / (8 * 50_000) == pytest.approx(0.15, abs=0.002)
    masked, kept = inputs[chosen] == MASK, inputs[chosen] == targets[chosen]
    assert [masked.mean(), kept.mean()] == pytest.approx([0.8, 0.1], abs=0.005)
    assert not vocabulary().is_special[inputs[chosen][~masked]].any()


def test_bert_masks_ngrams_of_whole_words_with_weight_one_over_n(bert_samples):
    words = Counter()
    for sample in bert_samples:
        hidden = np.sort(sample["targets"][sample["targets"] != -100])
        text = [token for half in segments_of(sample)[0] for token in half]
        for _, run in groupby(enumerate(hidden), lambda pair: pair[1] - pair[0]):
            span = [token for _, token in run]
            assert WORD_STARTS[span[0]] or span[0] == text[0]
            assert WORD_STARTS[span[-1] + 1] or span[-1] == text[-1]
            words[1 + WORD_STARTS[span[1:]].sum()] += 1
    assert set(words) == {1, 2, 3}
    assert [words[n] / words.total() for n in (1, 2, 3)] == pytest.approx([6 / 11, 3 / 11, 2 / 11], abs=0.015)


def test_pairs_are_whole_sentences_and_swapped_half_the_time(bert_samples):
    assert np.mean([sample["pair_targets"] for sample in bert_samples]) == pytest.approx(0.5, abs=0.05)
    halves = [half for sample in bert_samples for half in segments_of(sample)[0]]
    assert all(half[0] % 10 == 0 and half[-1] % 10 == 9 for half in halves)


def test_bert_never_masks_a_special_token(tmp_path):
    file = write(tmp_path, [[200, UNKNOWN, 201, END, 202] * 200])
    dataset = data.MaskedLM(file, vocabulary(), length=64, rate=0.9)
    assert {token for sample in dataset for token in sample["targets"]} == {-100, 200, 201, 202}


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"mask_id": None}, {}, "Pass mask_id="),
        ({}, {"rate": 15}, "between 0 and 1"),
        ({}, {"replace": (80, 10)}, "shares"),
    ],
)
def test_bert_refuses_what_it_cannot_do(tmp_path, changes, options, message):
    with pytest.raises(pc.ConfigError, match=message):
        data.MaskedLM(write(tmp_path, [[200]]), vocabulary(**changes), length=16, **options)


@settings(max_examples=60)
@given(LENGTHS, st.integers(1, 64), st.booleans(), st.booleans())
def test_every_next_token_is_a_target_once(tmp_path_factory, lengths, length, packed, isolate):
    documents = counting(lengths)
    file = write(tmp_path_factory.mktemp("corpus"), documents)
    samples = list(data.CausalLM(file, length=length, packed=packed, isolate=isolate))
    inputs, targets = (
        np.concatenate([sample[key] for sample in samples]) for key in ("input_ids", "targets")
    )
    streams = [np.concatenate(documents)] if packed and not isolate else documents
    assert targets[targets != -100].tolist() == [token for ids in streams for token in ids[1:]]
    assert (inputs + 1 == targets)[targets != -100].all()
    if packed:
        assert len(samples) == -(-sum(lengths) // length)
    if packed and isolate:
        starts = {ids[0] for ids in documents}
        for sample in samples:
            for ids, positions in zip(parts(sample, "input_ids"), parts(sample, "position_ids"), strict=True):
                assert not starts & set(ids[1:])
                assert positions == list(range(len(ids)))


@pytest.mark.parametrize("pad", [0, END])
def test_masks_follow_lengths_and_not_ids(tmp_path, pad):
    dataset = data.CausalLM(write(tmp_path, [[0, 7, 0], [0, 9]], end_id=END), length=5, pad_id=pad)
    short, full = dataset[1], dataset[0]
    assert short["input_ids"].tolist() == [9, END, pad, pad, pad]
    assert short["targets"].tolist() == [END, -100, -100, -100, -100]
    assert short["attention_mask"].tolist() == [1, 1, 0, 0, 0]
    assert full["targets"].tolist() == [7, 0, END, -100, 9]
    assert full["attention_mask"].all()
