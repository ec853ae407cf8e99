"""The Triton kernels of `parallel_kernels.grouped`. Each program has one tile of a result, so none needs atomics."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from parallel_kernels._triton.launch import launch, power_of_two, strided_rows, vector
from parallel_kernels._triton.tiles import read
from parallel_kernels.hardware import capabilities

_LEAST, _MOST = 16, 128  # The sides of a tile. Tensor cores take none smaller.
_SLOTS = 1024
# Programs that run together take this many tiles of rows and few of columns, which the L2 cache then holds.
_BAND = tl.constexpr(8)


@triton.jit(do_not_specialize=["rows", "choices"])
def _locate_rows(
    ENDS: tl.tensor,
    VALID: tl.tensor,
    SOURCES: tl.tensor,
    COUNTS: tl.tensor,
    SLOTS: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    choices: tl.tensor,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    if tl.program_id(0) == 0:
        group = tl.arange(0, GROUPS)
        counts = tl.load(COUNTS + group, mask=group < groups, other=0).to(tl.int64)
        sizes = tl.minimum(tl.maximum(counts, 0), rows)
        tl.store(ENDS + group, tl.minimum(tl.cumsum(sizes, 0), rows), mask=group < groups)
        tl.store(VALID, (tl.sum((sizes != counts).to(tl.int32), 0) == 0) & (tl.sum(sizes, 0) <= rows))
    if SOURCES is not None:
        at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        slot = tl.load(SLOTS + at, mask=at < choices, other=-1)
        tl.store(SOURCES + slot, at // TOP_K, mask=(slot >= 0) & (slot < rows))


@triton.jit(do_not_specialize=["rows"])
def _clear_tail(
    OUT: tl.tensor, ENDS: tl.tensor, groups: tl.tensor, rows: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    start, stop = tl.load(ENDS + groups - 1).to(tl.int64) * width, rows.to(tl.int64) * width
    for block in range(tl.program_id(0), tl.cdiv(stop - start, BLOCK).to(tl.int32), tl.num_programs(0)):
        at = start + tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        tl.store(OUT + at, 0.0, mask=at < stop)


@triton.jit
def _swizzle(program: tl.tensor, row_tiles: tl.tensor, col_tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first = program // (_BAND * col_tiles) * _BAND
    height, within = tl.minimum(row_tiles - first, _BAND), program % (_BAND * col_tiles)
    return first + within % height, within // height


@triton.jit
def _source(SOURCES: tl.tensor, row: tl.tensor, real: tl.tensor) -> tl.tensor:
    if SOURCES is not None:
        row = tl.load(SOURCES + row, mask=real, other=0)
    return row.to(tl.int64)


@triton.jit
def _add_product(total: tl.tensor, a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if PRECISION == "interpreted":  # The interpreter multiplies the bits of bf16 as integers.
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total, input_precision="ieee")
    elif PRECISION == "promoted":  # FP8 tensor cores keep few bits of a long sum.
        total = tl.dot(a, b, total, max_num_imprecise_acc=a.shape[1])
    else:
        total = tl.dot(a, b, total, input_precision=PRECISION)
    return total


@triton.jit(do_not_specialize=["rows"])
def _grouped_rows(
    OUT: tl.tensor,
    X: tl.tensor,
    x_stride: tl.tensor,
    WEIGHT: tl.tensor,
    group_stride: tl.tensor,
    out_stride: tl.tensor,
    in_stride: tl.tensor,
    ENDS: tl.tensor,
    SOURCES: tl.tensor,
    BIAS: tl.tensor,
    BIAS_FACTORS: tl.tensor,
    X_SCALES: tl.tensor,
    WEIGHT_SCALES: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    GROUPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    col_tiles = (width + COLS - 1) // COLS
    tile, col_tile = _swizzle(tl.program_id(0), tl.num_programs(0) // col_tiles, col_tiles)
    # No tile spans two runs. The rows past the last end are one more run, which multiplies nothing.
    each = tl.arange(0, GROUPS)
    stops = tl.where(each < groups, tl.load(ENDS + each, mask=each < groups, other=0), rows)
    starts = tl.load(ENDS + each - 1, mask=(each > 0) & (each <= groups), other=0)
    tiles = tl.where(each <= groups, (stops - starts + ROWS - 1) // ROWS, 0)
    passed = tl.cumsum(tiles, 0)
    group = tl.sum((passed <= tile).to(tl.int32), 0)
    first = tl.sum(tl.where(each == group, starts + (tile - passed + tiles) * ROWS, 0), 0)
    stop, weighted = tl.sum(tl.where(each == group, stops, 0), 0), group < groups

    row, col, inner = first + tl.arange(0, ROWS), col_tile * COLS + tl.arange(0, COLS), tl.arange(0, DEPTH)
    real, wanted = row < stop, col < width
    source, matrix = _source(SOURCES, row, real), group.to(tl.int64)
    a = X + source[:, None] * x_stride + inner[None, :]
    b = WEIGHT + matrix * group_stride + col[None, :].to(tl.int64) * out_stride
    b += inner[:, None].to(tl.int64) * in_stride
    total = tl.zeros((ROWS, COLS), tl.float32)
    for done in range(0, tl.where(weighted, depth, 0), DEPTH):
        left = tl.load(a, mask=real[:, None] & (inner[None, :] < depth - done), other=0.0)
        right = tl.load(b, mask=wanted[None, :] & (inner[:, None] < depth - done), other=0.0)
        total = _add_product(total, left, right, PRECISION)
        a += DEPTH
        b += DEPTH * tl.cast(in_stride, tl.int64)
    if X_SCALES is not None:
        total *= read(X_SCALES + source, real & weighted)[:, None]
        total *= read(WEIGHT_SCALES + matrix * width + col, wanted & weighted)[None, :]
    if BIAS is not None:
        bias = read(BIAS + matrix * width + col, wanted & weighted)[None, :]
        if BIAS_FACTORS is None:
            total += bias
        else:
            total += bias * read(BIAS_FACTORS + row, real & weighted)[:, None]
    tl.store(
        OUT + row[:, None].to(tl.int64) * width + col[None, :], total, mask=real[:, None] & wanted[None, :]
    )


@triton.jit
def _grouped_outer(
    OUT: tl.tensor,
    group_stride: tl.tensor,
    row_stride: tl.tensor,
    col_stride: tl.tensor,
    LEFT: tl.tensor,
    left_stride: tl.tensor,
    RIGHT: tl.tensor,
    right_stride: tl.tensor,
    ENDS: tl.tensor,
    LEFT_SOURCES: tl.tensor,
    RIGHT_SOURCES: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPTH: tl.constexpr,
    PRECISION: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    row_tiles, col_tiles = (height + ROWS - 1) // ROWS, (width + COLS - 1) // COLS
    group = tl.program_id(0) // (row_tiles * col_tiles)
    row_tile, col_tile = _swizzle(tl.program_id(0) % (row_tiles * col_tiles), row_tiles, col_tiles)
    row, col = row_tile * ROWS + tl.arange(0, ROWS), col_tile * COLS + tl.arange(0, COLS)
    start, stop = tl.load(ENDS + group - 1, mask=group > 0, other=0), tl.load(ENDS + group)
    out = OUT + group.to(tl.int64) * group_stride + row[:, None].to(tl.int64) * row_stride
    out += col[None, :].to(tl.int64) * col_stride
    inside = (row[:, None] < height) & (col[None, :] < width)
    if ADD:  # Adding after the loop would hold two tiles in registers.
        inside &= start < stop
        total = read(out, inside)
    else:
        total = tl.zeros((ROWS, COLS), tl.float32)
    for first in range(start, stop, DEPTH):
        at = first + tl.arange(0, DEPTH)
        real = at < stop
        a = LEFT + _source(LEFT_SOURCES, at, real)[:, None] * left_stride + row[None, :]
        b = RIGHT + _source(RIGHT_SOURCES, at, real)[:, None] * right_stride + col[None, :]
        left = tl.load(a, mask=real[:, None] & (row[None, :] < height), other=0.0)
        right = tl.load(b, mask=real[:, None] & (col[None, :] < width), other=0.0)
        total = _add_product(total, tl.trans(left), right, PRECISION)
    tl.store(out, total, mask=inside)


def _tile_size(size: int, most: int = _MOST) -> int:
    return max(_LEAST, min(power_of_two(size), most))


def _settings(x: Tensor, rows: int, cols: int, *, promoted: bool = False) -> dict[str, Any]:
    """Each step takes 128 bytes of a row. Three steps of the largest tile are 96 KB, so two fit an H100's processor."""
    record, (rows, cols) = capabilities(x.device), map(_tile_size, (rows, cols))
    nvidia = record.shared_bytes > 0
    tf32 = nvidia and torch.backends.cuda.matmul.fp32_precision == "tf32"
    precision = "promoted" if promoted and nvidia else "tf32" if tf32 else "ieee"
    # With 128 threads, two programs share a multiprocessor and one's stores hide behind the other. That takes
    # tensor cores that read shared memory, as Hopper's do; elsewhere the registers would spill.
    crowded = rows * cols == _MOST**2 and (promoted or x.itemsize == 4 or record.shared_bytes < 200_000)
    return {
        "ROWS": rows,
        "COLS": cols,
        "DEPTH": 128 // x.itemsize,
        "PRECISION": "interpreted" if x.is_cpu else precision,
        "num_warps": (256 if crowded else 128) // record.warp_size,
        "num_stages": 3 if nvidia else 2,
    }


def locate_rows(
    ends: Tensor,
    valid: Tensor,
    sources: Tensor | None,
    _x: Tensor,
    counts: Tensor,
    slots: Tensor | None,
    rows: int,
) -> None:
    choices, top_k = (0, 1) if slots is None else (slots.numel(), max(1, slots.shape[1]))
    outputs = ends, valid, None if sources is None else sources.zero_()
    inputs = vector(counts), vector(slots), len(counts), rows, choices
    constants = {"GROUPS": _tile_size(len(counts), 2**20), "BLOCK": _SLOTS, "TOP_K": top_k}
    launch(_locate_rows, max(1, -(-choices // _SLOTS)), *outputs, *inputs, **constants)


def clear_tail(out: Tensor, _x: Tensor, ends: Tensor) -> None:
    launch(_clear_tail, 4 * capabilities(out.device).processors, out, ends, len(ends), *out.shape, BLOCK=2048)


def grouped_rows(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    ends: Tensor,
    sources: Tensor | None,
    bias: Tensor | None,
    bias_factors: Tensor | None,
    _full: bool,
    scales: tuple[Tensor | None, Tensor | None] = (None, None),
    promoted: bool = False,
) -> None:
    (groups, width, depth), rows = weight.shape, len(out)
    if not out.numel():
        return
    settings = _settings(x, rows // max(1, groups), width, promoted=promoted)
    # Every run may end within a tile.
    programs = (-(-rows // settings["ROWS"]) + groups) * -(-width // settings["COLS"])
    operands = *strided_rows(x), weight, *weight.stride(), ends, sources
    vectors = map(vector, (bias, bias_factors, *scales))
    sizes = groups, rows, width, depth
    launch(
        _grouped_rows,
        programs,
        out,
        *operands,
        *vectors,
        *sizes,
        GROUPS=_tile_size(groups + 1, 2**20),
        **settings,
    )


def scaled_grouped_rows(
    out: Tensor, x_scales: Tensor, weight_scales: Tensor, _dtype: torch.dtype, fast_accum: bool, *others: Any
) -> None:
    grouped_rows(out, *others, scales=(x_scales, weight_scales), promoted=not fast_accum)  # type: ignore[misc]


def grouped_outer(
    out: Tensor,
    left: Tensor,
    right: Tensor,
    ends: Tensor,
    left_sources: Tensor | None,
    right_sources: Tensor | None,
    _dtype: torch.dtype,
    add: bool,
) -> None:
    groups, height, width = out.shape
    if out.numel():
        settings = _settings(left, height, width)
        if settings["num_stages"] > 2 and (left_sources is not None or right_sources is not None):
            # Triton shares the stages between the indices and the rows they name.
            settings["num_stages"] += 2
        programs = groups * -(-height // settings["ROWS"]) * -(-width // settings["COLS"])
        operands = *strided_rows(left), *strided_rows(right), ends, left_sources, right_sources
        launch(_grouped_outer, programs, out, *out.stride(), *operands, height, width, ADD=add, **settings)
