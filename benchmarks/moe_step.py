"""Qwen3-30B-A3B on one device: the TFLOP/s of its expert layer, and training steps of three layers beside the peers.

A step is that of `llama_step`. The vocabulary is cut to 8,192, or the output layer would outweigh the three layers.
The peers load our model's export, and must agree on loss and gradients.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

import parallel_core as pc
from benchmarks.family_step import Settings, their_workload, time_model
from benchmarks.harness import Bench, Contender, UnavailableError
from benchmarks.llama_workload import NORM_EPS, ROPE_BASE, Batch
from benchmarks.worker import start_worker
from benchmarks.workloads import Workload, seeded, training_dtype
from parallel_core import backends, moe
from parallel_core.data_parallel import DistributedOptimizer
from parallel_kernels.hardware import assume, capabilities

_KEYS = (
    *("hidden_size", "moe_intermediate_size", "num_experts", "num_experts_per_tok"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "num_hidden_layers", "vocab_size"),
)
# The values of those keys, and then the rows and the length of a batch.
_SIZES = {
    "cuda": (2048, 768, 128, 8, 32, 4, 128, 3, 8192, 4, 4096),
    "cpu": (256, 96, 32, 8, 8, 1, 64, 3, 1024, 2, 512),
    "quick": (32, 16, 4, 2, 4, 2, 16, 1, 64, 2, 16),
}
_WORKERS = {
    "torchtitan": ("torchtitan", "benchmarks.torchtitan_peer"),
    "megatron-core, SequentialMLP": ("megatron", "benchmarks.megatron_peer"),
}


def time_layer(bench: Bench, title: str, sizes: tuple[int, ...], tokens: int) -> None:
    """Router, experts and sum, forward and backward, with weight gradients added to the optimizer's fp32 buckets."""
    device, record = bench.device, capabilities(bench.device)
    layer = moe.MoE(*sizes, group=None, device=device, dtype=training_dtype(device))
    optimizer = DistributedOptimizer(layer, torch.optim.SGD, mesh=pc.Mesh.single(device), lr=0.0)
    x, grad = (seeded(name, tokens, sizes[0]).to(device, training_dtype(device)) for name in ("x", "grad"))

    def contender(backend: Any, **changes: Any) -> Contender:
        def run() -> None:
            with assume(record._replace(**changes)):
                layer(x.detach().requires_grad_()).output.backward(grad)

        return Contender(run, partial(backends.use, layer, backend))

    def rate(seconds: float) -> float:
        return 3 * layer.flops(tokens) / seconds / 1e12

    contenders = {"parallel-core": contender("native")}
    if record.grouped_matmul:
        contenders["parallel-core, only Triton's matmuls"] = contender("native", grouped_matmul=False)
    if record.gpu and record.fp8:
        contenders["parallel-core, FP8"] = contender("fp8_rowwise")
    timing = bench.time(title, contenders, columns=lambda _, seconds: {"TFLOP/s": rate(seconds)})
    bench.target(f"{title}: TFLOP/s", rate(timing.median()) if record.gpu else None, at_least=450)
    optimizer.close()


def peers(bench: Bench, cleanup: ExitStack) -> dict[str, Callable[[str, Batch], Workload]]:
    def in_worker(package: str, module: str, folder: str, batch: Batch) -> Workload:
        if find_spec(package) is None:
            raise UnavailableError(f"not installed: {package}")
        worker, (rows, length) = cleanup.enter_context(start_worker(bench, module)), batch.ids.shape
        return worker.workload("moe_step", folder=folder, quick=bench.quick, rows=rows, length=length)

    ways = {"transformers, compiled": Settings(compiling=True), "transformers, eager": Settings()}
    return {
        **{name: partial(their_workload, settings=way, quick=bench.quick) for name, way in ways.items()},
        **{name: partial(in_worker, *worker) for name, worker in _WORKERS.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--peers", default="", help='run the peers whose name has this text, such as "eager"')
    bench = Bench("moe_step", __doc__, parser)
    *sizes, rows, length = _SIZES["quick" if bench.quick else bench.device.type]
    values: dict[str, Any] = dict(zip(_KEYS, sizes, strict=True))
    values |= {"model_type": "qwen3_moe", "norm_topk_prob": True, "router_aux_loss_coef": 0.0}
    values |= {"rms_norm_eps": NORM_EPS, "rope_theta": ROPE_BASE, "max_position_embeddings": length}
    dtype = str(training_dtype(bench.device)).removeprefix("torch.")
    case = f"hidden {sizes[0]:,}, {sizes[2]} experts, {rows} × {length:,}, {dtype}"
    if bench.wants(title := f"The expert layer, {case}"):
        time_layer(bench, title, tuple(sizes[:4]), rows * length)
    if bench.wants(title := f"Steps of {values['num_hidden_layers']} layer(s), {case}"):
        with tempfile.TemporaryDirectory() as folder, ExitStack() as cleanup:
            goal = 1.25 if bench.device.type == "cuda" else 1.0
            time_model(bench, title, values, (rows, length), folder, peers(bench, cleanup), at_least=goal)
    bench.finish()


if __name__ == "__main__":
    main()
