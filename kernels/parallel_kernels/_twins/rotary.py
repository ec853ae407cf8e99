"""The twin of `parallel_kernels.rotary`."""

import torch
from torch import Tensor

from parallel_kernels._twins.blocks import leading_blocks, widen
from parallel_kernels.rows import wide_dtype


def rotate(fused: Tensor, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, inverse: bool) -> None:
    cos, sin = cos.to(wide_dtype(q)).unsqueeze(-2), sin.to(wide_dtype(q)).unsqueeze(-2)
    q_out, k_out, v_out = fused.split([q.shape[-2], k.shape[-2], v.shape[-2]], dim=-2)
    pairs, sin = cos.shape[-1], -sin if inverse else sin
    for x, out in ((q, q_out), (k, k_out)):
        for heads, cos_rows, sin_rows, block in leading_blocks(x, cos, sin, out, inner=2):
            first, second = widen(heads[..., :pairs]), widen(heads[..., pairs : 2 * pairs])
            block[..., :pairs] = torch.addcmul(first * cos_rows, second, sin_rows, value=-1)
            block[..., pairs : 2 * pairs] = torch.addcmul(second * cos_rows, first, sin_rows)
        out[..., 2 * pairs :] = x[..., 2 * pairs :]
    v_out.copy_(v)
