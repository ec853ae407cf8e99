"""The smallest launch, which shows whether Triton works on a device at all."""

import torch
import triton
import triton.language as tl

from parallel_kernels._triton.launch import launch


@triton.jit
def _touch(OUT: tl.tensor) -> None:
    tl.store(OUT, 1.0)


def try_launch(device: torch.device) -> None:
    """Raises whatever keeps Triton from building or launching a kernel."""
    launch(_touch, 1, torch.empty(1, dtype=torch.float32, device=device))
