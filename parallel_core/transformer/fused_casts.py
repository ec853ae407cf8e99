"""Decides where a norm or an activation hands the next linear its FP8 input, in place of its own result.

What passes between them then is a placeholder, so nobody else may be able to look: no hook, wrapper or compiler.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from parallel_core import _torch
from parallel_core import tensor_parallel as tp
from parallel_core.backends.fp8_fusion import GatedToFp8, NormToFp8
from parallel_core.backends.matmul import compute_dtype
from parallel_core.backends.native import NATIVE
from parallel_kernels.dispatch import apply
from parallel_kernels.fp8 import WIDEST_NORM

_LINEARS = (tp.ColumnParallelLinear, tp.RowParallelLinear)
_NORMS = (tp.SequenceParallelLayerNorm, tp.SequenceParallelRMSNorm)


def takes_casts(linear: Any) -> bool:
    """Whether `linear` is an FP8 layer whose input nobody else sees, and whose matmuls are whole."""
    return (
        type(linear) in _LINEARS
        and linear._backend.casts_to_fp8
        and linear._adapter is None
        and not _torch.may_compile()
        and _torch.runs_plainly(linear)
        and not (_gathers(linear) and any(linear._overlap))
    )


def _gathers(linear: Any) -> bool:
    return linear.sequence_parallel and linear.group.size > 1


def _is_castable(x: Tensor) -> bool:
    return type(x) is Tensor and x.dtype in (torch.bfloat16, torch.float16, torch.float32) and x.numel() > 0


def _keeps_transpose(linear: Any, selective: bool) -> bool:
    """Selective recompute makes the transposed input in backward, from what the norm or the activation keeps."""
    return not selective and torch.is_grad_enabled() and linear.weight.requires_grad


def norm_for(
    linear: Any, norm: Any, x: Tensor, residual: Tensor | None, dtype: torch.dtype, selective: bool
) -> tuple[Tensor, Tensor] | None:
    """A placeholder for `norm(x + residual)`, and the sum; or `None` if the norm must write its result."""
    plain = type(norm) in _NORMS and norm._backend is NATIVE and _torch.runs_plainly(norm)
    if not plain or _gathers(linear) or not _is_castable(x) or norm.hidden > WIDEST_NORM:
        return None
    norm._check_width(x, norm.hidden)
    if residual is not None and (residual.dtype, residual.shape) != (x.dtype, x.shape):
        return None
    center = type(norm) is tp.SequenceParallelLayerNorm
    weight, bias = norm._affine() if center else (norm._with_grad_reduction("weight"), None)
    settings = dtype, linear._backend.recipe, _keeps_transpose(linear, selective)
    result = apply(NormToFp8, x, residual, weight, bias, float(norm.eps), center, norm._one_plus, *settings)
    return (result, x) if residual is None else result


def activation_for(down: Any, up: Any, x: Tensor, activation: str, selective: bool) -> Tensor | None:
    """A placeholder for the gated activation of `x`, which `up` made; or `None` if it must be written."""
    if activation == "relu" or not _is_castable(x) or compute_dtype(x) != x.dtype:
        return None
    recipe = down._backend.recipe
    # A bias's gradient is a sum of the gradient's own values.
    whole = takes_casts(up) and up._backend.recipe == recipe and up.bias is None and not up.gather_output
    layouts = (True, up.weight.requires_grad) if whole else None
    return apply(GatedToFp8, x, activation, recipe, _keeps_transpose(down, selective), layouts)
