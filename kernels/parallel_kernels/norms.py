"""LayerNorm and RMSNorm, alone or after a residual add. Backward keeps the input and row statistics."""

from typing import Any

import torch
from torch import Tensor

from parallel_kernels.backend import forced_backend
from parallel_kernels.checks import check_floats, check_operand
from parallel_kernels.dispatch import Kernel, apply, distinct
from parallel_kernels.errors import ConfigError
from parallel_kernels.rows import new_like, new_parameter_grad, new_row_statistic


def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """`F.layer_norm` over the last dimension. The result has the dtype of `x`, whatever the weight's."""
    return _normalize(x, None, weight, bias, eps, center=True)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float, *, one_plus: bool = False) -> Tensor:
    """`F.rms_norm` over the last dimension. The result has the dtype of `x`, whatever the weight's.

    With `one_plus` the gain is `1 + weight`, summed in at least fp32.
    """
    return _normalize(x, None, weight, None, eps, center=False, one_plus=one_plus)


def add_layer_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    """`(layer_norm(x + residual, ...), x + residual)` in one pass. Both have the dtype of the sum."""
    return _normalize(x, residual, weight, bias, eps, center=True)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, eps: float, *, one_plus: bool = False
) -> tuple[Tensor, Tensor]:
    """`(rms_norm(x + residual, ...), x + residual)` in one pass. Both have the dtype of the sum."""
    return _normalize(x, residual, weight, None, eps, center=False, one_plus=one_plus)


def _normalize(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    center: bool,
    one_plus: bool = False,
) -> Any:
    check_floats(x, what="x")
    shape = x.shape
    check_operand(residual, shape, x, what="residual")
    check_operand(weight, (shape[-1],), x, what="weight")
    check_operand(bias, (shape[-1],), x, what="bias")
    if not eps >= 0:
        raise ConfigError(f"eps is {eps}. Use a number that is not negative, such as 1e-5.")
    if residual is not None and residual.dtype == torch.float64:
        x = x.double()
    return apply(_Norm, x, distinct(residual, x), weight, bias, float(eps), center, one_plus)


@Kernel
def norm_forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    center: bool,
    one_plus: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor]:
    """The normed rows, the sum with the residual, the means and the reciprocal deviations."""
    mixed = residual is not None and residual.dtype != x.dtype
    normed = new_like(x, torch.promote_types(x.dtype, residual.dtype) if mixed else None)  # type: ignore[union-attr]
    summed = None if residual is None else torch.empty_like(normed)
    return normed, summed, new_row_statistic(x) if center else None, new_row_statistic(x)


@Kernel
def norm_backward(
    x: Tensor,
    grad: Tensor,
    summed_grad: Tensor | None,
    weight: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor,
    one_plus: bool,
    weight_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of the input, the weight and the bias."""
    return new_like(x), new_parameter_grad(x, weight_dtype), new_parameter_grad(x, bias_dtype)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        center: bool,
        one_plus: bool,
    ) -> Any:
        ctx.backend, ctx.one_plus = forced_backend(), one_plus
        ctx.bias_dtype = None if bias is None else bias.dtype
        normed, summed, mean, rstd = norm_forward(
            ctx.backend, x, residual, weight, bias, eps, center, one_plus
        )
        ctx.save_for_backward(x if summed is None else summed, weight, mean, rstd)
        return normed if summed is None else (normed, summed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, summed_grad: Tensor | None = None) -> Any:
        x, weight, mean, rstd = ctx.saved_tensors
        needs = ctx.needs_input_grad
        weight_dtype = weight.dtype if needs[2] else None
        bias_dtype = ctx.bias_dtype if needs[3] else None
        x_grad, weight_grad, bias_grad = norm_backward(
            ctx.backend, x, grad, summed_grad, weight, mean, rstd, ctx.one_plus, weight_dtype, bias_dtype
        )
        return x_grad if needs[0] else None, x_grad if needs[1] else None, weight_grad, bias_grad, *[None] * 3
