"""Checks and reads where packed documents end."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from parallel_core import _torch
from parallel_core._devices import HOST, capturing, host_list, on_host
from parallel_core.errors import InputError
from parallel_kernels.checks import check_values


def read_bounds(cu_seqlens: Tensor | Sequence[int], shape: tuple[int, int] | None) -> list[int]:
    """Check `cu_seqlens`, against the (batch, seq) that it counts through if there is one."""
    bounds = host_list(cu_seqlens) if isinstance(cu_seqlens, Tensor) else list(cu_seqlens)
    if (
        not isinstance(bounds, list)
        or len(bounds) < (1 if shape is not None and shape[0] == 0 else 2)
        or not all(hasattr(bound, "__index__") for bound in bounds)
        or bounds[0] != 0
        or any(end < start for start, end in pairwise(bounds))
    ):
        raise InputError(
            f"cu_seqlens must be integers that start at 0 and never fall, as in [0, 5, 12]: {bounds}."
        )
    if shape is not None and shape[1]:
        batch, length = shape
        if bounds[-1] != batch * length or not set(range(0, batch * length, length)) <= set(bounds):
            raise InputError(
                f"cu_seqlens counts through all {batch} rows of {length} tokens, so it must hold every multiple "
                f"of {length} and end at {batch * length}, but is {bounds}."
            )
    return [int(bound) for bound in bounds]


def checked_bounds(cu_seqlens: Tensor | Sequence[int], shape: tuple[int, int] | None) -> Tensor | None:
    """An int64 copy of `cu_seqlens`, where it was; `None` if it holds no sequence. It waits for no device."""
    if isinstance(cu_seqlens, Tensor) and torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(checked_bounds)(cu_seqlens, shape)
    if isinstance(cu_seqlens, Tensor) and not on_host(cu_seqlens):
        return _checked_on_device(cu_seqlens, shape)
    bounds = read_bounds(cu_seqlens, shape)
    return of_any_size(torch.tensor(bounds, device=HOST)) if len(bounds) > 1 else None


def _checked_on_device(bounds: Tensor, shape: tuple[int, int] | None) -> Tensor | None:
    rows, length = shape or (1, 0)
    if bounds.ndim != 1 or bounds.shape[0] < (2 if rows else 1) or bounds.is_floating_point():
        raise InputError(
            f"cu_seqlens must be integers that start at 0 and never fall, as in [0, 5, 12], but is {bounds.dtype} "
            f"{list(bounds.shape)}."
        )
    if not rows:
        return None
    bounds = bounds.to(torch.int64, copy=True)
    valid = (bounds[0] == 0) & (bounds.diff() >= 0).all()
    if length:
        ends = torch.arange(rows + 1, device=bounds.device) * length
        valid = valid & (bounds[-1] == rows * length) & (ends[:, None] == bounds).any(1).all()
    check_values(valid, "cu_seqlens must start at 0, never fall, and hold the end of every row.")
    return of_any_size(bounds)


def is_per_token(values: Tensor, tokens: tuple[int, ...]) -> bool:
    """Whether `values` has the shape of the tokens, or is one row that serves all."""
    # Not `in`: before torch 2.14, the compiler never finds a fixed size among symbolic ones.
    shape, length = tuple(values.shape), tokens[-1]
    return shape == tokens or shape == (length,) or shape == (1, length)


def bounds_of_positions(positions: Tensor) -> Tensor | None:
    """`cu_seqlens` on the host for `[batch, seq]` positions, or `None` if each row is one document.

    Positions on a device are read. With no count of the documents, kernels would have to allow one for each token.
    """
    if positions.is_meta or not positions.numel():
        return None
    return _traced_bounds(positions) if torch.compiler.is_compiling() else _read_positions(positions)


def _read_positions(positions: Tensor) -> Tensor | None:
    begins = positions.diff() != 1
    if capturing() and not on_host(begins):
        check_values(~begins.any(), "In a CUDA graph, packed documents need cu_seqlens.")
        return None
    flags = _torch.uncounted_numpy(begins) if on_host(begins) else begins.cpu().numpy()
    if not flags.any():
        return None
    starts = np.flatnonzero(np.pad(flags, ((0, 0), (1, 0)), constant_values=True))
    return of_any_size(torch.from_numpy(np.append(starts, positions.numel())))


@torch.library.custom_op("parallel_core::bounds_of_positions", mutates_args=())
def _traced_bounds(positions: Tensor) -> Tensor:
    bounds = _read_positions(positions)
    return (
        torch.arange(0, positions.numel() + 1, positions.shape[1], device=HOST) if bounds is None else bounds
    )


@_traced_bounds.register_fake
def _(positions: Tensor) -> Tensor:
    count = torch.library.get_ctx().new_dynamic_size(min=2)
    return torch.empty(count, dtype=torch.int64, device=HOST)


def of_any_size(x: Tensor) -> Tensor:
    """Tell `torch.compile`, if it is in use, that the number of documents will change."""
    if x.ndim == 1:
        _torch.mark_dynamic(x, 0)
    return x
