"""Random values as a pure function of a key and a position, so that no layout can change them."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from parallel_core.comm.group import Group
from parallel_core.comm.values import gather_values
from parallel_kernels.hashing import mix64

Init: TypeAlias = Callable[[Tensor], Tensor]
"""Maps float64 draws, uniform in (0, 1), to initial values, element by element."""

_GOLDEN = 0x9E3779B97F4A7C15 - 2**64  # splitmix64's increment, as a signed integer.


@dataclass(frozen=True)
class Normal:
    """Initial values from a normal distribution around 0."""

    std: float = 1.0

    def __call__(self, draws: Tensor) -> Tensor:
        return (2 * draws - 1).erfinv_().mul_(math.sqrt(2) * self.std)


@dataclass(frozen=True)
class Uniform:
    """Initial values spread evenly between `-bound` and `bound`."""

    bound: float

    def __call__(self, draws: Tensor) -> Tensor:
        return (2 * draws - 1).mul_(self.bound)


@dataclass(frozen=True)
class Constant:
    """One initial value for every element."""

    value: float

    def __call__(self, draws: Tensor) -> Tensor:
        return torch.full_like(draws, self.value)


def derive_key(seed: int, name: str) -> int:
    """The int64 key of the random stream called `name`."""
    digest = hashlib.blake2b(f"{seed}/{name}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def fold(key: Tensor | int, index: Tensor) -> Tensor:
    """64 random bits for each index of the stream `key`. They can serve as keys in their turn."""
    if not torch.compiler.is_compiling():
        return _fold(key, index)
    # Inductor would do this arithmetic on symbols, which do not wrap around at 64 bits.
    return _opaque_fold(key if isinstance(key, Tensor) else index.new_full((), key), index)


def _fold(key: Tensor | int, index: Tensor) -> Tensor:
    return mix64((index + 1) * _GOLDEN + key)


_opaque_fold = torch.library.custom_op(
    "parallel_core::fold", _fold, mutates_args=(), schema="(Tensor key, Tensor index) -> Tensor"
)
_opaque_fold.register_fake(_fold)


def uniform(key: Tensor | int, index: Tensor) -> Tensor:
    """A float64 in (0, 1) for each index."""
    return (fold(key, index) >> 12).double().add_(2**51 + 0.5).mul_(2.0**-52)


def draw_seed(shared_by: Group | None = None) -> int:
    """One draw from torch's default generator. With a group it is collective, and all get the first rank's."""
    seed = int(torch.randint(2**62, (), device="cpu"))
    return seed if shared_by is None else gather_values(seed, shared_by)[0]
