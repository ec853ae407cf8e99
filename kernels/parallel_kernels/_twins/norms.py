"""The twins of `parallel_kernels.norms`."""

import torch
from torch import Tensor

from parallel_kernels.blocks import column_sums_for, row_blocks, store, widen


def norm_forward(
    normed: Tensor,
    summed: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor,
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    center: bool,
    one_plus: bool,
) -> None:
    width = x.shape[-1]
    if one_plus and weight is not None:
        weight = 1 + weight.to(rstd.dtype)
    if center:
        weight, bias = (None if each is None else each.to(rstd.dtype) for each in (weight, bias))
    means = None if mean is None else mean.unsqueeze(1)
    blocks = row_blocks(x, residual, normed, summed, means, rstd.unsqueeze(1))
    for rows, residual_rows, out, summed_rows, mean_rows, rstd_rows in blocks:
        if residual_rows is not None:
            rows = torch.add(rows, residual_rows, out=summed_rows)
        rows = widen(rows)
        if center:
            results = torch.native_layer_norm(rows, (width,), weight, bias, eps)
            for target, result in zip((out, mean_rows, rstd_rows), results, strict=True):
                target.copy_(result)
            continue
        torch.rsqrt(torch.mean(rows * rows, 1, keepdim=True).add_(eps), out=rstd_rows)
        torch.mul(*((rows, rstd_rows) if weight is None else (rows * rstd_rows, weight)), out=out)


def norm_backward(
    x_grad: Tensor,
    weight_grad: Tensor | None,
    bias_grad: Tensor | None,
    x: Tensor,
    grad: Tensor,
    summed_grad: Tensor | None,
    weight: Tensor | None,
    mean: Tensor | None,
    rstd: Tensor,
    one_plus: bool,
    *_dtypes: torch.dtype | None,
) -> None:
    weight_sums, bias_sums = column_sums_for(weight_grad, x), column_sums_for(bias_grad, x)
    width = x.shape[-1]
    scales = rstd.new_ones(width) if weight is None else weight.to(rstd.dtype)
    if one_plus and weight is not None:
        scales = 1 + scales
    wanted = [True, weight_grad is not None, bias_grad is not None]
    means = torch.zeros_like(rstd) if mean is None else mean
    blocks = row_blocks(x, grad, summed_grad, means[:, None], rstd[:, None], x_grad) if x.numel() else ()
    for rows, grad_rows, summed_rows, mean_rows, rstd_rows, out in blocks:
        grad_rows = widen(grad_rows).contiguous()
        # The operator takes only the shape and the type of its bias, so the weight can stand in for it.
        result, weight_part, bias_part = torch.ops.aten.native_layer_norm_backward.default(
            grad_rows, widen(rows), (width,), mean_rows, rstd_rows, scales, scales, wanted
        )
        if mean is None:
            # RMSNorm's gradient is LayerNorm's at a mean of 0, without the term for the mean's own gradient.
            result += (grad_rows @ scales)[:, None] * rstd_rows / width
        if weight_sums is not None:
            weight_sums += weight_part
        if bias_sums is not None:
            bias_sums += bias_part
        out.copy_(result)
        if summed_rows is not None:
            out += summed_rows
    store(weight_grad, weight_sums)
    store(bias_grad, bias_sums)
