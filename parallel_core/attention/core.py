"""`attention`: checks a call, describes it, and hands it to the route that fits."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parallel_core import _torch
from parallel_core._devices import refuse_capture
from parallel_core._weights.dropout import Dropout
from parallel_core.attention import compiled, exported, function, vendor
from parallel_core.attention.call import Call, ScoreMods, WeightDropout
from parallel_core.attention.dense import dense_parts
from parallel_core.attention.mask import Mask, cached_keys
from parallel_core.attention.sequences import Memory, Sequences, given_or_plain
from parallel_core.backends.matmul import compute_dtype
from parallel_core.backends.native import NATIVE, Backend
from parallel_core.comm.group import Group, GroupLike
from parallel_core.errors import ConfigError, InputError, require_choice, require_positive
from parallel_kernels.checks import check_number
from parallel_kernels.hardware import capabilities
from parallel_kernels.rows import wide_dtype

# A function, and the arguments that it takes after q, k and v.
Plan = tuple[Callable[..., Tensor], tuple[Any, ...]]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sequences: Sequences | None = None,
    *,
    memory: Memory | None = None,
    causal: bool | None = None,
    scale: float | None = None,
    window: int | None = None,
    chunk: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: Dropout | None = None,
    dropout_keys: Tensor | None = None,
    scores: str = "auto",
    group: GroupLike = None,
    first_head: int = 0,
    total_heads: int | None = None,
    max_logits: Tensor | None = None,
    _backend: Backend = NATIVE,
) -> Tensor:
    """Attend within each sequence, with the fastest kernel that honours every option.

    It keeps `q`, `k`, `v`, the output and a number for each query, and never the scores. Alignment padding, and a
    query that may attend to nothing, give zeros. With `SplitSequences` it is collective over their group.

    Args:
        q: `[..., heads, width]`, with its tokens laid out as `sequences` says, and rotary positions applied.
        k: `[..., key/value heads, width]`. Their number divides `heads`.
        v: As `k`, but it may have another width. In generation, `k` and `v` come from `sequences.cache.extend`.
        sequences: Describes the tokens and their masks; by default `[batch, seq]` with no padding.
        memory: For cross attention: its `sequences` describe `k` and `v`, and pair up with the queries'.
        causal: By default, unless there is a `memory`: no token sees a later one.
        scale: Multiplies the scores; by default `width ** -0.5`.
        window: A query sees only keys that are less than so many tokens away: a causal one sees `window` keys, its
            own among them. Padding counts as tokens.
        chunk: A query sees only keys in its own run of so many tokens. These count from the first real token of each
            row or document. It is for causal attention with no window, prefix or dense mask.
        softcap: Scaled scores become `softcap * tanh(score / softcap)`, before any mask or bias.
        sinks: `[heads]`: for each head, a logit that takes part in every softmax and has no value.
        dropout: The site that drops attention weights, when it is in training mode.
        dropout_keys: For explicit scores: a key for every token, in place of those that `sequences` gives.
        scores: As for `transformer.Attention`.
        group: Where heads are split over ranks, those ranks. They add up the gradient of a learned dense mask.
        first_head: The index of this rank's first head, for dense masks and dropout.
        total_heads: The number of heads on all those ranks; by default `heads`.
        max_logits: `[total_heads]`, for the QK clip. Backward raises this rank's entries to each head's largest
            log-sum-exp, which exceeds its largest logit by at most ln(keys). It breaks a compiled graph.

    Returns:
        `[..., heads, width of v]`.
    """
    sequences, cross = given_or_plain(sequences), memory is not None
    causal = not cross if causal is None else causal
    if _torch.any_autocast():
        q, k, v = (x.to(compute_dtype(x)) for x in (q, k, v))

    def plan() -> Plan:
        mods = checked_options(
            window=window,
            chunk=chunk,
            softcap=softcap,
            scale=scale,
            scores=scores,
            cross=cross,
            causal=causal,
        )
        _check_operands(q, k, v, sinks)
        heads = Group.of(group), first_head, total_heads or q.shape[-2]
        if memory is not None and (sequences._is_split or memory.sequences._is_split):
            raise InputError("Cross attention can't take sequences that are split across ranks. Use cp=1.")
        allowed, bias = dense_parts(sequences, memory, q, *heads)
        call = Call(
            q.shape[-1] ** -0.5 if scale is None else scale,
            mods,
            *_dropout_and_route(dropout, dropout_keys, scores, sequences, q, first_head),
            bias,
            bias is not None and bias.requires_grad and torch.is_grad_enabled(),
            None if sinks is None else sinks.to(wide_dtype(q)),
            _own_heads(max_logits, q, *heads[1:]),
        )
        if sequences._is_split:
            return sequences._attend, (call, causal, window, chunk, heads, _backend)  # type: ignore[attr-defined]
        mask = describe(
            sequences, memory, tuple(q.shape[:-2]), tuple(k.shape[:-2]), causal, window, chunk, allowed
        )
        theirs = sequences if memory is None else memory.sequences
        return route(*_end_to_end(q, k, v, sequences, theirs, cross), sequences, theirs, mask, call, _backend)

    # Layers whose calls differ only in the values of q, k and v share one plan.
    plain = sinks is None and sequences.mask is None and sequences.position_bias is None
    plain = plain and max_logits is None
    plain = plain and (dropout is None or (isinstance(dropout, Dropout) and not dropout._active))
    if plain and not cross and not sequences._is_split and not torch.compiler.is_compiling():
        operands = (q.shape, k.shape, v.shape, q.dtype, k.dtype, v.dtype, q.device)
        attend, rest = sequences._remember(
            (*operands, causal, scale, window, chunk, softcap, scores, _backend), plan
        )
    else:
        attend, rest = plan()
    if sequences._is_split:
        return attend(q, k, v, *rest)
    theirs = sequences if memory is None else memory.sequences
    out = attend(*_end_to_end(q, k, v, sequences, theirs, cross), *rest)
    return sequences._unflatten(out, q.shape[:-2])


def _end_to_end(
    q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, theirs: Sequences, cross: bool
) -> tuple[Tensor, Tensor, Tensor]:
    if sequences.cache is not None and not cross:
        return sequences._flatten(q), k.flatten(0, 1), v.flatten(0, 1)
    return sequences._flatten(q), theirs._flatten(k), theirs._flatten(v)


def route(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sequences: Sequences,
    theirs: Sequences,
    mask: Mask,
    call: Call,
    backend: Backend,
) -> Plan:
    """What computes a call whose keys are all on this rank, for operands like these: `[tokens, heads, width]`."""
    if _torch.exporting() and exported.serves(mask, call):
        return exported.attend, (mask, call)
    if torch.compiler.is_compiling():
        if backend.has_attention or call.max_logits is not None:
            return _eagerly, (sequences, theirs, mask, call, backend)
        return compiled.attend, (mask, call)
    # Layers that ask the same share their blocks, and so the offsets and biases that kernels derive from them.
    shapes = (mask.queries[1:], mask.keys[1:], q.shape, v.shape, q.dtype, q.device)
    key = (None if theirs is sequences else theirs, mask[5:], shapes, call.fusable)
    theirs._check_unchanged()
    cache = None if mask.cross else sequences.cache
    local = sequences._remember(
        key, lambda: function.Local.of(mask, q, k, v, call, cache), reads=(mask.allowed, call.bias)
    )
    if backend.has_attention and vendor.serves(q, k, v, local.blocks, call):
        return partial(vendor.attend, backend), (local.blocks[0], call)
    return function.Attend.apply, (call.bias, call.sinks, local, call)


@_torch.disable_dynamo
def _eagerly(*arguments: Any) -> Tensor:
    attend, rest = route(*arguments)
    return attend(*arguments[:3], *rest)


def describe(
    sequences: Sequences,
    memory: Memory | None,
    tokens: tuple[int, ...],
    key_tokens: tuple[int, ...],
    causal: bool,
    window: int | None,
    chunk: int | None,
    allowed: Tensor | None,
) -> Mask:
    """The mask of a call, in which `allowed` stands for a dense boolean mask."""
    queries, cache, cross = sequences._packing(tokens), sequences.cache, memory is not None
    if memory is not None:
        keys, padding = memory.sequences._packing(key_tokens), memory.sequences._padding(key_tokens)
        if keys.sequences != queries.sequences:
            raise InputError(
                f"Cross attention pairs sequences, but there are {queries.sequences} and, in the memory, "
                f"{keys.sequences}."
            )
    elif cache is not None:
        if not causal:
            raise ConfigError(
                "Attention that is not causal can't generate from a cache: earlier tokens would not see later ones."
            )
        biased = sequences.mask is not None or sequences.position_bias is not None
        keys, padding = cached_keys(cache, key_tokens, queries.length, None if biased else window or chunk)
    elif key_tokens != tokens:
        raise InputError(
            f"q has tokens of shape {tokens} and k of {key_tokens}. For cross attention, pass a memory."
        )
    else:
        keys, padding = queries, sequences._padding(tokens)
    prefixes = None if cross else sequences._per_sequence("prefix_lengths", sequences.prefix_lengths, queries)
    if prefixes is not None and not causal:
        raise InputError("prefix_lengths opens part of a causal mask, but this attention is not causal.")
    if chunk is not None and (prefixes is not None or sequences.mask is not None):
        raise InputError(
            "Chunked attention takes no prefix_lengths, and no dense mask, which would hide where documents begin. "
            "Use a padding mask or cu_seqlens."
        )
    unread, generating, dense = (
        sequences._padding_unread,
        cache is not None,
        not cross and sequences.mask is not None,
    )
    return Mask(
        queries, keys, padding, prefixes, allowed, window, chunk, causal, cross, unread, generating, dense
    )


def checked_options(
    *,
    window: int | None,
    chunk: int | None = None,
    softcap: float | None,
    scale: float | None,
    scores: str,
    cross: bool,
    causal: bool,
) -> ScoreMods:
    require_choice("scores", scores, ("auto", "fused", "explicit"))
    if window is not None:
        require_positive(window=window)
    if chunk is not None:
        require_positive(chunk=chunk)
        if window is not None or not causal:
            raise ConfigError(f"chunk={chunk} is for causal attention with no window.")
    if softcap is not None:
        check_number(softcap, what="softcap")
    if scale is not None and (isinstance(scale, Tensor) or not -math.inf < scale < math.inf):
        raise ConfigError(f"scale must be a finite number, but is {scale}. To learn one, multiply q by it.")
    if cross and (causal or window is not None):
        raise ConfigError("Cross attention relates two sequences, so it can't be causal or have a window.")
    return ScoreMods(float(softcap or 0))


def _check_operands(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> None:
    fits = min(q.ndim, k.ndim) >= 3 and k.shape[:-1] == v.shape[:-1] and q.shape[-1] == k.shape[-1]
    if not fits or not all(q.shape[-2:] + v.shape[-2:]) or q.shape[-2] % k.shape[-2]:
        raise InputError(
            f"q, k and v have shapes {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}. They must be "
            "[..., heads, width], with a number of key/value heads that divides the number of query heads."
        )
    if sinks is not None and not (
        isinstance(sinks, Tensor) and sinks.shape == q.shape[-2:-1] and sinks.device == q.device
    ):
        raise InputError(
            f"sinks is {sinks!r:.80}. It needs a tensor with a logit for each of this rank's "
            f"{q.shape[-2]} heads, on {q.device}."
        )
    if not q.is_floating_point() or not q.dtype == k.dtype == v.dtype:
        raise InputError(f"q, k and v need one floating type, but are {q.dtype}, {k.dtype} and {v.dtype}.")


def _own_heads(max_logits: Tensor | None, q: Tensor, first_head: int, total_heads: int) -> Tensor | None:
    if max_logits is None:
        return None
    fits = isinstance(max_logits, Tensor) and max_logits.is_floating_point()
    if not fits or max_logits.shape != (total_heads,) or max_logits.device != q.device:
        raise InputError(
            f"max_logits is {max_logits!r:.80}. It needs a floating-point tensor with an entry for each of the "
            f"{total_heads} heads of all ranks, on {q.device}."
        )
    return max_logits[first_head : first_head + q.shape[-2]]


def _dropout_and_route(
    site: Dropout | None, keys: Tensor | None, scores: str, sequences: Sequences, q: Tensor, first_head: int
) -> tuple[bool, WeightDropout | None]:
    """`explicit` and `dropout` of a `Call`. With no fused kernel that can drop weights, the reference kernel does."""
    if site is not None and not isinstance(site, Dropout):
        raise InputError(
            f"dropout is {site!r}. Pass a module that your layer holds: pc.Dropout(p, group=group)."
        )
    if site is None or not site._active:
        return scores == "explicit", None
    tokens, record = tuple(q.shape[:-2]), capabilities(q.device)
    if scores != "explicit" and (record.flash_attention or record.efficient_attention):
        if not torch.compiler.is_compiling():
            refuse_capture(
                "The seed of fused attention dropout", "Train without attention dropout, or with no graph."
            )
        return False, WeightDropout(site.p, site.key, first_head, None, *sequences._stream_for(site))
    keys = sequences._keys_for(site, tokens, q.device) if keys is None else keys
    if tuple(keys.shape) != tokens:
        raise InputError(f"dropout_keys has shape {tuple(keys.shape)}, but the tokens have {tokens}.")
    return True, WeightDropout(site.p, site.key, first_head, sequences._flatten(keys), None, 0)
