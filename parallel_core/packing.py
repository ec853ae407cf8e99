"""Reads where packed documents end."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor

from parallel_core.comm.host_syncs import host_list
from parallel_core.errors import InputError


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
