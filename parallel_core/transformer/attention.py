"""Attention with its heads split across a group."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from parallel_core import recompute
from parallel_core import tensor_parallel as tp
from parallel_core.backends.native import Served
from parallel_core.context_parallel.heads import over_heads
from parallel_core.context_parallel.ring import Ring, WeightDropout
from parallel_core.dropout import Dropout
from parallel_core.errors import ConfigError, InputError, require_choice, require_positive
from parallel_core.group import Group, GroupLike
from parallel_core.randomness import Constant, Init, fold
from parallel_core.transformer import masks, scores
from parallel_core.transformer.heads import scaled, split_heads
from parallel_core.transformer.rotary import Rotary
from parallel_core.transformer.sequences import Memory, Run, Sequences, paired_runs
from parallel_core.transformer.split_sequences import SplitSequences

# The shape of the queries' tokens; their runs; q, k and v for each run; and each run's mask.
_Operands = tuple[tuple[int, ...], list[Run], list[list[Tensor]], list[masks.Mask]]


class Attention(nn.Module, Served):
    """Multi-head, grouped-query or multi-query attention: a column linear, attention, a row linear.

    Input and output are whole on every rank, or split on dimension 0 under sequence parallelism. Each rank
    attends over all tokens with its own heads, and the linears do all the sending. Key/value heads are split
    when there are enough for the ranks, and copied when the group's size is a multiple of their number.
    The logical tensors are `q`, `k`, `v` and `out`, each with `.weight` and `.bias`.

    Args:
        hidden: The width of input and output.
        heads: The number of query heads.
        group: The ranks that share the heads.
        kv_heads: The number of key/value heads; by default `heads`.
        head_dim: The width of a head; by default `hidden / heads`.
        cross: Take keys and values from a `Memory`, such as an encoder's output, and not from the input.
        causal: By default, unless `cross` is set: no token sees a later one, whatever masks are or are not passed.
        rotary: Rotary positions, if any.
        qk_norm: Put each head's queries and keys through an RMSNorm, whose weights all heads share.
        qk_norm_eps: That norm's epsilon.
        qkv_bias: Whether the query, key and value projections have a bias.
        out_bias: Whether the output projection has one.
        scale: Multiplies the scores; by default `head_dim ** -0.5`.
        dropout: The probability of dropping an attention weight.
        scores: `"fused"` never holds the scores, but its dropout mask depends on the layout. `"explicit"`
            holds them, and has the mask of one process. `"auto"` is fused, except for dropout on a CPU.
        sequence_parallel: See above.
        init: The weights' distribution, with which biases start at 0. By default, those of `nn.Linear`.
        device: As for `nn.Linear`.
        dtype: As for `nn.Linear`.
    """

    _role = "attention"

    def __init__(
        self,
        hidden: int,
        heads: int,
        *,
        group: GroupLike,
        kv_heads: int | None = None,
        head_dim: int | None = None,
        cross: bool = False,
        causal: bool | None = None,
        rotary: Rotary | None = None,
        qk_norm: bool = False,
        qk_norm_eps: float = 1e-6,
        qkv_bias: bool = True,
        out_bias: bool = True,
        scale: float | None = None,
        dropout: float = 0.0,
        scores: Literal["auto", "fused", "explicit"] = "auto",
        sequence_parallel: bool = False,
        init: Init | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        kv_heads = heads if kv_heads is None else kv_heads
        require_positive(hidden=hidden, heads=heads, kv_heads=kv_heads)
        require_choice("scores", scores, ("auto", "fused", "explicit"))
        if head_dim is None:
            if hidden % heads:
                raise ConfigError(f"hidden={hidden} does not divide into {heads} heads. Pass head_dim.")
            head_dim = hidden // heads
        require_positive(head_dim=head_dim)
        if rotary is not None and head_dim % 2:
            raise ConfigError(
                f"Rotary positions turn pairs of features, so head_dim={head_dim} must be even."
            )
        if cross and (causal or rotary):
            raise ConfigError(
                "Cross attention relates two sequences, so it can't be causal or have rotary positions."
            )
        self.group, self.sequence_parallel = Group.of(group), sequence_parallel
        self.hidden, self.heads, self.kv_heads, self.head_dim = hidden, heads, kv_heads, head_dim
        self.cross, self.causal = cross, not cross if causal is None else causal
        self.rotary, self.scores = rotary, scores
        self.scale = head_dim**-0.5 if scale is None else scale
        self.selective = False
        queries, keys = split_heads(heads, kv_heads, self.group.size)
        self.local_heads, self.local_kv_heads = queries[self.group.rank], keys[self.group.rank]
        self._heads = masks.Heads(heads, self.local_heads.start, self.local_heads.stop)
        self._head_counts = [len(self.local_heads), len(self.local_kv_heads), len(self.local_kv_heads)]
        q, kv = ([scaled(part, head_dim) for part in parts] for parts in (queries, keys))
        placed: dict[str, Any] = {"group": self.group, "device": device, "dtype": dtype}
        linear = {
            "sequence_parallel": sequence_parallel,
            "init": init,
            "bias_init": init and Constant(0),
            **placed,
        }
        widths, ranges = dict.fromkeys("kv", kv_heads * head_dim), dict.fromkeys("kv", kv)
        if cross:
            self.q = tp.ColumnParallelLinear(hidden, heads * head_dim, qkv_bias, ranges=q, **linear)
            self.kv = tp.ColumnParallelLinear(hidden, widths, qkv_bias, ranges=ranges, **linear)
        else:
            widths, ranges = {"q": heads * head_dim, **widths}, {"q": q, **ranges}
            self.qkv = tp.ColumnParallelLinear(hidden, widths, qkv_bias, ranges=ranges, **linear)
        # Each rank sees only its own heads, so these gradients are partial with or without sequence parallelism.
        self.q_norm = tp.SequenceParallelRMSNorm(head_dim, qk_norm_eps, **placed) if qk_norm else None
        self.k_norm = tp.SequenceParallelRMSNorm(head_dim, qk_norm_eps, **placed) if qk_norm else None
        self.dropout = Dropout(dropout, group=group)
        self.out = tp.RowParallelLinear(heads * head_dim, hidden, out_bias, ranges=q, **linear)

    def logical_names(self) -> dict[str, str]:
        """Fusing is no part of a name."""
        return {"qkv": "", "kv": ""}

    def forward(
        self,
        x: Tensor,
        sequences: Sequences | None = None,
        *,
        memory: Memory | None = None,
        dropout_keys: Tensor | None = None,
    ) -> Tensor:
        """Attend within the sequences of `x`, which by default is `[batch, seq, hidden]` with no padding.

        Cross attention takes `memory`, whose sequences pair up with those of `x`. `dropout_keys` has a key
        for every token, in place of those that `sequences` gives. With `SplitSequences`, `x` is this rank's
        part of the sequences, and the call is collective over their group too.
        """
        if self.cross != (memory is not None):
            raise InputError("Cross attention needs a memory, and self-attention takes none.")
        sequences = sequences or Sequences()
        p = self.dropout.p if self.dropout._active else 0.0
        explicit = self.scores == "explicit" or (self.scores == "auto" and p > 0 and x.device.type == "cpu")
        if memory is not None:
            operands = self._across(x, sequences, memory, explicit)
        elif isinstance(sequences, SplitSequences):
            return self.out(
                self._split(*self._project(x, sequences), sequences, dropout_keys, explicit, p).flatten(-2)
            )
        else:
            operands = self._within(*self._project(x, sequences), sequences, self._heads, explicit)
        merge, outputs = self._attend(operands, sequences, dropout_keys, self._heads, explicit, p)
        merged, (_, runs, _, run_masks) = merge(*outputs), operands
        # Fused attention keeps its own output. Where merging had to copy that, do not keep the copy as well.
        copied = sequences.layout == "sbhd" or len(runs) > 1 or merged.numel() != outputs[0].numel()
        copied = copied or run_masks[0].blind is not None
        with recompute.rebuilt(copied, merged, merge, *outputs):
            return self.out(merged)

    def _attend(
        self,
        operands: _Operands,
        sequences: Sequences,
        keys: Tensor | None,
        heads: masks.Heads,
        explicit: bool,
        p: float,
    ) -> tuple[Callable[..., Tensor], list[Tensor]]:
        """The function that lays the runs' outputs out as hidden states, and those outputs."""
        tokens, runs, qkv, run_masks = operands
        row_keys: list[Tensor | None] = [None] * len(runs)
        if explicit and p > 0:
            keys = sequences._keys_for(self.dropout, tokens, qkv[0][0].device) if keys is None else keys
            index = torch.arange(heads.first, heads.stop, device=keys.device)[:, None]
            row_keys = [fold(batch[:, None], index) for batch in sequences._batches(keys, runs)]
        if explicit:
            outputs = []
            for q, k, v, mask, rows in zip(qkv[0], qkv[1], qkv[2], run_masks, row_keys, strict=True):
                args = (q, k, v, mask.allowed, mask.bias, rows, mask.causal, self.scale, p, self.dropout.key)
                if self.selective:
                    outputs.append(recompute.checkpoint(scores.explicit, *args))
                else:
                    outputs.append(scores.explicit(*args))
        else:
            outputs = scores.fused_runs(qkv, run_masks, self.scale, p, self._backend)

        def merge(*batches: Tensor) -> Tensor:
            seen = [
                batch if mask.blind is None else batch.masked_fill(mask.blind, 0)
                for batch, mask in zip(batches, run_masks, strict=True)
            ]
            joined = sequences._join([batch.transpose(1, 2) for batch in seen], tokens)
            return joined.flatten(-2).contiguous()

        return merge, outputs

    def _split(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sequences: SplitSequences,
        keys: Tensor | None,
        explicit: bool,
        p: float,
    ) -> Tensor:
        """Attention under context parallelism, as `[tokens, heads, head_dim]`."""
        sequences._runs(q.shape[:-2])  # Refuses tokens that are not this rank's.
        mine, whole, dropout = self._heads, sequences.whole, None
        if p > 0 and keys is None:
            keys = sequences._keys_for(self.dropout, q.shape[:1], q.device)
        if sequences.method == "ring":
            if p > 0 and keys is not None:
                rows = fold(keys[:, None], torch.arange(mine.first, mine.stop, device=q.device))
                dropout = WeightDropout(p, self.dropout.key, rows)
            return Ring(sequences._visibility(self.causal, q.device), self.scale, explicit, dropout)(q, k, v)
        all_keys = sequences.split.gather(keys) if explicit and p > 0 and keys is not None else None

        def attend(q: Tensor, k: Tensor, v: Tensor, part: range) -> Tensor:
            heads = masks.Heads(mine.total, mine.first + part.start, mine.first + part.stop)
            operands = self._within(q, k, v, whole, heads, explicit)
            merge, outputs = self._attend(operands, whole, all_keys, heads, explicit, p)
            return merge(*outputs).view(q.shape)

        return over_heads(attend, q, k, v, sequences.split)

    def _project(self, x: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self._split_heads(self.qkv(x), self._head_counts)
        q, k = _normed(self.q_norm, q), _normed(self.k_norm, k)
        if self.rotary is not None:
            q, k, v = self.rotary._turn(q, k, v, sequences, self.training)
        return q, k, v

    def _within(
        self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, heads: masks.Heads, explicit: bool
    ) -> _Operands:
        tokens = tuple(q.shape[:-2])
        runs = sequences._runs(tokens)
        qkv = [_heads_first(part, sequences, runs) for part in (q, k, v)]
        if sequences._cache is not None:
            qkv[1][0], qkv[2][0] = sequences._cache.extend(self, qkv[1][0], qkv[2][0])

        def derive() -> list[masks.Mask]:
            found = masks.for_self_attention(sequences, tokens, self.causal, heads, self.group, q)
            return found if explicit else [mask.additive(q.dtype) for mask in found]

        key = (self.causal, explicit, heads, tokens, q.dtype, q.device)
        return tokens, runs, qkv, sequences._remember(key, derive)

    def _across(self, x: Tensor, sequences: Sequences, memory: Memory, explicit: bool) -> _Operands:
        if isinstance(sequences, SplitSequences) or isinstance(memory.sequences, SplitSequences):
            raise InputError("Cross attention can't take sequences that are split across ranks. Use cp=1.")

        def project() -> tuple[Tensor, Tensor]:
            k, v = self._split_heads(self.kv(memory.hidden), self._head_counts[1:])
            return _normed(self.k_norm, k), v

        q = _normed(self.q_norm, self.q(x).unflatten(-1, (self._head_counts[0], self.head_dim)))
        k, v = project() if sequences._cache is None else sequences._cache.once(self, project)
        tokens, theirs = tuple(q.shape[:-2]), tuple(k.shape[:-2])
        runs, key_runs = paired_runs(sequences._runs(tokens), memory.sequences._runs(theirs))
        kv = [_heads_first(part, memory.sequences, key_runs) for part in (k, v)]

        def derive() -> list[masks.Mask]:
            found = masks.for_cross_attention(memory, theirs, runs, key_runs, self._heads, q)
            return found if explicit else [mask.additive(q.dtype) for mask in found]

        key = (
            memory.sequences,
            memory.position_bias,
            explicit,
            self._heads,
            tokens,
            theirs,
            q.dtype,
            q.device,
        )
        return tokens, runs, [_heads_first(q, sequences, runs), *kv], sequences._remember(key, derive)

    def _split_heads(self, fused: Tensor, counts: list[int]) -> tuple[Tensor, ...]:
        return tp.split(fused.unflatten(-1, (sum(counts), self.head_dim)), counts, -2)


def _normed(norm: nn.Module | None, x: Tensor) -> Tensor:
    return x if norm is None else norm(x).to(x.dtype)


def _heads_first(x: Tensor, sequences: Sequences, runs: list[Run]) -> list[Tensor]:
    return [batch.transpose(1, 2) for batch in sequences._batches(x, runs)]
