"""Attention in plain torch, in at least fp32. It takes every option, on any device, a tile of scores at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from einops import rearrange
from torch import Tensor

import parallel_kernels as kernels
from parallel_core._weights.randomness import fold
from parallel_core.attention.blocks import Block, Run
from parallel_core.attention.call import Call, Gradients, Output, Saved
from parallel_kernels.rows import wide_dtype

TILE_SCORES = 2**21
_FEWEST_ROWS = 64


class Reference:
    """The queries of one key/value head are rows of one matrix, so that keys and values are not repeated."""

    name = "reference"
    tiled = True

    def supports(self, q: Tensor, v: Tensor, block: Block, call: Call) -> bool:
        return True

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block, call: Call) -> Iterator[Output]:
        row_keys, kv_heads = _row_keys(q, block, call), k.shape[1]
        for tile in _tiles(block, q.shape[1]):
            queries, keys, values = _stacked(kv_heads, tile.queries.of(q), *map(tile.keys.of, (k, v)))
            scores = _masked(_capped(queries, keys, tile, call), tile, block, call)
            peak = scores.amax(-1, keepdim=True).nan_to_num_(torch.nan, torch.inf, 0)
            weights = scores.sub_(peak).exp_()
            total = weights.sum(-1, keepdim=True)
            weights = _dropped(weights, row_keys, tile, call).view(*queries.shape[:3], -1)
            out = _unstacked(weights @ values, tile) / total.masked_fill(total == 0, 1).transpose(1, 2)
            yield Output(tile.queries, out, (peak + total.log())[..., 0].transpose(1, 2))

    def backward(self, saved: Saved, block: Block, call: Call) -> Iterator[Gradients]:
        row_keys, kv_heads = _row_keys(saved.q, block, call), saved.k.shape[1]
        for tile in _tiles(block, saved.q.shape[1]):
            grad, out, queries = _stacked(kv_heads, *map(tile.queries.of, (saved.grad, saved.out, saved.q)))
            keys, values = _stacked(kv_heads, *map(tile.keys.of, (saved.k, saved.v)))
            scores = _capped(queries, keys, tile, call)
            shape, stacked = scores.shape, (*queries.shape[:3], -1)
            cap_slopes = 1 - (scores / call.mods.softcap).square_() if call.mods.softcap else None
            lse = tile.queries.of(saved.lse).transpose(1, 2)[..., None]
            weights = _masked(scores, tile, block, call).sub_(lse).exp_()
            dv = _dropped(weights, row_keys, tile, call).view(stacked).mT @ grad
            slopes = _dropped((grad @ values.mT).view(shape), row_keys, tile, call)
            dbias = slopes.sub_((grad * out).sum(-1).view(*shape[:3], 1)).mul_(weights)
            slopes = (dbias if cap_slopes is None else cap_slopes.mul_(dbias)).view(stacked)
            dq, dk = (slopes @ keys).mul_(call.scale), (slopes.mT @ queries).mul_(call.scale)
            yield Gradients(tile, _unstacked(dq, tile), dk.transpose(1, 2), dv.transpose(1, 2), dbias)


def _tiles(block: Block, heads: int) -> Iterator[Run]:
    """Parts of the runs, with all heads and at most `TILE_SCORES` scores. Keys outside the band are left out."""
    budget, (left, right) = max(TILE_SCORES // heads, 1), block.band
    for run in block.runs:
        queries, keys = run.queries.length, run.keys.length
        height = min(queries, max(math.isqrt(budget), budget // keys))
        width = min(keys, budget // height)
        if left is not None and right is not None:  # A taller tile would lie mostly outside the band.
            height = min(height, max(left + right + 1, _FEWEST_ROWS))
            width = min(keys, budget // height, height + left + right)
        for batch in _pieces(0, run.queries.batch, budget // (height * width)):
            for rows in _pieces(0, queries, height):
                first = 0 if left is None else max(rows.start + run.shift - left, 0)
                stop = keys if right is None else min(rows.stop + run.shift + right, keys)
                for columns in _pieces(first, stop, width):
                    yield run.part(batch, rows, columns)


def _pieces(start: int, stop: int, size: int) -> list[range]:
    return [range(first, min(first + size, stop)) for first in range(start, stop, size)]


def _stacked(kv_heads: int, *tensors: Tensor) -> list[Tensor]:
    pattern = "batch length (kv group) width -> batch kv (group length) width"
    return [rearrange(x, pattern, kv=kv_heads).to(wide_dtype(x)) for x in tensors]


def _unstacked(x: Tensor, tile: Run) -> Tensor:
    pattern = "batch kv (group length) width -> batch length (kv group) width"
    return rearrange(x, pattern, length=tile.queries.length)


def _capped(queries: Tensor, keys: Tensor, tile: Run, call: Call) -> Tensor:
    """The scores, as `[batch, heads, queries, keys]`."""
    scores = (queries @ keys.mT).view(len(queries), -1, tile.queries.length, tile.keys.length)
    if not (softcap := call.mods.softcap):
        return scores.mul_(call.scale)
    return scores.mul_(call.scale / softcap).tanh_().mul_(softcap)


def _masked(scores: Tensor, tile: Run, block: Block, call: Call) -> Tensor:
    if call.bias is not None:
        scores += tile.of(call.bias)
    hidden = block.hidden(tile, block.band, scores.device)
    return scores if hidden is None else scores.masked_fill_(hidden, -torch.inf)


def _row_keys(q: Tensor, block: Block, call: Call) -> Tensor | None:
    """A dropout key for each query and head."""
    if (dropout := call.dropout) is None:
        return None
    tokens = dropout.token_keys
    if tokens is None:
        tokens = fold(dropout.seed(block), torch.arange(len(q), device=q.device))
    return fold(
        tokens[:, None], torch.arange(dropout.first_head, dropout.first_head + q.shape[1], device=q.device)
    )


def _dropped(weights: Tensor, row_keys: Tensor | None, tile: Run, call: Call) -> Tensor:
    """A weight's feature, for the mask, is the place of its key in the sequence."""
    if row_keys is None or call.dropout is None:
        return weights
    rows = tile.queries.of(row_keys).transpose(1, 2).contiguous()
    return kernels.dropout(weights, call.p, rows, key=call.dropout.key, first_feature=tile.key_offset)
