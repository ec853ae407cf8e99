"""The twins of `parallel_kernels.rotary`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from parallel_kernels.blocks import leading_blocks, widen
from parallel_kernels.rows import wide_dtype


def rotate(
    fused: Tensor, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, inverse: bool, interleaved: bool
) -> None:
    cos, sin = _tables(cos, -sin if inverse else sin, q)
    *outs, v_out = _parts(fused, q, k)
    for x, out in zip((q, k), outs, strict=True):
        for heads, cos_rows, sin_rows, block in leading_blocks(x, cos, sin, out, inner=2):
            block.copy_(_rotated(widen(heads), cos_rows, sin_rows, interleaved))
    v_out.copy_(v)


def norm_and_rotate(
    fused: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    eps: float,
    interleaved: bool,
) -> None:
    cos, sin = _tables(cos, sin, q)
    *outs, v_out = _parts(fused, q, k)
    for x, weight, out in zip((q, k), (q_weight, k_weight), outs, strict=True):
        for heads, cos_rows, sin_rows, block in leading_blocks(x, cos, sin, out, inner=2):
            heads = widen(heads)
            block.copy_(_rotated((heads * _rstd(heads, eps)).mul_(weight), cos_rows, sin_rows, interleaved))
    v_out.copy_(v)


def norm_and_rotate_backward(
    fused_grad: Tensor,
    weight_grads: Tensor,
    q_grad: Tensor,
    k_grad: Tensor,
    v_grad: Tensor,
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    eps: float,
    interleaved: bool,
) -> None:
    cos, sin = _tables(cos, -sin, q)
    *outs, v_out = _parts(fused_grad, q, k)
    sides = zip(
        (q, k), (q_grad, k_grad), (q_weight, k_weight), outs, weight_grads.zero_().chunk(2), strict=True
    )
    for x, x_grad, weight, out, weight_grad in sides:
        for heads, grad, cos_rows, sin_rows, block in leading_blocks(x, x_grad, cos, sin, out, inner=2):
            heads, grad = widen(heads), _rotated(widen(grad), cos_rows, sin_rows, interleaved)
            rstd = _rstd(heads, eps)
            normed = heads * rstd
            weight_grad += (grad * normed).flatten(0, -2).sum(0)
            grad *= weight
            torch.mul(grad - normed * (grad * normed).mean(-1, keepdim=True), rstd, out=block)
    v_out.copy_(v_grad)


def _tables(cos: Tensor, sin: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    dtype = wide_dtype(x)
    cos, sin = (table if table.dtype == dtype else table.to(dtype) for table in (cos, sin))
    return cos.unsqueeze(-2), sin.unsqueeze(-2)


def _parts(fused: Tensor, q: Tensor, k: Tensor) -> Sequence[Tensor]:
    return fused.split_with_sizes((q.shape[-2], k.shape[-2], k.shape[-2]), -2)


def _rstd(x: Tensor, eps: float) -> Tensor:
    return x.square().mean(-1, keepdim=True).add_(eps).rsqrt_()


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    pairs = cos.shape[-1]
    if interleaved:
        first, second = x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
        turned = torch.stack([first * cos - second * sin, second * cos + first * sin], -1)
        return torch.cat([turned.flatten(-2), x[..., 2 * pairs :]], -1)
    first, second, rest = x.split_with_sizes((pairs, pairs, x.shape[-1] - 2 * pairs), -1)
    return torch.cat(
        [(first * cos).addcmul_(second, sin, value=-1), (second * cos).addcmul_(first, sin), rest], -1
    )
