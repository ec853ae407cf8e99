"""Keeps a conversion of weights from turning a number into infinity."""

import torch
from torch import Tensor

from parallel_core.errors import ConfigError, ParallelCoreError


def require_range(
    name: str, values: Tensor, dtype: torch.dtype | None, error: type[ParallelCoreError] = ConfigError
) -> None:
    """Raise if a finite element of `values` lies outside `dtype`. Only a conversion that could do so reads them."""
    if dtype is None or not (values.is_floating_point() and dtype.is_floating_point and values.itemsize > 1):
        return
    most = torch.finfo(dtype).max
    if 2 * most >= torch.finfo(values.dtype).max or not values.numel():
        return
    values = values.detach()
    if not all(abs(float(x)) <= most for x in values.aminmax()):
        largest = float(values.nan_to_num(0, 0, 0).abs().max())
        if largest > most:
            raise error(
                f"{name} has a value of size {largest:.3g}, and {dtype} ends at {most:g}. Use a wider type."
            )
