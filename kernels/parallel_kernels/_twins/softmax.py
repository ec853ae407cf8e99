"""The twins of `parallel_kernels.softmax`."""

import math

import torch
from torch import Tensor

from parallel_kernels.blocks import leading_blocks, row_blocks, widen


def softmax_forward(
    probs: Tensor, scores: Tensor, bias: Tensor | None, mask: Tensor | None, scale: float, causal: bool
) -> None:
    if scores.shape[-1] == 0:
        return
    if causal:
        queries, keys = scores.shape[-2:]
        last_key = torch.arange(queries, device=scores.device)[:, None] + (keys - queries)
        earlier = torch.arange(keys, device=scores.device) <= last_key
        mask = earlier if mask is None else mask & earlier
    hidden = None if mask is None else ~mask
    for rows, bias_rows, hidden_rows, out in leading_blocks(scores, bias, hidden, probs, inner=1):
        logits = widen(rows) * scale
        if bias_rows is not None:
            logits += bias_rows
        if hidden_rows is not None:
            logits.masked_fill_(hidden_rows, -math.inf)
        # The softmax of a row with no key is NaN. Only those rows are cleared, so true NaNs stay.
        no_key = logits.amax(-1, keepdim=True) == -math.inf
        out.copy_(logits.softmax(-1).masked_fill_(no_key, 0))


def softmax_backward(scores_grad: Tensor, probs: Tensor, grad: Tensor, scale: float) -> None:
    for rows, grad_rows, out in row_blocks(probs, grad, scores_grad):
        rows = widen(rows)
        torch.mul(torch._softmax_backward_data(widen(grad_rows), rows, 1, rows.dtype), scale, out=out)
