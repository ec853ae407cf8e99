"""What the pretraining examples share: their options, a corpus made from text, validation and an early stop."""

import argparse
import logging
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator

import torch.distributed as dist
from corpus import published_tokenizer, read_text
from tokenizers import Tokenizer, models, pre_tokenizers

import parallel_core as pc
from parallel_core import data, metrics
from parallel_core.pipeline_parallel import Pipeline

SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "</s>"]
WORDS, SENTENCES_IN_A_DOCUMENT, SHARDS = 1000, 32, 8
SHOWN = ("steps", "samples", "loss", "validation_loss", "recent_tokens_per_second", "remaining_seconds")


def options(description: str, *, steps: int, length: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--text", help="a text file; by default, Python's reference manual")
    parser.add_argument("--tp", type=int, default=1, help="ranks that split each layer")
    parser.add_argument("--pp", type=int, default=1, help="pipeline ranks; the ranks left divide the batch")
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument("--length", type=int, default=length, help="tokens in each row")
    return parser


def read_sentences(path: str | None) -> list[str]:
    """A sentence ends at a blank line, or at a full stop or the like. Where those are few, a line is one."""
    text = read_text(path)
    for end in (r"\n\s*\n|(?<=[.!?])\s+|(?<=[。！？])", r"\n"):
        sentences = [" ".join(part.split()) for part in re.split(end, text) if part.strip()]
        if len(sentences) >= 20:
            return sentences
    raise SystemExit(f"{path} has fewer than 20 sentences or lines. Training and validation need more.")


def load_tokenizer(name: str | None, sentences: list[str]) -> Tokenizer:
    """That of a hub model or a folder; or with no name, a WordPiece of the text's letters and commonest words."""
    if name is not None:
        return published_tokenizer(name)
    splitter = pre_tokenizers.BertPreTokenizer()
    words = Counter(word for sentence in sentences for word, _ in splitter.pre_tokenize_str(sentence))
    letters = sorted(set("".join(words)))
    pieces = [*SPECIAL, *letters, *(f"##{letter}" for letter in letters), *dict(words.most_common(WORDS))]
    tokenizer = Tokenizer(
        models.WordPiece({piece: index for index, piece in enumerate(dict.fromkeys(pieces))})
    )
    tokenizer.pre_tokenizer = splitter
    return tokenizer


def write_token_file(prefix: str, sentences: list[str], tokenizer: Tokenizer) -> None:
    ids = [row.ids for row in tokenizer.encode_batch([f" {s}" for s in sentences], add_special_tokens=False)]
    size = max(min(SENTENCES_IN_A_DOCUMENT, len(ids) // 20), 1)
    with data.TokenWriter(prefix, vocab_size=tokenizer.get_vocab_size()) as writer:
        for start in range(0, len(ids), size):
            writer.add_sentences(ids[start : start + size])


def write_corpus(sentences: list[str], tokenizer: Tokenizer) -> list[data.TokenFile]:
    """The training and validation splits of a small text, which each rank tokenises for itself."""
    with tempfile.TemporaryDirectory() as folder:
        write_token_file(f"{folder}/corpus", sentences, tokenizer)
        return data.TokenFile(f"{folder}/corpus").split([9, 1])  # A mapped file outlives its name.


def write_shards(
    sentences: list[str], tokenizer: Tokenizer, folder: str, mesh: pc.Mesh
) -> list[data.TokenFile]:
    """Collective. The ranks tokenise different shards into a folder that all can read.

    The number of shards is not that of the ranks, so that the corpus is the same at every layout.
    """
    count = min(SHARDS, len(sentences) // 20)
    prefixes = [f"{folder}/shard-{index}" for index in range(count)]
    for index in range(mesh.world.rank, count, mesh.world.size):
        mine = sentences[index * len(sentences) // count : (index + 1) * len(sentences) // count]
        write_token_file(prefixes[index], mine, tokenizer)
    if dist.is_initialized():
        dist.barrier()
    return [data.TokenFile(prefix) for prefix in prefixes]


def start_metrics(mesh: pc.Mesh, loader: data.Loader, *sinks: metrics.JsonLinesSink) -> metrics.RunMetrics:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("parallel_core").setLevel(logging.INFO)
    return metrics.RunMetrics(
        mesh=mesh,
        planned_steps=len(loader),
        planned_samples=loader.planned_samples,
        sinks=[metrics.LoggingSink(keys=SHOWN), *sinks],
    )


def validate(pipeline: Pipeline, loader: data.Loader, run: metrics.RunMetrics) -> None:
    """Report the mean loss over the loader's targets."""
    loss, targets = 0.0, 0
    for batch in loader:
        with run.validation_step():
            loss += sum(output.loss_sum for output in pipeline.evaluate(batch.microbatches))
        targets += batch.num_targets
    run.report(sums={"validation_loss": loss / targets})


def until_stopped(
    loader: data.Loader, mesh: pc.Mesh, save: Callable[[], None], minutes: float | None
) -> Iterator[data.Batch]:
    """The loader's batches. After SIGTERM or so many minutes, all ranks save at the same step and exit."""
    with pc.StopSignal(mesh, deadline=None if minutes is None else 60 * minutes) as stop:
        for batch in loader:
            yield batch
            if stop.requested():
                save()
                if mesh.world.rank == 0:
                    print(f"{stop.reason}: saved after step {batch.step}", flush=True)
                raise SystemExit
