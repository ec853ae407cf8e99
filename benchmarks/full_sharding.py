"""A Llama's training step under `fully_shard`, beside `transformers` under plain FSDP2. Every rank is a data rank."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import parallel_core as pc
from benchmarks.harness import Bench, Contender, peer
from benchmarks.workloads import training_dtype
from parallel_core import data_parallel, models

# Hidden width, layers, vocabulary, and each rank's rows and their length.
_SIZES = {"cuda": (2048, 8, 65_536, 2, 2048), "cpu": (512, 4, 8192, 2, 256), "quick": (64, 2, 64, 2, 16)}


class Case:
    """Both keep fp32 shards, free each layer after its forward, clip, and step with fused AdamW."""

    def __init__(self, mesh: pc.Mesh, hidden: int, layers: int, vocab: int, rows: int, length: int) -> None:
        self.mesh, self.dtype = mesh, training_dtype(mesh.device)
        self.values: dict[str, Any] = {
            **{
                "model_type": "llama",
                "vocab_size": vocab,
                "hidden_size": hidden,
                "num_hidden_layers": layers,
            },
            **{"intermediate_size": 11 * hidden // 4, "num_attention_heads": max(hidden // 64, 2)},
            **{"num_key_value_heads": max(hidden // 256, 1), "max_position_embeddings": length},
        }
        generator = torch.Generator().manual_seed(mesh.dp.rank)
        ids = torch.randint(vocab, (rows, length + 1), generator=generator).to(mesh.device)
        self.ids, self.targets = ids[:, :-1].contiguous(), ids[:, 1:].contiguous()
        self.model = models.build(self.values, mesh=mesh)
        self.weights = dict(models.pretrained_weights(self.model))
        self.expected: list[float] = []

    def checked(self, model: nn.Module, loss: Callable[[], Tensor], clip: Callable[[], Tensor]) -> Contender:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

        def step() -> Tensor:
            loss().backward()
            norm = clip()
            optimizer.step()
            optimizer.zero_grad()
            return norm

        norms = [float(step()) for _ in range(2)]
        self.expected = self.expected or norms
        tolerance = 1e-3 if self.dtype == torch.float32 else 0.05
        torch.testing.assert_close(norms, self.expected, rtol=tolerance, atol=0)
        return Contender(step)

    def ours(self) -> Contender:
        model = data_parallel.fully_shard(self.model, mesh=self.mesh, param_dtype=self.dtype)
        count = self.mesh.dp.size * self.targets.numel()
        return self.checked(
            model,
            lambda: model(self.ids, targets=self.targets).loss_sum / count,
            lambda: data_parallel.clip_grad_norm_(model, 1.0, mesh=self.mesh),
        )

    def theirs(self) -> Contender:
        import transformers
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        model = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_dict(self.values))
        model.load_state_dict(self.weights)
        ranks = DeviceMesh.from_group(self.mesh.dp.process_group, self.mesh.device.type)
        for part in (*model.to(self.mesh.device).model.layers, model):
            fully_shard(part, mesh=ranks, mp_policy=MixedPrecisionPolicy(self.dtype, torch.float32))
        return self.checked(
            model,
            lambda: model(self.ids, labels=self.targets, shift_labels=self.targets, use_cache=False).loss,
            lambda: nn.utils.clip_grad_norm_(model.parameters(), 1.0).full_tensor(),
        )


def main() -> None:
    bench, mesh = Bench("full-sharding", __doc__), pc.init_mesh()
    hidden, layers, _, rows, length = size = _SIZES["quick" if bench.quick else mesh.device.type]
    title = (
        f"Llama step: {layers} layers of hidden {hidden}, {rows} × {length} tokens a rank, dp={mesh.dp.size}"
    )
    if bench.wants(title):
        case = Case(mesh, *size)
        contenders = {"parallel-core": case.ours(), "transformers, FSDP2": peer(case.theirs)}
        timing = bench.time(title, contenders, repeats=9, warmup=0)
        bench.target("Fully sharded step: time over the peer's", timing.ratio(), at_most=1.0)
    bench.finish()


if __name__ == "__main__":
    main()
