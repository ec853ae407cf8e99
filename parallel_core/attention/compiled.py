"""Attention as one opaque operator, for `torch.compile`.

Lengths enter it as tensors and become blocks when it runs, so a graph holds no packing and no choice of kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from parallel_core.attention import function
from parallel_core.attention.call import Call, Saved, ScoreMods, WeightDropout
from parallel_core.attention.mask import Mask, Packing
from parallel_kernels.rows import wide_dtype

# It copies lengths from the host and seeds the generator, neither of which a CUDA graph could replay.
_TAGS = (torch.Tag.cudagraph_unsafe,)
_OPERANDS = "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? sinks"
_DESCRIPTION = "Tensor?[] tensors, SymInt[] sizes, bool[] flags, float[] numbers"


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask, call: Call) -> Tensor:
    dropout = call.dropout or WeightDropout(0.0, 0, 0, None, None, 0)
    tensors = [mask.queries.cu_seqlens, mask.keys.cu_seqlens, mask.padding, mask.prefix_lengths, mask.allowed]
    sizes = [
        *mask.queries[1:],
        *mask.keys[1:],
        mask.window or 0,
        mask.chunk or 0,
        dropout.key,
        dropout.first_head,
        dropout.rank,
    ]
    flags = [mask.causal, mask.cross, mask.padding_unread, mask.generating, mask.dense]
    description = (
        [*tensors, dropout.token_keys, dropout.stream],
        sizes,
        [*flags, call.explicit, call.bias_grad],
        [call.scale, dropout.p, *call.mods],
    )
    return _forward(q, k, v, call.bias, call.sinks, *description)[0]


def _unpacked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    sinks: Tensor | None,
    tensors: Sequence[Tensor | None],
    sizes: Sequence[int],
    flags: Sequence[bool],
    numbers: Sequence[float],
) -> tuple[function.Local, Call]:
    """The inverse of what `attend` does to its arguments."""
    cu_queries, cu_keys, padding, prefix_lengths, allowed, token_keys, stream = tensors
    queries, keys = Packing(cu_queries, *sizes[:3]), Packing(cu_keys, *sizes[3:6])
    (window, chunk, key, first_head, rank), (scale, p, *mods) = sizes[6:], numbers
    *mask_flags, explicit, bias_grad = flags
    mask = Mask(queries, keys, padding, prefix_lengths, allowed, window or None, chunk or None, *mask_flags)
    dropout = WeightDropout(p, key, first_head, token_keys, stream, rank) if p else None
    call = Call(scale, ScoreMods(*mods), explicit, dropout, bias, bias_grad, sinks)
    return function.Local.of(mask, q, k, v, call), call


@torch.library.custom_op(
    "parallel_core::attention",
    mutates_args=(),
    tags=_TAGS,
    schema=f"({_OPERANDS}, {_DESCRIPTION}) -> (Tensor, Tensor)",
)
def _forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    out, lse = function.Attend.forward(None, q, k, v, rest[0], rest[1], *_unpacked(q, k, v, *rest))
    return out, lse.t().contiguous()  # As flash attention lays it out.


@_forward.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens, heads = q.shape[:2]
    return q.new_empty(tokens, heads, v.shape[2]), q.new_empty(heads, tokens, dtype=wide_dtype(q))


@torch.library.custom_op(
    "parallel_core::attention_backward",
    mutates_args=(),
    tags=_TAGS,
    schema=f"(Tensor grad, Tensor out, Tensor lse, {_OPERANDS}, {_DESCRIPTION}) -> Tensor[]",
)
def _backward(
    grad: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Any
) -> list[Tensor]:
    grads = function.backward(Saved(grad, q, k, v, out, lse.t()), *_unpacked(q, k, v, *rest))
    return [x.contiguous() for x in grads if x is not None]


def _differentiated(operands: Sequence[Tensor | None], flags: Sequence[bool]) -> list[Tensor | None]:
    q, k, v, bias, sinks = operands
    return [q, k, v, bias if flags[-1] else None, sinks]


@_backward.register_fake
def _(grad: Tensor, out: Tensor, lse: Tensor, *inputs: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in _differentiated(inputs[:5], inputs[7]) if x is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:5], *inputs[5])
    ctx.numbers = inputs[6:]


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Any, ...]:
    out, lse, *saved = ctx.saved_tensors
    operands, tensors = saved[:5], saved[5:]
    grads = iter(_backward(grad, out, lse, *operands, tensors, *ctx.numbers))
    found = [None if x is None else next(grads) for x in _differentiated(operands, ctx.numbers[1])]
    # torch mirrors a list argument with a list only where it holds nothing but tensors, which these never do.
    return *found, *[None] * (1 + len(ctx.numbers))


_forward.register_autograd(_differentiate, setup_context=_save)
