"""What the fused kernels have in common: their demands on memory, and their random state."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_core._devices import seeded
from parallel_core.attention.blocks import Block
from parallel_core.attention.call import Call

ALIGNMENT = 8  # Elements in the 16 bytes that a GPU's kernels load at a time.


def is_aligned(x: Tensor, multiple: int = ALIGNMENT) -> bool:
    strides = x.stride()
    return strides[-1] == 1 and math.gcd(x.storage_offset(), *strides[:-1]) % multiple == 0


def widened(x: Tensor, width: int, multiple: int = ALIGNMENT) -> Tensor:
    """`x` with zeros up to `width` features, and aligned rows. It is copied only where it has to be."""
    if x.shape[-1] != width:
        x = F.pad(x, (0, width - x.shape[-1]))
    return x if is_aligned(x, multiple) else x.clone(memory_format=torch.contiguous_format)


def narrowed(x: Tensor, width: int) -> Tensor:
    """The inverse of `widened`."""
    return x if x.shape[-1] == width else x[..., :width]


def enabled(switch: Callable[[], bool], call: Call) -> bool:
    """Whether `torch.nn.attention.sdpa_kernel` allows a kernel.

    Calls with dropout do not ask. That context often covers forward and not backward, which must draw the same mask.
    """
    return call.dropout is not None or switch()


def random_stream(
    device: torch.device, block: Block, call: Call, part: int = 0
) -> AbstractContextManager[Any]:
    """A context in which a kernel's dropout draws from our seed, and not from the state of torch's generator."""
    return nullcontext() if call.dropout is None else seeded([device], call.dropout.seed(block, part))
