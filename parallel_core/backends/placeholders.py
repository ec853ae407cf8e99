"""Tensors that stand, for autograd, in the place of a matrix which exists only in FP8."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parallel_core import _torch
from parallel_kernels import fp8


class Quantized(NamedTuple):
    """A matrix in FP8, with the number of rows and the type that it had."""

    cast: fp8.Cast
    rows: int
    dtype: torch.dtype


class Precast(NamedTuple):
    """What a placeholder stands for. From `source` and `maxima`, a layout that is missing can be made later."""

    quantized: Quantized
    source: fp8.Source | None = None
    maxima: Tensor | None = None


@_torch.disable_dynamo
def _eagerly(function: Callable[..., Any], *args: Any) -> Any:
    """An eager forward's backward may be called from compiled code, whose graphs would lose what a tensor carries."""
    return function(*args)


@functools.cache
def _nan(device: torch.device, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):  # Views of an inference tensor do not know their base.
        return torch.full((), torch.nan, device=device, dtype=dtype)


def placeholder(shape: Sequence[int], device: torch.device, precast: Precast) -> Tensor:
    """It takes no memory and no launch. Its elements are NaN, so that any other reader's mistake is plain."""
    if _torch.may_compile():
        return _eagerly(placeholder, shape, device, precast)
    base = _nan(device, precast.quantized.dtype).detach()
    base._precast = precast  # type: ignore[attr-defined]
    return base.expand(shape)


def precast_of(x: Tensor) -> Precast | None:
    """What `x` stands for, if it is a placeholder or a reshaped one."""
    if _torch.may_compile():
        return _eagerly(precast_of, x)
    return getattr(x._base, "_precast", None)
