"""Whole training steps of a small Gemma 3, DeepSeek-V3 and Qwen3-Next on one device, beside `transformers`.

A step is that of `llama_step`. `transformers` loads our model's export, and must agree on loss and gradients.
"""

from __future__ import annotations

import argparse
import gc
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import parallel_core as pc
from benchmarks.harness import Bench, Contender, UnavailableError, peer
from benchmarks.llama_workload import TOLERANCES, Batch, Trainer, our_workload
from benchmarks.workloads import Workload, compiled, training_dtype
from parallel_core import models

_OURS = "parallel-core"


class Size(NamedTuple):
    """`head` is the width of a delta net's head. The others keep their published proportions to it."""

    hidden: int
    layers: int
    head: int
    experts: int
    vocab: int
    rows: int
    length: int


SIZES = {
    "cuda": Size(1024, 6, 128, 32, 65_536, 4, 2048),
    "cpu": Size(256, 4, 32, 16, 8192, 2, 512),
    "quick": Size(32, 2, 8, 8, 64, 2, 16),
}


def configs(size: Size) -> dict[str, dict[str, Any]]:
    """The contents of each `config.json`. The last layer of a hybrid has full attention."""
    hidden, layers, head, experts, vocab, _, length = size
    heads = hidden // head
    usual = {"vocab_size": vocab, "hidden_size": hidden, "num_hidden_layers": layers, "pad_token_id": None}
    usual |= {
        "intermediate_size": 4 * hidden,
        "num_attention_heads": heads,
        "max_position_embeddings": length,
    }
    routed = {"moe_intermediate_size": hidden // 2, "num_experts_per_tok": 4}
    return {
        "Gemma 3": {
            **{"model_type": "gemma3_text", **usual, "num_key_value_heads": heads // 2, "head_dim": head},
            **{"query_pre_attn_scalar": head, "sliding_window": length // 4},
            "layer_types": ["sliding_attention"] * (layers - 1) + ["full_attention"],
        },
        "DeepSeek-V3": {
            **{"model_type": "deepseek_v3", **usual, **routed, "num_key_value_heads": heads},
            **{"q_lora_rank": 3 * hidden // 8, "kv_lora_rank": hidden // 4, "qk_nope_head_dim": head},
            **{"qk_rope_head_dim": head // 2, "v_head_dim": head, "first_k_dense_replace": 1},
            **{"n_routed_experts": experts, "n_group": 4, "topk_group": 2},
        },
        "Qwen3-Next": {
            **{"model_type": "qwen3_next", **usual, **routed, "num_key_value_heads": 2, "head_dim": 2 * head},
            **{"linear_key_head_dim": head, "linear_value_head_dim": head, "linear_num_key_heads": heads},
            **{"linear_num_value_heads": 2 * heads, "num_experts": experts, "router_aux_loss_coef": 0.0},
            "shared_expert_intermediate_size": hidden // 2,
            "layer_types": ["linear_attention"] * (layers - 1) + ["full_attention"],
        },
    }


class Settings(NamedTuple):
    """One way to run `transformers`."""

    compiling: bool = False
    experts: str = "grouped_mm"
    attention: str = "sdpa"


def peer_settings(values: dict[str, Any], device: torch.device) -> dict[str, Settings]:
    """All that may be the fastest for this model and device."""
    ways = {"transformers, eager": Settings(), "transformers, compiled": Settings(compiling=True)}
    if "moe_intermediate_size" in values and device.type == "cpu":
        ways["transformers, eager, a loop over experts"] = Settings(experts="eager")
    if "sliding_window" in values and device.type == "cuda":  # SDPA takes a window only as a dense mask.
        ways["transformers, compiled, FlexAttention"] = Settings(compiling=True, attention="flex_attention")
    return ways


def their_workload(folder: str, batch: Batch, *, settings: Settings, quick: bool) -> Workload:
    import transformers

    device = batch.ids.device
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=training_dtype(device), attn_implementation=settings.attention
    )
    model.set_experts_implementation(settings.experts if _has_experts(model) else "eager")
    model.to(device).train()

    def plain_head(weight: Tensor, hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(hidden, weight).float(), targets)

    head = compiled(plain_head, quick=quick) if settings.compiling else plain_head
    for part in (*model.model.layers, model.model.norm) if settings.compiling else ():
        part.forward = compiled(part.forward, quick=quick)

    def loss() -> Tensor:
        hidden = model.model(batch.ids, use_cache=False).last_hidden_state
        return head(model.lm_head.weight, hidden.flatten(0, 1), batch.targets.flatten())

    return Trainer(model, loss, model.model.layers[0].input_layernorm.weight, 1).workload()


def _has_experts(model: Any) -> bool:
    return hasattr(model.config, "moe_intermediate_size")


def time_model(
    bench: Bench,
    title: str,
    values: dict[str, Any],
    shape: tuple[int, int],
    folder: str,
    rivals: Mapping[str, Callable[[str, Batch], Workload]],
    *,
    at_least: float = 1.0,
) -> None:
    """Each rival is built from the folder of our model's export, and the batch."""
    device, dtype = bench.device, training_dtype(bench.device)
    model = models.build(values, mesh=pc.Mesh.single(device), dtype=dtype)
    models.save_pretrained(model, folder)
    batch = Batch.draw(*shape, False, values["vocab_size"], device)
    ours = our_workload(model, batch, 1)
    expected, memory = ours.answers(), {_OURS: ours.peak_bytes()}

    def rival(name: str) -> Contender:
        if bench.args.peers.lower() not in name.lower():
            raise UnavailableError("left out by --peers")
        workload = rivals[name](folder, batch)
        contender = workload.checked(expected, TOLERANCES[dtype])
        memory[name] = workload.peak_bytes()
        return contender

    def columns(name: str, seconds: float) -> dict[str, float | None]:
        return {"tokens/s": batch.ids.numel() / seconds, "peak MB": memory[name] / 1e6}

    peers = {name: peer(partial(rival, name)) for name in rivals}
    # Every turn begins with untimed steps of its own.
    ratio = bench.time(title, {_OURS: ours.contender, **peers}, repeats=5, warmup=0, columns=columns).ratio()
    bench.target(f"{title}: tokens/s over the fastest peer's", ratio and 1 / ratio, at_least=at_least)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--peers", default="", help='run the peers whose name has this text, such as "eager"')
    bench = Bench("family_step", __doc__, parser)
    size = SIZES["quick" if bench.quick else bench.device.type]
    dtype = str(training_dtype(bench.device)).removeprefix("torch.")
    for name, values in configs(size).items():
        if bench.wants(title := f"Small {name}, {size.rows} × {size.length:,}, {dtype}"):
            ways = peer_settings(values, bench.device).items()
            rivals = {who: partial(their_workload, settings=way, quick=bench.quick) for who, way in ways}
            with tempfile.TemporaryDirectory() as folder:
                time_model(bench, title, values, (size.rows, size.length), folder, rivals)
            torch.compiler.reset()  # The next model's graphs would count towards the limit on recompiling.
            gc.collect()
    bench.finish()


if __name__ == "__main__":
    main()
