"""The bytes that one bf16 Llama layer keeps for backward on one rank, over tokens × hidden."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial

import torch

import parallel_core as pc
from benchmarks.harness import Bench, excuse
from benchmarks.worker import start_worker
from benchmarks.workloads import seeded
from parallel_core import transformer
from tests.harness.compare import saved_bytes

_TARGETS = {"none": 35, "selective": 24}


def _ours(
    mesh: pc.Mesh, recompute: str, *, tokens: int, hidden: int, ffn_hidden: int, heads: int, kv_heads: int
) -> int:
    placed = {"group": mesh.tp, "sequence_parallel": True, "device": mesh.device, "dtype": torch.bfloat16}
    attention = transformer.Attention(
        hidden,
        heads,
        kv_heads=kv_heads,
        rotary=transformer.Rotary(),
        qkv_bias=False,
        out_bias=False,
        **placed,
    )
    mlp = transformer.MLP(hidden, ffn_hidden, activation="silu", gated=True, bias=False, **placed)
    layer = transformer.Block(attention, mlp, norm="rms", recompute=recompute)
    x = seeded("x", tokens // mesh.tp.size, hidden).to(mesh.device, torch.bfloat16).requires_grad_()
    with saved_bytes(layer) as saved:
        _held = layer(x, transformer.Sequences("thd"))
    return sum(saved.values())


def _transformers(
    device: torch.device, *, tokens: int, hidden: int, ffn_hidden: int, heads: int, kv_heads: int
) -> int:
    from transformers.models.llama import LlamaConfig, modeling_llama

    config = LlamaConfig(
        hidden_size=hidden,
        intermediate_size=ffn_hidden,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        attn_implementation="sdpa",
    )
    layer = modeling_llama.LlamaDecoderLayer(config, 0).to(device, torch.bfloat16)
    x = seeded("x", 1, tokens, hidden).to(device, torch.bfloat16).requires_grad_()
    tables = modeling_llama.LlamaRotaryEmbedding(config).to(device)(
        x, torch.arange(tokens, device=device)[None]
    )
    with saved_bytes(layer) as saved:
        _held = layer(x, position_embeddings=tables)
    return sum(saved.values())


def main() -> None:
    bench = Bench(f"activation_memory-tp{os.environ.get('WORLD_SIZE', 1)}", __doc__)
    mesh = pc.init_mesh(tp=bench.world.size)
    tokens, hidden = (32, 128) if bench.quick else (512, 2048)
    sizes = {"tokens": tokens, "hidden": hidden, "ffn_hidden": 7 * hidden // 2, "heads": 32, "kv_heads": 8}
    kept: dict[str, float | None] = {}
    notes = {}
    for recompute, most in _TARGETS.items():
        value = kept[f"parallel-core, recompute={recompute}"] = (
            _ours(mesh, recompute, **sizes) / tokens / hidden
        )
        bench.target(f"Bytes kept, recompute={recompute}", value, at_most=most / mesh.tp.size)

    def count(name: str, measure: Callable[[], int], note: str) -> None:
        try:
            kept[name], notes[name] = measure() / tokens / hidden, note
        except Exception as error:
            kept[name], notes[name] = None, excuse(error)

    with start_worker(bench, "benchmarks.megatron_peer") as worker:
        count(
            "transformers", partial(_transformers, mesh.device, **sizes), "SDPA; the whole layer on each rank"
        )
        megatron = partial(worker.call, "llama_layer_bytes", **sizes)
        note = "fused SwiGLU, bf16 softmax; no Transformer Engine, and so no sequence parallelism"
        count("megatron-core", partial(megatron, selective=False), note)
        count("megatron-core, selective", partial(megatron, selective=True), "also recomputes attention")
    title = f"Kept for backward: hidden {hidden:,}, {tokens} tokens, 32 heads, tp={mesh.tp.size}"
    bench.record(title, kept, unit="bytes / (tokens × hidden)", notes=notes)
    bench.finish()


if __name__ == "__main__":
    main()
