"""The Triton kernels of `parallel_kernels.embedding`.

Sorted by id, the tokens of one row of the table form a run, which one program adds to that row, with no atomics.
So that a frequent token does not make that program's loop long, the sorted tokens are also cut into spans. A first
kernel sums, in each span, the part of a run that began before it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from parallel_kernels._triton.launch import dense_last, launch, power_of_two, strided_rows, warps_for
from parallel_kernels._triton.tiles import locate, read

_SPAN = tl.constexpr(64)
# The rows that a loop reads at a time. Each thread has its columns of all of them.
_ROWS = tl.constexpr(4)
_MAX_COLS = 1024


@triton.jit
def _sum_places(
    X: tl.tensor,
    stride: tl.tensor,
    ORDER: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    col: tl.tensor,
    width: tl.tensor,
    COLS: tl.constexpr,
) -> tl.tensor:
    """The sum of the rows `ORDER[first:stop]`, or with no `ORDER` of the rows `first:stop`."""
    sums = tl.zeros((_ROWS, COLS), tl.float32)
    for start in range(first, stop, _ROWS):
        place = start + tl.arange(0, _ROWS)[:, None].to(tl.int64)
        row = place
        if ORDER is not None:
            row = tl.load(ORDER + place, mask=place < stop, other=0)
        sums += read(X + row * stride + col, (place < stop) & (col < width))
    return tl.sum(sums, 0)[None, :]


@triton.jit(do_not_specialize=["rows", "padding_row"])
def _sum_continued_runs(
    PARTIAL: tl.tensor,
    GRAD: tl.tensor,
    grad_stride: tl.tensor,
    IDS: tl.tensor,
    ORDER: tl.tensor,
    ENDS: tl.tensor,
    rows: tl.tensor,
    padding_row: tl.tensor,
    width: tl.tensor,
    COLS: tl.constexpr,
) -> None:
    """Row `i` of `PARTIAL` is for span `i + 1`. It stays unwritten, and unread, if a run starts with that span."""
    span, _, col = locate(width, COLS)
    first = (span + 1) * _SPAN
    row = tl.load(IDS + first)
    if (row == tl.load(IDS + first - 1)) & (row >= 0) & (row < rows) & (row != padding_row):
        stop = tl.minimum(tl.load(ENDS + first), first + _SPAN)
        total = _sum_places(GRAD, grad_stride, ORDER, first, stop, col, width, COLS)
        tl.store(PARTIAL + span.to(tl.int64) * width + col, total, mask=col < width)


@triton.jit(do_not_specialize=["rows", "padding_row"])
def _add_runs(
    TABLE: tl.tensor,
    table_stride: tl.tensor,
    PARTIAL: tl.tensor,
    GRAD: tl.tensor,
    grad_stride: tl.tensor,
    IDS: tl.tensor,
    ORDER: tl.tensor,
    ENDS: tl.tensor,
    rows: tl.tensor,
    padding_row: tl.tensor,
    width: tl.tensor,
    COLS: tl.constexpr,
) -> None:
    first, _, col = locate(width, COLS)
    row = tl.load(IDS + first).to(tl.int64)
    previous = tl.load(IDS + first - 1, mask=first > 0, other=-1)
    if (row != previous) & (row >= 0) & (row < rows) & (row != padding_row):
        end, span = tl.load(ENDS + first), first // _SPAN
        total = _sum_places(
            GRAD, grad_stride, ORDER, first, tl.minimum(end, (span + 1) * _SPAN), col, width, COLS
        )
        total += _sum_places(PARTIAL, width, None, span, (end - 1) // _SPAN, col, width, COLS)
        target = TABLE + row * table_stride + col
        tl.store(target, read(target, col < width) + total, mask=col < width)


def embedding_gradient(
    table: Tensor, grad: Tensor, ids: Tensor, rows: int, padding_row: int, overwrite: bool
) -> None:
    if overwrite:
        table.zero_()
    (tokens, width), dense = grad.shape, dense_last(table)
    ids, order = ids.contiguous().sort(stable=True)
    ends = torch.searchsorted(ids, ids, right=True, out_int32=True)
    cols, later_spans = min(power_of_two(width), _MAX_COLS), (tokens - 1) // _SPAN.value
    col_tiles, warps = -(-width // cols), warps_for(grad.device, 2 * cols)
    partial = grad.new_empty(max(later_spans, 1), width, dtype=torch.float32)
    shared = (partial, *strided_rows(grad), ids, order, ends, rows, padding_row, width)
    if later_spans:
        launch(_sum_continued_runs, later_spans * col_tiles, *shared, COLS=cols, num_warps=warps)
    launch(_add_runs, tokens * col_tiles, dense, dense.stride(0), *shared, COLS=cols, num_warps=warps)
    if dense is not table:
        table.copy_(dense)
