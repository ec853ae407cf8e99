"""Greedy generation in one process, beside `transformers` with the same weights.

First the time of a decoded token for the architecture of Llama 3.2 1B, which needs no download, and then whole
calls of three small pretrained models.
"""

from __future__ import annotations

import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch
import transformers

from benchmarks.harness import Bench, Contender, Seconds, peer, synchronize
from benchmarks.llama_workload import LLAMA_1B, TINY, our_llama, transformers_llama
from benchmarks.memory import peak_bytes
from benchmarks.workloads import require_same, samples, token_ids
from parallel_core import models

_MODELS = ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small")
_ROWS = 8
_TOKENS = {"cuda": (128, 64), "cpu": (4, 8), "quick": (4, 32)}  # In each prompt, and decoded after the first.


def time_token(bench: Bench, *, compiling: bool) -> None:
    """With `compiling` the peer has a static cache, for which it compiles its step on a GPU."""
    name, shape = ("A tiny Llama", TINY) if bench.quick else ("Llama 3.2 1B", LLAMA_1B)
    device, (prompt, decoded) = bench.device, _TOKENS["quick" if bench.quick else bench.device.type]
    kind = "compiled" if compiling else "eager"
    title = f"{name}, batch {_ROWS}, each of {decoded} tokens after {prompt}, beside {kind} transformers"
    if not bench.wants(title):
        return
    weights, ids = shape.weights(device), token_ids(_ROWS, prompt, shape.vocab)[0].to(device)
    ours = our_llama(shape, weights, device).eval()
    calls = {"parallel-core": lambda count: models.generate(ours, ids, max_new_tokens=count, eos_token_id=[])}

    def each_token(generate: Callable[[int], torch.Tensor]) -> Seconds:
        """A call for one token takes the prompt's time out."""
        times = []
        for count in (1, 1 + decoded):
            start = time.perf_counter()
            if generate(count).shape != (_ROWS, prompt + count):
                raise RuntimeError(f"It did not make {count} tokens.")
            synchronize(device)
            times.append(time.perf_counter() - start)
        return Seconds((times[1] - times[0]) / decoded)

    @torch.no_grad()
    def rival() -> Contender:
        theirs = transformers_llama(shape, weights).eval()
        theirs.generation_config.eos_token_id = None
        # Random weights leave the best tokens too close together to be compared in 16 bits, where rounding
        # moves the logits of 16 layers by about 0.05 of their norm.
        require_same(*({"logits": samples(model(ids).logits)} for model in (theirs, ours)), 0.2)
        options = {"cache_implementation": "static"} if compiling else {}
        generate = partial(
            theirs.generate, ids, attention_mask=torch.ones_like(ids), do_sample=False, **options
        )
        calls["transformers"] = lambda count: generate(max_new_tokens=count)
        return Contender(partial(each_token, calls["transformers"]))

    def columns(name: str, seconds: float) -> dict[str, float]:
        peak = peak_bytes(Contender(partial(calls[name], 1 + decoded)), device)
        return {
            "tokens/s": _ROWS / seconds,
            "peak MB": (peak + sum(x.nbytes for x in weights.values())) / 1e6,
        }

    contenders = {"parallel-core": partial(each_token, calls["parallel-core"]), "transformers": peer(rival)}
    timing = bench.time(title, contenders, repeats=5, warmup=3 if compiling else 1, columns=columns)
    if not compiling:
        bench.target(
            f"{title}: time over theirs", timing.ratio(), at_most=1 / 3 if device.type == "cuda" else 1.0
        )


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
    time_token(bench, compiling=False)
    if bench.quick or bench.device.type == "cuda":
        time_token(bench, compiling=True)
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
