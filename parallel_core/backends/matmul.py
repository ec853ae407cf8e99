"""The three matrix products of a linear layer, on 2-D tensors of one dtype."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, TypeAlias, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_core import _torch
from parallel_core.errors import ConfigError
from parallel_kernels.products import add_product

T = TypeVar("T")
Operand: TypeAlias = Literal["input", "weight", "grad"]


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which `F.linear` would multiply `x`: autocast's where that applies, else its own."""
    if not _torch.any_autocast():
        return x.dtype
    device = x.device.type
    if device != "meta" and x.dtype != torch.float64 and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return x.dtype


def no_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """A context with autocast off. The meta device has none to turn off."""
    return (
        nullcontext()
        if not _torch.any_autocast() or device.type == "meta"
        else torch.autocast(device.type, enabled=False)
    )


def first_order(backward: Callable[..., T]) -> Callable[..., T]:
    """Marks a backward with no derivative. torch's `once_differentiable` is silent if its gradient is a constant."""

    def checked(*arguments: Any) -> T:
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise ConfigError(
                f"create_graph=True needs a derivative of {backward.__qualname__}, which has none."
            )
        return backward(*arguments)

    return checked


class Gemm:
    """The matmuls of one call of a linear. They take what `quantize` has made, so that two can share a cast."""

    recipe = ""  # How native FP8 scales its factors.

    def quantize(self, x: Tensor, kind: Operand, *, rows: bool = False, columns: bool = False) -> Any:
        """A matrix, ready for products that sum along its `rows`, along its `columns`, or both."""
        return x

    def quantize_weight(self, weight: Tensor, dtype: torch.dtype, *, columns: bool = False) -> Any:
        """The weight as `dtype` would hold it, ready for the output or, with `columns`, for the input's gradient."""
        return weight if weight.dtype == dtype else weight.to(dtype)

    def output(self, x: Any, weight: Any, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
        if out is None:
            return F.linear(x, weight, bias)
        return torch.mm(x, weight.t(), out=out) if bias is None else torch.addmm(bias, x, weight.t(), out=out)

    def input_grad(self, grad: Any, weight: Any, out: Tensor | None = None) -> Tensor:
        return torch.mm(grad, weight) if out is None else torch.mm(grad, weight, out=out)

    def weight_grad(
        self,
        grad: Tensor,
        x: Tensor,
        into: Tensor | None,
        quantized_grad: Any = None,
        *,
        overwrite: bool = False,
    ) -> Tensor:
        """The weight's gradient, or `into` with it added or written. It quantizes what the caller has not."""
        return grad.t() @ x if into is None else add_product(into, grad.t(), x, overwrite=overwrite)


PLAIN = Gemm()
