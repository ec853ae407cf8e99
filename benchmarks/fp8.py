"""FP8 beside bf16: forward and backward of a linear and of a gated MLP, and the cast alone.

A CPU emulates the FP8 matmul, so there the sizes are small and no target is judged.
"""

from __future__ import annotations

import copy
from functools import partial

import torch
from torch import Tensor, nn

import parallel_core as pc
import parallel_kernels as kernels
from benchmarks.harness import Bench, Contender, peer
from benchmarks.workloads import Workload, compiled, forward_backward, require_same
from parallel_core import backends, transformer
from parallel_core import tensor_parallel as tp
from parallel_core.backends.fp8 import formats

# Three bits of mantissa forward and two backward, through two linears.
_TOLERANCE = 0.15


def _step(module: nn.Module, x: Tensor, grad: Tensor) -> Workload:
    def step() -> dict[str, Tensor]:
        out = module(x)
        out.backward(grad)
        return {"output": out, "input gradient": x.grad, "weight gradient": next(module.parameters()).grad}

    return forward_backward(step, [x, *module.parameters()])


def time_module(bench: Bench, name: str, module: nn.Module, x: Tensor) -> None:
    title = f"{name}: hidden {x.shape[1]:,}, {x.shape[0]:,} tokens"
    if not bench.wants(title):
        return
    eight, grad = copy.deepcopy(module), torch.randn_like(x)
    backends.use(eight, "fp8")
    ours, plain = _step(eight, x, grad), _step(module, x, grad)
    require_same(ours.answers(), plain.answers(), _TOLERANCE)
    timing = bench.time(title, {"fp8": ours.contender, "bf16": peer(lambda: plain.contender)})
    speedup = timing.ratio("bf16", over="fp8") if x.is_cuda else None
    bench.target(f"{name}: FP8's speed over bf16's", speedup, at_least=1.3)


def _plain_cast(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    scale = x.abs().amax().float() / torch.finfo(dtype).max
    values = (x.float() / scale).to(dtype)
    return values, values.t().contiguous(), scale


def time_cast(bench: Bench, x: Tensor) -> None:
    title = f"Cast to both layouts: {x.shape[0]:,} by {x.shape[1]:,}"
    if not bench.wants(title):
        return
    dtype = formats(x.device)[0]
    contenders = {
        f"parallel-core ({kernels.backend_for(x)})": Contender(
            partial(kernels.to_fp8, x, dtype, transposed=True)
        ),
        "torch.compile": peer(lambda: partial(compiled(_plain_cast, quick=not x.is_cuda), x, dtype)),
        "eager": peer(lambda: partial(_plain_cast, x, dtype)),
    }
    moved = 2 * x.nbytes + 2 * x.numel()
    timing = bench.time(title, contenders, columns=lambda _, s: {"GB/s": moved / s / 1e9}, device_only=True)
    bench.target("Cast: time over the best peer's", timing.ratio() if x.is_cuda else None, at_most=1.03)


def main() -> None:
    bench = Bench("fp8", __doc__)
    try:
        formats(bench.device)
    except pc.ConfigError as error:
        bench.record("FP8", {"fp8": None}, unit="ms", notes={"fp8": str(error)})
        bench.finish()
        return
    tokens, hidden = (
        (32, 32) if bench.quick else (16_384, 4096) if bench.device.type == "cuda" else (256, 256)
    )
    placed = {"device": bench.device, "dtype": torch.bfloat16}
    x = torch.randn(tokens, hidden, **placed, requires_grad=True)
    time_module(bench, "Linear", tp.ColumnParallelLinear(hidden, hidden, False, group=None, **placed), x)
    mlp = transformer.MLP(
        hidden, 7 * hidden // 2, group=None, activation="silu", gated=True, bias=False, **placed
    )
    time_module(bench, "Gated MLP", mlp, x)
    time_cast(bench, x.detach())
    bench.finish()


if __name__ == "__main__":
    main()
