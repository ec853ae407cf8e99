"""A decoder's layers on a device that does nothing, so that only the host's work takes time.

It prints the seconds for one layer each time that it reads a line. It uses no name that a release lacks, so it
also runs on the source of an earlier one.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

import parallel_kernels.backend
from parallel_core import data_parallel, models

_FEW, _MANY, _CALLS = 1, 9, 15


def idle_binary(source: Any, run: Callable[..., object] = lambda *_: None) -> Any:
    """What Triton's compiler would return, with `run` in the place of the driver's launch."""
    binary = object.__new__(triton.compiler.CompiledKernel)
    vars(binary).update(src=source, name="idle", module=0, function=0, packed_metadata=(), _run=run)
    return binary


def idle_triton() -> None:
    """Send CPU tensors through Triton's real launcher, to kernels that return at once."""
    triton.compiler.compile = lambda source, **_: idle_binary(source)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )
    parallel_kernels.backend._interpreting = lambda: True


def make_step(layers: int, work: str) -> Callable[[], object]:
    """torch's own operators get so few numbers that they cost about what a launch does."""
    config = models.DecoderConfig(
        vocab_size=16, hidden=32, layers=layers, heads=2, kv_heads=1, ffn_hidden=32, qk_norm=work == "qk_norm"
    )
    model, ids = models.build(config, device="cpu"), torch.zeros(1, 4, dtype=torch.int64)
    optimizer = data_parallel.DistributedOptimizer(model, torch.optim.SGD, mesh=None, lr=0.0)

    def train() -> None:
        model(ids, targets=ids).loss_sum.backward()
        optimizer.zero_grad()

    return train


def seconds_for_a_layer(few: Callable[[], object], many: Callable[[], object]) -> float:
    """The difference between two depths leaves out the embedding and the loss."""
    least = [float("inf")] * 2
    for _ in range(_CALLS):
        for index, step in enumerate((few, many)):
            start = time.thread_time()
            step()
            least[index] = min(least[index], time.thread_time() - start)
    return (least[1] - least[0]) / (_MANY - _FEW)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # No kernel fills its outputs, so they hold anything.
    idle_triton()
    steps = [make_step(layers, sys.argv[1]) for layers in (_FEW, _MANY)]
    for _line in sys.stdin:
        print(seconds_for_a_layer(*steps), flush=True)
