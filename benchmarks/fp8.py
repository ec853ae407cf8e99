"""FP8 beside bf16 and beside torchao: forward and backward of two Llama 3 8B blocks, and the cast alone.

Weights are bf16, and each step casts them anew. torchao's blocks are plain torch under `torch.compile`, and ours
are eager. A CPU emulates the FP8 matmul, so there the sizes are small and no target is judged.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import parallel_core as pc
import parallel_kernels as kernels
from benchmarks.harness import Bench, Contender, peer
from benchmarks.workloads import Answers, Workload, compiled, forward_backward
from parallel_core import backends, transformer
from parallel_core.backends.fp8 import RECIPES, formats

TARGET = 1.35
# Three bits of mantissa forward and two backward, through eight linears.
_TOLERANCE = 0.25
_THETA = 500_000.0


class Size(NamedTuple):
    tokens: int
    hidden: int
    heads: int
    kv_heads: int
    ffn_hidden: int
    layers: int


LLAMA_8B = Size(8192, 4096, 32, 8, 14_336, 2)
SMALL = Size(32, 128, 2, 1, 128, 1)


def our_blocks(size: Size, device: torch.device | str) -> nn.Sequential:
    placed = {"group": None, "device": device, "dtype": torch.bfloat16}
    rotary = transformer.Rotary(_THETA)

    def block() -> nn.Module:
        options = {"kv_heads": size.kv_heads, "rotary": rotary, "qkv_bias": False, "out_bias": False}
        mlp = transformer.MLP(
            size.hidden, size.ffn_hidden, activation="silu", gated=True, bias=False, **placed
        )
        return transformer.Block(
            transformer.Attention(size.hidden, size.heads, **options, **placed), mlp, norm="rms"
        )

    return nn.Sequential(*[block() for _ in range(size.layers)])


class TorchBlock(nn.Module):
    """One of our blocks, with its weights and its fused linears, in plain torch."""

    def __init__(self, ours: nn.Module, size: Size) -> None:
        super().__init__()
        weights = {name: nn.Parameter(value.clone()) for name, value in ours.state_dict().items()}
        self.attention_norm, self.mlp_norm = weights["attention_norm.weight"], weights["mlp_norm.weight"]
        for path in ("attention.qkv", "attention.out", "mlp.up", "mlp.down"):
            linear = nn.Linear(*weights[f"{path}.weight"].shape[::-1], bias=False, device="meta")
            linear.weight = weights[f"{path}.weight"]
            self.add_module(path.partition(".")[2], linear)
        self.size, half = size, size.hidden // size.heads // 2
        angles = torch.arange(size.tokens)[:, None, None] * _THETA ** -(torch.arange(half) / half)
        self.register_buffer("cos", angles.cos().to(self.mlp_norm.device))
        self.register_buffer("sin", angles.sin().to(self.mlp_norm.device))

    def _rotated(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        halves = [first * self.cos - second * self.sin, second * self.cos + first * self.sin]
        return torch.cat(halves, -1).to(x.dtype)

    def forward(self, x: Tensor) -> Tensor:
        counts = [self.size.heads, self.size.kv_heads, self.size.kv_heads]
        qkv = self.qkv(F.rms_norm(x, x.shape[-1:], self.attention_norm, 1e-5))
        q, k, v = qkv.unflatten(-1, (sum(counts), -1)).split(counts, -2)
        q, k, v = (each.transpose(1, 2) for each in (self._rotated(q), self._rotated(k), v))
        heads = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        gate, up = self.up(F.rms_norm(x, x.shape[-1:], self.mlp_norm, 1e-5)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


def _step(blocks: nn.Module, first_weight: Tensor, x: Tensor, grad: Tensor, microbatches: int) -> Workload:
    def step() -> dict[str, Tensor]:
        with backends.reuse_weight_casts(blocks):
            for _ in range(microbatches):
                out = blocks(x)
                out.backward(grad)
        return {"output": out, "input gradient": x.grad, "weight gradient": first_weight.grad}

    return forward_backward(step, [x, *blocks.parameters()])


def _torchao(
    ours: nn.Sequential, size: Size, recipe: str, step: Callable[..., Workload], expected: Answers
) -> Contender:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    on_cpu = next(ours.parameters()).is_cpu
    config = replace(Float8LinearConfig.from_recipe_name(recipe), emulate=on_cpu)
    blocks = [convert_to_float8_training(TorchBlock(block, size), config=config) for block in ours]
    whole = nn.Sequential(*[compiled(block, quick=on_cpu) for block in blocks])
    return step(whole, blocks[0].qkv.weight).checked(expected, _TOLERANCE)


def time_blocks(bench: Bench, size: Size, microbatches: int) -> None:
    title = f"{size.layers} blocks of hidden {size.hidden:,}, {microbatches} × {size.tokens:,} tokens"
    if not bench.wants(title):
        return
    plain, contenders = our_blocks(size, bench.device), {}
    x, grad = torch.randn(2, 1, size.tokens, size.hidden, device=bench.device, dtype=torch.bfloat16)
    step = partial(_step, x=x.clone().requires_grad_(), grad=grad, microbatches=microbatches)
    bf16 = step(plain, plain[0].attention.qkv.weight)
    expected = bf16.answers()
    for name, recipe in RECIPES.items():
        try:
            formats(bench.device, recipe)
        except pc.ConfigError as error:
            contenders[name] = Contender(None, note=str(error))
            continue
        blocks = copy.deepcopy(plain)
        backends.use(blocks, name)
        contenders[name] = step(blocks, blocks[0].attention.qkv.weight).checked(expected, _TOLERANCE)
    contenders["bf16"] = replace(bf16.contender, role="reference")
    for recipe in ("tensorwise", "rowwise"):
        contenders[f"torchao {recipe}"] = peer(partial(_torchao, plain, size, recipe, step, expected))
    timing, judged = bench.time(title, contenders), x.is_cuda
    for name in RECIPES:
        speedup = timing.ratio("bf16", over=name) if judged else None
        bench.target(f"{title}: {name}'s speed over bf16's", speedup, at_least=TARGET)
    for name, theirs in (("fp8", "torchao tensorwise"), ("fp8_rowwise", "torchao rowwise")):
        ratio = timing.ratio(name, over=theirs) if judged else None
        bench.target(f"{title}: {name}'s time over {theirs}'s", ratio, at_most=1)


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
    size = LLAMA_8B if bench.device.type == "cuda" and not bench.quick else SMALL
    for microbatches in (2,) if bench.quick else (1, 4):
        time_blocks(bench, size, microbatches)
    time_cast(bench, torch.randn(2 * size.tokens, size.hidden, device=bench.device, dtype=torch.bfloat16))
    bench.finish()


if __name__ == "__main__":
    main()
