"""`attention` for a model that keeps a `Split`, and no `SplitSequences`."""

from __future__ import annotations

from itertools import accumulate
from typing import Any

from torch import Tensor

from parallel_core.attention import Sequences, attention
from parallel_core.context_parallel.sequences import Method, SplitSequences
from parallel_core.context_parallel.split import Split
from parallel_core.errors import InputError


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    split: Split,
    *,
    causal: bool = True,
    scale: float | None = None,
    padding_mask: Tensor | None = None,
    prefix_lengths: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Collective. Attend within each sequence, while the keys and values of the next step are in flight.

    With n ranks, forward sends `k` and `v` n - 1 times. Backward does so again, and sends as many gradients.
    With a window or chunks, a rank gets only the keys and values that its queries see.
    It keeps only this rank's `q`, `k`, `v` and output, and a number for each query. Partial results add up in
    at least fp32. Alignment padding, and a query that may attend to nothing, give zeros.

    Args:
        q: `[split.tokens, heads, head_dim]`, with rotary positions already applied.
        k: `[split.tokens, key/value heads, head_dim]`. Their number divides `heads`.
        v: As `k`, but it may have another width.
        split: Says which tokens these are.
        causal: No token sees a later one.
        scale: Multiplies the scores; by default `head_dim ** -0.5`.
        padding_mask: True or 1 at real tokens, for all the tokens and not only this rank's: `[batch, seq]` or
            `[split.total]`. Nothing attends to the others.
        prefix_lengths: One for each sequence. So many tokens at its start all see each other.
        **options: More of `attention.attention`'s, such as `window` and `dropout`.

    Returns:
        `[split.tokens, heads, width of v]`.
    """
    sequences = _described(split, "ring", padding_mask, prefix_lengths)
    return attention(q, k, v, sequences, causal=causal, scale=scale, **options)


def all_to_all_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    split: Split,
    *,
    causal: bool = True,
    scale: float | None = None,
    padding_mask: Tensor | None = None,
    prefix_lengths: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """Collective. Each rank attends over whole sequences, with its share of the heads.

    The arguments and the result are those of `ring_attention`. Forward runs two all-to-alls, and so does
    backward. Every rank needs a query head; the heads need not divide, and a key/value head goes to each rank
    that reads it.
    """
    sequences = _described(split, "all_to_all", padding_mask, prefix_lengths)
    return attention(q, k, v, sequences, causal=causal, scale=scale, **options)


def _described(
    split: Split, method: Method, padding: Tensor | None, prefix_lengths: Tensor | None
) -> SplitSequences:
    if padding is not None and (padding.numel() != split.total or padding.is_floating_point()):
        raise InputError(
            f"padding_mask is {padding.dtype} {list(padding.shape)}. It needs a boolean or an integer for each "
            f"of the {split.total} tokens of all ranks: do not shard it."
        )
    whole = Sequences(
        "thd",
        cu_seqlens=[0, *accumulate(split.lengths)],
        shape=None if split.lengths else (0, 0),
        padding_mask=None if padding is None or not split.total else padding.flatten() != 0,
        prefix_lengths=prefix_lengths,
    )
    return SplitSequences(whole, group=split.group, method=method, _split=split)
