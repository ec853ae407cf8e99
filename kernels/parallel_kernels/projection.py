"""The matmuls of `linear_cross_entropy`: a linear layer's forward and backward, by chunks of rows."""

import torch
from torch import Tensor

from parallel_kernels._twins.blocks import row_blocks
from parallel_kernels.rows import as_rows

_PARTIAL_ELEMENTS = 2**19


class Projection:
    """Computes chunks of logits into one buffer, and adds up the gradients that they send back.

    Args:
        hidden: `[..., features]`.
        weight: `[classes, features]`.
        bias: `[classes]`.
        dtype: The type of the matmuls. The sums over chunks are in at least fp32.
        wanted: Whether `hidden`, `weight` and `bias` need a gradient.
    """

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        *,
        wanted: tuple[bool, ...] = (False, False, False),
    ) -> None:
        self.sum_dtype = torch.promote_types(dtype, torch.float32)
        self._dtypes = (hidden.dtype, weight.dtype, dtype if bias is None else bias.dtype)
        self._hidden, self._weight = as_rows(hidden), weight.to(dtype)
        self._bias = None if bias is None else bias.to(dtype)
        self._buffer: Tensor | None = None
        self._hidden_grad = hidden.new_empty(hidden.shape, dtype=dtype) if wanted[0] else None
        self._weight_grad = weight.new_empty(weight.shape, dtype=self.sum_dtype) if wanted[1] else None
        self._bias_grad = weight.new_zeros(weight.shape[0], dtype=self.sum_dtype) if wanted[2] else None

    def logits(self, rows: slice) -> Tensor:
        """The logits of some rows, valid until the next call. No chunk may be longer than the first."""
        hidden = self._hidden[rows].to(self._weight.dtype)
        if self._buffer is None:
            self._buffer = torch.nn.functional.linear(hidden, self._weight, self._bias)
            return self._buffer
        out = self._buffer[: hidden.shape[0]]
        if self._bias is None:
            return torch.mm(hidden, self._weight.T, out=out)
        return torch.addmm(self._bias, hidden, self._weight.T, out=out)

    def backward(self, rows: slice, logits_grad: Tensor) -> None:
        """Add what one chunk sends back. The chunks must come in order."""
        if self._hidden_grad is not None:
            torch.mm(logits_grad, self._weight, out=as_rows(self._hidden_grad)[rows])
        if self._weight_grad is not None:
            hidden = self._hidden[rows].to(self._weight.dtype)
            _add_product(self._weight_grad, logits_grad.T, hidden, first=rows.start == 0)
        if self._bias_grad is not None:
            for (block,) in row_blocks(logits_grad):
                self._bias_grad += block.sum(0, dtype=self.sum_dtype)

    def release_inputs(self) -> None:
        """Let go of everything but the gradients."""
        del self._hidden, self._weight, self._bias, self._buffer

    def take_gradients(self, *, scale: Tensor | None = None) -> tuple[Tensor | None, ...]:
        """The three gradients times `scale`, in the types of their tensors. It can be called once."""
        results = []
        for grad, dtype in zip(
            (self._hidden_grad, self._weight_grad, self._bias_grad), self._dtypes, strict=True
        ):
            if grad is not None and scale is not None:
                grad = _scaled(grad, scale, dtype)
            results.append(None if grad is None else grad.to(dtype))
        del self._hidden_grad, self._weight_grad, self._bias_grad
        return tuple(results)


def _scaled(grad: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """`grad * scale` in `dtype`, without rounding `scale` to 16 bits or making a whole fp32 copy."""
    result = grad if grad.dtype == dtype else torch.empty_like(grad, dtype=dtype)
    for block, out in row_blocks(grad, result):
        torch.mul(block, scale.reshape(1), out=out)
    return result


def _add_product(total: Tensor, left: Tensor, right: Tensor, *, first: bool) -> None:
    """`total += left @ right`, where `total` may be wider than the factors, and is unset at first."""
    if total.dtype == left.dtype:
        total.addmm_(left, right, beta=0 if first else 1)
    elif total.is_cuda and torch.version.hip is None and left.numel():
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=0 if first else 1, out=total)
    else:
        # Only cuBLAS gives a 16-bit product in fp32. Elsewhere each chunk's product is rounded once, and
        # the errors don't build up as those of a 16-bit running sum do.
        step = max(1, _PARTIAL_ELEMENTS // max(1, total.shape[1])) if total.is_cpu else max(1, total.shape[0])
        for block, factor in zip(total.split(step), left.split(step), strict=True):
            if first:
                block.copy_(factor @ right)
            else:
                block.add_(factor @ right)
