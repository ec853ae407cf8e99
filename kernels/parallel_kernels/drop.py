"""Bias, dropout and residual in one pass, with a mask that is computed and never stored.

A row's seed is `mix64(mix64(row_key + INCREMENT) ^ key)`. Word `i` of the row is
`mix64(seed + (i + 1) * INCREMENT)`, the SplitMix64 stream of that seed. Feature `f` takes the signed
16 bits number `f % 4` of word `f // 4`, counted from the low end, and is kept if they exceed `cutoff(p)`.
"""

from typing import Any

import torch
from torch import Tensor

from parallel_kernels.backend import forced_backend
from parallel_kernels.checks import check_floats, check_fraction, check_operand
from parallel_kernels.dispatch import Kernel, distinct
from parallel_kernels.errors import ConfigError
from parallel_kernels.rows import new_parameter_grad


def dropout(
    x: Tensor,
    p: float,
    row_keys: Tensor,
    *,
    key: int,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    first_feature: int = 0,
) -> Tensor:
    """`residual + dropout(x + bias)`, with a mask that is the same however the tensor is split.

    The mask is a function of `key`, the row's key and `first_feature` plus the feature's index, and of nothing
    else: not of the device, the back end or torch's generators. Backward keeps only `row_keys`.

    Args:
        x: `[..., width]`.
        p: The chance of dropping an element, which is met to within 2**-16.
        row_keys: int64, broadcast to `x.shape[:-1]`. Rows with one key get one mask.
        key: Any int64, for the seed and the site.
        bias: `[width]`, of any floating-point type.
        residual: The shape of `x`. The result has the dtype of `x + residual`.
        first_feature: The index of the first feature of `x` in the whole row.
    """
    check_floats(x, what="x")
    check_fraction(p, what="The dropout probability p")
    check_operand(row_keys, x.shape[:-1], x, what="row_keys", dtypes=(torch.int64,), broadcast=True)
    check_operand(bias, x.shape[-1:], x, what="bias")
    check_operand(residual, x.shape, x, what="residual")
    # Comparing a traced key with the ends of int64 would put constants past int64 into the guards.
    if not torch.compiler.is_compiling() and not -(2**63) <= key < 2**63:
        raise ConfigError(f"key is {key}. Use an integer from -2**63 to 2**63 - 1.")
    if first_feature < 0:
        raise ConfigError(
            f"first_feature is {first_feature}. Use the index of the first feature, which is at least 0."
        )
    if p == 0 and bias is None:
        return x if residual is None else x + residual
    if residual is not None and residual.dtype == torch.float64:
        x = x.double()
    return _Dropout.apply(x, bias, distinct(residual, x), row_keys, float(p), key, first_feature)


def cutoff(p: float) -> int:
    """The largest signed 16-bit number that drops its element."""
    return (max(1, round(p * 2**16)) if p else 0) - 2**15 - 1


def kept_scale(p: float) -> float:
    """The factor on the elements that are kept."""
    return 1 / (1 - p) if p < 1 else 0.0


@Kernel
def dropout_forward(
    x: Tensor, bias: Tensor | None, residual: Tensor | None, row_keys: Tensor, p: float, key: int, offset: int
) -> Tensor:
    """The sum."""
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    return x.new_empty(x.shape, dtype=dtype)


@Kernel
def dropout_backward(
    grad: Tensor,
    row_keys: Tensor,
    p: float,
    key: int,
    offset: int,
    x_dtype: torch.dtype,
    bias_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor | None]:
    """The gradients of the input and the bias."""
    return grad.new_empty(grad.shape, dtype=x_dtype), new_parameter_grad(grad, bias_dtype)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        row_keys: Tensor,
        p: float,
        key: int,
        offset: int,
    ) -> Tensor:
        ctx.backend, ctx.p, ctx.key, ctx.offset = forced_backend(), p, key, offset
        ctx.x_dtype, ctx.bias_dtype = x.dtype, None if bias is None else bias.dtype
        ctx.save_for_backward(row_keys)
        return dropout_forward(ctx.backend, x, bias, residual, row_keys, p, key, offset)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (row_keys,) = ctx.saved_tensors
        needs = ctx.needs_input_grad
        x_grad = bias_grad = None
        if needs[0] or needs[1]:
            bias_dtype = ctx.bias_dtype if needs[1] else None
            x_grad, bias_grad = dropout_backward(
                ctx.backend, grad, row_keys, ctx.p, ctx.key, ctx.offset, ctx.x_dtype, bias_dtype
            )
        return x_grad, bias_grad, grad if needs[2] else None, None, None, None, None
