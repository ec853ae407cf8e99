"""The twin of `parallel_kernels.rotary`."""

import torch
from torch import Tensor

from parallel_kernels._twins.blocks import leading_blocks, store, widen, workspace
from parallel_kernels.rows import wide_dtype


def rotate(fused: Tensor, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, inverse: bool) -> None:
    cos, sin = cos.to(wide_dtype(q)).unsqueeze(-2), sin.to(wide_dtype(q)).unsqueeze(-2)
    q_out, k_out, v_out = fused.split([q.shape[-2], k.shape[-2], v.shape[-2]], dim=-2)
    for x, out in ((q, q_out), (k, k_out)):
        for block in leading_blocks(x, out, cos, sin, inner=2):
            _rotate_block(*block, sign=-1 if inverse else 1)
    v_out.copy_(v)


def _rotate_block(x: Tensor, out: Tensor, cos: Tensor, sin: Tensor, *, sign: int) -> None:
    pairs = cos.shape[-1]
    # Widened once: an operator on mixed types copies its operands each time.
    x, result = widen(x), workspace(out)
    first, second = x[..., :pairs], x[..., pairs : 2 * pairs]
    torch.addcmul(first * cos, second, sin, value=-sign, out=result[..., :pairs])
    torch.addcmul(second * cos, first, sin, value=sign, out=result[..., pairs : 2 * pairs])
    if 2 * pairs < x.shape[-1]:
        result[..., 2 * pairs :] = x[..., 2 * pairs :]
    store(out, result)
