"""Says how two tensors differ, in a way that points at the cause."""

from __future__ import annotations

import torch
from torch import Tensor

DEFAULT_TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def largest(tensor: Tensor) -> float:
    """The largest finite magnitude."""
    return float(tensor.detach().double().nan_to_num(0, 0, 0).abs().max()) if tensor.numel() else 0.0


def difference(actual: Tensor, expected: Tensor, allowed: float) -> str | None:
    """A phrase about the difference, or `None` if no element is off by more than `allowed`."""
    if actual.shape != expected.shape:
        return f"has shape {tuple(actual.shape)}, and {tuple(expected.shape)} in one process"
    got, wanted = actual.detach().cpu().double().flatten(), expected.detach().cpu().double().flatten()
    if got.isnan().any() or wanted.isnan().any():
        return f"holds {int(got.isnan().sum())} NaNs, and {int(wanted.isnan().sum())} in one process"
    error = torch.where(got == wanted, 0, got - wanted).abs()
    if not got.numel() or error.max() <= allowed:
        return None
    off = f"off by up to {float(error.max()):.3g} where {allowed:.3g} is allowed"
    if not wanted.any():
        return f"is {off}; it is zero in one process"
    factor = float(got @ wanted / (wanted @ wanted))
    if (got - factor * wanted).norm() <= 0.05 * error.norm():
        return f"is {factor:.4g} times that of one process: {off}"
    ratio = float(got.norm() / wanted.norm())
    return f"is {off}; its norm is {ratio:.4g} times that of one process, and no single factor explains it"
