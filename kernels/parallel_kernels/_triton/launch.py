"""Launch settings, and the one function through which every kernel is launched.

Settings are computed from the shape and the device, never autotuned: the first call costs one compilation,
and the order of every sum is the same in each run.
"""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from parallel_kernels.hardware import capabilities
from parallel_kernels.rows import as_rows

# Sixteen 16-bit elements are two 128-bit loads for each tensor that a thread reads.
_ELEMENTS_PER_THREAD = 16
# With this many threads on a multiprocessor, each may use 128 registers.
_MAX_THREADS = 512
_MAX_STAGES = 3


def power_of_two(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << max(0, n - 1).bit_length()


def warps_for(device: torch.device, elements: int) -> int:
    """The warps of a program that holds this many elements at a time."""
    return max(1, min(elements // _ELEMENTS_PER_THREAD, _MAX_THREADS) // capabilities(device).warp_size)


class Tiling(NamedTuple):
    """A `[rows, width]` problem cut into tiles. Its kernels find their place with `tiles.locate`."""

    device: torch.device
    rows: int
    width: int
    tile_rows: int
    tile_cols: int

    @classmethod
    def of_rows(cls, x: Tensor, *, max_cols: int, elements: int = 2048) -> "Tiling":
        """Tiles of whole rows, or of `max_cols` columns where the rows are wider than that."""
        cols = min(power_of_two(x.shape[-1]), max_cols)
        return cls(x.device, x.numel() // x.shape[-1], x.shape[-1], max(1, elements // cols), cols)

    @classmethod
    def of_elements(cls, x: Tensor, *, max_cols: int = 2048) -> "Tiling":
        """Tiles for a kernel with no sum along the row. They divide the width where that leaves them wide."""
        divisor = x.shape[-1] & -x.shape[-1]
        return cls.of_rows(x, max_cols=min(max_cols, max(divisor, 256)))

    @property
    def whole_rows(self) -> bool:
        return self.width <= self.tile_cols

    @property
    def row_tiles(self) -> int:
        return -(-self.rows // self.tile_rows)

    @property
    def col_tiles(self) -> int:
        return -(-self.width // self.tile_cols)

    @property
    def warps(self) -> int:
        return warps_for(self.device, self.tile_rows * self.tile_cols)

    def resident_groups(self) -> int:
        """How many programs for each column tile fill the device once, when each loops over its rows."""
        programs = capabilities(self.device).processors * self._programs_per_processor()
        return max(1, min(self.row_tiles, programs // self.col_tiles))

    def stages(self, *streams: Tensor | None) -> int:
        """The pipeline depth of such a loop: the tiles of `streams` that shared memory can hold, plus one."""
        tile_bytes = self.tile_rows * self.tile_cols * sum(x.itemsize for x in streams if x is not None)
        # The last quarter is left for reductions and changes of layout.
        budget = capabilities(self.device).shared_bytes * 3 // 4 // self._programs_per_processor()
        return min(_MAX_STAGES, 1 + budget // tile_bytes)

    def launch(self, kernel: Any, *args: Any, programs: int | None = None, **constants: Any) -> None:
        """Run a kernel whose arguments go on with `rows, width, ROWS, COLS`: by default, once for each tile."""
        constants.setdefault("num_warps", self.warps)
        launch(
            kernel,
            self.row_tiles * self.col_tiles if programs is None else programs,
            *args,
            self.rows,
            self.width,
            ROWS=self.tile_rows,
            COLS=self.tile_cols,
            **constants,
        )

    def _programs_per_processor(self) -> int:
        return _MAX_THREADS // (self.warps * capabilities(self.device).warp_size)


def launch(kernel: triton.JITFunction, programs: int, first: Tensor, *args: Any, **constants: Any) -> None:
    """Run a kernel on the device of its first argument, which need not be the current one."""
    if capabilities(first.device).gpu and first.get_device() != torch.cuda.current_device():
        with torch.cuda.device(first.device):
            kernel[(programs,)](first, *args, **constants)
    else:
        kernel[(programs,)](first, *args, **constants)


def dense_last(x: Tensor) -> Tensor:
    """`x` with a last stride of 1: a copy only if it has another."""
    return x if x.stride(-1) == 1 or x.shape[-1] == 1 else x.contiguous()


def strided_rows(x: Tensor | None) -> tuple[Tensor | None, int]:
    """The pointer and the row stride with which a kernel reads `x`."""
    if x is None:
        return None, 0
    if x.is_contiguous():
        return x, x.shape[-1]
    x = dense_last(as_rows(x))
    return x, x.stride(0)


def strided_grid(x: Tensor | None, shape: tuple[int, ...]) -> tuple[Tensor | None, tuple[int, ...]]:
    """The pointer and three strides with which a kernel reads `x`, broadcast to `shape` and seen as 4-D."""
    if x is None:
        return None, (0, 0, 0)
    x = dense_last(x.expand(*x.shape[:-1], shape[-1])).expand(shape)
    x = x.flatten(0, -4) if x.ndim > 4 else x[(None,) * (4 - x.ndim)]
    # The stride of a single element is arbitrary, and an odd one would cost the kernel its wide loads.
    return x, tuple(x.stride(dim) if x.shape[dim] > 1 else 0 for dim in range(3))


def vector(x: Tensor | None) -> Tensor | None:
    """The pointer with which a kernel reads a weight or a bias."""
    return None if x is None else x.contiguous()
