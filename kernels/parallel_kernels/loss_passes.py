"""Forward and backward of an output layer with its loss. There are three ways to the gradients:

- *kept*: forward keeps the logits, and backward turns them into their gradient in place. That is three matmuls,
  and the last one adds to the weight's running total.
- *early*: a sum or a mean is linear in its gradient, so forward turns each chunk's logits into gradients while it
  has them, and backward scales those. That is three matmuls too, and one pass over the weight's gradient.
- *late*: backward computes each chunk's logits again. That is four, and nothing large waits for backward.

A teacher adds one matmul wherever logits are computed.
Forward never writes to the running total, since only backward knows whether, and with what factor, it should.
All ways call `VocabShard.gather` alike, so ranks need not agree on one.
"""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from parallel_kernels.objective import Objective, VocabShard, merge_shards, row_scales
from parallel_kernels.products import Accumulate
from parallel_kernels.projection import Gradients, Projection, scaled

_MAX_CHUNK_LOGITS = 2**28
_TILE_ROWS = 128
_CHUNKS = 4
# What the calls on one weight may hold together, in fp32 gradients of it. The early way needs one, and a chunk of
# logits. 16-bit logits fill two at four rows for each feature, where its pass is half of the logits' own bytes.
_BUDGET = 2


class Operands(NamedTuple):
    """The tensors of a call. Only the first three may get a gradient."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    target: Tensor
    teacher_hidden: Tensor | None = None
    teacher_weight: Tensor | None = None
    teacher_bias: Tensor | None = None


class Settings(NamedTuple):
    """The types are those of the matmuls. `wanted` says whether `hidden`, `weight` and `bias` need a gradient."""

    backend: str
    dtype: torch.dtype
    teacher_dtype: torch.dtype | None
    chunk_size: int | None
    wanted: Sequence[bool]


@dataclass(eq=False)
class Held:
    """What a forward leaves for its backward: the logits, or the gradients for an upstream gradient of 1."""

    weight_key: tuple[int, int]
    bytes_per_class: int
    value: list[Tensor] | Gradients


# An entry goes when its backward has run, or with its graph.
_waiting: weakref.WeakSet[Held] = weakref.WeakSet()


def _chunks(rows: int, classes: int, size: int | None) -> list[slice]:
    """No rows still make one chunk, so that they take the normal path."""
    if size is None:
        tiles = min((rows - 1) // (_CHUNKS * _TILE_ROWS) + 1, _MAX_CHUNK_LOGITS // (classes * _TILE_ROWS))
        size = max(1, tiles) * _TILE_ROWS
    return [slice(i * size, (i + 1) * size) for i in range(max(1, (rows + size - 1) // size))]


def merge_chunks(
    objective: Objective, statistics: Tensor, shard: VocabShard | None, chunk_size: int | None
) -> Tensor:
    """`merge_shards` with one exchange for each chunk, as the early way makes them."""
    if shard is None:
        return statistics
    chunks = _chunks(statistics.shape[0], max(shard.total, 1), chunk_size)
    return torch.cat([merge_shards(objective, statistics[rows], shard) for rows in chunks])


def _logits(projections: Sequence[Projection], rows: slice) -> list[Tensor]:
    return [projection.logits(rows) for projection in projections]


class LossPasses:
    """One pass over the operands of a call. It runs with no autograd."""

    def __init__(self, operands: Operands, objective: Objective, settings: Settings) -> None:
        self._hidden, self._weight, self._bias = operands[:3]
        self._target, self._teacher = operands.target.reshape(-1), operands[4:]
        self._objective = objective
        self._backend, self._dtype, self._teacher_dtype, self._chunk_size, self._wanted = settings
        self._sum_dtype = torch.promote_types(self._dtype, torch.float32)
        self._chunks = _chunks(len(self._target), objective.total, self._chunk_size)

    def forward(self, shard: VocabShard | None, *, allow_early: bool = True) -> tuple[Tensor, Held | None]:
        """The statistics of the whole vocabulary, and what backward can start from."""
        # The storage names a weight across fresh views of it, and across FSDP2's freeing of its memory.
        key = self._weight.untyped_storage()._cdata, int(self._weight.storage_offset())
        rows, trained = len(self._target), self._wanted[1]
        as_logits = rows * sum(
            dtype.itemsize for dtype in (self._dtype, self._teacher_dtype) if dtype is not None
        )
        as_gradient = self._weight.shape[1] * self._sum_dtype.itemsize
        taken = sum(held.bytes_per_class for held in _waiting if held.weight_key == key) if trained else 0
        # A frozen weight has no gradient whose room the logits could take, and its late way is three matmuls.
        keep = trained and taken + as_logits <= _BUDGET * as_gradient and rows <= (self._chunk_size or rows)
        # fp16 gradients underflow without the loss scale, which only backward knows.
        linear = self._objective.is_scalar() and self._dtype != torch.float16
        with torch.no_grad(), torch._C._DisableAutocast():
            projections, held = self._projections(), None
            if keep:
                logits = _logits(projections, slice(rows))
                whole = self._statistics(logits, slice(rows))
                statistics = merge_chunks(self._objective, whole, shard, self._chunk_size)
                held = Held(key, as_logits, logits)
            elif allow_early and linear and any(self._wanted) and not taken:
                statistics, gradients = self._early_forward(projections, shard)
                held = Held(key, as_gradient * trained, gradients)
            else:
                local = [self._statistics(_logits(projections, chunk), chunk) for chunk in self._chunks]
                statistics = torch.cat([merge_shards(self._objective, each, shard) for each in local])
        if held is not None:
            _waiting.add(held)
        return statistics, held

    def backward(
        self, held: Held | None, saved: Tensor, grad: Tensor, accumulate: Accumulate | None
    ) -> list[Tensor | None]:
        """The gradients of `hidden`, `weight` and `bias`, from `Objective.upstream`'s. `held` is used up."""
        value = None if held is None else held.value
        with torch.no_grad(), torch._C._DisableAutocast():
            if isinstance(value, Gradients):
                gradients, scale = value, grad
                deliver = partial(self._add_scaled, value.weight, grad)
            else:
                gradients, scale = self._new_gradients(), None
                scales = row_scales(self._objective, grad, self._target)
                deliver = partial(self._multiply_back, gradients, value, saved, scales)
            if accumulate is None or not self._wanted[1]:
                weight_grad = deliver(None)
            else:
                weight_grad = accumulate(deliver, write=partial(deliver, overwrite=True))
            bias_grad = None if self._bias is None else scaled(gradients.bias, scale, self._bias.dtype)
            return [scaled(gradients.hidden, scale, self._hidden.dtype), weight_grad, bias_grad]

    def _projections(self) -> list[Projection]:
        own = Projection(self._hidden, self._weight, self._bias, self._dtype)
        hidden, weight, bias = self._teacher
        if hidden is None or weight is None or self._teacher_dtype is None:
            return [own]
        return [own, Projection(hidden, weight, bias, self._teacher_dtype)]

    def _new_gradients(self) -> Gradients:
        """Room for all but the weight's."""
        hidden, weight, (for_hidden, _, for_bias) = self._hidden, self._weight, self._wanted
        return Gradients(
            hidden=hidden.new_empty(hidden.shape, dtype=self._dtype) if for_hidden else None,
            bias=weight.new_zeros(len(weight), dtype=self._sum_dtype) if for_bias else None,
        )

    def _statistics(self, logits: list[Tensor], rows: slice) -> Tensor:
        return self._objective.statistics(self._backend, logits, self._target[rows])

    def _to_gradient(self, logits: list[Tensor], rows: slice, saved: Tensor, scales: Tensor) -> Tensor:
        kernel, arguments = self._objective.gradient(logits, self._target[rows], saved, scales[rows])
        kernel.fill(self._backend, (logits[0],), *arguments)
        return logits[0]

    def _early_forward(
        self, projections: list[Projection], shard: VocabShard | None
    ) -> tuple[Tensor, Gradients]:
        gradients, merged = self._new_gradients(), []
        if self._wanted[1]:
            gradients.weight = self._weight.new_empty(self._weight.shape, dtype=self._sum_dtype)
        scales = row_scales(self._objective, self._target.new_ones((), dtype=self._sum_dtype), self._target)
        for rows in self._chunks:
            logits = _logits(projections, rows)
            merged.append(merge_shards(self._objective, self._statistics(logits, rows), shard))
            logits_grad = self._to_gradient(logits, rows, self._objective.saved(merged[-1]), scales)
            projections[0].backward(rows, logits_grad, gradients, overwrite=rows.start == 0)
        return torch.cat(merged), gradients

    def _add_scaled(
        self, table: Tensor | None, scale: Tensor, total: Tensor | None, overwrite: bool = False
    ) -> Any:
        """The `compute` of `accumulate`, for the early way."""
        if table is None or total is None:
            return scaled(table, scale, self._weight.dtype)
        return torch.mul(table, scale, out=total) if overwrite else total.addcmul_(table, scale)

    def _multiply_back(
        self,
        gradients: Gradients,
        kept: list[Tensor] | None,
        saved: Tensor,
        scales: Tensor,
        total: Tensor | None,
        overwrite: bool = False,
    ) -> Any:
        """The `compute` of `accumulate`, for the other two. It fills `gradients` from the same logits."""
        weight, chunks = self._weight, self._chunks if kept is None else [slice(0, len(self._target))]
        # A 16-bit sum would be rounded after every chunk.
        dtype = weight.dtype if len(chunks) == 1 else self._sum_dtype
        direct = total is not None and total.itemsize >= dtype.itemsize
        if self._wanted[1]:
            gradients.weight = total if direct else weight.new_empty(weight.shape, dtype=dtype)
        projections, first = self._projections(), overwrite or not direct
        for rows in chunks:
            logits = _logits(projections, rows) if kept is None else kept
            logits_grad = self._to_gradient(logits, rows, saved[rows], scales)
            projections[0].backward(rows, logits_grad, gradients, overwrite=first and rows.start == 0)
        del projections, logits, logits_grad
        if total is None or gradients.weight is None:
            return scaled(gradients.weight, None, weight.dtype)
        return total if direct else (total.copy_ if overwrite else total.add_)(gradients.weight)
