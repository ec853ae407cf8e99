"""The bytes that each Triton kernel moves, over the least possible. Needs no GPU.

    python -m benchmarks.kernel_traffic [--widths 768 8192 16384]

The interpreter counts every unmasked element that is loaded or stored, in bf16, at an H100's launch
settings. To keep that quick it runs one of the 132 multiprocessors, with its 128 rows of 16,896.
Vectors that all rows share count once for each launch, since they stay in the cache. The least possible
is one read of each tensor that the pass needs, and one write of each result.
"""

from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from triton.runtime.interpreter import InterpreterBuilder

import parallel_kernels as kernels
from benchmarks.harness import Bench
from parallel_kernels.hardware import Capabilities, assume
from tests.kernels.cases import CASES, Case, as_tuple
from tests.kernels.interpreter import interpreted

TARGET = 1.1
ONE_READ_WIDTH = 8192
ROWS_PER_PROCESSOR = 128
# Matmuls move most of the losses' bytes, and the softmax skips the keys that it hides.
NOT_ROW_WISE = ("linear_cross_entropy", "linear_kl_divergence", "causal_softmax")


def bytes_moved(work: Callable[[], Any], width: int) -> tuple[Any, int]:
    """The result of `work`, and the bytes that its kernels load and store."""
    total, shared = 0, []

    def on_launch(_kernel: object, args: Sequence[object]) -> None:
        nonlocal total
        tensors = [x for x in args if isinstance(x, torch.Tensor) and x.shape[-1:] == (width,)]
        # A broadcast mask is such a vector too. A single row of fp32 partial sums is not.
        shared[:] = [x[(0,) * (x.ndim - 1)] for x in tensors if not any(x.stride()[:-1])]
        total += sum(x.nbytes for x in shared)

    def counting(access: Callable[..., Any], mask_at: int) -> Callable[..., Any]:
        def count(builder: object, pointers: Any, *args: Any) -> Any:
            nonlocal total
            addresses = pointers.data[args[mask_at].data.astype(bool)]
            if addresses.size and not any(0 <= int(addresses[0]) - x.data_ptr() < x.nbytes for x in shared):
                total += addresses.size * pointers.get_element_ty().primitive_bitwidth // 8
            return access(builder, pointers, *args)

        return count

    load = counting(InterpreterBuilder.create_masked_load, 0)
    store = counting(InterpreterBuilder.create_masked_store, 1)
    with (
        interpreted(on_launch),
        mock.patch.multiple(InterpreterBuilder, create_masked_load=load, create_masked_store=store),
    ):
        result = work()
    return result, total


def ratios(case: Case, width: int, rows: int = ROWS_PER_PROCESSOR) -> tuple[float, float]:
    """Bytes moved over the least possible, forward and backward."""
    inputs = case.inputs(rows, width, torch.bfloat16)
    width = len(inputs[1]) if case.name == "qkv_rope" else width  # Its shared vectors are as wide as a head.
    with assume(Capabilities(processors=1)):
        outputs, forward = bytes_moved(lambda: as_tuple(case.kernel(*inputs)), width)
        output_grads = [torch.randn_like(out) for out in outputs]
        _, backward = bytes_moved(lambda: torch.autograd.grad(outputs, inputs, output_grads), width)
    read, written = (sum(x.nbytes for x in tensors) for tensors in (inputs, outputs))
    saved = sum((outputs[0] if i == "out" else inputs[i]).nbytes for i in case.saves)
    # RoPE must also read 64 fp32 cosines and sines for each token, in both passes.
    read += rows * 2 * 64 * 4 if case.name.endswith("rope") else 0
    saved -= (
        outputs[2].nbytes if case.name == "qkv_rope" else 0
    )  # It keeps the values, but reads only their gradient.
    # A residual shares its gradient: with the input in a norm, and with the result in dropout.
    shared_grad = inputs[1].nbytes if case.name.startswith(("add_", "dropout")) else 0
    return forward / (read + written), backward / (saved + written + read - shared_grad)


def cast_ratio(width: int) -> float:
    """The same for `to_fp8` into both layouts. It must read twice, since the scale depends on every element."""
    x = torch.randn(ROWS_PER_PROCESSOR, width, dtype=torch.bfloat16)
    _, moved = bytes_moved(lambda: kernels.to_fp8(x, torch.float8_e4m3fn, transposed=True), width)
    return moved / (2 * x.nbytes + 2 * x.numel())


def main() -> None:
    bench = Bench("kernel_traffic", __doc__)
    for width in (64,) if bench.quick else (768, 8192, 16_384):
        title = f"Bytes moved at width {width:,}"
        if not bench.wants(title):
            continue
        moved = {"to_fp8": cast_ratio(width)}
        for case in (case for case in CASES if case.name not in NOT_ROW_WISE):
            moved[f"{case.name}, forward"], moved[f"{case.name}, backward"] = ratios(case, width)
        bench.record(title, moved, unit="over the least possible")
        if width <= ONE_READ_WIDTH:
            bench.target(f"{title}: the worst kernel", max(moved.values()), at_most=TARGET)
    bench.finish()


if __name__ == "__main__":
    main()
