"""A gated delta net's forward and backward, at one length and at ten times that."""

from __future__ import annotations

from functools import cache

import torch

from benchmarks.harness import Bench, Contender
from benchmarks.memory import peak_bytes
from benchmarks.workloads import training_dtype
from parallel_core.transformer import GatedDeltaNet
from parallel_kernels import capabilities

# Hidden, value heads, their width and the shorter length. A GPU gets the layer of Qwen3-Next-80B.
_SIZES = {"cuda": (2048, 32, 128, 4096), "cpu": (512, 8, 64, 2048), "quick": (16, 2, 8, 16)}
_LINEAR = 12  # Ten times, and a fifth more for caches that no longer hold the tensors.


def main() -> None:
    bench = Bench("delta_net", __doc__)
    hidden, heads, width, length = _SIZES["quick" if bench.quick else bench.device.type]
    device, dtype = bench.device, training_dtype(bench.device)
    layer = GatedDeltaNet(
        hidden, heads, key_heads=heads // 2, key_dim=width, group=None, device=device, dtype=dtype
    )

    def step(tokens: int) -> Contender:
        x = torch.randn(1, tokens, hidden, device=device, dtype=dtype, requires_grad=True)
        return Contender(lambda: torch.autograd.grad(layer(x), [x, *layer.parameters()], x.detach()))

    route = "flash-linear-attention" if capabilities(device).fla else "the torch form"
    title = f"Hidden {hidden:,}, {heads} heads of {width}, {str(dtype).removeprefix('torch.')}, on {route}"
    short, long = f"{length:,} tokens", f"{10 * length:,} tokens"
    if bench.wants(title):
        contenders = {short: step(length), long: step(10 * length)}
        peak = cache(lambda name: peak_bytes(contenders[name], device))
        timing = bench.time(
            title, contenders, repeats=5, warmup=1, columns=lambda name, _: {"peak MB": peak(name) / 1e6}
        )
        bench.target("Time at ten times the length", timing.ratio(long, over=short), at_most=_LINEAR)
        bench.target("Peak memory at ten times the length", peak(long) / peak(short), at_most=_LINEAR)
    bench.finish()


if __name__ == "__main__":
    main()
