"""The matmuls of `linear_cross_entropy`: a linear layer's forward and backward, by chunks of rows."""

import torch
from torch import Tensor

from parallel_kernels._twins.blocks import row_blocks
from parallel_kernels.hardware import capabilities
from parallel_kernels.products import add_product
from parallel_kernels.rows import as_rows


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
        self._dtypes = (hidden.dtype, dtype if bias is None else bias.dtype)
        self._hidden, self._weight = as_rows(hidden), weight.to(dtype)
        self._bias = None if bias is None else bias.to(dtype)
        self._buffer: Tensor | None = None
        # With a vocabulary such as 50,257, cuBLAS would take kernels that load one element at a time. So the
        # buffer's rows are padded, and the last few classes get matmuls of their own.
        self._alignment, classes = capabilities(hidden.device).alignment, weight.shape[0]
        body = classes - classes % self._alignment
        self._parts = [slice(body, classes), slice(body)] if 0 < body < classes else [slice(classes)]
        self._hidden_grad = hidden.new_empty(hidden.shape, dtype=dtype) if wanted[0] else None
        self._weight_grad = weight.new_empty(weight.shape, dtype=self.sum_dtype) if wanted[1] else None
        self._bias_grad = weight.new_zeros(weight.shape[0], dtype=self.sum_dtype) if wanted[2] else None

    def logits(self, rows: slice) -> Tensor:
        """The logits of some rows, valid until the next call. No chunk may be longer than the first."""
        hidden, classes = self._hidden[rows].to(self._weight.dtype), self._weight.shape[0]
        if self._buffer is None:
            self._buffer = hidden.new_empty(hidden.shape[0], classes + -classes % self._alignment)
        out = self._buffer[: hidden.shape[0], :classes]
        for part in self._parts:
            if self._bias is None:
                torch.mm(hidden, self._weight[part].T, out=out[:, part])
            else:
                torch.addmm(self._bias[part], hidden, self._weight[part].T, out=out[:, part])
        return out

    def backward(self, rows: slice, logits_grad: Tensor) -> None:
        """Add what one chunk sends back. The chunks must come in order."""
        for index, part in enumerate(self._parts):
            grad = logits_grad[:, part]
            if self._hidden_grad is not None:
                as_rows(self._hidden_grad)[rows].addmm_(grad, self._weight[part], beta=min(index, 1))
            if self._weight_grad is not None:
                hidden = self._hidden[rows].to(self._weight.dtype)
                add_product(self._weight_grad[part], grad.T, hidden, overwrite=rows.start == 0)
        if self._bias_grad is not None:
            for (block,) in row_blocks(logits_grad):
                self._bias_grad += block.sum(0, dtype=self.sum_dtype)

    def release_inputs(self) -> None:
        """Let go of everything but the gradients."""
        del self._hidden, self._weight, self._bias, self._buffer

    def take_gradients(self, *, scale: Tensor | None = None) -> tuple[Tensor | None, ...]:
        """The three gradients, once. The weight's is unscaled and in `sum_dtype`, to be added to a wide total."""
        hidden, weight, bias = self._hidden_grad, self._weight_grad, self._bias_grad
        del self._hidden_grad, self._weight_grad, self._bias_grad
        return scaled(hidden, scale, self._dtypes[0]), weight, scaled(bias, scale, self._dtypes[1])


def scaled(grad: Tensor | None, scale: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """`grad * scale` in `dtype`, without rounding `scale` to 16 bits or making a whole fp32 copy."""
    if grad is None or scale is None:
        return None if grad is None else grad.to(dtype)
    result = grad if grad.dtype == dtype else torch.empty_like(grad, dtype=dtype)
    for block, out in row_blocks(grad, result):
        torch.mul(block, scale.reshape(1), out=out)
    return result
