"""Calls a pipeline's `loss_fn`, which sees whole outputs under context parallelism, and takes this rank's share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from parallel_core.comm.group import Group
from parallel_core.comm.turns import let_other_pass_finish
from parallel_core.models.output import ModelOutput
from parallel_core.models.whole_outputs import dividing_loss, leave_model
from parallel_kernels.rows import wide_dtype


def own_loss(model: Any, loss_fn: Callable[..., Any], output: ModelOutput, microbatch: Any) -> Any:
    """`loss_fn(output, microbatch)`, in shares that add up over cp to what one process would get.

    Every cp rank computes the whole loss and keeps 1/cp of it, which is right for any weights that `loss_fn` uses
    itself. The model's backward keeps only this rank's tokens, so there the 1/cp is undone.
    """
    let_other_pass_finish()  # `loss_fn` may put the model in eval mode, and call it.
    group = model.mesh.cp
    if group.size == 1:
        return loss_fn(output, microbatch)
    with dividing_loss():  # `loss_fn` may call this model again, or another.
        result = loss_fn(leave_model(model, output), microbatch)
    if isinstance(result, Mapping):
        return {name: _share(value, group) for name, value in result.items()}
    if type(result) in (list, tuple):
        return type(result)(_share(value, group) for value in result)
    return _share(result, group)


def _share(value: Any, group: Group) -> Any:
    """A step sums every tensor. `evaluate` returns them, so there only scalars are shares, and predictions whole."""
    if isinstance(value, Tensor) and (torch.is_grad_enabled() or not value.ndim):
        if value.is_floating_point():
            return value.to(wide_dtype(value)) / group.size
        return (value.long() + (group.size - 1 - group.rank)) // group.size
    if isinstance(value, Integral):
        return (int(value) + (group.size - 1 - group.rank)) // group.size
    return float(value) / group.size if isinstance(value, Real) else value
