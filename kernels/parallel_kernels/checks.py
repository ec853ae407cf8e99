"""Checks of arguments. None of them makes the host wait for a GPU."""

import math
from collections.abc import Callable, Sequence
from typing import TypeGuard

import torch
from torch import Tensor

from parallel_kernels.errors import ConfigError, InputError

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_values(valid: Tensor, message: str, explain: Callable[[], str] | None = None) -> None:
    """Require a boolean scalar to be true. On a GPU a false one trips a device-side assertion later.

    On the host it raises `InputError` at once, with what `explain` says, which may read the values, or `message`.
    """
    try:
        torch._assert_async(valid, message)
    except RuntimeError:
        if not valid.is_cpu:
            raise
        raise InputError(message if explain is None else explain()) from None


def check_ids(
    ids: Tensor,
    size: int,
    *,
    what: str,
    ignore_index: int | None = None,
    advice: str = "Check that the vocabulary size fits the tokenizer.",
) -> None:
    """Require every id to be in `range(size)` or equal to `ignore_index`.

    On CPU a bad id raises `InputError` at once. On a GPU it trips a device-side assertion later, so the
    caller must still mask or clamp the ids before it indexes with them.

    Args:
        ids: An int64 or int32 tensor.
        size: The number of valid ids.
        what: The name of the argument, for the message.
        ignore_index: One more value that is allowed.
        advice: What the message tells the user to do.
    """
    if ids.dtype not in (torch.int64, torch.int32):
        raise InputError(
            f"{what} has dtype {ids.dtype}; ids must be int64 or int32. Convert it with .long()."
        )
    valid = (ids >= 0) & (ids < size)
    if ignore_index is not None:
        valid = valid | (ids == ignore_index)

    def explain() -> str:
        bad = (~valid).nonzero()
        first = bad[0].tolist()
        ignored = "" if ignore_index is None else f", or {ignore_index} to be ignored"
        return (
            f"{what} holds {ids[tuple(first)].item()} at index {first} ({len(bad):,} out of range in all). "
            f"Ids must be from 0 to {size - 1}{ignored}. {advice}"
        )

    check_values(valid.all(), f"{what} holds an id out of range", explain)


def check_number(value: object, *, what: str, zero: bool = False) -> None:
    """Require a finite number above 0, or with `zero` from 0 up. NumPy's narrow ones suit neither JSON nor graphs."""
    if not (_is_number(value) and (value >= 0 if zero else value > 0) and value < math.inf):
        wanted = "a finite number from 0 up" if zero else "a positive, finite number"
        raise ConfigError(f"{what} must be {wanted}, as a Python int or float, but is {value!r}.")


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float | torch.SymFloat) and not isinstance(value, bool)


def check_fraction(value: float, *, what: str) -> None:
    """Require a number from 0 to 1."""
    if not 0.0 <= value <= 1.0:
        raise ConfigError(f"{what} is {value}. Use a number from 0 to 1.")


def check_floats(x: Tensor, *, what: str, dims: int = 1) -> None:
    """Require a floating-point tensor of at least `dims` dimensions."""
    if x.dtype not in FLOATS:
        raise InputError(f"{what} has dtype {x.dtype}. Convert it to float32, bfloat16, float16 or float64.")
    if x.ndim < dims:
        raise InputError(f"{what} has shape {list(x.shape)}, and needs at least {dims} dimension(s).")


def check_operand(
    operand: Tensor | None,
    shape: Sequence[int],
    x: Tensor,
    *,
    what: str,
    dtypes: Sequence[torch.dtype] = FLOATS,
    broadcast: bool = False,
) -> None:
    """Require `operand`, if given, to be on the device of `x`, with `shape` or one that broadcasts to it."""
    if operand is None:
        return
    if operand.dtype not in dtypes:
        raise InputError(f"{what} has dtype {operand.dtype}. Convert it to {' or '.join(map(str, dtypes))}.")
    if operand.device != x.device:
        raise InputError(f"{what} is on {operand.device}, but the input is on {x.device}. Move it there.")
    if not (_broadcasts(operand.shape, shape) if broadcast else operand.shape == tuple(shape)):
        raise InputError(
            f"{what} has shape {list(operand.shape)}. With an input of shape {list(x.shape)} it must "
            f"{'broadcast to' if broadcast else 'have shape'} {list(shape)}."
        )


def _broadcasts(given: Sequence[int], shape: Sequence[int]) -> bool:
    extra = len(shape) - len(given)
    return extra >= 0 and all(size == shape[extra + i] or size == 1 for i, size in enumerate(given))
