"""A training step of MLP blocks with fused AdamW, with every rank a data rank."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import parallel_core as pc
from benchmarks.harness import Bench, Contender, peer
from benchmarks.workloads import weight
from parallel_core import tensor_parallel as tp
from parallel_core.data_parallel import DistributedOptimizer

_ADAM: dict[str, Any] = {"lr": 1e-4, "fused": True}
_TOLERANCE = 1e-4


class Block(nn.Module):
    def __init__(self, hidden: int, *, our_linears: bool) -> None:
        super().__init__()
        up = partial(tp.ColumnParallelLinear, group=None) if our_linears else nn.Linear
        down = partial(tp.RowParallelLinear, group=None) if our_linears else nn.Linear
        self.up, self.down = up(hidden, 4 * hidden), down(4 * hidden, hidden)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(nn.functional.gelu(self.up(x)))


class Case:
    """Builds each contender from the same weights, and checks that it trains as the first one does."""

    def __init__(self, mesh: pc.Mesh, *, hidden: int, tokens: int) -> None:
        self.mesh, self.hidden = mesh, hidden
        generator = torch.Generator().manual_seed(mesh.dp.rank)
        self.x = torch.randn(tokens, hidden, generator=generator).to(mesh.device)
        self.expected: float | None = None

    def model(self, *, our_linears: bool = False) -> nn.Sequential:
        model = nn.Sequential(*[Block(self.hidden, our_linears=our_linears) for _ in range(4)])
        model.load_state_dict({name: weight(name, *old.shape) for name, old in model.state_dict().items()})
        return model.to(self.mesh.device)

    def step(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        *,
        scale: float = 1.0,
        context: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> Callable[[], Tensor]:
        def run() -> Tensor:
            loss = model(self.x).square().mean()
            with context():
                (loss * scale).backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return run

    def checked(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        run()
        loss = run().item()
        self.expected = self.expected or loss
        if abs(loss - self.expected) > _TOLERANCE * self.expected:
            raise AssertionError(f"The second step's loss is {loss}, and ours is {self.expected}.")
        return run

    def ours(self, *, our_linears: bool = True, overlap: bool = True, **options: Any) -> Contender:
        model = self.model(our_linears=our_linears)
        optimizer = DistributedOptimizer(model, torch.optim.AdamW, mesh=self.mesh, **_ADAM, **options)
        context = optimizer.last_backward if overlap else nullcontext
        return Contender(
            self.checked(self.step(model, optimizer, scale=1 / self.mesh.dp.size, context=context))
        )

    def ddp_with_zero(self) -> Callable[[], Tensor]:
        from torch.distributed.optim import ZeroRedundancyOptimizer

        group = self.mesh.dp.process_group
        model = nn.parallel.DistributedDataParallel(
            self.model(), process_group=group, gradient_as_bucket_view=True
        )
        optimizer = ZeroRedundancyOptimizer(
            model.parameters(), torch.optim.AdamW, group, parameters_as_bucket_view=True, **_ADAM
        )
        return self.checked(self.step(model, optimizer))

    def fsdp2(self) -> Callable[[], Tensor]:
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        model, ranks = self.model(), DeviceMesh.from_group(self.mesh.dp.process_group, self.mesh.device.type)
        for part in (*model, model):
            fully_shard(part, mesh=ranks, reshard_after_forward=False)
        return self.checked(self.step(model, torch.optim.AdamW(model.parameters(), **_ADAM)))

    def floor(self) -> Contender:
        model = self.model()
        run = self.step(model, torch.optim.AdamW(model.parameters(), **_ADAM))
        return Contender(run, role="reference", note="each rank alone, with plain AdamW")


def main() -> None:
    bench, mesh = Bench("data-parallel", __doc__), pc.init_mesh()
    hidden, tokens = (32, 16) if bench.quick else (512, 512)
    title = f"Training step: 4 MLP blocks of hidden {hidden}, {tokens} tokens a rank, fp32, dp={mesh.dp.size}"
    if bench.wants(title):
        case = Case(mesh, hidden=hidden, tokens=tokens)
        # overlap_gather is left off: it would move part of a step into whichever contender is timed next.
        contenders = {
            "parallel-core": case.ours(),
            "parallel-core, nn.Linear": replace(case.ours(our_linears=False), note="the peers' own model"),
            "DDP + ZeroRedundancyOptimizer": peer(case.ddp_with_zero, note="both bucket views on"),
            "FSDP2": peer(case.fsdp2, note="reshard_after_forward=False"),
            "no communication": case.floor(),
        }
        timing = bench.time(title, contenders)
        bench.target("Training step: time over the fastest peer's", timing.ratio(), at_most=0.95)
    bench.finish()


if __name__ == "__main__":
    main()
