"""The product of two FP8 matrices, within the rules that torch's scaled matmul has for each kind of scale."""

from __future__ import annotations

import torch
from torch import Tensor

from parallel_core import _torch
from parallel_core.backends.matmul import no_autocast
from parallel_kernels.fp8 import BLOCK
from parallel_kernels.hardware import capabilities


def scaled_matmul(
    left: tuple[Tensor, Tensor],
    right: tuple[Tensor, Tensor],
    dtype: torch.dtype,
    out: Tensor | None = None,
    *,
    rows: int | None = None,
    bias: Tensor | None = None,
    fast: bool = False,
) -> Tensor:
    """`left @ right.T`, the one layout that FP8 tensor cores take. Each factor is its values and their scales.

    Args:
        left: Its scales are those of a tensor, of rows or of blocks, laid out as in a `Cast`.
        right: Its scales are of the same kind, or those of squares beside blocks.
        dtype: The result's type.
        out: Where to write it.
        rows: How many rows of `left` are no padding.
        bias: Of that type.
        fast: Allow the tensor cores' own, coarser sum.
    """
    (a, a_scales), (b, b_scales) = left, right
    record, written = capabilities(a.device), dtype
    if a_scales.ndim and a_scales.shape[0] == 1:  # torch takes a single block for a row, too.
        a_scales = a_scales.view(-1, 1)
        written = dtype if dtype in record.fp8_row_outputs else torch.bfloat16
    elif a_scales.ndim:
        squares = b_scales.numel() * BLOCK < b.numel()
        a_scales, b_scales = a_scales.t(), b_scales.t() if squares else b_scales
    padded = rows is not None and rows != a.shape[0]
    inside = bias if written == dtype != torch.float32 else None  # cuBLAS adds no bias to an fp32 result.
    if a_scales.ndim and not record.gpu:
        result = _emulated(a, a_scales, b, b_scales.t(), inside)
    else:
        more = {"out": out} if out is not None and written == dtype and not padded else {}
        result = _torch.scaled_mm(
            a, b.t(), a_scales, b_scales, inside, None, written, fast and record.gpu, **more
        )
    compiling = torch.compiler.is_compiling()
    if padded and rows is not None:  # Autograd lets nobody write to a Function's result if it is a view.
        result = result[:rows].clone() if compiling else result.resize_(rows, b.shape[0])
    # torch 2.11 compiles a Function to gradients of zero if its result was last written in place, or came from
    # a `to` that had nothing to do.
    if out is not None and result is not out:
        result = out.copy_(result)
    elif result.dtype != dtype:
        result = result.to(dtype)
    if bias is None or inside is not None:
        return result
    return result + bias if out is None and compiling else result.add_(bias)


def _emulated(a: Tensor, a_scales: Tensor, b: Tensor, b_scales: Tensor, bias: Tensor | None) -> Tensor:
    """For a CPU, where torch's operator knows no blocks."""

    def widened(values: Tensor, scales: Tensor) -> Tensor:
        scales = scales if scales.shape[0] == values.shape[0] else scales.repeat_interleave(BLOCK, 0)
        return (values.float().unflatten(1, (scales.shape[1], -1)) * scales[..., None]).flatten(1)

    with no_autocast(a.device):
        product = widened(a, a_scales) @ widened(b, b_scales).t()
    return product if bias is None else product + bias
