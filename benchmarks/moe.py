"""Forward and backward of one MoE layer, with every rank in one ep group and its own tokens."""

from __future__ import annotations

import os
from dataclasses import asdict, replace
from functools import partial

import torch

import parallel_core as pc
from benchmarks.harness import Bench, peer
from benchmarks.moe_workload import Layer
from benchmarks.worker import Worker, start_worker
from benchmarks.workloads import Workload
from parallel_core import moe, transformer

_PATCHED = "SequentialMLP; on a CPU, its CUDA streams, device, RNG and split sizes are patched"
_DENSE = "dense MLP, same FLOPs"


def _ours(layer: Layer, mesh: pc.Mesh) -> tuple[Workload, float]:
    """With it, the busiest expert's load over the mean."""
    sizes = (layer.hidden, layer.width, layer.experts, layer.top_k)
    module = moe.MoE(*sizes, group=mesh.ep, balance_loss=0.0, device="meta").to_empty(device="cpu")
    with torch.no_grad():
        module.router.weight.copy_(layer.router())
        for index, expert in enumerate(module.experts.local_experts):
            module.experts.up_weight[index] = layer.up(expert)
            module.experts.down_weight[index] = layer.down(expert)
    workload = layer.workload(module, lambda x: module(x).output, mesh.world.rank, mesh.device)
    load = module.router(layer.input(mesh.world.rank, mesh.device)[0]).tokens_per_expert.float()
    return workload, (load.max() / load.mean()).item()


def _transformers(layer: Layer, mesh: pc.Mesh, implementation: str) -> Workload:
    from transformers.models.mixtral.modeling_mixtral import MixtralConfig, MixtralSparseMoeBlock

    config = MixtralConfig(
        hidden_size=layer.hidden,
        intermediate_size=layer.width,
        num_local_experts=layer.experts,
        num_experts_per_tok=layer.top_k,
        experts_implementation=implementation,
    )
    module = MixtralSparseMoeBlock(config)
    with torch.no_grad():
        module.gate.weight.copy_(layer.router())
        for expert in range(layer.experts):
            module.experts.gate_up_proj[expert] = layer.up(expert)
            module.experts.down_proj[expert] = layer.down(expert)
    return layer.workload(module, module, mesh.world.rank, mesh.device)


def _dense(layer: Layer, mesh: pc.Mesh) -> Workload:
    width = layer.width * layer.top_k
    module = transformer.MLP(layer.hidden, width, group=None, activation="silu", gated=True, bias=False)
    return layer.workload(module, module, mesh.world.rank, mesh.device)


def time_layer(bench: Bench, mesh: pc.Mesh, megatron: Worker, layer: Layer) -> None:
    name = f"{layer.experts} experts, {'skewed' if layer.skewed else 'balanced'}"
    title = (
        f"{name}: hidden {layer.hidden:,}, width {layer.width:,}, top-{layer.top_k}, "
        f"{layer.tokens:,} tokens a rank, {layer.dtype}, ep={mesh.ep.size}"
    )
    if not bench.wants(title):
        return
    ours, busiest = _ours(layer, mesh)
    # The peers route in the model's dtype, so in 16 bits they send some tokens elsewhere.
    tolerance = 1e-4 if layer.dtype == "float32" else 0.25
    checked = partial(Workload.checked, expected=ours.answers(), tolerance=tolerance)
    contenders = {"parallel-core": replace(ours.contender, note=f"busiest expert: {busiest:.1f} × the mean")}
    # Its batched_mm is for decoding: it copies an expert's weights for every token.
    for kind in ("grouped_mm", "eager") if mesh.ep.size == 1 else ():
        contenders[f"transformers, {kind}"] = peer(lambda k=kind: checked(_transformers(layer, mesh, k)))
    for kind in ("alltoall", "allgather"):
        contenders[f"megatron-core, {kind}"] = peer(
            lambda k=kind: checked(megatron.workload("moe", dispatcher=k, **asdict(layer))), note=_PATCHED
        )
    contenders[_DENSE] = replace(_dense(layer, mesh).contender, role="reference", note="nothing sent")
    timing = bench.time(title, contenders, warmup=1)
    bench.target(f"{name}: time over the fastest peer's", timing.ratio(), at_most=1.0)
    if layer.experts == 8 and mesh.ep.size == 1:
        bench.target(f"{name}: time over the dense MLP's", timing.ratio(over=_DENSE), at_most=1.15)


def main() -> None:
    bench = Bench(f"moe-ep{os.environ.get('WORLD_SIZE', 1)}", __doc__)
    mesh = pc.init_mesh(ep=bench.world.size)
    tokens, hidden, dtype = (
        (8192, 2048, "bfloat16") if bench.device.type == "cuda" else (2048, 512, "float32")
    )
    if bench.quick:
        tokens, hidden = 32, 16
    with start_worker(bench, "benchmarks.moe_megatron") as megatron:
        for experts, top_k in ((8, 2), (64, 8)):
            for skewed in (False, True):
                layer = Layer(tokens, hidden, 4 * hidden // top_k, experts, top_k, skewed, dtype)
                time_layer(bench, mesh, megatron, layer)
    bench.finish()


if __name__ == "__main__":
    main()
