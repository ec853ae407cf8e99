"""The twins of `parallel_kernels.losses`."""

import math

from torch import Tensor

from parallel_kernels.blocks import row_blocks, widen
from parallel_kernels.rows import as_rows

# Its exponential is 0 in float64 too. Unlike -inf, it gives 0 when it is multiplied by that.
LEAST_LOG = -1000.0


def _local_targets(target: Tensor, start: int, classes: int) -> tuple[Tensor, Tensor]:
    """Each row's target as a column that is safe to index, and whether the target really is there."""
    local = target[:, None].long() - start
    column = local.clamp(0, classes - 1)
    return column, column == local


def transformed(logits: Tensor, logit_scale: float, softcap: float) -> Tensor:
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
    with_entropy: bool,
    logit_scale: float,
    softcap: float,
) -> None:
    logits = as_rows(logits)
    statistics.zero_()
    if logits.shape[1] == 0:
        statistics[:, 0] = -math.inf
        return
    column, here = _local_targets(target, start, logits.shape[1])
    statistics[:, 1:2] = transformed(logits.gather(1, column), logit_scale, softcap).where(here, 0)
    for rows, out in row_blocks(logits, statistics, copies=3 if with_entropy else 1):
        rows = transformed(rows, logit_scale, softcap)
        out[:, 0] = rows.logsumexp(1)
        if with_sum:
            out[:, 2] = rows.sum(1)
        if with_entropy:
            logs = rows.log_softmax(1).clamp_(min=LEAST_LOG)
            out[:, 3] = -logs.exp().mul_(logs).sum(1)
            del logs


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
    if logit_scale != 1:
        scales = scales * logit_scale
    if scales.ndim == 2:
        unused, (on_prob, on_log, on_target, on_each) = (scales == 0).all(1, True), scales.split(1, 1)
    else:
        scales, unused = scales[:, None], scales[:, None] == 0
        on_prob, on_log = (scales * (1 + 2 * z_loss * lse[:, None])).masked_fill_(unused, 0), None
        on_target, on_each = scales * (1 - smoothing), scales * (smoothing / total) if smoothing else None
    terms = on_prob, on_log, -on_target * here, on_each
    blocks = row_blocks(
        logits,
        logits_grad,
        lse[:, None].masked_fill(unused, math.inf),
        column,
        *terms,
        copies=1 if on_log is None else 3,
    )
    for rows, out, shift, target_column, prob_term, log_term, target_term, each_term in blocks:
        if softcap or logit_scale != 1:
            rows = transformed(rows, logit_scale, softcap)
        result = rows - shift
        factor = prob_term if log_term is None else result.clamp(min=LEAST_LOG).mul_(log_term).add_(prob_term)
        result.exp_().mul_(factor)
        if smoothing:
            result.sub_(each_term)
        result.scatter_add_(1, target_column, target_term)
        if softcap:
            result.addcmul_(result, rows.square_(), value=-1 / softcap**2)
        out.copy_(result)
        del result, rows, factor  # Or the next block's would exist beside it.
