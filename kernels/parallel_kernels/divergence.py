"""KL(teacher || student), over a whole vocabulary or one rank's share of it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parallel_kernels.dispatch import Kernel
from parallel_kernels.objective import mixture, reduced
from parallel_kernels.rows import wide_dtype


class Divergence(NamedTuple):
    """The `Objective` of distillation. Its `target` is a boolean mask, so the value to ignore is 0."""

    total: int
    logit_scale: float
    softcap: float
    teacher_scale: float
    teacher_softcap: float
    reduction: str
    ignore_index: int

    def columns(self) -> int:
        return 3

    def is_scalar(self) -> bool:
        return self.reduction != "none"

    def statistics(self, backend: str, logits: Sequence[Tensor], target: Tensor) -> Tensor:
        return divergence_statistics(backend, *logits, target, *self._transforms())

    def merge(self, gathered: Tensor) -> Tensor:
        lse = gathered[..., :2].logsumexp(0)
        return torch.cat([lse, mixture(gathered[..., 1:2] - lse[:, 1:], gathered[..., 2:])], -1)

    def results(self, statistics: Tensor, target: Tensor) -> tuple[Tensor, ...]:
        lse, teacher_lse, gap = statistics.unbind(-1)
        return (reduced(self, gap + (lse - teacher_lse), target),)

    def saved(self, statistics: Tensor) -> Tensor:
        return statistics[:, :2].contiguous()

    def upstream(self, grads: Sequence[Tensor], _saved: Tensor, _target: Tensor, /) -> Tensor:
        return grads[0].reshape(-1)

    def gradient(
        self, logits: Sequence[Tensor], _target: Tensor, saved: Tensor, scales: Tensor, /
    ) -> tuple[Kernel, tuple[Any, ...]]:
        return divergence_gradient, (*logits, saved, scales, *self._transforms())

    def _transforms(self) -> tuple[float, float, float, float]:
        return self.logit_scale, self.softcap, self.teacher_scale, self.teacher_softcap


@Kernel
def divergence_statistics(
    logits: Tensor,
    teacher_logits: Tensor,
    mask: Tensor,
    logit_scale: float,
    softcap: float,
    teacher_scale: float,
    teacher_softcap: float,
) -> Tensor:
    """For each row: the student's log-sum-exp, the teacher's, and the mean of the teacher's logit less the student's
    under the teacher's softmax.

    All are of the scaled and capped logits. `mask` is flat. The statistics of a row that it leaves out mean nothing.
    """
    return logits.new_empty(mask.shape[0], 3, dtype=wide_dtype(logits))


@Kernel
def divergence_gradient(
    logits: Tensor,
    teacher_logits: Tensor,
    lse: Tensor,
    scales: Tensor,
    logit_scale: float,
    softcap: float,
    teacher_scale: float,
    teacher_softcap: float,
) -> Tensor:
    """The gradient of the student's logits, which `fill` may write over them. `lse` is `[rows, 2]`."""
    return logits.new_empty(logits.shape)
