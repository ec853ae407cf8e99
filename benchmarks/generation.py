"""Greedy generation in one process, beside `transformers`, with the same weights and the same tokens."""

from __future__ import annotations

import tempfile

import torch
import transformers

from benchmarks.harness import Bench, Contender
from parallel_core import models

_MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small")


def time_model(bench: Bench, title: str, source: str, prompt: int, new: int) -> None:
    ours = models.from_pretrained(source, device=bench.device)
    seq2seq = isinstance(ours, models.T5)
    kind = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    theirs = kind.from_pretrained(source, dtype=torch.float32).to(bench.device)
    theirs.generation_config.eos_token_id = None  # Both make all the tokens.
    ids = torch.randint(ours.config.vocab_size, (1, prompt), generator=torch.Generator().manual_seed(0))
    ids = ids.to(bench.device)

    def run_ours() -> torch.Tensor:
        return models.generate(ours, ids, max_new_tokens=new, eos_token_id=[])

    def run_theirs() -> torch.Tensor:
        return theirs.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, do_sample=False)

    if not torch.equal(run_ours(), run_theirs()):
        raise SystemExit(f"{title}: the two generate different tokens.")
    contenders = {"parallel-core": Contender(run_ours), "transformers": Contender(run_theirs, role="peer")}
    timing = bench.time(title, contenders, repeats=5, warmup=0)
    bench.target(f"{title}: time over transformers'", timing.ratio(), at_most=1.0)


def main() -> None:
    bench = Bench("generation", __doc__)
    if bench.quick:
        config = models.DecoderConfig(vocab_size=50, hidden=16, layers=1, heads=2, ffn_hidden=24)
        with tempfile.TemporaryDirectory() as folder:
            models.save_pretrained(models.build(config), folder)
            time_model(bench, "A random model", folder, 4, 3)
    for name in () if bench.quick else _MODELS:
        title = f"{name}, fp32, 16 tokens and 24 new ones"
        if bench.wants(title):
            time_model(bench, title, name, 16, 24)
    bench.finish()


if __name__ == "__main__":
    main()
