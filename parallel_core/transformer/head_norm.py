"""The norms of queries and keys that span all heads, or have no weight."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn

import parallel_kernels as kernels
from parallel_core._weights.boxes import box_along
from parallel_core._weights.declared import DeclaredModule
from parallel_core._weights.randomness import Constant
from parallel_core._weights.sharding import Sharding
from parallel_core.comm.differentiable import sum_grads, sum_partials
from parallel_core.comm.group import Group
from parallel_kernels.rows import wide_dtype

Gain: TypeAlias = Literal["weight", "one_plus_weight", "none"]


def gain_of(norm: Any) -> Tensor | None:
    """What a norm multiplies by, as forward must use it. In 16 bits, 1 + w would lose most of the digits of w."""
    weight = norm._with_grad_reduction("weight")
    return 1 + weight.to(wide_dtype(weight)) if norm.gain == "one_plus_weight" else weight


class HeadNorm(DeclaredModule):
    """An RMSNorm of `[..., this rank's heads, head_dim]`.

    With no `shares`, each head has its own mean, and all heads share a weight. `shares` has every rank's features
    of one norm over all heads: forward and backward then all-reduce one number for each token.
    """

    weight: nn.Parameter | None

    def __init__(
        self,
        head_dim: int,
        eps: float,
        gain: Gain,
        shares: Sequence[range] | None,
        *,
        group: Group,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        init = Constant(float(gain == "weight"))
        if shares is None:
            record, counted = Sharding.replicated((head_dim,), partial_over=group, init=init), head_dim
        else:
            # Every copy of a key head adds its squares to the sum, so every copy counts in the mean.
            width, counted = shares[-1].stop, sum(map(len, shares))
            box = box_along((width,), 0, shares[group.rank], partial_over=group if counted > width else None)
            record = Sharding((box,), split_over=(group,), init=init)
        super().__init__({"weight": None if gain == "none" else record}, device=device, dtype=dtype)
        self.eps, self.gain, self.group, self.all_heads = eps, gain, group, shares is not None
        self._counted = counted

    def forward(self, x: Tensor) -> Tensor:
        gain = gain_of(self)
        if not self.all_heads:
            return kernels.rms_norm(x, gain, self.eps)
        flat = x.flatten(-2)
        if self.group.size == 1:
            return kernels.rms_norm(flat, gain, self.eps).view(x.shape)
        squares = torch.linalg.vector_norm(flat, dim=-1, keepdim=True, dtype=wide_dtype(x)).square()
        total = sum_grads(sum_partials(squares, self.group), self.group)
        normed = flat * (total / self._counted + self.eps).rsqrt()
        return (normed if gain is None else normed * gain).to(x.dtype).view(x.shape)

    def extra_repr(self) -> str:
        return f"eps={self.eps}, gain={self.gain!r}, all_heads={self.all_heads}"
