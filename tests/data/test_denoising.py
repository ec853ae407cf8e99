from collections import Counter

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import parallel_core as pc
from parallel_core import data
from parallel_core.data import Denoiser, SpanLengths
from tests.data.corpora import (
    END,
    MODES,
    ORDINARY,
    SENTINELS,
    SIZE,
    UNKNOWN,
    WORD_STARTS,
    counting,
    denoising_pairs,
    rebuild,
    vocabulary,
    write,
)

ARCHITECTURES = ["encoder_decoder", "prefix_lm", "causal"]
WORDS = [Denoiser(0.3, SpanLengths.geometric(), whole_words=True), Denoiser(0.6, None, whole_words=True)]
EVERY = [*Denoiser.ul2(), *Denoiser.ul2("uniform"), *WORDS, Denoiser(0.95, SpanLengths.normal(1), mode=6)]


@pytest.fixture(scope="module")
def long_text(tmp_path_factory):
    ids = np.random.default_rng(1).integers(ORDINARY, SIZE, 400_000)
    return write(tmp_path_factory.mktemp("long"), [ids])


def corrupted(dataset):
    return [rebuild(*pair) for sample in dataset for pair in denoising_pairs(sample)]


def rate_of(samples):
    return sum(len(span) for _, spans in samples for span in spans) / sum(len(text) for text, _ in samples)


@settings(max_examples=100)
@given(
    lengths=st.lists(st.integers(1, 4) | st.integers(1, 300), min_size=1, max_size=30),
    length=st.integers(6, 64) | st.just(1024),
    target_length=st.none() | st.integers(20, 80),
    architecture=st.sampled_from(ARCHITECTURES),
    denoisers=st.lists(st.sampled_from(EVERY), min_size=1, max_size=3),
    packed=st.booleans(),
    sentinels=st.sampled_from([1, 3, 100]),
    unknown=st.sampled_from([0, 0.3]),
)
@example([1] * 500, 1024, 20, "encoder_decoder", EVERY, True, 100, 0)
@example([1] * 500, 64, None, "prefix_lm", EVERY, True, 100, 0)
def test_samples_fit_and_an_epoch_rebuilds_the_corpus(
    tmp_path_factory, lengths, length, target_length, architecture, denoisers, packed, sentinels, unknown
):
    rng = np.random.default_rng(length)
    documents = [np.where(rng.random(len(ids)) < unknown, UNKNOWN, ids) for ids in counting(lengths)]
    dataset = data.UL2(
        write(tmp_path_factory.mktemp("corpus"), documents),
        vocabulary(sentinels=SENTINELS[:sentinels]),
        length=length,
        target_length=target_length if architecture == "encoder_decoder" else None,
        denoisers=denoisers,
        architecture=architecture,
        packed=packed,
    )
    for sample in dataset:
        assert (len(sample["input_ids"]), len(sample["targets"])) == (length, dataset.target_length)
    samples = corrupted(dataset)
    home = {token: index for index, ids in enumerate(counting(lengths)) for token in ids}
    for text, spans in samples:
        assert bool(spans) == (set(text) != {UNKNOWN})
        assert len(spans) <= sentinels
        assert not any(UNKNOWN in span for span in spans)
        assert len({home[token] for token in text if token != UNKNOWN}) <= 1
    seen = [token for text, _ in samples for token in text if token != UNKNOWN]
    assert seen == [token for ids in documents for token in ids if token != UNKNOWN]


@pytest.mark.parametrize("packed", [False, True])
def test_an_epoch_has_each_token_once_and_one_end_for_each_piece(tmp_path, packed):
    documents = counting(np.random.default_rng(0).integers(20, 400, 60))
    dataset = data.SpanCorruption(
        write(tmp_path, documents, end_id=END), vocabulary(), length=128, packed=packed
    )
    assert [token for text, _ in corrupted(dataset) for token in text] == np.concatenate(documents).tolist()


@pytest.mark.parametrize("architecture", ARCHITECTURES[:2])
@pytest.mark.parametrize("index", range(7))
def test_each_denoiser_keeps_its_rate_and_mean_span(long_text, architecture, index):
    denoiser = Denoiser.ul2()[index]
    rate, mean = [(0.15, 3), (0.15, 8), (0.25, None), (0.5, 3), (0.5, 8), (0.15, 64), (0.5, 64)][index]
    options = {"length": 1024 if mean == 64 else 400, "architecture": architecture}
    samples = corrupted(data.UL2(long_text, vocabulary(), denoisers=[denoiser], **options))
    assert rate_of(samples) == pytest.approx(rate, abs=0.002 if mean else 0.015)
    lengths = [len(span) for _, spans in samples for span in spans]
    if mean:
        assert np.mean(lengths) == pytest.approx(mean, rel=0.04)
    else:
        assert all(len(spans) == 1 and text[-len(spans[0]) :] == spans[0] for text, spans in samples)
        assert np.std(lengths) / np.mean(lengths) == pytest.approx(3**-0.5, abs=0.04)


@pytest.mark.parametrize(
    ("spans", "draw"),
    [
        (SpanLengths.uniform(3), lambda rng, n: rng.integers(1, 6, n)),
        (SpanLengths.uniform(12), lambda rng, n: rng.integers(1, 24, n)),
        (SpanLengths.normal(8), lambda rng, n: rng.normal(8, 8**0.5, n).round()),
        (SpanLengths.normal(20, std=2), lambda rng, n: rng.normal(20, 2, n).round()),
        (SpanLengths.geometric(), lambda rng, n: np.minimum(rng.geometric(0.2, n), 10)),
    ],
)
def test_span_lengths_follow_their_distribution(long_text, spans, draw):
    dataset = data.SpanCorruption(
        long_text, vocabulary(), length=int(300 * spans.mean), spans=spans, whole_words=False
    )
    ours = [len(span) for _, hidden in corrupted(dataset) for span in hidden]
    theirs = draw(np.random.default_rng(0), 100_000)
    assert max(abs(np.mean(np.array(ours) <= n) - np.mean(theirs <= n)) for n in range(40)) < 0.04
    assert max(ours) <= spans.longest


def test_t5_hides_whole_words_at_its_rate_and_anywhere_in_the_text(long_text):
    samples = corrupted(data.SpanCorruption(long_text, vocabulary(), length=512))
    assert rate_of(samples) == pytest.approx(0.15, abs=0.003)
    tenths = Counter()
    for text, spans in samples:
        for span in spans:
            assert WORD_STARTS[span[0]] or text[: len(span)] == span
            assert WORD_STARTS[span].sum() <= 10
            tenths[10 * text.index(span[len(span) // 2]) // len(text)] += 1
    assert max(tenths.values()) < 1.2 * min(tenths.values())


def test_when_sentinels_run_out_spans_are_fewer_and_longer_at_the_same_rate(long_text):
    dense = [Denoiser(0.5, SpanLengths.normal(3))]
    samples = corrupted(data.UL2(long_text, vocabulary(), length=1024, denoisers=dense))
    assert {len(spans) for _, spans in samples} == {100}
    assert rate_of(samples) == pytest.approx(0.5, abs=0.001)


def test_packed_short_documents_keep_the_rate(tmp_path):
    file = write(tmp_path, counting(np.random.default_rng(0).integers(10, 90, 1000)))
    for architecture in ARCHITECTURES[:2]:
        options = {"denoisers": Denoiser.ul2()[3:4], "architecture": architecture, "packed": True}
        dataset = data.UL2(file, vocabulary(), length=256, **options)
        assert rate_of(corrupted(dataset)) == pytest.approx(0.5, abs=0.005)


def test_denoisers_are_drawn_by_weight(long_text):
    def shares(**options):
        dataset = data.UL2(long_text, vocabulary(), length=128, **options)
        firsts = Counter(sample["input_ids"][0] for sample in dataset)
        return [firsts[mode] / len(dataset) for mode in MODES.values()]

    assert shares() == pytest.approx([2 / 7, 1 / 7, 4 / 7], abs=0.03)
    two = [Denoiser(0.2, None, mode="[S]", weight=3), Denoiser(0.2, None, mode="[X]")]
    assert shares(denoisers=two) == pytest.approx([0, 0.75, 0.25], abs=0.03)


def test_a_sample_depends_on_seed_index_and_epoch_alone(long_text):
    def ids(seed, index, epoch=0):
        return data.UL2(long_text, vocabulary(), length=64, seed=seed).sample(index, epoch=epoch)["input_ids"]

    used = data.UL2(long_text, vocabulary(), length=64, seed=3)
    for index in (9, 5, 2):
        used[index]["input_ids"][:] = 0
    assert (used[5]["input_ids"] == ids(3, 5)).all()
    assert (ids(4, 5) != ids(3, 5)).any()
    assert (ids(3, 5, epoch=1) != ids(3, 5)).any()


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"sentinels": ()}, {}, "sentinels.*grow=True"),
        ({"modes": {}}, {}, r"no mode token '\[R\]'"),
        ({"end_id": None}, {}, "Pass end_id="),
        ({"word_starts": None}, {"denoisers": WORDS}, "whole_words=False"),
        ({}, {"length": 3}, "Use at least 4"),
        ({}, {"target_length": 2}, "leaves no room"),
        ({}, {"target_length": 32, "architecture": "causal"}, "leave target_length out"),
        ({}, {"architecture": "t5"}, "encoder_decoder"),
        ({}, {"denoisers": []}, "at least one"),
        ({}, {"seed": -1}, "seed must be"),
    ],
)
def test_what_is_missing_is_named(long_text, changes, options, message):
    with pytest.raises(pc.ConfigError, match=message):
        data.UL2(long_text, vocabulary(**changes), **({"length": 64} | options))


def test_a_corpus_of_another_tokenizer_is_refused(tmp_path):
    with pytest.raises(pc.InputError, match="id 70,000, but the vocabulary has 60,000"):
        data.SpanCorruption(write(tmp_path, [[200, 70_000] * 50]), vocabulary(), length=32)[1]
