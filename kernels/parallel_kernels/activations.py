"""SwiGLU, GeGLU, bias-GELU and the activations of experts. Backward keeps their inputs and recomputes the rest."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from parallel_kernels.backend import forced_backend
from parallel_kernels.checks import check_floats, check_number, check_operand
from parallel_kernels.dispatch import Kernel, apply, distinct
from parallel_kernels.errors import ConfigError, InputError, require_choice
from parallel_kernels.rows import new_like, new_parameter_grad


def swiglu(
    gate: Tensor,
    up: Tensor | None = None,
    *,
    alpha: float = 1.0,
    limit: float | None = None,
    offset: float = 0.0,
) -> Tensor:
    """`silu(gate) * up`. Backward writes the two gradients side by side into one buffer.

    With the options it is `gate * sigmoid(alpha * gate) * (up + offset)`. gpt-oss has 1.702, 7 and 1 for them.

    Args:
        gate: `[..., width]`; or, with no `up`, the fused `[..., 2 * width]` tensor, gate first.
        up: The shape and dtype of `gate`.
        alpha: See above.
        limit: First clamp `gate` from above, and `up` from both sides, to this size.
        offset: See above.
    """
    check_swiglu(alpha, limit, offset)
    return _gated(gate, up, "silu", float(alpha), float(limit or 0), float(offset))


def check_swiglu(alpha: float, limit: float | None, offset: float) -> None:
    check_number(alpha, what="SwiGLU's alpha")
    if limit is not None:
        check_number(limit, what="SwiGLU's limit")
    if not (isinstance(offset, int | float) and -math.inf < offset < math.inf):
        raise ConfigError(f"SwiGLU's offset must be a finite number, but is {offset!r}.")


def geglu(gate: Tensor, up: Tensor | None = None, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """`gelu(gate) * up`, with the arguments of `swiglu` and the `approximate` of `F.gelu`."""
    return _gated(gate, up, _gelu_name(approximate))


def bias_gelu(x: Tensor, bias: Tensor | None, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """`gelu(x + bias)` in the dtype of `x`. The backward kernel also sums the gradient of the bias."""
    check_floats(x, what="x")
    check_operand(bias, x.shape[-1:], x, what="bias")
    return apply(_BiasActivation, x, bias, _gelu_name(approximate))


def weighted_activation(
    x: Tensor,
    weights: Tensor | None = None,
    *,
    activation: str,
    gated: bool,
    alpha: float = 1.0,
    limit: float | None = None,
    offset: float = 0.0,
) -> Tensor:
    """An expert's activation of `[rows, width]`, times each row's routing weight. The options are `swiglu`'s.

    The weight's gradient is then a dot product with the activation, and needs none of the expert's output.
    """
    options = activation, gated, float(alpha), float(limit or 0), float(offset)
    return apply(_Weighted, x, weights, *options)


def _gelu_name(approximate: str) -> str:
    require_choice("approximate", approximate, ("none", "tanh"))
    return "gelu" if approximate == "none" else "gelu_tanh"


def _gated(
    gate: Tensor,
    up: Tensor | None,
    activation: str,
    alpha: float = 1.0,
    limit: float = 0.0,
    offset: float = 0.0,
) -> Tensor:
    check_floats(gate, what="gate")
    if up is not None:
        check_operand(up, gate.shape, gate, what="up", dtypes=(gate.dtype,))
    elif gate.shape[-1] % 2:
        raise InputError(
            f"The fused gate/up tensor has the odd width {gate.shape[-1]}. "
            "It must hold the gate and then the up projection, equally wide; or pass up= as well."
        )
    return apply(_Gated, gate, distinct(up, gate), activation, alpha, limit, offset)


@Kernel
def gated_forward(
    gate: Tensor, up: Tensor, activation: str, alpha: float, limit: float, offset: float
) -> Tensor:
    """The product. A limit of 0 is none."""
    return new_like(gate)


@Kernel
def gated_backward(
    gate: Tensor, up: Tensor, grad: Tensor, activation: str, alpha: float, limit: float, offset: float
) -> Tensor:
    """The gradients of `gate` and `up`, side by side."""
    *leading, width = gate.shape
    return gate.new_empty((*leading, 2 * width))


@Kernel
def bias_activation_forward(x: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """The activation."""
    return new_like(x)


@Kernel
def bias_activation_backward(
    x: Tensor, bias: Tensor | None, grad: Tensor, activation: str, bias_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor | None]:
    """The gradients of the input and the bias."""
    return new_like(x), new_parameter_grad(x, bias_dtype)


@Kernel
def weighted_forward(
    x: Tensor, weights: Tensor | None, activation: str, gated: bool, alpha: float, limit: float, offset: float
) -> Tensor:
    """The weighted activation."""
    return x.new_empty(x.shape[0], x.shape[1] // 2 if gated else x.shape[1])


@Kernel
def weighted_backward(
    x: Tensor,
    weights: Tensor | None,
    grad: Tensor,
    for_weights: bool,
    activation: str,
    gated: bool,
    alpha: float,
    limit: float,
    offset: float,
) -> tuple[Tensor, Tensor | None]:
    """The gradients of the input and the weights."""
    return new_like(x), new_like(weights) if weights is not None and for_weights else None


def _halves(fused: Tensor) -> tuple[Tensor, Tensor]:
    width = fused.shape[-1] // 2
    gate, up = fused.split_with_sizes((width, width), -1)
    return gate, up


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, gate: Tensor, up: Tensor | None, activation: str, alpha: float, limit: float, offset: float
    ) -> Tensor:
        ctx.backend, ctx.options = forced_backend(), (activation, alpha, limit, offset)
        ctx.save_for_backward(gate, up)
        return gated_forward(ctx.backend, *(_halves(gate) if up is None else (gate, up)), *ctx.options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        gate, up = ctx.saved_tensors
        if up is None:
            return gated_backward(ctx.backend, *_halves(gate), grad, *ctx.options), *[None] * 5
        return *_halves(gated_backward(ctx.backend, gate, up, grad, *ctx.options)), *[None] * 4


class _BiasActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, activation: str) -> Tensor:
        ctx.backend, ctx.activation = forced_backend(), activation
        ctx.save_for_backward(x, bias)
        return bias_activation_forward(ctx.backend, x, bias, activation)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, bias = ctx.saved_tensors
        bias_dtype = bias.dtype if ctx.needs_input_grad[1] else None
        x_grad, bias_grad = bias_activation_backward(ctx.backend, x, bias, grad, ctx.activation, bias_dtype)
        return x_grad, bias_grad, None


class _Weighted(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor | None,
        activation: str,
        gated: bool,
        alpha: float,
        limit: float,
        offset: float,
    ) -> Tensor:
        ctx.backend, ctx.options = forced_backend(), (activation, gated, alpha, limit, offset)
        ctx.save_for_backward(x, weights)
        return weighted_forward(ctx.backend, x, weights, *ctx.options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        grads = weighted_backward(
            ctx.backend, *ctx.saved_tensors, grad, ctx.needs_input_grad[1], *ctx.options
        )
        return *grads, *[None] * 5
