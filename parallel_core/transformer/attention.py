"""Attention with its heads split across a group."""

from __future__ import annotations

from typing import Any, Literal

import torch
from torch import Tensor, nn

from parallel_core import _torch
from parallel_core import tensor_parallel as tp
from parallel_core._autograd import recompute
from parallel_core._weights.declared import DeclaredModule
from parallel_core._weights.dropout import Dropout
from parallel_core._weights.randomness import Constant, Init
from parallel_core._weights.sharding import Sharding, box_along
from parallel_core._weights.undeclared import Region
from parallel_core.attention import Memory, Sequences, attention
from parallel_core.attention.core import checked_options
from parallel_core.backends.native import NATIVE, HasBackend
from parallel_core.comm.group import Group, GroupLike
from parallel_core.errors import ConfigError, InputError, require_positive
from parallel_core.transformer.heads import scaled, split_heads
from parallel_core.transformer.mlp import is_untouched
from parallel_core.transformer.rotary import Rotary


class Attention(nn.Module, HasBackend):
    """Multi-head, grouped-query or multi-query attention: a column linear, attention, a row linear.

    Input and output are whole on every rank, or split on dimension 0 under sequence parallelism. Each rank
    attends over all tokens with its own heads, and the linears do all the sending. Key/value heads are split
    when there are enough for the ranks, and copied when the group's size is a multiple of their number.
    The logical tensors are `q`, `k`, `v` and `out`, each with `.weight` and `.bias`, and `sinks`.

    Args:
        hidden: The width of input and output.
        heads: The number of query heads.
        group: The ranks that share the heads.
        kv_heads: The number of key/value heads; by default `heads`.
        head_dim: The width of a head; by default `hidden / heads`.
        value_dim: The width of a head's values; by default `head_dim`.
        cross: Take keys and values from a `Memory`, such as an encoder's output, and not from the input.
        causal: By default, unless `cross` is set: no token sees a later one, whatever masks are or are not passed.
        rotary: Rotary positions, if any.
        qk_norm: Put each head's queries and keys through an RMSNorm, whose weights all heads share.
        qk_norm_eps: That norm's epsilon.
        qkv_bias: Whether the query, key and value projections have a bias.
        out_bias: Whether the output projection has one.
        scale: Multiplies the scores; by default `head_dim ** -0.5`.
        window: A query sees only keys that are less than so many tokens away: a causal one sees `window` keys, its
            own among them.
        softcap: Scaled scores become `softcap * tanh(score / softcap)`, before any mask or bias.
        sinks: Give each head a learned logit, at first 0, that takes part in every softmax and has no value.
        dropout: The probability of dropping an attention weight.
        scores: `"auto"` and `"fused"` take the fastest kernel, whose dropout mask on a GPU depends on the layout.
            `"explicit"` takes the slower reference kernel, which has the mask of one process. So does a CPU.
        sequence_parallel: See above.
        init: The weights' distribution, with which biases start at 0. By default, those of `nn.Linear`.
        device: As for `nn.Linear`.
        dtype: As for `nn.Linear`.
    """

    _role = "attention"
    context_parallel = True

    def __init__(
        self,
        hidden: int,
        heads: int,
        *,
        group: GroupLike,
        kv_heads: int | None = None,
        head_dim: int | None = None,
        value_dim: int | None = None,
        cross: bool = False,
        causal: bool | None = None,
        rotary: Rotary | None = None,
        qk_norm: bool = False,
        qk_norm_eps: float = 1e-6,
        qkv_bias: bool = True,
        out_bias: bool = True,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        sinks: bool = False,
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
        causal = not cross if causal is None else causal
        checked_options(
            window=window, softcap=softcap, scale=scale, scores=scores, cross=cross, causal=causal
        )
        if head_dim is None:
            if hidden % heads:
                raise ConfigError(f"hidden={hidden} does not divide into {heads} heads. Pass head_dim.")
            head_dim = hidden // heads
        value_dim = head_dim if value_dim is None else value_dim
        require_positive(head_dim=head_dim, value_dim=value_dim)
        if rotary is not None and head_dim % 2:
            raise ConfigError(
                f"Rotary positions turn pairs of features, so head_dim={head_dim} must be even."
            )
        if cross and rotary:
            raise ConfigError("Cross attention relates two sequences, so it can't have rotary positions.")
        self.group, self.sequence_parallel = Group.of(group), sequence_parallel
        self.hidden, self.heads, self.kv_heads, self.head_dim = hidden, heads, kv_heads, head_dim
        self.value_dim, self.cross, self.causal, self.window, self.softcap = (
            value_dim,
            cross,
            causal,
            window,
            softcap,
        )
        self.rotary, self.scores = rotary, scores
        self.scale = head_dim**-0.5 if scale is None else scale
        queries, keys = split_heads(heads, kv_heads, self.group.size)
        self.local_heads, self.local_kv_heads = queries[self.group.rank], keys[self.group.rank]
        self._head_counts = [len(self.local_heads), len(self.local_kv_heads), len(self.local_kv_heads)]
        shares = {
            "q": (queries, head_dim),
            "k": (keys, head_dim),
            "v": (keys, value_dim),
            "out": (queries, value_dim),
        }
        ranges = {name: [scaled(part, width) for part in parts] for name, (parts, width) in shares.items()}
        widths = {name: parts[-1].stop for name, parts in ranges.items()}
        placed: dict[str, Any] = {"group": self.group, "device": device, "dtype": dtype}
        linear = {
            "sequence_parallel": sequence_parallel,
            "init": init,
            "bias_init": init and Constant(0),
            **placed,
        }

        def fused(names: str) -> tp.ColumnParallelLinear:
            sizes, parts = {name: widths[name] for name in names}, {name: ranges[name] for name in names}
            return tp.ColumnParallelLinear(hidden, sizes, qkv_bias, ranges=parts, **linear)

        if cross:
            self.q = tp.ColumnParallelLinear(hidden, widths["q"], qkv_bias, ranges=ranges["q"], **linear)
            self.kv = fused("kv")
        else:
            self.qkv = fused("qkv")
        # Each rank sees only its own heads, so these gradients are partial with or without sequence parallelism.
        self.q_norm = tp.SequenceParallelRMSNorm(head_dim, qk_norm_eps, **placed) if qk_norm else None
        self.k_norm = tp.SequenceParallelRMSNorm(head_dim, qk_norm_eps, **placed) if qk_norm else None
        self._heads_region = Region(self.group, True)
        self.dropout = Dropout(dropout, group=group)
        self.sink_logits = _Sinks(heads, self.local_heads, **placed) if sinks else None
        self.out = tp.RowParallelLinear(widths["out"], hidden, out_bias, ranges=ranges["out"], **linear)

    def logical_names(self) -> dict[str, str]:
        """Fusing is no part of a name."""
        return {"qkv": "", "kv": "", "sink_logits": ""}

    def checkpoint_config(self) -> dict[str, int]:
        """What the weights' shapes don't show, and a load must find unchanged."""
        return {"heads": self.heads, "kv_heads": self.kv_heads, "head_dim": self.head_dim}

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
        if memory is None:
            q, k, v = self._project(x, sequences)
        else:
            q, k, v = self._project_across(x, sequences, memory)
        heads = attention(
            q,
            k,
            v,
            sequences,
            memory=memory,
            causal=self.causal,
            scale=self.scale,
            window=self.window,
            softcap=self.softcap,
            sinks=None if self.sink_logits is None else self.sink_logits(),
            dropout=self.dropout,
            dropout_keys=dropout_keys,
            scores=self.scores,
            group=self.group,
            first_head=self.local_heads.start,
            total_heads=self.heads,
            _backend=self._backend,
        )
        merged = _merge_heads(heads)
        # Attention keeps its own output. Where merging had to copy that, do not keep the copy as well.
        with recompute.discard_output(sequences.layout == "sbhd", merged, _merge_heads, heads):
            return self.out(merged)

    def flops(self, length: float, memory_length: float | None = None) -> float:
        """Those of forward's matrix products for one sequence, on all ranks together. Only a window saves any."""
        keys = length if memory_length is None else memory_length
        seen, width = min(keys, self.window or keys), self.head_dim + self.value_dim
        return (
            2
            * width
            * (self.hidden * (length * self.heads + keys * self.kv_heads) + length * seen * self.heads)
        )

    def _project(self, x: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor, Tensor]:
        qkv, rotary, (heads, kv_heads, _) = self.qkv(x), self.rotary, self._head_counts
        if (
            type(rotary) is Rotary
            and not _torch.is_patched(Rotary, Rotary.rotate)
            and self.value_dim == self.head_dim
            and (norms := self._norms()) is not None
        ):
            q, k, v = rotary.rotate_qkv(
                qkv, sequences, heads=heads, kv_heads=kv_heads, training=self.training, **norms
            )
        else:
            q, k, v = self._split_heads(qkv, self._head_counts)
            q, k = self._normed(self.q_norm, q), self._normed(self.k_norm, k)
            if rotary is not None:
                q, k, v = rotary.rotate(q, k, v, sequences, training=self.training)
        if sequences.cache is not None:
            k, v = sequences.cache.extend(self, k, v)
        return q, k, v

    def _norms(self) -> dict[str, Any] | None:
        """The heads' norms as the rotary kernel takes them, or `None` if they must run as modules."""
        q_norm: Any = self.q_norm
        k_norm: Any = self.k_norm
        if q_norm is None and k_norm is None:
            return {}
        for norm in (q_norm, k_norm):
            ours = is_untouched(norm, tp.SequenceParallelRMSNorm) and norm.group.size == self.group.size
            if not ours or norm._backend is not NATIVE:
                return None
        weights = q_norm._with_grad_reduction("weight"), k_norm._with_grad_reduction("weight")
        return {"norm_weights": weights, "eps": q_norm.eps} if q_norm.eps == k_norm.eps else None

    def _normed(self, norm: nn.Module | None, x: Tensor) -> Tensor:
        if norm is None:
            return x
        region = self._heads_region
        return (region.run(norm, norm, x) if region.has_undeclared(norm) else norm(x)).to(x.dtype)

    def _project_across(
        self, x: Tensor, sequences: Sequences, memory: Memory
    ) -> tuple[Tensor, Tensor, Tensor]:
        def project() -> tuple[Tensor, Tensor]:
            k, v = self._split_heads(self.kv(memory.hidden), self._head_counts[1:])
            return self._normed(self.k_norm, k), v

        q = self._normed(self.q_norm, self.q(x).unflatten(-1, (self._head_counts[0], self.head_dim)))
        k, v = project() if sequences.cache is None else sequences.cache.entry(self, project)
        return q, k, v

    def _split_heads(self, fused: Tensor, counts: list[int]) -> tuple[Tensor, ...]:
        """The last part holds the values."""
        if self.value_dim == self.head_dim:
            return tp.split(fused.unflatten(-1, (sum(counts), self.head_dim)), counts, -2)
        shapes = [*[(count, self.head_dim) for count in counts[:-1]], (counts[-1], self.value_dim)]
        parts = tp.split(fused, [count * width for count, width in shapes], -1)
        return tuple([part.unflatten(-1, shape) for part, shape in zip(parts, shapes, strict=True)])


class _Sinks(DeclaredModule):
    """A logit for each of this rank's heads."""

    sinks: nn.Parameter

    def __init__(self, heads: int, mine: range, *, group: Group, **placed: Any) -> None:
        record = Sharding((box_along((heads,), 0, mine),), split_over=(group,), init=Constant(0))
        super().__init__({"sinks": record}, **placed)

    def forward(self) -> Tensor:
        return self.sinks.clone()  # Backward reads it, when FSDP2 may have freed the parameter.


def _merge_heads(heads: Tensor) -> Tensor:
    return heads.flatten(-2).contiguous()
