"""What the kernels share: finding a tile, reading it in fp32, and summing columns in a fixed order.

Row indices are int64 from the start, so every offset is. Inputs have a row stride; outputs are contiguous.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from parallel_kernels._triton.launch import Tiling, launch, warps_for

# Narrow tiles cover more rows each, so there are fewer partial sums to write and read back.
SUMMING_COLS = 256


@triton.jit
def locate(width: tl.tensor, COLS: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's group of rows, the number of groups, and its columns as `[1, COLS]`."""
    col_tiles = (width + COLS - 1) // COLS
    program = tl.program_id(0)
    col = (program % col_tiles) * COLS + tl.arange(0, COLS)[None, :]
    return program // col_tiles, tl.num_programs(0) // col_tiles, col


@triton.jit
def rows_of(tile: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """The rows of a tile, as `[ROWS, 1]`."""
    return tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]


@triton.jit
def read(pointers: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """Values in fp32, and 0 outside."""
    return tl.load(pointers, mask=inside, other=0.0).to(tl.float32)


@triton.jit
def write_partial(
    PARTIAL: tl.tensor, sums: tl.tensor, group: tl.tensor, col: tl.tensor, width: tl.tensor
) -> None:
    """Write one group's share of the column sums."""
    tl.store(PARTIAL + group.to(tl.int64) * width + col, tl.sum(sums, 0)[None, :], mask=col < width)


@triton.jit(do_not_specialize=["groups"])
def _sum_partials(
    OUT: tl.tensor,
    PARTIAL: tl.tensor,
    groups: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    _, _, col = locate(width, COLS)
    sums = tl.zeros((ROWS, COLS), tl.float32)
    for tile in range(tl.cdiv(groups, ROWS)):
        row = rows_of(tile, ROWS)
        sums += read(PARTIAL + row * width + col, (row < groups) & (col < width))
    tl.store(OUT + col, tl.sum(sums, 0)[None, :], mask=col < width)


class ColumnSums:
    """The gradients of vectors that all rows share, without atomics, so that they are the same in each run.

    Each program loops over its group of rows and writes one partial sum; `finish` adds those up.
    If no gradient is wanted, each program has one tile.
    """

    def __init__(self, tiling: Tiling, *outputs: Tensor | None) -> None:
        self._tiling, self._outputs = tiling, outputs
        self._looping = any(out is not None for out in outputs)
        groups = tiling.resident_groups() if self._looping else tiling.row_tiles
        self.programs = groups * tiling.col_tiles
        self.partials = [
            None if out is None else out.new_empty(groups, tiling.width, dtype=torch.float32)
            for out in outputs
        ]

    def stages(self, *streams: Tensor | None) -> int:
        """The pipeline depth of the loop over the rows of `streams`."""
        return self._tiling.stages(*streams) if self._looping else 1

    def finish(self) -> None:
        rows, cols = 128, 32
        for out, partial in zip(self._outputs, self.partials, strict=True):
            if out is not None and partial is not None:
                groups, width = partial.shape
                warps = warps_for(self._tiling.device, rows * cols)
                launch(
                    _sum_partials, -(-width // cols), out, partial, groups, width, rows, cols, num_warps=warps
                )
