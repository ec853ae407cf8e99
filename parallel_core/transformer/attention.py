"""Self-attention with its heads split across a group."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

import parallel_kernels as kernels
from parallel_core import recompute
from parallel_core import tensor_parallel as tp
from parallel_core.dropout import Dropout
from parallel_core.errors import ConfigError, require_choice, require_positive
from parallel_core.group import Group, GroupLike
from parallel_core.randomness import Constant, Init, fold
from parallel_core.transformer import masks, scores
from parallel_core.transformer.heads import scaled, split_heads
from parallel_core.transformer.rotary import Rotary
from parallel_core.transformer.sequences import Sequences


class Attention(nn.Module):
    """Multi-head, grouped-query or multi-query self-attention: a column linear, attention, a row linear.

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
        causal: No token sees a later one, whatever masks are or are not passed.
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

    def __init__(
        self,
        hidden: int,
        heads: int,
        *,
        group: GroupLike,
        kv_heads: int | None = None,
        head_dim: int | None = None,
        causal: bool = True,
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
        self.group, self.sequence_parallel = Group.of(group), sequence_parallel
        self.hidden, self.heads, self.kv_heads, self.head_dim = hidden, heads, kv_heads, head_dim
        self.causal, self.rotary, self.scores = causal, rotary, scores
        self.scale = head_dim**-0.5 if scale is None else scale
        self.selective = False
        queries, keys = split_heads(heads, kv_heads, self.group.size)
        self.local_heads, self.local_kv_heads = queries[self.group.rank], keys[self.group.rank]
        self._head_counts = [len(self.local_heads), len(self.local_kv_heads), len(self.local_kv_heads)]
        q, kv = ([scaled(part, head_dim) for part in parts] for parts in (queries, keys))
        placed: dict[str, Any] = {"group": self.group, "device": device, "dtype": dtype}
        linear = {
            "sequence_parallel": sequence_parallel,
            "init": init,
            "bias_init": init and Constant(0),
            **placed,
        }
        widths = {"q": heads * head_dim, "k": kv_heads * head_dim, "v": kv_heads * head_dim}
        self.qkv = tp.ColumnParallelLinear(
            hidden, widths, qkv_bias, ranges={"q": q, "k": kv, "v": kv}, **linear
        )
        # Each rank sees only its own heads, so these gradients are partial with or without sequence parallelism.
        self.q_norm = tp.SequenceParallelRMSNorm(head_dim, qk_norm_eps, **placed) if qk_norm else None
        self.k_norm = tp.SequenceParallelRMSNorm(head_dim, qk_norm_eps, **placed) if qk_norm else None
        self.dropout = Dropout(dropout, group=group)
        self.out = tp.RowParallelLinear(heads * head_dim, hidden, out_bias, ranges=q, **linear)

    def logical_names(self) -> dict[str, str]:
        """Fusing is no part of a name."""
        return {"qkv": ""}

    def forward(self, x: Tensor, sequences: Sequences | None = None, *, keys: Tensor | None = None) -> Tensor:
        """Attend within the sequences of `x`, which by default is `[batch, seq, hidden]` with no padding.

        `keys` has a dropout key for every token, in place of those that `sequences` gives.
        """
        sequences = sequences or Sequences()
        qkv = self.qkv(x)
        tokens = tuple(qkv.shape[:-1])
        runs = sequences.runs(tokens)
        q, k, v = tp.split(qkv.unflatten(-1, (sum(self._head_counts), self.head_dim)), self._head_counts, -2)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q).to(v.dtype), self.k_norm(k).to(v.dtype)
        if self.rotary is not None:
            q, k, v = kernels.rope(q, k, v, *self._angles(self.rotary, sequences, tokens, v))
        heads_first = [[batch.transpose(1, 2) for batch in sequences.batches(t, runs)] for t in (q, k, v)]
        outputs = self._attend(heads_first, sequences, tokens, keys)

        def merge(*batches: Tensor) -> Tensor:
            return (
                sequences.join([batch.transpose(1, 2) for batch in batches], tokens).flatten(-2).contiguous()
            )

        merged = merge(*outputs)
        # Fused attention keeps its own output. Where merging had to copy that, do not keep the copy as well.
        copied = sequences.layout == "sbhd" or len(runs) > 1 or merged.numel() != outputs[0].numel()
        with recompute.rebuilt(copied, merged, merge, *outputs):
            return self.out(merged)

    def _angles(
        self, rotary: Rotary, sequences: Sequences, tokens: Sequence[int], like: Tensor
    ) -> tuple[Tensor, Tensor]:
        return sequences.remember(
            (rotary, self.head_dim, tokens, like.dtype, like.device),
            lambda: rotary.tables(sequences.token_positions(tokens, like.device), self.head_dim, like.dtype),
        )

    def _attend(
        self, qkv: list[list[Tensor]], sequences: Sequences, tokens: Sequence[int], keys: Tensor | None
    ) -> list[Tensor]:
        device, dtype = qkv[0][0].device, qkv[0][0].dtype
        p = self.dropout.p if self.dropout.active else 0.0
        explicit = self.scores == "explicit" or (self.scores == "auto" and p > 0 and device.type == "cpu")
        pairs = sequences.remember(
            (
                self.causal,
                explicit,
                self.heads,
                self.local_heads.start,
                self.local_heads.stop,
                tokens,
                dtype,
                device,
            ),
            lambda: self._masks(sequences, tokens, explicit, dtype, device),
        )
        row_keys = (
            self._row_keys(sequences, tokens, keys, device) if explicit and p > 0 else [None] * len(pairs)
        )
        outputs = []
        for q, k, v, (mask, bias), rows in zip(*qkv, pairs, row_keys, strict=True):
            causal = self.causal and mask is None and bias is None  # Any mask has causality folded in.
            if not explicit:
                outputs.append(scores.fused(q, k, v, bias, causal, self.scale, p))
                continue
            args = (q, k, v, mask, bias, rows, causal, self.scale, p, self.dropout.key)
            outputs.append(
                recompute.checkpoint(scores.explicit, *args) if self.selective else scores.explicit(*args)
            )
        return outputs

    def _masks(
        self,
        sequences: Sequences,
        tokens: Sequence[int],
        explicit: bool,
        dtype: torch.dtype,
        device: torch.device,
    ) -> list[tuple[Tensor | None, Tensor | None]]:
        """A boolean mask and an additive one for each run. The fused kernel gets all in the second."""
        pairs: list[tuple[Tensor | None, Tensor | None]] = []
        for mask in masks.allowed(sequences, tokens, self.causal, device):
            bias = None
            if mask is not None and sequences.mask is not None:
                # Each rank's heads give a part of a learned mask's gradient.
                given = (
                    tp.sum_grads(sequences.mask, self.group)
                    if sequences.mask.requires_grad
                    else sequences.mask
                )
                given = masks.local_heads_of(
                    given.to(device), sequences.runs(tokens), self.heads, self.local_heads
                )
                mask, bias = (mask & given, None) if given.dtype == torch.bool else (mask, given.to(dtype))
            if mask is not None and not explicit:
                blocked = masks.additive(mask, dtype)
                mask, bias = None, blocked if bias is None else blocked + bias
            pairs.append((mask, bias))
        return pairs

    def _row_keys(
        self, sequences: Sequences, tokens: Sequence[int], keys: Tensor | None, device: torch.device
    ) -> list[Tensor | None]:
        """For each run, a dropout key for each query of each head: `[count, heads, length]`."""
        keys = sequences.keys_for(self.dropout, tokens, device) if keys is None else keys
        heads = torch.arange(self.local_heads.start, self.local_heads.stop, device=device)
        return [
            fold(batch[:, None], heads[:, None]) for batch in sequences.batches(keys, sequences.runs(tokens))
        ]
