"""Compares the planner's estimates with the speeds that others have published, all in bf16. It needs no GPU.

The planner's constants may be chosen with `FITTED` in view. `HELD_OUT` has other models, and must not steer them.
The sources are listed in docs/planning.md.
"""

import argparse
from dataclasses import replace
from typing import Any, NamedTuple

from parallel_core import models


class Run(NamedTuple):
    name: str
    tokens_per_gpu: float
    config: models.DecoderConfig
    job: tuple[int, int, int]  # GPUs, length and batch.
    options: dict[str, Any]
    hardware: models.Hardware = models.Hardware.named("h100")


def decoder(vocab: int, hidden: int, layers: int, heads: int, ffn: int, **more: Any) -> models.DecoderConfig:
    sizes = {"vocab_size": vocab, "hidden": hidden, "layers": layers, "heads": heads, "ffn_hidden": ffn}
    return models.DecoderConfig(**sizes, **{"kv_heads": 8, "max_positions": 8192} | more)


def gpt(vocab: int, hidden: int, layers: int, heads: int) -> models.DecoderConfig:
    shape = {"rotary": None, "norm": "layer", "activation": "gelu", "gated": False, "tie_embeddings": True}
    return decoder(vocab, hidden, layers, heads, 4 * hidden, kv_heads=heads, max_positions=2048, **shape)


def qwen3(hidden: int, layers: int, heads: int, width: int) -> models.DecoderConfig:
    moe = models.MoEConfig(num_experts=128, top_k=8, ffn_hidden=width)
    return decoder(151_936, hidden, layers, heads, width, kv_heads=4, head_dim=128, qk_norm=True, moe=moe)


def interleaved(pp: int, chunks: int, **more: Any) -> dict[str, Any]:
    return {"pp": pp, "schedule": "interleaved", "chunks": chunks, **more}


def sharded(microbatch_size: int, **more: Any) -> dict[str, Any]:
    return {"fully_shard": True, "microbatch_size": microbatch_size, **more}


DEFAULTS = {"tp": 1, "cp": 1, "pp": 1, "ep": 1, "expert_tp": 1, "microbatch_size": 1}
DEFAULTS |= {"schedule": "1f1b", "recompute": "none", "fully_shard": False}
OVERLAP = {"overlap_gather": True, "overlap_scatter": True}  # Where the source's recipe overlaps tp.
A100 = models.Hardware.named("a100")
EIGHT = models.MoEConfig(num_experts=8, top_k=2)
MPT_7B, LLAMA_70B = gpt(50_368, 4096, 32, 32), decoder(128_256, 8192, 80, 64, 28_672)
MIXTRAL = decoder(32_768, 6144, 56, 48, 16_384, moe=EIGHT)
GROK = decoder(131_072, 6144, 64, 48, 32_768, activation="gelu", moe=replace(EIGHT, capacity_factor=1.0))
LATENT = {"q_rank": 1536, "kv_rank": 512, "rotary_dim": 64, "value_dim": 128}
DEEPSEEK = decoder(
    *(129_280, 7168, 61, 128, 18_432),
    kv_heads=None,
    head_dim=192,
    layer_specs=(models.LayerSpec(mixer="latent_attention", mixer_options=LATENT),),
    moe=models.MoEConfig(
        num_experts=256,
        top_k=8,
        ffn_hidden=2048,
        shared_ffn_hidden=2048,
        layer_ids=tuple(range(3, 61)),
        scoring="sigmoid",
    ),
)
# Its source gives 465 TFLOP/s. megatron-core counts half of the attention scores, which makes 242 GFLOP a token.
MIXTRAL_TOKENS = 465e12 / 242e9

FITTED = [
    Run("MPT 7B", 10_643, MPT_7B, (8, 2048, 48), sharded(6)),
    Run("MPT 7B", 4641, MPT_7B, (8, 2048, 96), sharded(6), A100),
    Run("Llama 3.1 8B", 81_222 / 8, decoder(128_256, 4096, 32, 32, 14_336), (8, 8192, 128), {"cp": 2}),
    Run(
        "GPT-3 175B",
        58_843 / 128,
        gpt(51_200, 12_288, 96, 96),
        (128, 2048, 256),
        interleaved(8, 12, tp=4, **OVERLAP),
    ),
    Run("Qwen3-30B-A3B", 12_040, qwen3(2048, 48, 32, 768), (8, 4096, 512), sharded(4, ep=8)),
]
HELD_OUT = [
    Run(
        "Llama 3.1 70B",
        1_129_246 / 1024,
        LLAMA_70B,
        (1024, 8192, 2048),
        interleaved(4, 5, tp=4, cp=2, **OVERLAP),
    ),
    Run(
        "Llama 3.1 405B",
        117_964 / 576,
        decoder(128_256, 16_384, 126, 128, 53_248),
        (576, 8192, 252),
        interleaved(9, 7, tp=8, cp=2, **OVERLAP),
    ),
    Run(
        "Llama 3.1 70B",
        597.3,
        LLAMA_70B,
        (256, 8192, 512),
        sharded(16, tp=8, recompute="full"),
        models.Hardware.named("h100", name="H100 at 500 W", memory_bandwidth=2.4e12),
    ),
    Run("MPT 30B", 916, gpt(50_368, 7168, 48, 56), (8, 2048, 504), sharded(3, recompute="full"), A100),
    Run("MPT 70B", 1039, gpt(50_368, 8192, 80, 64), (64, 2048, 2048), sharded(8, recompute="full")),
    Run("Mixtral 8x22B", MIXTRAL_TOKENS, MIXTRAL, (128, 4096, 256), interleaved(8, 7, tp=2, ep=8, **OVERLAP)),
    Run(
        "Grok-1",
        402_718 / 512,
        GROK,
        (512, 8192, 1024),
        interleaved(8, 8, tp=4, cp=2, ep=8, expert_tp=4, **OVERLAP),
    ),
    Run(
        "Qwen3-235B-A22B",
        2048 * 4096 / 19.7 / 256,
        qwen3(4096, 94, 64, 1536),
        (256, 4096, 2048),
        interleaved(8, 4, tp=2, ep=32, recompute="selective", **OVERLAP),
    ),
    Run(
        "Qwen3-235B-A22B",
        2048 * 4096 / 17.6 / 256,
        qwen3(4096, 94, 64, 1536),
        (256, 4096, 2048),
        sharded(4, tp=2, ep=8, recompute="full", **OVERLAP),
    ),
    Run("DeepSeek-V3", 1002, DEEPSEEK, (256, 4096, 512), interleaved(4, 8, ep=64)),
]


def estimate(run: Run) -> models.Plan:
    """Other trainers keep other things in memory, so it need not fit."""
    job: dict[str, Any] = dict(zip(("world_size", "length", "batch_size"), run.job, strict=True))
    roomy = replace(run.hardware, memory_bytes=1e15)
    return models.plan(run.config, hardware=roomy, **job, **DEFAULTS | run.options)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fitted", action="store_true", help="the runs that the constants were chosen with")
    print("| Model | GPUs | Layout | Published | Estimate | Error |\n|---|---|---|---|---|---|")
    for run in FITTED if parser.parse_args().fitted else HELD_OUT:
        found, gpus = estimate(run), run.job[0]
        axes = [f"{axis}={size}" for axis, size in found.mesh_options.items() if size > 1]
        layout, speed = ", ".join(axes + ["sharded"] * found.fully_shard), found.tokens_per_second / gpus
        figures = f"{run.tokens_per_gpu:,.0f} | {speed:,.0f} | {speed / run.tokens_per_gpu - 1:+.0%}"
        print(f"| {run.name} | {gpus:,} {run.hardware.name} | {layout} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
