"""The bytes that forward and backward move outside matmuls and attention, by operator. Needs no GPU.

    python -m benchmarks.step_traffic [--only packed] [--qk-norm] [--microbatches 4]

The model is Llama 3.2 1B in bf16 under `DistributedOptimizer`, at 4 × 2,048 tokens. It runs on meta tensors with
an H100's record. An operator or a Triton launch counts as one read of each input and one write of each output.
A view counts by its elements, and a table by the rows that are looked up or added to. No cache is assumed.
"""

from __future__ import annotations

import argparse
import contextlib
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

import parallel_kernels as kernels
from benchmarks.harness import Bench
from parallel_core import models
from parallel_core.data_parallel import DistributedOptimizer
from parallel_core.models.planning.peers import RankThreads, fake_mesh
from parallel_core.models.planning.shapes import ShapeCache
from parallel_kernels.hardware import assume
from tests.harness.cards import pretending, record_of

TARGET_BYTES = 40e9
LLAMA_1B = models.DecoderConfig(
    vocab_size=128_256, hidden=2048, layers=16, heads=32, kv_heads=8, ffn_hidden=8192, tie_embeddings=True
)
ROWS, LENGTH, DOCUMENTS = 4, 2048, 29

_MATMULS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "_scaled_mm", "_grouped_mm"}
_NO_KERNEL = {"_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FIRST_IS_NOT_READ = {
    "copy_",
    "fill_",
    "zero_",
    "new_full",
    "new_ones",
    "new_zeros",
    "ones_like",
    "zeros_like",
}
_GATHERS = {"embedding", "gather", "index", "index_select"}
_SCATTERS = {"index_add_", "index_put_"}


def _bytes(*values: Any) -> int:
    """Those of the device's tensors. What is broadcast counts once."""
    return sum(
        x.itemsize
        * math.prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride or not size)
        for x in tree_leaves(values)
        if isinstance(x, Tensor) and x.is_meta
    )


class Traffic(TorchDispatchMode):
    """Counts what runs on meta tensors.

    Attributes:
        moved: The bytes of each operator and Triton kernel, but for matmuls and attention.
        launches: How often each of them ran.
        arithmetic: How often each matmul and attention operator ran.
    """

    def __init__(self) -> None:
        super().__init__()
        self.moved, self.launches, self.arithmetic = Counter[str](), Counter[str](), Counter[str]()
        self._shapes = ShapeCache()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name in _MATMULS or "attention" in name:
            self.arithmetic[name] += 1
            # torch 2.11 has no working meta form of the matmul that adds in fp32.
            return kwargs["out"] if "out" in kwargs else self._shapes.call(func, args, kwargs)
        result = self._shapes.call(func, args, kwargs)
        if func.is_view or torch.Tag.inplace_view in func.tags or name in _NO_KERNEL:
            return result
        options = [value for key, value in kwargs.items() if key != "out"]
        if name in _GATHERS:
            self._add(name, _bytes(args[1:], result, result))
        elif name in _SCATTERS:
            rows = [x for x in args[1:] if isinstance(x, Tensor)][-1]
            self._add(name, _bytes(args[1:], rows, rows))
        else:
            self._add(name, _bytes(args[name in _FIRST_IS_NOT_READ :], options, result))
        return result

    def launch(self, kernel: Any, *args: Any, **constants: Any) -> None:
        """Count a Triton kernel in place of running it."""
        if (
            kernel.__name__ == "_add_runs"
        ):  # At most, it reads and writes one row of its table for each token.
            table, _, _, grad, *_ = args
            args = (table[: len(grad)], table[: len(grad)], *args[1:])
        self._add(f"triton {kernel.__name__}", _bytes(args, constants))

    def _add(self, name: str, moved: int) -> None:
        if moved:
            self.moved[name] += moved
            self.launches[name] += 1


@contextlib.contextmanager
def counting() -> Iterator[Traffic]:
    """Meta tensors take an H100's routes and Triton's launchers, and are counted."""
    traffic = Traffic()
    with (
        pretending("H100"),
        assume(record_of("H100")),
        kernels.use_backend("triton"),
        mock.patch.object(JITFunction, "run", lambda *args, **options: traffic.launch(*args, **options)),
        traffic,
    ):
        yield traffic


def step_traffic(config: models.DecoderConfig, *, packed: bool, microbatches: int = 1) -> Traffic:
    """The forward and backward passes of one step, after a first step has filled the caches."""
    ids = torch.zeros(ROWS, LENGTH, dtype=torch.int64)
    batch = {"input_ids": ids, "targets": ids}
    if packed:
        cuts = torch.linspace(0, ids.numel(), DOCUMENTS - ROWS + 2).long()
        batch["cu_seqlens"] = torch.cat([cuts, torch.arange(ROWS) * LENGTH]).unique()
    with fake_mesh(np.zeros((1, 1, 1, 1), dtype=int), 1, 1, 0, RankThreads(), node_size=1) as mesh:
        model = models.build(config, mesh=mesh, dtype=torch.bfloat16)
        optimizer = DistributedOptimizer(model, torch.optim.AdamW, mesh=mesh)
        for passes in (1, microbatches):
            optimizer.zero_grad()
            with counting() as traffic:
                for _ in range(passes):
                    (model(**batch).loss_sum / (passes * ids.numel())).backward()
        optimizer.close()
    return traffic


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--qk-norm", action="store_true", help="add Qwen3's norms of queries and keys")
    parser.add_argument("--microbatches", type=int, default=1, help="figures are for one, on average")
    bench = Bench("step_traffic", __doc__, parser)
    config = replace(LLAMA_1B, qk_norm=bench.args.qk_norm, layers=1 if bench.quick else LLAMA_1B.layers)
    count = bench.args.microbatches
    for title in ("whole rows", "packed documents"):
        if not bench.wants(title):
            continue
        traffic = step_traffic(config, packed="packed" in title, microbatches=count)
        moved, launches = Counter[str](), Counter[str]()
        for name, size in traffic.moved.most_common():
            row = name if size >= count * 1e6 else "those under 1 MB"
            moved[row] += size
            launches[row] += traffic.launches[name]
        moved["all"], launches["all"] = moved.total(), launches.total()
        bench.record(
            f"Bytes moved, {title}",
            {name: size / count / 1e6 for name, size in moved.items()},
            unit="MB",
            notes={name: f"launches: {number / count:g}" for name, number in launches.items()},
        )
        bench.target(f"GB moved, {title}", traffic.moved.total() / count / 1e9, at_most=TARGET_BYTES / 1e9)
    bench.finish()


if __name__ == "__main__":
    main()
