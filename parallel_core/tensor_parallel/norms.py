"""Norms for ranks that each see a different part of the tokens."""

from __future__ import annotations

from typing import Literal, TypeAlias, get_args

import torch
from torch import Tensor

import parallel_kernels as kernels
from parallel_core._weights.declared import DeclaredModule
from parallel_core._weights.partial_grads import complete_grads
from parallel_core._weights.randomness import Constant
from parallel_core._weights.sharding import Sharding
from parallel_core.backends.choice import Choice, use
from parallel_core.backends.native import HasBackend
from parallel_core.comm.group import Group, GroupLike
from parallel_core.errors import require_bool, require_choice, require_positive

Gain: TypeAlias = Literal["weight", "one_plus_weight"]


class _Norm(DeclaredModule, HasBackend):
    _role = "norm"
    _one_plus = False
    weight: torch.nn.Parameter

    def __init__(
        self,
        hidden: int,
        eps: float,
        starts: dict[str, float | None],
        group: GroupLike,
        backend: Choice,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        require_positive(hidden=hidden)
        group = Group.of(group)
        records = {
            name: None
            if at is None
            else Sharding.replicated((hidden,), partial_over=group, init=Constant(at))
            for name, at in starts.items()
        }
        super().__init__(records, device=device, dtype=dtype)
        self.hidden, self.eps, self.group = hidden, eps, group
        use(self, backend)

    def _in_two_passes(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        summed = x + residual
        return self.forward(summed), summed

    def extra_repr(self) -> str:
        return f"{self.hidden}, eps={self.eps}, group={self.group}"


class SequenceParallelLayerNorm(_Norm):
    """`nn.LayerNorm` over the last dimension, where each rank of the group has different rows.

    The parameters are whole on every rank. Forward sends nothing, and backward all-reduces their gradients.
    If all ranks have the same rows, pass `group=None`: the gradients are then complete as they are.
    `backend` is as for `backends.use`.
    """

    bias: torch.nn.Parameter | None

    def __init__(
        self,
        hidden: int,
        eps: float = 1e-5,
        *,
        group: GroupLike,
        bias: bool = True,
        backend: Choice = "native",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        require_bool(bias=bias)
        super().__init__(
            hidden, eps, {"weight": 1.0, "bias": 0.0 if bias else None}, group, backend, device, dtype
        )

    def forward(self, x: Tensor) -> Tensor:
        """Normalise `x`."""
        self._check_width(x, self.hidden)
        return self._backend.layer_norm(x, *self._affine(), self.eps)

    def add_and_norm(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Return `norm(x + residual)` and `x + residual`, from one pass."""
        self._check_width(x, self.hidden)
        if not self._backend.adds_residual:
            return self._in_two_passes(x, residual)
        return kernels.add_layer_norm(x, residual, *self._affine(), self.eps)

    def _affine(self) -> tuple[Tensor, Tensor | None]:
        """The weight and the bias, whose gradients travel together."""
        if self.bias is None:
            return self._with_grad_reduction("weight"), None
        weight, bias = complete_grads(
            [(self._records["weight"], self.weight), (self._records["bias"], self.bias)]
        )
        return weight, bias


class SequenceParallelRMSNorm(_Norm):
    """`nn.RMSNorm` over the last dimension. It holds and sends what `SequenceParallelLayerNorm` does.

    With `gain="one_plus_weight"`, as in Gemma, the weight starts at 0 and the kernel adds the 1 in fp32. Such a
    norm keeps the native back end.
    """

    def __init__(
        self,
        hidden: int,
        eps: float = 1e-5,
        *,
        group: GroupLike,
        gain: Gain = "weight",
        backend: Choice = "native",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        require_choice("gain", gain, get_args(Gain))
        self.gain, self._one_plus = gain, gain == "one_plus_weight"
        self._stays_native = self._one_plus
        super().__init__(hidden, eps, {"weight": float(gain == "weight")}, group, backend, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        """Normalise `x`."""
        self._check_width(x, self.hidden)
        weight = self._with_grad_reduction("weight")
        if self._one_plus:
            return kernels.rms_norm(x, weight, self.eps, one_plus=True)
        return self._backend.rms_norm(x, weight, self.eps)

    def add_and_norm(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """Return `norm(x + residual)` and `x + residual`, from one pass."""
        self._check_width(x, self.hidden)
        if not self._backend.adds_residual:
            return self._in_two_passes(x, residual)
        weight = self._with_grad_reduction("weight")
        return kernels.add_rms_norm(x, residual, weight, self.eps, one_plus=self._one_plus)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", gain={self.gain!r}" if self._one_plus else "")
