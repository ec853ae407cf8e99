"""`attention`: checks a call, describes it, and hands it to the route that fits."""

from __future__ import annotations

import torch
from torch import Tensor

from parallel_core._weights.dropout import Dropout
from parallel_core.attention import compiled, exported, function, vendor
from parallel_core.attention.call import Call, WeightDropout
from parallel_core.attention.dense import dense_parts
from parallel_core.attention.mask import Mask, Packing
from parallel_core.attention.options import Options, check_options
from parallel_core.attention.sequences import Memory, Sequences
from parallel_core.backends.matmul import compute_dtype
from parallel_core.backends.native import NATIVE, Backend
from parallel_core.comm.group import Group, GroupLike
from parallel_core.errors import InputError
from parallel_kernels.backend import exporting
from parallel_kernels.hardware import capabilities
from parallel_kernels.rows import wide_dtype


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
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: Dropout | None = None,
    dropout_keys: Tensor | None = None,
    scores: str = "auto",
    group: GroupLike = None,
    first_head: int = 0,
    total_heads: int | None = None,
    _backend: Backend = NATIVE,
) -> Tensor:
    """Attend within each sequence, with the fastest kernel that honours every option.

    It keeps `q`, `k`, `v`, the output and a number for each query, and never the scores. Filler, and a query that
    may attend to nothing, give zeros. With `SplitSequences` it is collective over their group.

    Args:
        q: `[..., heads, width]`, with its tokens laid out as `sequences` says, and rotary positions applied.
        k: `[..., key/value heads, width]`. Their number divides `heads`.
        v: As `k`, but it may have another width.
        sequences: Describes the tokens and their masks; by default `[batch, seq]` with no padding.
        memory: For cross attention: its `sequences` describe `k` and `v`, and pair up with the queries'.
        causal: By default, unless there is a `memory`: no token sees a later one.
        scale: Multiplies the scores; by default `width ** -0.5`.
        window: A query sees only keys that are less than so many tokens away: a causal one sees `window` keys, its
            own among them. Padding counts as tokens.
        softcap: Scaled scores become `softcap * tanh(score / softcap)`, before any mask or bias.
        sinks: `[heads]`: for each head, a logit that takes part in every softmax and has no value.
        dropout: The site that drops attention weights, when it is in training mode.
        dropout_keys: For explicit scores: a key for every token, in place of those that `sequences` gives.
        scores: As for `transformer.Attention`.
        group: Where heads are split over ranks, those ranks. They add up the gradient of a learned dense mask.
        first_head: The index of this rank's first head, for dense masks and dropout.
        total_heads: The number of heads on all those ranks; by default `heads`.

    Returns:
        `[..., heads, width of v]`.
    """
    sequences, causal = sequences or Sequences(), memory is None if causal is None else causal
    check_options(
        window=window, softcap=softcap, scale=scale, scores=scores, cross=memory is not None, causal=causal
    )
    q, k, v = _checked(q, k, v, sinks)
    tokens, heads, record = tuple(q.shape[:-2]), q.shape[-2], capabilities(q.device)
    if memory is None and sequences.prefix_lengths is not None and not causal:
        raise InputError("prefix_lengths opens part of a causal mask, but this attention is not causal.")
    explicit, weight_dropout = scores == "explicit", None
    if not isinstance(dropout, Dropout | None):
        raise InputError(
            f"dropout is {dropout!r}. Pass a module that your layer holds: pc.Dropout(p, group=group)."
        )
    if dropout is not None and dropout._active:
        explicit = explicit or not (record.flash_attention or record.efficient_attention)
        weight_dropout = _weight_dropout(dropout, dropout_keys, sequences, q, first_head, explicit)
    sinks = None if sinks is None else sinks.to(wide_dtype(q))
    call = Call(
        q.shape[-1] ** -0.5 if scale is None else scale, softcap, explicit, weight_dropout, sinks=sinks
    )
    options = Options(causal, window, call, Group.of(group), first_head, total_heads or heads, _backend)
    if sequences._is_split or (memory is not None and memory.sequences._is_split):
        if memory is not None:
            raise InputError("Cross attention can't take sequences that are split across ranks. Use cp=1.")
        return sequences._attend(q, k, v, options)  # type: ignore[attr-defined]
    return sequences._unflatten(attend_here(q, k, v, sequences, memory, options), tokens)


def attend_here(
    q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, memory: Memory | None, options: Options
) -> Tensor:
    """Attention whose keys are all on this rank, as `[tokens, heads, width]`."""
    theirs = sequences if memory is None else memory.sequences
    tokens = tuple(q.shape[:-2])
    allowed, bias = dense_parts(sequences, memory, sequences._packing(tokens), q, options)
    mask = describe(sequences, memory, tokens, tuple(k.shape[:-2]), options, allowed)
    bias_grad = bias is not None and bias.requires_grad and torch.is_grad_enabled()
    call = options.call._replace(bias=bias, bias_grad=bias_grad)
    q = sequences._flatten(q)
    k, v = (x.flatten(0, 1) if memory is None and sequences._cache else theirs._flatten(x) for x in (k, v))

    if exporting() and not torch.compiler.is_dynamo_compiling() and exported.serves(mask, call):
        return exported.attend(q, k, v, mask, call)
    if torch.compiler.is_compiling():
        if options.backend.has_attention:
            return torch.compiler.disable(_run)(q, k, v, sequences, theirs, mask, call, options.backend)
        return compiled.attend(q, k, v, mask, call)
    return _run(q, k, v, sequences, theirs, mask, call, options.backend)


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sequences: Sequences,
    theirs: Sequences,
    mask: Mask,
    call: Call,
    backend: Backend,
) -> Tensor:
    # Layers that ask the same share their blocks, and so the offsets and biases that kernels derive from them.
    shapes = (mask.queries[1:], mask.keys[1:], q.shape, v.shape, q.dtype, q.device)
    key = (None if theirs is sequences else theirs, mask[5:], shapes, call.explicit, call.softcap)
    schedule = sequences._remember(
        key, lambda: function.Local.of(mask, q, k, v, call), reads=(mask.allowed, call.bias)
    )
    out = vendor.attend(backend, q, k, v, schedule.blocks, call) if backend.has_attention else None
    return function.attend(q, k, v, schedule, call) if out is None else out


def describe(
    sequences: Sequences,
    memory: Memory | None,
    tokens: tuple[int, ...],
    key_tokens: tuple[int, ...],
    options: Options,
    allowed: Tensor | None = None,
) -> Mask:
    """The mask of a call, in which `allowed` stands for a dense boolean mask."""
    queries, cache = sequences._packing(tokens), sequences._cache
    if memory is not None:
        keys, padding = memory.sequences._packing(key_tokens), memory.sequences._padding(key_tokens)
        if keys.sequences != queries.sequences:
            raise InputError(
                f"Cross attention pairs sequences, but there are {queries.sequences} and, in the memory, "
                f"{keys.sequences}."
            )
    elif cache is not None:
        keys, padding = Packing(None, queries.rows, cache.length + queries.length, cache.capacity), cache.real
    elif key_tokens != tokens:
        raise InputError(
            f"q has tokens of shape {tokens} and k of {key_tokens}. For cross attention, pass a memory."
        )
    else:
        keys, padding = queries, sequences._padding(tokens)
    cross = memory is not None
    prefix_lengths = (
        None if cross else sequences._per_sequence("prefix_lengths", sequences.prefix_lengths, queries)
    )
    return Mask(
        queries,
        keys,
        padding,
        prefix_lengths,
        allowed,
        options.window,
        causal=options.causal,
        cross=cross,
        padding_unread=sequences._padding_unread,
        generating=cache is not None,
        dense=not cross and sequences.mask is not None,
    )


def _checked(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The operands, in the type that autocast would give them."""
    fits = min(q.ndim, k.ndim) >= 3 and k.shape[:-1] == v.shape[:-1] and q.shape[-1] == k.shape[-1]
    if not fits or not all(q.shape[-2:] + v.shape[-2:]) or q.shape[-2] % k.shape[-2]:
        raise InputError(
            f"q, k and v have shapes {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}. They must be "
            "[..., heads, width], with a number of key/value heads that divides the number of query heads."
        )
    if sinks is not None and (sinks.shape != q.shape[-2:-1] or sinks.device != q.device):
        raise InputError(
            f"sinks is {tuple(sinks.shape)} on {sinks.device}. It needs a logit for each of this rank's "
            f"{q.shape[-2]} heads, on {q.device}."
        )
    q, k, v = (x.to(compute_dtype(x)) for x in (q, k, v))
    if not q.is_floating_point() or not q.dtype == k.dtype == v.dtype:
        raise InputError(f"q, k and v need one floating type, but are {q.dtype}, {k.dtype} and {v.dtype}.")
    return q, k, v


def _weight_dropout(
    site: Dropout, keys: Tensor | None, sequences: Sequences, q: Tensor, first_head: int, explicit: bool
) -> WeightDropout:
    tokens = tuple(q.shape[:-2])
    if not explicit:
        return WeightDropout(site.p, site.key, first_head, None, *sequences._stream_for(site))
    keys = sequences._keys_for(site, tokens, q.device) if keys is None else keys
    if tuple(keys.shape) != tokens:
        raise InputError(f"dropout_keys has shape {tuple(keys.shape)}, but the tokens have {tokens}.")
    return WeightDropout(site.p, site.key, first_head, sequences._flatten(keys), None, 0)
