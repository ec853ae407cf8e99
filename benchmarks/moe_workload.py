"""The weights, inputs and step that every contender of `benchmarks.moe` shares."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from benchmarks.workloads import Workload, forward_backward, seeded, weight


@dataclass(frozen=True)
class Layer:
    """A SwiGLU mixture with softmax top-k routing, renormalised, with no auxiliary loss.

    With `skewed`, expert e is chosen roughly in proportion to 1 / (e + 1).
    """

    tokens: int
    hidden: int
    width: int
    experts: int
    top_k: int
    skewed: bool
    dtype: str

    def router(self) -> Tensor:
        """Logits of spread 1. The tokens' first feature is 1, so the first column acts as a bias."""
        rows = seeded("router", self.experts, self.hidden, std=self.hidden**-0.5)
        rows[:, 0] = -torch.arange(1.0, self.experts + 1).log() * self.skewed
        return rows

    def up(self, expert: int) -> Tensor:
        """The gate's rows, then the up projection's."""
        return weight(f"{expert}.up", 2 * self.width, self.hidden)

    def down(self, expert: int) -> Tensor:
        return weight(f"{expert}.down", self.hidden, self.width)

    def input(self, rank: int, device: torch.device) -> Tensor:
        x = seeded(f"x{rank}", 1, self.tokens, self.hidden)
        x[..., 0] = 1
        return x.to(device, getattr(torch, self.dtype))

    def workload(
        self, module: nn.Module, call: Callable[[Tensor], Tensor], rank: int, device: torch.device
    ) -> Workload:
        """Forward and backward of `call`, which applies `module` to `[1, tokens, hidden]`."""
        x = self.input(rank, device).requires_grad_()
        module.to(x)
        grad = seeded(f"grad{rank}", *x.shape).to(x)

        def step() -> dict[str, Tensor]:
            out = call(x)
            out.backward(grad.view_as(out))
            return {"output": out, "input gradient": x.grad}

        return forward_backward(step, [x, *module.parameters()])
