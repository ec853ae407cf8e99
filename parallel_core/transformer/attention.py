"""Attention with its heads split across a group."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from parallel_core import _torch
from parallel_core import tensor_parallel as tp
from parallel_core._autograd import recompute
from parallel_core._weights.boxes import box_along
from parallel_core._weights.declared import DeclaredModule
from parallel_core._weights.dropout import Dropout
from parallel_core._weights.randomness import Constant, Init
from parallel_core._weights.sharding import Sharding
from parallel_core._weights.undeclared import Region
from parallel_core.attention import Memory, Sequences, attention
from parallel_core.attention.core import checked_options
from parallel_core.attention.sequences import given_or_plain
from parallel_core.backends.native import NATIVE, HasBackend
from parallel_core.comm.group import Group, GroupLike
from parallel_core.errors import ConfigError, InputError, require_bool, require_choice, require_positive
from parallel_core.transformer.head_norm import Gain, HeadNorm, gain_of
from parallel_core.transformer.heads import scaled, split_heads
from parallel_core.transformer.mlp import is_untouched
from parallel_core.transformer.rotary import Rotary, amplified
from parallel_kernels.checks import check_number
from parallel_kernels.rows import wide_dtype


class Attention(nn.Module, HasBackend):
    """Multi-head, grouped-query or multi-query attention: a column linear, attention, a row linear.

    Input and output are whole on every rank, or split on dimension 0 under sequence parallelism. Each rank
    attends over all tokens with its own heads, and the linears do all the sending. Key/value heads are split
    when there are enough for the ranks, and copied when the group's size is a multiple of their number.
    The logical tensors are `q`, `k`, `v`, `gate` and `out`, each with `.weight` and `.bias`; `q_norm.weight`,
    `k_norm.weight` and `sinks`.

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
        qk_norm: Put queries and keys through an RMSNorm each.
        qk_norm_eps: That norm's epsilon.
        qk_norm_over: `"head"` normalises each head, with a weight that all heads share. `"all_heads"` takes one mean
            over all of a token's heads, for which each norm all-reduces a number for each token, in both directions.
        qk_norm_gain: `"weight"`, `"one_plus_weight"` with a weight that starts at 0, or `"none"`.
        qk_norm_after_rotary: The norms follow the rotation. By default they come before it.
        output_gate: Multiply the heads' output by the sigmoid of one more projection of the input.
        qkv_bias: Whether the query, key, value and gate projections have a bias.
        out_bias: Whether the output projection has one.
        scale: Multiplies the scores; by default `head_dim ** -0.5`.
        position_scale: Llama 4's rule: the query at position i, counted from 1, is multiplied by
            `1 + position_scale * ln(1 + i // position_scale_length)`.
        position_scale_length: See above.
        window: A query sees only keys that are less than so many tokens away: a causal one sees `window` keys, its
            own among them.
        chunk: A query sees only keys in its own run of so many tokens. These count from the first real token of each
            row or document.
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
    max_logits: Tensor | None = None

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
        qk_norm_over: Literal["head", "all_heads"] = "head",
        qk_norm_gain: Gain = "weight",
        qk_norm_after_rotary: bool = False,
        output_gate: bool = False,
        qkv_bias: bool = True,
        out_bias: bool = True,
        scale: float | None = None,
        position_scale: float = 0.0,
        position_scale_length: int = 8192,
        window: int | None = None,
        chunk: int | None = None,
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
        require_bool(cross=cross, causal=causal, sinks=sinks, output_gate=output_gate)
        require_bool(qk_norm=qk_norm, qk_norm_after_rotary=qk_norm_after_rotary)
        require_bool(qkv_bias=qkv_bias, out_bias=out_bias)
        checked_options(
            window=window,
            chunk=chunk,
            softcap=softcap,
            scale=scale,
            scores=scores,
            cross=cross,
            causal=causal,
        )
        if head_dim is None:
            if hidden % heads:
                raise ConfigError(f"hidden={hidden} does not divide into {heads} heads. Pass head_dim.")
            head_dim = hidden // heads
        value_dim = head_dim if value_dim is None else value_dim
        require_positive(head_dim=head_dim, value_dim=value_dim)
        require_positive(position_scale_length=position_scale_length)
        require_choice("qk_norm_over", qk_norm_over, ("head", "all_heads"))
        require_choice("qk_norm_gain", qk_norm_gain, get_args(Gain))
        check_number(position_scale, what="position_scale", zero=True)
        if rotary is not None:
            rotary.width(head_dim)
        if cross and (output_gate or position_scale):
            raise ConfigError("Cross attention takes no output_gate and no position_scale.")
        if cross and rotary:
            raise ConfigError("Cross attention relates two sequences, so it can't have rotary positions.")
        self.group, self.sequence_parallel = Group.of(group), sequence_parallel
        self.hidden, self.heads, self.kv_heads, self.head_dim = hidden, heads, kv_heads, head_dim
        self.value_dim, self.cross, self.causal = value_dim, cross, causal
        self.window, self.softcap = window, softcap
        self.rotary, self.scores, self.chunk, self.output_gate = rotary, scores, chunk, output_gate
        self.position_scale, self.position_scale_length = position_scale, position_scale_length
        self.qk_norm_after_rotary = qk_norm_after_rotary
        self.scale = head_dim**-0.5 if scale is None else scale
        queries, keys = split_heads(heads, kv_heads, self.group.size)
        self.local_heads, self.local_kv_heads = queries[self.group.rank], keys[self.group.rank]
        self._head_counts = [len(self.local_heads), len(self.local_kv_heads), len(self.local_kv_heads)]
        shares = {
            "q": (queries, head_dim),
            "k": (keys, head_dim),
            "v": (keys, value_dim),
            "gate": (queries, value_dim),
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

        def fused(names: Iterable[str]) -> tp.ColumnParallelLinear:
            sizes, parts = {name: widths[name] for name in names}, {name: ranges[name] for name in names}
            return tp.ColumnParallelLinear(hidden, sizes, qkv_bias, ranges=parts, **linear)

        if cross:
            self.q = tp.ColumnParallelLinear(hidden, widths["q"], qkv_bias, ranges=ranges["q"], **linear)
            self.kv = fused("kv")
        else:
            self.qkv = fused([*"qkv", "gate"] if output_gate else "qkv")

        def norm(name: str) -> nn.Module:
            if qk_norm_over == "head" and qk_norm_gain != "none":
                # Each rank sees only its own heads, so the gradient is partial with or without sequence parallelism.
                return tp.SequenceParallelRMSNorm(head_dim, qk_norm_eps, gain=qk_norm_gain, **placed)
            features = None if qk_norm_over == "head" else ranges[name]
            return HeadNorm(head_dim, qk_norm_eps, qk_norm_gain, features, **placed)

        self.q_norm = norm("q") if qk_norm else None
        self.k_norm = norm("k") if qk_norm else None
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

    def qk_clip_rows(self) -> dict[Tensor, list[tuple[int, float]]]:
        """For the QK clip: each row's head, and the power of that head's factor by which the row shrinks.

        Queries and keys share the factor, unless several heads read one key.
        """
        if self.q_norm is not None or self.k_norm is not None:
            raise ConfigError(
                "A QK norm would cancel qk_clip, and bounds the logits itself. Leave qk_clip out."
            )
        share = 0.5 if self.kv_heads == self.heads else 0.0
        powers = {"q": [1 - share] * self.head_dim, "k": [share] * self.head_dim}
        if self.cross:
            return clip_rows(self.q, {"": powers["q"]}) | clip_rows(self.kv, powers)
        return clip_rows(self.qkv, powers)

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
        sequences = given_or_plain(sequences)
        gate = None
        if memory is None:
            q, k, v, gate = self._project(x, sequences)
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
            chunk=self.chunk,
            softcap=self.softcap,
            sinks=None if self.sink_logits is None else self.sink_logits(),
            dropout=self.dropout,
            dropout_keys=dropout_keys,
            scores=self.scores,
            group=self.group,
            first_head=self.local_heads.start,
            total_heads=self.heads,
            max_logits=self.max_logits,
            _backend=self._backend,
        )
        if gate is not None:
            return self.out(_merge_heads(heads) * gate.sigmoid())
        return project_heads(self.out, heads, sequences)

    def flops(self, length: float, memory_length: float | None = None) -> float:
        """Those of forward's matrix products for one sequence, on all ranks together. Windows and chunks save some."""
        keys = length if memory_length is None else memory_length
        seen, width = min(keys, self.window or self.chunk or keys), self.head_dim + self.value_dim
        gate = self.output_gate * self.hidden * length * self.heads * self.value_dim
        projections = self.hidden * (length * self.heads + keys * self.kv_heads)
        return 2 * (width * (projections + length * seen * self.heads) + gate)

    def _project(self, x: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        qkv, gate, rotary, (heads, kv_heads, _) = self.qkv(x), None, self.rotary, self._head_counts
        if self.output_gate:
            qkv, gate = tp.split(qkv, [qkv.shape[-1] - heads * self.value_dim, heads * self.value_dim], -1)
        late = self.qk_norm_after_rotary
        if (
            type(rotary) is Rotary
            and not _torch.is_patched(Rotary, Rotary.rotate)
            and self.value_dim == self.head_dim
            and (norms := {} if late else self._norms()) is not None
        ):
            q, k, v = rotary._rotate_qkv(
                qkv, sequences, heads=heads, kv_heads=kv_heads, training=self.training, **norms
            )
        else:
            q, k, v = self._split_heads(qkv, self._head_counts)
            if not late:
                q, k = self._normed(self.q_norm, q), self._normed(self.k_norm, k)
            if rotary is not None:
                q, k, v = rotary.rotate(q, k, v, sequences, training=self.training)
        if late:
            q, k = self._normed(self.q_norm, q), self._normed(self.k_norm, k)
        if self.position_scale:
            q = amplified(q, self._query_gain(q, sequences))
        if sequences.cache is not None:
            # A position bias finds a key by its place in the buffer.
            last = (self.window or self.chunk) if sequences.position_bias is None else None
            k, v = sequences.cache.extend(self, k, v, last=last)
        return q, k, v, gate

    def _query_gain(self, q: Tensor, sequences: Sequences) -> Tensor:
        tokens, scale, length = tuple(q.shape[:-2]), self.position_scale, self.position_scale_length

        def derive() -> Tensor:
            steps = (sequences._token_positions(tokens, q.device) + 1) // length
            return 1 + scale * (steps + 1).to(wide_dtype(q)).log()

        return sequences._remember(("query gain", scale, length, tokens, q.dtype, q.device), derive)

    def _norms(self) -> dict[str, Any] | None:
        """The heads' norms as the rotary kernel takes them, or `None` if they must run as modules."""
        norms: tuple[Any, Any] = self.q_norm, self.k_norm
        if norms[0] is None and norms[1] is None:
            return {}
        for norm in norms:
            ours = is_untouched(norm, tp.SequenceParallelRMSNorm) and norm.group.size == self.group.size
            if not ours or norm._backend is not NATIVE:
                return None
        if norms[0].eps != norms[1].eps or self.head_dim % 2:
            return None
        return {"norm_weights": (gain_of(norms[0]), gain_of(norms[1])), "eps": norms[0].eps}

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


def clip_rows(linear: nn.Module, powers: dict[str, list[float]]) -> dict[Tensor, list[tuple[int, float]]]:
    """`powers` has those of one head's rows, for each part of a column linear that shrinks."""
    names = {name for name, _ in linear.named_parameters()}
    if not isinstance(linear, tp.ColumnParallelLinear) or not names <= {"weight", "bias"}:
        raise ConfigError(
            f"qk_clip can't shrink queries and keys that come from a {type(linear).__name__} with the parameters "
            f"{sorted(names)}. It needs the plain linear, with no adapter. Leave qk_clip out."
        )
    rows = []
    for part, features in linear.local_ranges.items():
        head = powers.get(part)
        rows += [(row // len(head), head[row % len(head)]) if head else (0, 0.0) for row in features]
    return dict.fromkeys(linear.parameters(), rows)


def project_heads(linear: nn.Module, heads: Tensor, sequences: Sequences) -> Tensor:
    """Attention keeps its own output. Where merging the heads had to copy that, the linear does not keep the copy."""
    merged = _merge_heads(heads)
    with recompute.discard_output(sequences.layout == "sbhd", merged, _merge_heads, heads):
        return linear(merged)


def _merge_heads(heads: Tensor) -> Tensor:
    return heads.flatten(-2).contiguous()
