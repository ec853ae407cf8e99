"""Launch settings, and the one function through which every kernel is launched.

Settings are computed from the shape and the device, never autotuned: the first call costs one compilation,
and the order of every sum is the same in each run.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from parallel_kernels.hardware import Capabilities, capabilities
from parallel_kernels.rows import as_rows

# Sixteen 16-bit elements are two 128-bit loads for each tensor that a thread reads.
_ELEMENTS_PER_THREAD = 16
# With this many threads on a multiprocessor, each may use 128 registers.
_MAX_THREADS = 512
_MAX_STAGES = 3
_REMEMBERED = 4096  # Shapes that follow the data would otherwise fill the caches without end.
_PLAIN_ARGUMENTS = frozenset({int, float, str, type(None)})

_binaries: dict[tuple[Any, ...], tuple[Callable[..., None], list[Any], Callable[[int], int]]] = {}


def power_of_two(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << max(0, n - 1).bit_length()


def warps_for(device: torch.device, elements: int) -> int:
    """The warps of a program that holds this many elements at a time."""
    return max(1, min(elements // _ELEMENTS_PER_THREAD, _MAX_THREADS) // capabilities(device).warp_size)


class Tiling:
    """A `[rows, width]` problem cut into tiles. Its kernels find their place with `tiles.locate`."""

    def __init__(self, device: torch.device, rows: int, width: int, tile_rows: int, tile_cols: int) -> None:
        self.device, self.rows, self.width = device, rows, width
        self.tile_rows, self.tile_cols, self.whole_rows = tile_rows, tile_cols, width <= tile_cols
        self.row_tiles, self.col_tiles = -(-rows // tile_rows), -(-width // tile_cols)
        self._record, self.warps = capabilities(device), warps_for(device, tile_rows * tile_cols)
        self._programs_per_processor = _MAX_THREADS // (self.warps * self._record.warp_size)

    @staticmethod
    def of_rows(x: Tensor, *, max_cols: int, elements: int = 2048) -> "Tiling":
        """Tiles of whole rows, or of `max_cols` columns where the rows are wider than that."""
        device = x.device
        return _tiling(device, capabilities(device), x.shape, max_cols, elements)

    @staticmethod
    def of_elements(x: Tensor, *, max_cols: int = 2048) -> "Tiling":
        """Tiles for a kernel with no sum along the row. They divide the width where that leaves them wide."""
        width = x.shape[-1]
        return Tiling.of_rows(x, max_cols=min(max_cols, max(width & -width, 256)))

    def resident_groups(self) -> int:
        """How many programs for each column tile fill the device once, when each loops over its rows."""
        programs = self._record.processors * self._programs_per_processor
        return max(1, min(self.row_tiles, programs // self.col_tiles))

    def stages(self, *streams: Tensor | None) -> int:
        """The pipeline depth of such a loop: the tiles of `streams` that shared memory can hold, plus one."""
        tile_bytes = self.tile_rows * self.tile_cols * sum([x.itemsize for x in streams if x is not None])
        # The last quarter is left for reductions and changes of layout.
        budget = self._record.shared_bytes * 3 // 4 // self._programs_per_processor
        return min(_MAX_STAGES, 1 + budget // tile_bytes)

    def launch(self, kernel: Any, *args: Any, programs: int | None = None, **constants: Any) -> None:
        """Run a kernel whose arguments go on with `rows, width, ROWS, COLS`: by default, once for each tile."""
        constants = {"num_warps": self.warps, "ROWS": self.tile_rows, "COLS": self.tile_cols, **constants}
        programs = self.row_tiles * self.col_tiles if programs is None else programs
        _launch(kernel, programs, (*args, self.rows, self.width), constants)


@functools.lru_cache(_REMEMBERED)
def _tiling(device: torch.device, _: Capabilities, shape: torch.Size, max_cols: int, elements: int) -> Tiling:
    cols = min(power_of_two(shape[-1]), max_cols)
    return Tiling(device, shape[:-1].numel(), shape[-1], max(1, elements // cols), cols)


def launch(kernel: triton.JITFunction, programs: int, *args: Any, **constants: Any) -> None:
    """Run a kernel on the device of its first argument, which need not be the current one."""
    _launch(kernel, programs, args, constants)


def _launch(
    kernel: triton.JITFunction, programs: int, args: tuple[Any, ...], constants: dict[str, Any]
) -> None:
    """Triton takes longer to find the binary for a call than to launch it, so the binary is remembered."""
    device = args[0].get_device()
    if device >= 0 and device != torch.cuda.current_device():
        with torch.cuda.device(device):
            return _launch(kernel, programs, args, constants)
    key = (kernel.fn, device, programs, *constants.items(), *_specialization(args))
    if (found := _binaries.get(key)) is not None:
        run, last_args, current_stream = found
        return run(*args, *last_args, stream=current_stream(device))
    binary = kernel[(programs,)](*args, **constants)
    # The interpreter has no binary. AMD's also depends on the size of each tensor's storage.
    if binary is not None and not torch.version.hip:
        if len(_binaries) >= _REMEMBERED:
            _binaries.clear()
        last_args = [constants.get(each.name, each.default) for each in kernel.params[len(args) :]]
        _binaries[key] = binary[programs, 1, 1], last_args, triton.runtime.driver.active.get_current_stream


def _specialization(args: tuple[Any, ...]) -> list[Any]:
    """At least all that Triton compiles into a kernel: a tensor's type and alignment, and an integer's value."""
    return [
        arg
        if (kind := type(arg)) in _PLAIN_ARGUMENTS
        else tuple(_specialization(arg))
        if kind is tuple
        else (arg.dtype, arg.data_ptr() & 15)
        if isinstance(arg, Tensor)
        else arg
        for arg in args
    ]


def dense_last(x: Tensor) -> Tensor:
    """`x` with a last stride of 1: a copy only if it has another."""
    return x if x.stride(-1) == 1 or x.shape[-1] == 1 else x.contiguous()


def strided_rows(x: Tensor | None) -> tuple[Tensor | None, int]:
    """The pointer and the row stride with which a kernel reads `x`."""
    if x is None:
        return None, 0
    if x.is_contiguous():
        return x, x.shape[-1]
    if x.ndim == 2 and (strides := x.stride())[1] == 1:
        return x, strides[0]
    x = dense_last(as_rows(x))
    return x, x.stride(0)


def strided_grid(x: Tensor | None, shape: tuple[int, ...]) -> tuple[Tensor | None, tuple[int, ...]]:
    """The pointer and three strides with which a kernel reads `x`, broadcast to `shape` and seen as 4-D."""
    if x is None:
        return None, (0, 0, 0)
    sizes, strides = x.shape, x.stride()
    if len(shape) > 4 or not sizes or sizes[-1] != shape[-1] or (strides[-1] != 1 and sizes[-1] != 1):
        x = dense_last(x.expand(*sizes[:-1], shape[-1])).expand(shape)
        x = x.flatten(0, -4) if x.ndim > 4 else x
        sizes, strides = x.shape, x.stride()
    return x, _grid_strides(sizes, strides)


@functools.lru_cache(_REMEMBERED)
def _grid_strides(sizes: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    # The stride of a single element is arbitrary, and an odd one would cost the kernel its wide loads.
    return (0, 0, 0, *(stride if size > 1 else 0 for size, stride in zip(sizes, strides, strict=True)))[-4:-1]


def vector(x: Tensor | None) -> Tensor | None:
    """The pointer with which a kernel reads a weight or a bias."""
    return None if x is None else x.contiguous()
