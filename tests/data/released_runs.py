"""The runs in `fixtures/release-0.1`, which the first release made. Never write those files again.

The `.json.gz` files have, for each run, its batches and its loader's state before each of them and at the end.
"""

from pathlib import Path

from torch.utils.data import ConcatDataset, Subset

from parallel_core import data
from tests.data.corpora import vocabulary

FOLDER = Path(__file__).parent / "fixtures" / "release-0.1"
RAMP = data.BatchRamp.linear(2, 6, increment=2, samples=12)
VOCABULARY = vocabulary()


def file(name="text"):
    """`text` has sentences, and `gaps` has runs of empty documents, as Megatron's builder writes them."""
    return data.TokenFile(FOLDER / name)


def causal(name="text", **options):
    return data.CausalLM(file(name), **({"length": 16, "packed": False} | options))


def rows(count, first=0):
    return [{"input_ids": [first + index], "targets": [0]} for index in range(count)]


OBJECTIVES = {
    "causal": lambda tokens, **options: data.CausalLM(tokens, length=16, **options),
    "bert": lambda tokens, **options: data.MaskedLM(tokens, VOCABULARY, length=20, seed=3, **options),
    "tiny bert": lambda tokens, **options: data.MaskedLM(tokens, VOCABULARY, length=6, **options),
    "t5": lambda tokens, **options: data.SpanCorruption(tokens, VOCABULARY, length=20, **options),
    "ul2": lambda tokens, **options: data.UL2(
        tokens, VOCABULARY, length=32, architecture="prefix_lm", **options
    ),
}
# For each run, what makes its dataset, and its loader's options.
RUNS = {
    f"{kind}, {name}, {'packed' if packed else 'unpacked'}": (
        lambda make=make, name=name, packed=packed: make(file(name), packed=packed),
        {"batch_size": 1, "epochs": 2} if kind == "causal" else {"batch_size": RAMP, "epochs": 2, "seed": 5},
    )
    for kind, make in OBJECTIVES.items()
    for name in ("text", "gaps")
    for packed in (False, True)
} | {
    "joined": (lambda: causal(packed=True, isolate=False), {"batch_size": 3}),
    "in order": (causal, {"batch_size": 4, "shuffle": False}),
    "a split": (
        lambda: data.CausalLM(file().split([1, 1])[1], length=8, packed=False),
        {"batch_size": RAMP, "steps": 7, "trim": 4},
    ),
    "a list": (lambda: rows(9), {"batch_size": 3, "epochs": 2}),
    "a subset": (lambda: Subset(causal(), range(2, 8)), {"batch_size": 3, "epochs": 2}),
    "a concatenation": (lambda: ConcatDataset([causal(), causal("gaps")]), {"batch_size": 5}),
    "a subset with masks": (
        lambda: Subset(OBJECTIVES["bert"](file()), range(4)),
        {"batch_size": 2, "epochs": 2},
    ),
    "a subset of a blend": (
        lambda: Subset(
            data.Blend([OBJECTIVES["bert"](file(name)) for name in ("text", "gaps")], [3, 1]), range(6)
        ),
        {"batch_size": 2, "epochs": 2},
    ),
    "a blend": (
        lambda: data.Blend([rows(7), rows(11, 100)], [0.7, 0.3]),
        {"batch_size": RAMP, "samples": 60, "seed": 1},
    ),
    "a blend by lengths": (lambda: data.Blend([causal(), causal("gaps")]), {"batch_size": 5, "epochs": 2}),
    "a blend of blends": (
        lambda: data.Blend(
            [data.Blend([causal(), causal("gaps")]), causal(packed=True, isolate=False)], [3, 1]
        ),
        {"batch_size": RAMP, "microbatch_size": 4, "steps": 12},
    ),
}


def make_loader(name):
    dataset, options = RUNS[name]
    return data.Loader(dataset(), group=None, **options)


def plain(batch):
    """What the release's batches had, as JSON holds it."""
    counts = ("num_targets", "num_tokens", "num_samples", "step", "size_changes")
    microbatches = [{key: value.tolist() for key, value in each.items()} for each in batch.microbatches]
    return {"microbatches": microbatches} | {name: getattr(batch, name) for name in counts}
