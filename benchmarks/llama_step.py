"""Whole training steps of a Llama on one device, beside `transformers`, Liger, torchtitan and megatron-core.

A step is forward, backward, clipping and AdamW on fp32 master weights. A GPU gets Llama 3.2 1B and six layers of
Llama 3 8B, and a CPU a small model. All contenders have the same weights, and must agree on loss and gradients.
"""

from __future__ import annotations

import argparse
import gc
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from benchmarks.harness import Bench, Contender, UnavailableError, peer
from benchmarks.llama_workload import (
    LLAMA_1B,
    TINY,
    TOLERANCES,
    Batch,
    Documents,
    Shape,
    Trainer,
    attend,
    document_lengths,
    our_llama,
    our_workload,
    transformers_llama,
)
from benchmarks.worker import Worker, start_worker
from benchmarks.workloads import Workload, compiled, require_liger, training_dtype

_OURS = "parallel-core"
# Dense bf16 TFLOP/s from the makers' data sheets, by a part of the device's name.
_PEAK_TFLOPS = {"H100 80GB HBM3": 989.0, "H200": 989.0, "A100": 312.0}
_WORKERS = {  # The package that each needs, and the module that its process runs.
    "torchtitan": ("torchtitan", "benchmarks.torchtitan_peer"),
    "megatron-core": ("megatron", "benchmarks.megatron_peer"),
}


class Case(NamedTuple):
    rows: int
    length: int
    packed: bool = False
    microbatches: int = 1

    def __str__(self) -> str:
        kind = "packed" if self.packed else "whole"
        return f"{self.rows} × {self.length:,} {kind}, {self.microbatches} microbatch{'es' * (self.microbatches > 1)}"


def _variants(rows: int, length: int) -> list[Case]:
    return [Case(rows, length), Case(rows, length, microbatches=4), Case(rows, length, packed=True)]


_MODELS = {
    "cuda": {
        "Llama 3.2 1B": (LLAMA_1B, _variants(4, 2048)),
        "6 layers of Llama 3 8B": (
            Shape(4096, 14_336, 6, 32, 8, 128_256, tied=False),
            _variants(1, 8192)[:2],
        ),
    },
    "cpu": {"Llama of 32M": (Shape(512, 2048, 4, 8, 2, 32_064, tied=True), _variants(2, 512)[::2])},
    "quick": {
        "Tied": (TINY, [Case(2, 16, packed=True)]),
        "Untied": (TINY._replace(tied=False), [Case(2, 16, microbatches=4)]),
    },
}


def _fused_attention(
    _: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: None, *, documents: Documents | None, **unused: Any
) -> tuple[Tensor, None]:
    """For whole rows it makes the call of `"sdpa"`, which would give packed ones a dense mask."""
    return attend(*(x.transpose(1, 2) for x in (q, k, v)), documents), None


class Contenders:
    """The models of one shape. Each is built when it is first asked for, and serves all the cases."""

    def __init__(self, bench: Bench, shape: Shape, cleanup: ExitStack) -> None:
        self._bench, self._shape, self._cleanup = bench, shape, cleanup
        self._weights = shape.weights(bench.device)
        self._model = our_llama(shape, self._weights, bench.device)
        for layer in list(self._model.layers.values())[: bench.args.offload_layers]:
            layer.offload = True
        self._transformers, self._worker = cache(self._build_transformers), cache(self._start_worker)

    def ours(self, case: Case) -> Workload:
        return our_workload(self._model, self._batch(case), case.microbatches)

    def peers(self) -> dict[str, Callable[[Case], Workload]]:
        return {
            "transformers, compiled": partial(self._with_transformers, liger=False, compiling=True),
            "transformers, Liger": partial(self._with_transformers, liger=True, compiling=False),
            "transformers, Liger, compiled": partial(self._with_transformers, liger=True, compiling=True),
            **{name: partial(self._in_worker, name) for name in _WORKERS},
        }

    def _batch(self, case: Case) -> Batch:
        return Batch.draw(case.rows, case.length, case.packed, self._shape.vocab, self._bench.device)

    def _with_transformers(self, case: Case, *, liger: bool, compiling: bool) -> Workload:
        model, loss = self._transformers(liger, compiling)
        probe = model.model.layers[0].input_layernorm.weight
        return Trainer(model, partial(loss, self._batch(case)), probe, case.microbatches).workload()

    def _build_transformers(self, liger: bool, compiling: bool) -> tuple[Any, Callable[[Batch], Tensor]]:
        import transformers
        from transformers.models.llama import modeling_llama

        transformers.AttentionInterface.register("fused", _fused_attention)
        model = transformers_llama(self._shape, self._weights, "fused")

        def plain_head(weight: Tensor, hidden: Tensor, targets: Tensor) -> Tensor:
            return nn.functional.cross_entropy(nn.functional.linear(hidden, weight).float(), targets)

        if liger:
            require_liger(self._bench.device)
            head, rope = _apply_liger(model, modeling_llama)
        else:
            head, rope = compiled(plain_head, quick=self._bench.quick), modeling_llama.apply_rotary_pos_emb
        # Compiling a layer once for all of them takes a fraction of the time of compiling the model.
        for part in (*model.model.layers, model.model.norm) if compiling else ():
            part.forward = compiled(part.forward, quick=self._bench.quick)

        @mock.patch.object(modeling_llama, "apply_rotary_pos_emb", rope)
        def loss(batch: Batch) -> Tensor:
            positions = None if batch.documents is None else batch.positions
            out = model.model(batch.ids, position_ids=positions, use_cache=False, documents=batch.documents)
            return head(model.lm_head.weight, out.last_hidden_state.flatten(0, 1), batch.targets.flatten())

        return model, loss

    def _in_worker(self, name: str, case: Case) -> Workload:
        return self._worker(name).workload(
            "llama_step", shape=self._shape, quick=self._bench.quick, **case._asdict()
        )

    def _start_worker(self, name: str) -> Worker:
        package, module = _WORKERS[name]
        if find_spec(package) is None:
            raise UnavailableError(f"not installed: {package}")
        return self._cleanup.enter_context(start_worker(self._bench, module))


def _apply_liger(model: Any, modeling: Any) -> tuple[Callable[..., Tensor], Callable[..., Any]]:
    """Its loss and its rotation. Liger replaces names in the module that all Llamas share, so they are put back."""
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss, apply_liger_kernel_to_llama

    names = ("apply_rotary_pos_emb", "LlamaRMSNorm", "LlamaMLP")
    with mock.patch.multiple(modeling, **{name: getattr(modeling, name) for name in names}):
        apply_liger_kernel_to_llama(model=model)
        return LigerFusedLinearCrossEntropyLoss(), modeling.apply_rotary_pos_emb


def time_case(bench: Bench, title: str, shape: Shape, case: Case, built: Contenders) -> None:
    ours, dtype = built.ours(case), training_dtype(bench.device)
    expected, memory = ours.answers(), {_OURS: ours.peak_bytes()}

    def rival(name: str, build: Callable[[Case], Workload]) -> Contender:
        if not any(part.strip().lower() in name.lower() for part in bench.args.peers.split(";")):
            raise UnavailableError("left out by --peers")
        workload = build(case)
        contender = workload.checked(expected, TOLERANCES[dtype])
        memory[name] = workload.peak_bytes()
        return contender

    peers = {name: peer(partial(rival, name, build)) for name, build in built.peers().items()}
    tokens = case.microbatches * case.rows * case.length
    flops = case.microbatches * shape.flops(document_lengths(case.rows, case.length, case.packed))
    card = torch.cuda.get_device_name(bench.device) if bench.device.type == "cuda" else ""
    peak = bench.args.peak_tflops or next(
        (value for part, value in _PEAK_TFLOPS.items() if part in card), None
    )

    def columns(name: str, seconds: float) -> dict[str, float | None]:
        tflops = flops / seconds / 1e12
        mfu = peak and tflops / peak
        return {"tokens/s": tokens / seconds, "TFLOP/s": tflops, "MFU": mfu, "peak MB": memory[name] / 1e6}

    # Every turn begins with untimed steps of its own.
    timing = bench.time(title, {_OURS: ours.contender, **peers}, repeats=5, warmup=0, columns=columns)
    if card:
        ratio, theirs = timing.ratio(), memory.get(timing.fastest_peer)
        if case.microbatches == 1:
            bench.target(f"{title}: tokens/s over the fastest peer's", ratio and 1 / ratio, at_least=1.15)
            bench.target(f"{title}: memory over that peer's", theirs and memory[_OURS] / theirs, at_most=1.0)
        mfu = columns(_OURS, timing.median())["MFU"]
        bench.target(f"{title}: MFU", mfu, at_least=0.5 if case.microbatches == 1 else 0.55)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument(
        "--peers", default="", help='run the peers whose name has one of these texts: "Liger;titan"'
    )
    parser.add_argument(
        "--offload-layers", type=int, default=0, help="offload the activations of this many of our layers"
    )
    bench = Bench("llama_step", __doc__, parser)
    dtype = str(training_dtype(bench.device)).removeprefix("torch.")
    offloaded = f", offload_layers={count}" if (count := bench.args.offload_layers) else ""
    for name, (shape, cases) in _MODELS["quick" if bench.quick else bench.device.type].items():
        with ExitStack() as cleanup:
            built = None
            for case in cases:
                if bench.wants(title := f"{name}, {case}, {dtype}{offloaded}"):
                    built = built or Contenders(bench, shape, cleanup)
                    time_case(bench, title, shape, case, built)
        del built
        torch.compiler.reset()  # The next model's graphs would count towards the limit on recompiling.
        gc.collect()
    bench.finish()


if __name__ == "__main__":
    main()
