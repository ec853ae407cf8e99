"""A block in the fewest torch operators, for inference on one rank.

A decoding step is bound by the number of calls and not by arithmetic, and an export by the number of traced
operators. Neither needs the collectives, autograd Functions and checks that the layers carry for training.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parallel_core import tensor_parallel as tp
from parallel_core.backends.native import NATIVE
from parallel_core.dropout import Dropout
from parallel_core.transformer import masks, scores
from parallel_core.transformer.attention import Attention
from parallel_core.transformer.mlp import MLP, is_untouched
from parallel_core.transformer.sequences import Memory, Run, Sequences

T = TypeVar("T")

_LINEARS = (tp.ColumnParallelLinear, tp.RowParallelLinear)
_KNOWN = (Attention, MLP, Dropout, tp.SequenceParallelLayerNorm, tp.SequenceParallelRMSNorm, *_LINEARS)
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
    "relu": F.relu,
}


def serves(block: nn.Module, x: Tensor, sequences: Sequences, memory: Memory | None) -> bool:
    """Whether this call is one of generation or export, in which `run` would leave nothing out."""
    if sequences._cache is not None:
        return sequences._cache.once(block, lambda: _fits(block, x))
    if not torch.compiler.is_exporting() or torch.compiler.is_dynamo_compiling():
        return False
    calls = [(x, sequences), *([] if memory is None else [memory[:2]])]
    return all(_in_rows(*call) for call in calls) and _fits(block, x)


def _in_rows(x: Tensor, sequences: Sequences) -> bool:
    shape = sequences.shape
    return shape is not None and sequences._bounds is None and x.shape[0] == shape[0] * shape[1]


def _fits(block: nn.Module, x: Tensor) -> bool:
    if torch.is_grad_enabled() or torch.is_autocast_enabled(x.device.type):
        return False
    for part in list(block.modules())[1:]:
        if part.training or not is_untouched(part, _KNOWN) or "forward" in vars(part):
            return False
        if getattr(part, "_backend", NATIVE) is not NATIVE or getattr(part, "scores", None) == "explicit":
            return False
        if isinstance(part, _LINEARS) and part.group.size > 1:
            return False
        if isinstance(part, MLP) and part._needs_headroom(x):
            return False
    return all(parameter.dtype == x.dtype for parameter in block.parameters())


def run(block: Any, x: Tensor, sequences: Sequences, memory: Memory | None) -> Tensor:
    """What `Block.forward` gives, for `[batch × seq, hidden]`."""
    branches = [(block.attention_norm, partial(_within, block.attention, sequences))]
    if memory is not None:
        branches.append(
            (block.cross_attention_norm, partial(_across, block.cross_attention, sequences, memory))
        )
    branches.append((block.mlp_norm, partial(_feed_forward, block.mlp)))
    # Inference mode spares every operator autograd's records. The result is copied, so that a hook may change it.
    with nullcontext() if sequences._cache is None else torch.inference_mode():
        x = _rows(x, sequences)
        for norm, branch in branches:
            x = _normed(norm, x + branch(x)) if block.post_norm else x + branch(_normed(norm, x))
        x = x.flatten(0, 1)
    return x if sequences._cache is None else x.clone()


def _within(layer: Attention, sequences: Sequences, x: Tensor) -> Tensor:
    tokens = (x.shape[0] * x.shape[1],)
    (queries, keys, _), rotary = layer._head_counts, layer.rotary
    qk, v = _heads(layer, layer.qkv, x).split_with_sizes([queries + keys, keys], 1)
    if layer.q_norm is not None:
        q, k = qk.split_with_sizes([queries, keys], 1)
        qk = torch.cat([_normed(layer.q_norm, q), _normed(layer.k_norm, k)], 1)
    gains: list[Tensor] = []
    if rotary is not None:

        def tables() -> list[Tensor]:
            cos, sin, gain = rotary._angles(sequences, tokens, layer.head_dim, x, training=False)
            whole = [torch.cat([cos, cos], 1), torch.cat([-sin, sin], 1)]
            whole += [] if gain is None else [gain[:, None]]
            return [_rows(each, sequences)[:, None] for each in whole]

        cos, signed_sin, *gains = _once(sequences, (rotary, layer.head_dim), tables)
        qk = torch.addcmul(qk * cos, qk.roll(layer.head_dim // 2, 3), signed_sin).to(x.dtype)
    q, k = qk.split_with_sizes([queries, keys], 1)
    if gains:
        q = (q * gains[0]).to(x.dtype)
    if sequences._cache is not None:
        k, v = sequences._cache.extend(layer, k, v)

    def derive() -> masks.Mask:
        (mask,) = masks.for_self_attention(sequences, tokens, layer.causal, layer._heads, layer.group, x)
        return mask.additive(x.dtype)

    return _attend(layer, q, k, v, _once(sequences, (layer.causal, layer._heads), derive))


def _across(layer: Attention, sequences: Sequences, memory: Memory, x: Tensor) -> Tensor:
    def project() -> tuple[Tensor, Tensor]:
        k, v = _heads(layer, layer.kv, _rows(memory.hidden, memory.sequences)).chunk(2, 1)
        return _normed(layer.k_norm, k), v

    k, v = project() if sequences._cache is None else sequences._cache.once(layer, project)

    def derive() -> masks.Mask:
        (rows, queries, _), keys = x.shape, k.shape[2]
        runs = [Run(0, 0, rows, queries)], [Run(0, 0, rows, keys)]
        return masks.for_cross_attention(memory, (rows * keys,), *runs, layer._heads, x)[0].additive(x.dtype)

    mask = _once(sequences, (memory.sequences, memory.position_bias, layer._heads), derive)
    return _attend(layer, _normed(layer.q_norm, _heads(layer, layer.q, x)), k, v, mask)


def _attend(layer: Attention, q: Tensor, k: Tensor, v: Tensor, mask: masks.Mask) -> Tensor:
    out = scores.fused(q, k, v, mask.bias, mask.causal, layer.scale, 0.0)
    out = out if mask.blind is None else out.masked_fill(mask.blind, 0)
    return _linear(layer.out, out.transpose(1, 2).flatten(2))


def _feed_forward(mlp: MLP, x: Tensor) -> Tensor:
    inner, activation = _linear(mlp.up, x), _ACTIVATIONS[mlp.activation]
    if not mlp.gated:
        return _linear(mlp.down, activation(inner))
    gate, up = inner.chunk(2, -1)
    return _linear(mlp.down, activation(gate) * up)


def _linear(layer: Any, x: Tensor) -> Tensor:
    return F.linear(x, layer.weight, layer.bias)


def _heads(layer: Attention, linear: nn.Module, x: Tensor) -> Tensor:
    """`[batch, heads, seq, head_dim]`."""
    return torch.unflatten(_linear(linear, x), 2, (-1, layer.head_dim)).transpose(1, 2)


def _normed(norm: Any, x: Tensor) -> Tensor:
    if norm is None:
        return x
    if isinstance(norm, tp.SequenceParallelRMSNorm):
        return torch.rms_norm(x, (norm.hidden,), norm.weight, norm.eps)
    return torch.layer_norm(x, (norm.hidden,), norm.weight, norm.bias, norm.eps)


def _rows(x: Tensor, sequences: Any) -> Tensor:
    return x.reshape(*sequences.shape, x.shape[1])


def _once(sequences: Sequences, key: Any, compute: Callable[[], T]) -> T:
    """`Sequences._remember`, but under export too: these keys hold no sizes, which would be symbols there."""
    if key not in sequences._derived:
        sequences._derived[key] = compute()
    return sequences._derived[key]
