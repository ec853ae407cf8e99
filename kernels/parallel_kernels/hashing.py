"""SplitMix64 (Steele, Lea and Flood, 2014) on int64 tensors, whose products wrap as uint64's do."""

import torch
from torch import Tensor

INCREMENT = 0x9E3779B97F4A7C15 - 2**64
FIRST_MULTIPLIER = 0xBF58476D1CE4E5B9 - 2**64
SECOND_MULTIPLIER = 0x94D049BB133111EB - 2**64


def mix64(x: Tensor) -> Tensor:
    """The SplitMix64 finaliser of each element, in a new tensor. It is a bijection, and maps 0 to 0."""
    x = _xor_shift(x, 30).mul_(FIRST_MULTIPLIER)
    x = _xor_shift(x, 27).mul_(SECOND_MULTIPLIER)
    return _xor_shift(x, 31)


def _xor_shift(x: Tensor, bits: int) -> Tensor:
    # torch shifts the sign in; the mask takes it out again.
    return torch.bitwise_right_shift(x, bits).bitwise_and_((1 << (64 - bits)) - 1).bitwise_xor_(x)
