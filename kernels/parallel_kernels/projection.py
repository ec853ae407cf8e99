"""The matmuls of the chunked losses: a linear layer's forward and backward, by chunks of rows."""

from dataclasses import dataclass

import torch
from torch import Tensor

from parallel_kernels.blocks import row_blocks
from parallel_kernels.hardware import capabilities
from parallel_kernels.products import add_product
from parallel_kernels.rows import as_rows


@dataclass
class Gradients:
    """The sums that chunks of logits send back. One that is `None` is not computed."""

    hidden: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None


class Projection:
    """Computes chunks of logits into one buffer, and the gradients that they send back.

    Args:
        hidden: `[..., features]`.
        weight: `[classes, features]`.
        bias: `[classes]`.
        dtype: The type of the matmuls.
    """

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
        self._hidden, self._weight = as_rows(hidden), weight.to(dtype)
        self._bias = None if bias is None else bias.to(dtype)
        self._buffer: Tensor | None = None
        # With a vocabulary such as 50,257, cuBLAS would take kernels that load one element at a time. So the
        # buffer's rows are padded, and the last few classes get matmuls of their own.
        self._alignment, classes = capabilities(hidden.device).alignment, weight.shape[0]
        body = classes - classes % self._alignment
        self._parts = [slice(body, classes), slice(body)] if 0 < body < classes else [slice(classes)]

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

    def backward(self, rows: slice, logits_grad: Tensor, gradients: Gradients, *, overwrite: bool) -> None:
        """Add what one chunk sends back. With `overwrite` it replaces what the weight's gradient held."""
        for index, part in enumerate(self._parts):
            grad = logits_grad[:, part]
            if gradients.hidden is not None:
                as_rows(gradients.hidden)[rows].addmm_(grad, self._weight[part], beta=min(index, 1))
            if gradients.weight is not None:
                hidden = self._hidden[rows].to(self._weight.dtype)
                add_product(gradients.weight[part], grad.T, hidden, overwrite=overwrite)
        if gradients.bias is not None:
            for (block,) in row_blocks(logits_grad):
                gradients.bias += block.sum(0, dtype=gradients.bias.dtype)


def scaled(grad: Tensor | None, scale: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """`grad * scale` in `dtype`, without rounding `scale` to 16 bits or making a whole fp32 copy."""
    if grad is None or scale is None:
        return None if grad is None else grad.to(dtype)
    result = grad if grad.dtype == dtype else torch.empty_like(grad, dtype=dtype)
    for block, out in row_blocks(grad, result):
        torch.mul(block, scale.reshape(1), out=out)
    return result
