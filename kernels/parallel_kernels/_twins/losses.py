"""The twins of `parallel_kernels.losses`."""

import math

from torch import Tensor

from parallel_kernels._twins.blocks import row_blocks, widen
from parallel_kernels.rows import as_rows


def _local_targets(target: Tensor, start: int, classes: int) -> tuple[Tensor, Tensor]:
    """Each row's target as a column that is safe to index, and whether the target really is there."""
    local = target[:, None].long() - start
    column = local.clamp(0, classes - 1)
    return column, column == local


def _transformed(logits: Tensor, logit_scale: float, softcap: float) -> Tensor:
    logits = widen(logits)
    if softcap:
        return (logits * (logit_scale / softcap)).tanh_().mul_(softcap)
    return logits if logit_scale == 1 else logits * logit_scale


def logits_statistics(
    statistics: Tensor,
    logits: Tensor,
    target: Tensor,
    start: int,
    _ignore_index: int,
    with_sum: bool,
    logit_scale: float,
    softcap: float,
) -> None:
    logits = as_rows(logits)
    statistics.zero_()
    if logits.shape[1] == 0:
        statistics[:, 0] = -math.inf
        return
    column, here = _local_targets(target, start, logits.shape[1])
    statistics[:, 1:2] = _transformed(logits.gather(1, column), logit_scale, softcap).where(here, 0)
    for rows, out in row_blocks(logits, statistics):
        rows = _transformed(rows, logit_scale, softcap)
        out[:, 0] = rows.logsumexp(1)
        if with_sum:
            out[:, 2] = rows.sum(1)


def logits_gradient(
    logits_grad: Tensor,
    logits: Tensor,
    target: Tensor,
    lse: Tensor,
    scales: Tensor,
    start: int,
    total: int,
    smoothing: float,
    z_loss: float,
    logit_scale: float,
    softcap: float,
) -> None:
    if logits.numel() == 0:
        return
    column, here = _local_targets(target, start, logits.shape[-1])
    scales, unused = scales[:, None], scales[:, None] == 0
    if logit_scale != 1:
        scales = scales * logit_scale
    prob_scales = (scales * (1 + 2 * z_loss * lse[:, None])).masked_fill_(unused, 0)
    target_terms = (scales * (smoothing - 1)).mul_(here)
    shifts = lse[:, None].masked_fill(unused, math.inf)
    blocks = row_blocks(logits, logits_grad, shifts, prob_scales, scales, column, target_terms)
    for rows, out, shift, prob_scale, scale, target_column, target_term in blocks:
        if softcap or logit_scale != 1:
            rows = _transformed(rows, logit_scale, softcap)
        result = (rows - shift).exp_().mul_(prob_scale)
        if smoothing:
            result.sub_(scale, alpha=smoothing / total)
        result.scatter_add_(1, target_column, target_term)
        if softcap:
            result.addcmul_(result, rows.square_(), value=-1 / softcap**2)
        out.copy_(result)
        del result, rows  # Or the next block's would exist beside it.
