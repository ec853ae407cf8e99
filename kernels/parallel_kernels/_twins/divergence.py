"""The twins of `parallel_kernels.divergence`."""

import math

from torch import Tensor

from parallel_kernels._twins.losses import transformed
from parallel_kernels.blocks import row_blocks


def divergence_statistics(
    statistics: Tensor,
    logits: Tensor,
    teacher_logits: Tensor,
    _mask: Tensor,
    logit_scale: float,
    softcap: float,
    teacher_scale: float,
    teacher_softcap: float,
) -> None:
    if logits.shape[-1] == 0:
        statistics.fill_(-math.inf)[:, 2] = 0
        return
    for rows, teacher, out in row_blocks(logits, teacher_logits, statistics, copies=4):
        rows = transformed(rows, logit_scale, softcap)
        teacher = transformed(teacher.to(out.dtype), teacher_scale, teacher_softcap)
        out[:, 0], out[:, 1] = rows.logsumexp(1), teacher.logsumexp(1)
        gaps = (teacher - rows).masked_fill_(teacher == -math.inf, 0)
        del rows
        out[:, 2] = gaps.mul_((teacher - out[:, 1:2]).exp_()).sum(1)
        del gaps, teacher  # Or the next block's would exist beside them.


def divergence_gradient(
    logits_grad: Tensor,
    logits: Tensor,
    teacher_logits: Tensor,
    lse: Tensor,
    scales: Tensor,
    logit_scale: float,
    softcap: float,
    teacher_scale: float,
    teacher_softcap: float,
) -> None:
    if logits.numel() == 0:
        return
    scales = scales[:, None] * logit_scale
    for rows, teacher, out, shifts, scale in row_blocks(
        logits, teacher_logits, logits_grad, lse, scales, copies=4
    ):
        teacher = (transformed(teacher.to(lse.dtype), teacher_scale, teacher_softcap) - shifts[:, 1:]).exp_()
        rows = transformed(rows, logit_scale, softcap)
        result = (rows - shifts[:, :1]).exp_().sub_(teacher).mul_(scale)
        if softcap:
            result.addcmul_(result, rows.square_(), value=-1 / softcap**2)
        out.copy_(result.masked_fill_(scale == 0, 0))
        del result, rows, teacher
