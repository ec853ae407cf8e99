"""Small corpora, and readers of samples that share no code with the objectives."""

import json
from itertools import pairwise

import numpy as np

from parallel_core import data

END, FIRST, SEPARATOR, MASK, UNKNOWN = 1, 2, 3, 4, 5
MODES = {"[R]": 6, "[S]": 7, "[X]": 8}
SENTINELS = range(10, 110)
ORDINARY, SIZE = 110, 60_000
WORD_STARTS = np.random.default_rng(0).random(SIZE) < 0.7


def vocabulary(**changes):
    roles = {
        "pad_id": 0,
        "end_id": END,
        "first_id": FIRST,
        "separator_id": SEPARATOR,
        "mask_id": MASK,
        "special": [UNKNOWN],
    }
    given = {"sentinels": SENTINELS, "modes": MODES, "word_starts": WORD_STARTS}
    return data.Vocabulary(SIZE, **(roles | given | changes))


def counting(lengths):
    """Documents in which no id comes twice, so that a token says where it is from."""
    edges = np.cumsum([ORDINARY, *lengths])
    return [np.arange(start, stop) for start, stop in pairwise(edges)]


def with_empty_documents(folder, firsts, name="corpus"):
    """Give a corpus these documents, by their first sentences. Only Megatron's builder keeps empty ones."""
    index, old = (folder / f"{name}.idx").read_bytes(), data.TokenFile(folder / name).num_documents + 1
    table = np.array(firsts, np.int64).tobytes()
    (folder / f"{name}.idx").write_bytes(
        index[:26] + np.int64(len(firsts)).tobytes() + index[34 : -8 * old] + table
    )
    return data.TokenFile(folder / name)


def write(folder, documents, *, name="corpus", sentence=None, **options):
    with data.TokenWriter(folder / name, **options) as writer:
        for document in documents:
            step = sentence or max(len(document), 1)
            writer.add_sentences(document[at : at + step] for at in range(0, len(document), step))
    return data.TokenFile(folder / name)


def numbered(count, first=0):
    return [{"input_ids": [first + index], "targets": [0]} for index in range(count)]


def taken(batch):
    return [row[0] for microbatch in batch.microbatches for row in microbatch["input_ids"].tolist()]


def flat(loader):
    return [item for batch in loader for item in taken(batch)]


def rows(batch):
    """Each of this rank's sample ids, with its row."""
    pairs = (zip(m["sample_ids"].tolist(), m["input_ids"].tolist(), strict=True) for m in batch.microbatches)
    return {sample: row for pair in pairs for sample, row in pair}


def stored(loader):
    """Its state, after a trip through a file."""
    return json.loads(json.dumps(loader.state_dict()))


def parts(sample, key, prefix=""):
    """The unpadded documents of one row."""
    real = sample[f"{prefix}attention_mask"].sum()
    assert sample[f"{prefix}attention_mask"][:real].all()
    bounds = sample.get(f"{prefix}cu_seqlens", [0, len(sample[key])])
    assert (bounds[0], bounds[-1]) == (0, len(sample[key]))
    return [sample[key][start : min(stop, real)].tolist() for start, stop in pairwise(bounds)]


def denoising_pairs(sample):
    """Each document's input and target, without their closing tokens, at any architecture."""
    if "decoder_input_ids" in sample:
        targets = parts(sample, "targets", "decoder_")
        assert parts(sample, "decoder_input_ids", "decoder_") == [[0, *target[:-1]] for target in targets]
        assert (sample["targets"] != -100).sum() == sum(map(len, targets))
        pairs, closing = list(zip(parts(sample, "input_ids"), targets, strict=True)), END
    else:
        pairs, closing = [], SEPARATOR
        for ids, wanted in zip(parts(sample, "input_ids"), parts(sample, "targets"), strict=True):
            prefix = wanted.count(-100) + 1
            assert ids[prefix:] == wanted[prefix - 1 : -1]
            pairs.append((ids[:prefix], wanted[prefix - 1 :]))
        if "prefix_lengths" in sample:
            assert sample["prefix_lengths"].tolist() == [len(source) for source, _ in pairs]
    assert all((source[-1], target[-1]) == (closing, END) for source, target in pairs)
    return [(source[:-1], target[:-1]) for source, target in pairs]


def rebuild(source, target):
    """The text, and the spans that were hidden in it."""
    spans = {}
    for token in target:
        if token in SENTINELS:
            span = spans[token] = []
        else:
            span.append(token)
    assert [token for token in source if token in SENTINELS] == list(spans) == list(SENTINELS[: len(spans)])
    assert all(spans.values())
    text = [part for token in source if token not in MODES.values() for part in spans.get(token, [token])]
    return text, list(spans.values())
