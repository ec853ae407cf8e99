"""The twin of `parallel_kernels.rotary`."""

import torch
from torch import Tensor

from parallel_kernels.rows import wide_dtype


def rotate(fused: Tensor, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, inverse: bool) -> None:
    pairs, sign = cos.shape[-1], -1 if inverse else 1
    cos, sin = cos.to(wide_dtype(q)).unsqueeze(-2), sin.to(wide_dtype(q)).unsqueeze(-2)
    q_out, k_out, v_out = fused.split([q.shape[-2], k.shape[-2], v.shape[-2]], dim=-2)
    for x, out in ((q, q_out), (k, k_out)):
        first, second = x[..., :pairs], x[..., pairs : 2 * pairs]
        torch.addcmul(first * cos, second, sin, value=-sign, out=out[..., :pairs])
        torch.addcmul(second * cos, first, sin, value=sign, out=out[..., pairs : 2 * pairs])
        if 2 * pairs < x.shape[-1]:
            out[..., 2 * pairs :] = x[..., 2 * pairs :]
    v_out.copy_(v)
