"""Matrix products for a stack of weights `[groups, out, in]`, each of which has its own run of rows.

The runs' `ends` stay on the device, and each product is one launch for any number of groups. Rows past the last
end may hold anything: they add to no sum, and their results are zeros. With `sources`, row r of an operand is its
row `sources[r]`, so that tokens need not be copied into the order of the groups.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_kernels.dispatch import Kernel
from parallel_kernels.hardware import capabilities

_MAX_GROUPS = 1023  # The limit of torch's kernels.


class _Product(Kernel):
    """A kernel that takes torch's own where that needs no sync, and whose FLOPs show on the meta device.

    Args:
        allocate: As for `Kernel`.
        sizes: Gives the three sizes of a dense product with as many FLOPs, from the same arguments.
        by_torch: Takes the back end too, and gives the result, or `None` if torch has no kernel for the call.
    """

    def __init__(
        self,
        allocate: Callable[..., Tensor],
        sizes: Callable[..., tuple[int, int, int]],
        by_torch: Callable[..., Tensor | None] = lambda *_: None,
    ) -> None:
        super().__init__(allocate)
        self._sizes, self._by_torch = sizes, by_torch

    def _allocate_and_fill(self, backend: str, *args: Any) -> Any:
        out = None if _only_shapes(backend, args[0]) else self._by_torch(backend, *args)
        return super()._allocate_and_fill(backend, *args) if out is None else out

    def fill(self, backend: str, outputs: tuple[Tensor | None, ...], *args: Any) -> None:
        if _only_shapes(backend, args[0]):
            # Counters of FLOPs know only torch's operators. This dot product has as many, and takes no memory.
            terms = args[0].new_empty(1, 1).expand(1, math.prod(self._sizes(*args)))
            torch.mm(terms, terms.t())
        super().fill(backend, outputs, *args)


def _only_shapes(backend: str, x: Tensor) -> bool:
    return x.is_meta and backend in ("", "auto")


def row_count(x: Tensor, sources: Tensor | None) -> int:
    return (x if sources is None else sources).shape[0]


@Kernel
def locate_rows(
    x: Tensor, counts: Tensor, slots: Tensor | None, rows: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The ends of runs of these sizes; whether they fit in `rows`; and the token whose slot names each row.

    The ends are in order and within `rows` whatever `counts` holds. `x` only chooses the back end.
    """
    sources = None if slots is None else x.new_empty(rows, dtype=torch.int32)
    return x.new_empty(counts.shape, dtype=torch.int32), x.new_empty((), dtype=torch.bool), sources


@Kernel
def clear_tail(x: Tensor, ends: Tensor) -> Tensor:
    """Zero the rows past the last end. It writes no others, so call it through `fill`, on an existing result."""
    return x.new_empty(x.shape)


def _is_aligned(x: Tensor) -> bool:
    """Whether it has a dense dimension, and starts and steps at multiples of 16 bytes."""
    return (
        x.numel() > 0
        and x.data_ptr() % 16 == 0
        and 1 in x.stride()[-2:]
        and all(stride == 1 or (stride and stride * x.itemsize % 16 == 0) for stride in x.stride())
    )


def _torch_serves(x: Tensor, weight: Tensor, sources: Tensor | None, bias: Tensor | None) -> bool:
    return (
        capabilities(x.device).grouped_matmul
        and bias is None
        and row_count(x, sources) > 0
        and weight.shape[0] <= _MAX_GROUPS
        and not any(size * x.itemsize % 16 for size in weight.shape[1:])
        # Gathering makes a dense copy, also of rows that arrived beside their routing weights.
        and (sources is not None or (x.is_contiguous() and _is_aligned(x)))
        and _is_aligned(weight)
    )


def _gathered(x: Tensor, sources: Tensor | None) -> Tensor:
    if sources is None:
        return x
    return x.view(torch.uint8 if x.itemsize == 1 else x.dtype).index_select(0, sources).view(x.dtype)


def _with_clear_tail(backend: str, out: Tensor, ends: Tensor, full: bool) -> Tensor:
    if not full:
        clear_tail.fill(backend, (out,), out, ends)
    return out


def _plain_by_torch(
    backend: str,
    x: Tensor,
    weight: Tensor,
    ends: Tensor,
    sources: Tensor | None,
    bias: Tensor | None,
    _bias_factors: Tensor | None,
    full: bool,
) -> Tensor | None:
    if x.dtype != torch.bfloat16 or not _torch_serves(x, weight, sources, bias):
        return None
    return _with_clear_tail(backend, F.grouped_mm(_gathered(x, sources), weight.mT, offs=ends), ends, full)


def _scaled_by_torch(
    backend: str,
    x_scales: Tensor,
    weight_scales: Tensor,
    dtype: torch.dtype,
    fast_accum: bool,
    x: Tensor,
    weight: Tensor,
    ends: Tensor,
    sources: Tensor | None,
    bias: Tensor | None,
    _bias_factors: Tensor | None,
    full: bool,
) -> Tensor | None:
    served = capabilities(x.device).fp8_grouped_matmul and dtype == torch.bfloat16
    if not served or not _torch_serves(x, weight, sources, bias):
        return None
    scales = _gathered(x_scales, sources), weight_scales.contiguous()
    out = torch._scaled_grouped_mm(
        _gathered(x, sources), weight.mT, *scales, ends, out_dtype=dtype, use_fast_accum=fast_accum
    )
    return _with_clear_tail(backend, out, ends, full)


def grouped_rows(
    x: Tensor,
    weight: Tensor,
    ends: Tensor,
    sources: Tensor | None,
    bias: Tensor | None,
    bias_factors: Tensor | None,
    full: bool,
) -> Tensor:
    """`x[r] @ weight[g].T + bias_factors[r] * bias[g]`. `full` promises that no row is past the last end."""
    return x.new_empty(row_count(x, sources), weight.shape[1])


def scaled_grouped_rows(
    x_scales: Tensor,
    weight_scales: Tensor,
    dtype: torch.dtype,
    fast_accum: bool,
    x: Tensor,
    weight: Tensor,
    ends: Tensor,
    sources: Tensor | None,
    bias: Tensor | None,
    bias_factors: Tensor | None,
    full: bool,
) -> Tensor:
    """`grouped_rows` for FP8 factors that are dense along `in`, with a scale for each of their rows.

    `fast_accum` allows the tensor cores' own, coarser sum.
    """
    return x_scales.new_empty(row_count(x, sources), weight.shape[1], dtype=dtype)


def grouped_outer(
    left: Tensor,
    right: Tensor,
    ends: Tensor,
    left_sources: Tensor | None,
    right_sources: Tensor | None,
    dtype: torch.dtype,
    add: bool,
) -> Tensor:
    """`left[run].T @ right[run]` for each run. With `add`, `fill` adds it to its output with no rounding before."""
    return left.new_empty(ends.shape[0], left.shape[1], right.shape[1], dtype=dtype)


def _row_sizes(
    x: Tensor, weight: Tensor, _ends: Tensor, sources: Tensor | None, *_: Any
) -> tuple[int, int, int]:
    return row_count(x, sources), weight.shape[1], weight.shape[2]


def _outer_sizes(
    left: Tensor, right: Tensor, _ends: Tensor, sources: Tensor | None, *_: Any
) -> tuple[int, int, int]:
    return row_count(left, sources), left.shape[1], right.shape[1]


product = _Product(grouped_rows, _row_sizes, _plain_by_torch)
scaled_product = _Product(scaled_grouped_rows, lambda *args: _row_sizes(*args[4:]), _scaled_by_torch)
# torch's kernel can't add to a sum, writes only bf16, and need not write the product of an empty run.
outer_product = _Product(grouped_outer, _outer_sizes)
