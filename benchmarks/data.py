"""Samples a second on one core, beside megatron-core's masking; and start-up as the corpus grows.

python -m benchmarks.data
"""

from __future__ import annotations

import importlib
import tempfile
import tracemalloc
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.harness import Bench, Contender, peer
from parallel_core import data

LENGTH, VOCABULARY, FIRST_ORDINARY = 512, 30_522, 110
ROLES = {"pad_id": 0, "end_id": 1, "first_id": 2, "separator_id": 3, "mask_id": 4}
SENTINELS = range(10, FIRST_ORDINARY)
WORD_STARTS = np.random.default_rng(0).random(VOCABULARY) < 0.8
PEER_NOTE = "its own datasets and sample index, with stand-ins for the tokenizer and the rank"


def write_corpus(prefix: Path, documents: int, sentences: int) -> Path:
    """Random ids, in sentences of 5 to 45 tokens."""
    rng = np.random.default_rng(0)
    with data.TokenWriter(prefix, vocab_size=VOCABULARY) as writer:
        for _ in range(documents):
            ends = rng.integers(5, 46, sentences).cumsum()
            writer.add_sentences(np.split(rng.integers(FIRST_ORDINARY, VOCABULARY, ends[-1]), ends[:-1]))
    return prefix


def ours(kind: Callable[..., Any], prefix: Path, **options: Any) -> Any:
    modes = {"[R]": 5, "[S]": 6, "[X]": 7}
    vocabulary = data.Vocabulary(
        VOCABULARY, **ROLES, sentinels=SENTINELS, modes=modes, word_starts=WORD_STARTS
    )
    return kind(data.TokenFile(prefix), vocabulary, length=LENGTH, **options)


def megatron(family: str, prefix: Path) -> Any:
    """Its dataset for one epoch, with the settings of Megatron-LM's pretrain_bert.py or pretrain_t5.py."""
    module = importlib.import_module(f"megatron.core.datasets.{family.lower()}_dataset")
    tokenizer = SimpleNamespace(
        inv_vocab={
            index: "word" if starts else "##piece" for index, starts in enumerate(WORD_STARTS.tolist())
        },
        additional_special_tokens_ids=list(SENTINELS),
        unique_identifiers={},
        vocab_size=VOCABULARY,
        special_tokens_dict={},
        **{"pad": 0, "eos": 1, "eod": 1, "cls": 2, "sep": 3, "mask": 4, "bos": 8},
    )
    config = getattr(module, f"{family}MaskedWordPieceDatasetConfig")(
        random_seed=0,
        sequence_length=LENGTH,
        tokenizer=tokenizer,
        blend=([str(prefix)], None),
        split="1,0,0",
        path_to_cache=tempfile.mkdtemp(dir=prefix.parent),
        masking_probability=0.15,
        short_sequence_probability=0.0,
        masking_max_ngram=3 if family == "BERT" else 10,
        masking_do_full_word=True,
        masking_do_permutation=False,
        masking_use_longer_ngrams=False,
        masking_use_geometric_distribution=family == "T5",
        **({"classification_head": True} if family == "BERT" else {"sequence_length_decoder": 128}),
    )
    kind = getattr(module, f"{family}MaskedWordPieceDataset")
    file = kind.build_low_level_dataset(str(prefix), config)
    documents = np.arange(kind.numel_low_level_dataset(file), dtype=np.int32)
    samples = (
        int(file.sequence_lengths.sum()) // LENGTH
    )  # Its index builder fails on None, which means one epoch.
    with mock.patch("torch.distributed.get_rank", return_value=0):
        return kind(file, str(prefix), documents, samples, module.Split.train, config)


def sampling(bench: Bench, prefix: Path) -> None:
    count = 4 if bench.quick else 64

    def drawing(dataset: Any) -> Callable[[], object]:
        indices = np.random.default_rng(0).integers(len(dataset), size=count).tolist()
        return lambda: [dataset[index] for index in indices]

    def fill(samples: list[dict[str, np.ndarray]]) -> float:
        """Mean tokens of text in a sample: the ordinary ids of its input, and what T5 moves to its target."""
        keys = ("input_ids", "decoder_input_ids", "text", "text_enc", "text_dec")
        rows = [sample[key] for sample in samples for key in keys if key in sample]
        return sum(int(((row >= FIRST_ORDINARY) | (row == ROLES["mask_id"])).sum()) for row in rows) / len(
            samples
        )

    def rate(_: str, seconds: float) -> dict[str, float]:
        return {"samples/s": count / seconds}

    for family, kind in (("BERT", data.MaskedLM), ("T5", data.SpanCorruption)):
        if bench.wants(title := f"{family}: {count} samples of {LENGTH} tokens"):
            contenders = {
                "ours": drawing(ours(kind, prefix)),
                "megatron-core": peer(
                    lambda family=family: drawing(megatron(family, prefix)), note=PEER_NOTE
                ),
            }
            runs = {"ours": contenders["ours"], "megatron-core": contenders["megatron-core"].run}
            ratio = bench.time(title, contenders, columns=rate).ratio()
            fills = {name: run and fill(run()) for name, run in runs.items()}
            bench.record(f"{family}: text in a sample", fills, unit="tokens")
            bench.target(f"{family}: samples/s over megatron-core's", ratio and 1 / ratio, at_least=5)
    if bench.wants(title := f"UL2: {count} samples of {LENGTH} tokens"):
        loader = data.Loader(
            ours(data.UL2, prefix), group=None, batch_size=count, microbatch_size=8, steps=10**6
        )
        contenders = {
            "UL2": drawing(ours(data.UL2, prefix)),
            "UL2, packed prefix LM": drawing(ours(data.UL2, prefix, architecture="prefix_lm", packed=True)),
            "UL2, shuffled and collated by Loader": partial(next, iter(loader)),
            "our T5": Contender(drawing(ours(data.SpanCorruption, prefix)), role="reference"),
        }
        timing = bench.time(title, contenders, columns=rate, repeats=45)
        bench.target("UL2: samples/s over our T5's", timing.ratio("our T5", "UL2"), at_least=0.9)


def start_up(bench: Bench, folder: Path) -> None:
    small = 20 if bench.quick else 4000
    if not bench.wants(title := f"Start-up to the first BERT batch: {small:,} and {10 * small:,} documents"):
        return
    corpora = {f"{times}×": write_corpus(folder / f"x{times}", small * times, 8) for times in (1, 10)}

    def start(prefix: Path, packed: bool = False) -> object:
        return next(iter(data.Loader(ours(data.MaskedLM, prefix, packed=packed), group=None, batch_size=8)))

    def start_theirs(prefix: Path) -> object:
        dataset = megatron("BERT", prefix)
        return [dataset[index] for index in range(8)]

    contenders: dict[str, Any] = {f"ours, {name}": partial(start, prefix) for name, prefix in corpora.items()}
    for name, prefix in corpora.items():
        contenders[f"ours, packed, {name}"] = partial(start, prefix, packed=True)
        contenders[f"megatron-core, {name}"] = peer(lambda prefix=prefix: partial(start_theirs, prefix))
    timing = bench.time(title, contenders)
    growth = timing.ratio(
        "ours, packed, 10×", "ours, packed, 1×"
    )  # Unpacked, it reads every document's length.
    bench.target("Start-up time at ten times the corpus, packed", growth, at_most=1.25)
    peaks = {}
    for name, prefix in corpora.items():
        tracemalloc.start()
        start(prefix)
        peaks[f"ours, {name}"] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    bench.record("Peak heap to the first batch; mapped pages are the system's cache", peaks, unit="bytes")
    bench.target(
        "Start-up memory at ten times the corpus", peaks["ours, 10×"] / peaks["ours, 1×"], at_most=1.25
    )


def main() -> None:
    bench = Bench("data", __doc__)
    with tempfile.TemporaryDirectory() as folder:
        sampling(bench, write_corpus(Path(folder, "long"), 4 if bench.quick else 100, 400))
        start_up(bench, Path(folder))
    bench.finish()


if __name__ == "__main__":
    main()
