"""Host memory that a GPU can copy into at full speed, and that goes back to the system when it is dropped."""

from __future__ import annotations

import mmap
import weakref

import torch
from torch import Tensor

from parallel_core import _devices as devices
from parallel_core.errors import CheckpointError

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for all the GPUs of the process.


class StagingMemory:
    """Ordinary memory, pinned in place for as long as this object lives.

    torch's pinned allocator rounds a size up to a power of two, and keeps every block that is freed.
    """

    def __init__(self, size: int, *, pinned: bool) -> None:
        # CUDA pins whole pages, and refuses one that is pinned already as part of a neighbour.
        size += -size % mmap.PAGESIZE
        block = torch.empty(size + mmap.PAGESIZE, dtype=torch.uint8, device=devices.HOST)
        self.bytes = block[-block.data_ptr() % mmap.PAGESIZE :][:size]
        if pinned and size and torch.cuda.is_initialized():
            if error := int(torch.cuda.cudart().cudaHostRegister(self.bytes.data_ptr(), size, _PORTABLE)):
                raise CheckpointError(
                    f"CUDA could not pin {size:,} bytes of host memory for a background save (error {error}). "
                    "Free some, or use dist_checkpointing.save, which needs no copy of the whole state."
                )
            weakref.finalize(self, _unpin, self.bytes).atexit = False


def _unpin(memory: Tensor) -> None:
    """It takes the tensor and not its address, so that the memory is not freed first."""
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
