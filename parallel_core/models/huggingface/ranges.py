"""Of the types that weights are stored in, only fp16 can turn a real weight into infinity."""

import torch
from torch import Tensor

from parallel_core.errors import ConfigError


def require_range(name: str, values: Tensor, dtype: torch.dtype | None) -> None:
    if (
        dtype != torch.float16
        or values.dtype == dtype
        or not values.is_floating_point()
        or not values.numel()
    ):
        return
    largest = values.amax().maximum(-values.amin())
    if largest.isfinite() and largest.to(dtype).isinf():
        raise ConfigError(
            f"{name} has a value of size {float(largest):.3g}, and float16 ends at 65,504. Use "
            "dtype=torch.bfloat16 or torch.float32."
        )
