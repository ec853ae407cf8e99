"""Forward and backward of a sequence-parallel MLP and a small GPT, with every rank in one tp group."""

from __future__ import annotations

import copy
import math
from collections import OrderedDict
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

import parallel_core as pc
from benchmarks.harness import Bench, Contender, peer
from benchmarks.worker import Worker, start_worker
from benchmarks.workloads import Workload, forward_backward, seeded, token_ids, weight
from parallel_core import models, transformer
from parallel_core import tensor_parallel as tp

_TOLERANCE = 1e-4
_OVERLAPPED = "parallel-core, overlapped"
_PATCHED = "on a CPU, torch.cuda.current_device, Tensor.cuda and its CUDA RNG are patched out"


def _load(module: nn.Module) -> None:
    shapes = {name: whole.shape for name, whole in pc.full_state_dict(module).items()}
    pc.load_full_state_dict(module, {name: weight(name, *shape) for name, shape in shapes.items()})


def _floor(workload: Workload) -> Contender:
    workload.answers()  # As for the others, whose comparison is also their warm-up.
    return replace(workload.contender, role="reference", note="each rank's arithmetic, with nothing sent")


def _mlp_step(module: nn.Module, mesh: pc.Mesh, tokens: int, hidden: int, *, split: bool = True) -> Workload:
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    x, grad = (seeded(name, tokens, hidden).to(mesh.device) for name in ("x", "grad"))
    if split:
        x, grad = (whole.chunk(mesh.tp.size)[mesh.tp.rank].clone() for whole in (x, grad))
    x.requires_grad_()

    def step() -> dict[str, Tensor]:
        out = module(x)
        out.backward(grad)
        up = module.up.weight.grad
        results = {"output": out, "input gradient": x.grad}
        results["weight gradient"] = up.to_local() if hasattr(up, "to_local") else up
        # DTensor returns before its collectives have ended.
        return {name: t.wait() if isinstance(t, AsyncCollectiveTensor) else t for name, t in results.items()}

    return forward_backward(step, [x, *module.parameters()])


def _plain_mlp(hidden: int, ffn_hidden: int, device: torch.device) -> nn.Module:
    module = nn.Sequential(
        OrderedDict(up=nn.Linear(hidden, ffn_hidden), gelu=nn.GELU(), down=nn.Linear(ffn_hidden, hidden))
    )
    module.load_state_dict({name: weight(name, *old.shape) for name, old in module.state_dict().items()})
    return module.to(device)


def _dtensor_mlp(mesh: pc.Mesh, hidden: int, ffn_hidden: int) -> nn.Module:
    from torch.distributed.tensor import DeviceMesh, Shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan = {"up": ColwiseParallel(input_layouts=Shard(0)), "down": RowwiseParallel(output_layouts=Shard(0))}
    ranks = DeviceMesh.from_group(mesh.tp.process_group, mesh.device.type)
    return parallelize_module(_plain_mlp(hidden, ffn_hidden, mesh.device), ranks, plan)


def time_mlp(bench: Bench, mesh: pc.Mesh, megatron: Worker, *, tokens: int, hidden: int) -> None:
    title = f"MLP: hidden {hidden}, {tokens:,} tokens, fp32, tp={mesh.tp.size} with sequence parallelism"
    if not bench.wants(title):
        return
    ffn_hidden = 4 * hidden
    module = transformer.MLP(hidden, ffn_hidden, group=mesh.tp, sequence_parallel=True, device=mesh.device)
    _load(module)
    step = partial(_mlp_step, mesh=mesh, tokens=tokens, hidden=hidden)
    ours = step(module)
    checked = partial(Workload.checked, expected=ours.answers(), tolerance=_TOLERANCE)
    sizes = {"tokens": tokens, "hidden": hidden, "ffn_hidden": ffn_hidden}
    overlapped = copy.deepcopy(module)
    tp.set_overlap(overlapped)
    contenders = {
        "parallel-core": ours.contender,
        _OVERLAPPED: checked(step(overlapped)),
        "megatron-core": peer(lambda: checked(megatron.workload("mlp", **sizes)), note=_PATCHED),
        "DTensor": peer(lambda: checked(step(_dtensor_mlp(mesh, hidden, ffn_hidden)))),
        "floor": _floor(step(_plain_mlp(hidden, ffn_hidden // mesh.tp.size, mesh.device), split=False)),
    }
    timing = bench.time(title, contenders, repeats=60, warmup=3)
    bench.target("MLP: time over the faster peer's", timing.ratio(), at_most=0.95)
    bench.target("MLP, overlapped: the same", timing.ratio(_OVERLAPPED), at_most=0.95)


def _our_gpt(mesh: pc.Mesh, config: models.DecoderConfig, **options: bool) -> Workload:
    model = models.build(config, mesh=mesh, **options)
    _load(model)
    ids, targets = (some.to(mesh.device) for some in token_ids(1, config.max_positions, config.vocab_size))

    def step() -> dict[str, Tensor]:
        loss = model(ids, targets=targets).loss_sum
        loss.backward()
        return {"loss": loss, "embedding gradient": model.embedding.weight.grad}

    return forward_backward(step, model.parameters())


def gpt_config(*, tokens: int, hidden: int, heads: int, layers: int, vocab: int) -> models.DecoderConfig:
    """GPT-2's architecture with the exact GELU, which is megatron-core's default."""
    biases = dict.fromkeys(("qkv_bias", "out_bias", "mlp_bias"), True)
    sizes = {"vocab_size": vocab, "hidden": hidden, "layers": layers, "heads": heads, "max_positions": tokens}
    return models.DecoderConfig(
        ffn_hidden=4 * hidden,
        rotary=None,
        norm="layer",
        norm_eps=1e-5,
        activation="gelu",
        gated=False,
        tie_embeddings=True,
        **sizes,
        **biases,
    )


def _share(config: models.DecoderConfig, ranks: int) -> models.DecoderConfig:
    """A whole model with the matmuls of one rank."""
    split = {name: max(1, getattr(config, name) // ranks) for name in ("heads", "ffn_hidden", "vocab_size")}
    return replace(config, head_dim=config.hidden // config.heads, **split)


def time_gpt(bench: Bench, mesh: pc.Mesh, megatron: Worker, **sizes: int) -> None:
    title = "GPT: {layers} layers, hidden {hidden}, {tokens:,} tokens, vocabulary {vocab:,}".format(**sizes)
    title += f", fp32, tp={mesh.tp.size}"
    if not bench.wants(title):
        return
    ours = _our_gpt(mesh, gpt_config(**sizes), sequence_parallel=True)
    checked = partial(Workload.checked, expected=ours.answers(), tolerance=_TOLERANCE)
    contenders = {
        "parallel-core": ours.contender,
        _OVERLAPPED: checked(_our_gpt(mesh, gpt_config(**sizes), overlap_gather=True, overlap_scatter=True)),
        "parallel-core, no sequence parallelism": checked(
            _our_gpt(mesh, gpt_config(**sizes), sequence_parallel=False)
        ),
        "megatron-core": peer(
            lambda: checked(megatron.workload("gpt", fusions=False, **sizes)), note=_PATCHED
        ),
    }
    if not bench.quick:
        contenders["megatron-core, fusions on"] = peer(
            lambda: checked(megatron.workload("gpt", fusions=True, **sizes), tolerance=1e-2),
            note="also its compiled bias-dropout-add and cross entropy, whose gradient is rounded to bf16",
        )
    contenders["floor"] = _floor(
        _our_gpt(
            pc.Mesh.single(mesh.device), _share(gpt_config(**sizes), mesh.tp.size), sequence_parallel=False
        )
    )
    timing = bench.time(title, contenders, repeats=12, warmup=0)
    bench.target("GPT: time over megatron-core's", timing.ratio(), at_most=0.70)
    bench.target("GPT, overlapped: the same", timing.ratio(_OVERLAPPED), at_most=0.70)


def main() -> None:
    bench = Bench("tensor_parallel", __doc__)
    mesh = pc.init_mesh(tp=bench.world.size)
    tokens, hidden, layers, vocab = (32, 32, 2, 64) if bench.quick else (1024, 512, 4, 8192)
    if bench.device.type == "cuda" and not bench.quick:
        tokens, hidden, vocab = 4096, 4096, 32_768
    # The peers need every size to divide by the ranks.
    heads = math.lcm(8, mesh.tp.size)
    tokens, hidden, vocab = (size + -size % heads for size in (tokens, hidden, vocab))
    with start_worker(bench, "benchmarks.megatron_peer") as megatron:
        time_mlp(bench, mesh, megatron, tokens=tokens, hidden=hidden)
        time_gpt(bench, mesh, megatron, tokens=tokens, hidden=hidden, heads=heads, layers=layers, vocab=vocab)
    bench.finish()


if __name__ == "__main__":
    main()
