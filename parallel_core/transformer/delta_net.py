"""The gated delta net (Yang et al. 2024), with its heads split across a group."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import parallel_kernels as kernels
from parallel_core import _torch
from parallel_core import tensor_parallel as tp
from parallel_core._geometry.partition import split_ranges
from parallel_core._weights.boxes import box_along
from parallel_core._weights.declared import DeclaredModule
from parallel_core._weights.randomness import Init, Uniform
from parallel_core._weights.sharding import Sharding
from parallel_core._weights.undeclared import Region
from parallel_core.attention import Sequences
from parallel_core.attention.sequences import given_or_plain
from parallel_core.comm.group import Group, GroupLike
from parallel_core.context_parallel.heads import HeadAllToAll, MoveHeads
from parallel_core.context_parallel.sequences import SplitSequences
from parallel_core.errors import ConfigError, InputError, require_positive
from parallel_core.transformer.delta_rule import CHUNK, delta_rule
from parallel_core.transformer.heads import scaled, split_heads
from parallel_core.transformer.short_convolution import short_convolution
from parallel_kernels.rows import wide_dtype


class GatedDeltaNet(nn.Module):
    """Linear attention that keeps one matrix for each head, so that time and memory grow linearly with length.

    A column linear, a short causal convolution with SiLU, the gated delta rule, an RMSNorm of each head times
    `silu(gate)`, and a row linear. Input and output are whole on every rank, or split on dimension 0 under
    sequence parallelism. Each rank works on all tokens with its own heads, which `split_heads` deals, and the
    linears do all the sending. Under context parallelism, of either method, the ranks trade tokens for heads and
    back: two all-to-alls in forward, and two in backward.

    Each packed document starts from an empty state and convolution. Masked tokens are skipped, wherever they
    stand, and give zeros. Prefixes, dense masks and position biases are refused. The cache holds the state, in at
    least fp32, and the convolution's last inputs.

    The logical tensors are `q`, `k`, `v`, `gate`, `beta`, `dt`, `conv.q`, `conv.k`, `conv.v`, `norm` and `out`,
    each with `.weight`, and `A_log` and `dt_bias`. A token's decay is `exp(-exp(A_log) * softplus(dt + dt_bias))`.

    Args:
        hidden: The width of input and output.
        heads: The number of value heads, each of which has a state.
        group: The ranks that share the heads.
        key_heads: The number of query and key heads, which divides `heads`; by default `heads`.
        key_dim: The width of a head's queries and keys; by default `hidden / heads`.
        value_dim: The width of a head's values; by default `key_dim`.
        conv_size: How many tokens the convolution reads, the token itself among them.
        norm_eps: The epsilon of the heads' norm.
        sequence_parallel: See above.
        init: The distribution of the linears' weights. By default, that of `nn.Linear`. The convolution starts
            as `nn.Conv1d` does, and the decay as Mamba-2's.
        device: As for `nn.Linear`.
        dtype: As for `nn.Linear`.
    """

    context_parallel = True

    def __init__(
        self,
        hidden: int,
        heads: int,
        *,
        group: GroupLike,
        key_heads: int | None = None,
        key_dim: int | None = None,
        value_dim: int | None = None,
        conv_size: int = 4,
        norm_eps: float = 1e-6,
        sequence_parallel: bool = False,
        init: Init | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        key_heads = heads if key_heads is None else key_heads
        require_positive(hidden=hidden, heads=heads, key_heads=key_heads, conv_size=conv_size)
        if heads % key_heads:
            raise ConfigError(f"{heads} value heads can't form equal groups around {key_heads} key heads.")
        if key_dim is None and hidden % heads:
            raise ConfigError(f"hidden={hidden} does not divide into {heads} heads. Pass key_dim.")
        key_dim = hidden // heads if key_dim is None else key_dim
        value_dim = key_dim if value_dim is None else value_dim
        require_positive(key_dim=key_dim, value_dim=value_dim)
        self.group, self.sequence_parallel = Group.of(group), sequence_parallel
        self.hidden, self.heads, self.key_heads = hidden, heads, key_heads
        self.key_dim, self.value_dim, self.conv_size = key_dim, value_dim, conv_size
        values, keys = split_heads(heads, key_heads, self.group.size)
        self.local_heads, self.local_key_heads = values[self.group.rank], keys[self.group.rank]
        key_features = [scaled(part, key_dim) for part in keys]
        value_features = [scaled(part, value_dim) for part in values]
        convolved = {"q": key_features, "k": key_features, "v": value_features}
        ranges = convolved | {"beta": values, "dt": values, "gate": value_features}
        placed: dict[str, Any] = {"group": self.group, "device": device, "dtype": dtype}
        linear = {"bias": False, "sequence_parallel": sequence_parallel, "init": init, **placed}
        widths = {name: parts[-1].stop for name, parts in ranges.items()}
        self.projection = tp.ColumnParallelLinear(hidden, widths, ranges=ranges, **linear)
        self.conv = _Taps(convolved, conv_size, **placed)
        self.decay = _Decay(heads, self.local_heads, **placed)
        # Each rank sees only its own heads, so this gradient is partial with or without sequence parallelism.
        self.norm = tp.SequenceParallelRMSNorm(value_dim, norm_eps, **placed)
        self._heads_region = Region(self.group, True)
        self.out = tp.RowParallelLinear(widths["v"], hidden, ranges=value_features, **linear)

    def logical_names(self) -> dict[str, str]:
        """Fusing is no part of a name."""
        return {"projection": "", "decay": ""}

    def checkpoint_config(self) -> dict[str, int]:
        """What the weights' shapes don't show, and a load must find unchanged."""
        return {"key_heads": self.key_heads}

    def forward(
        self, x: Tensor, sequences: Sequences | None = None, *, dropout_keys: Tensor | None = None
    ) -> Tensor:
        """Mix within the sequences of `x`, which by default is `[batch, seq, hidden]` with no padding.

        With `SplitSequences`, `x` is this rank's part of the sequences, and the call is collective over their
        group too. The layer has no dropout.
        """
        sequences = given_or_plain(sequences)
        _check_supported(sequences.whole if isinstance(sequences, SplitSequences) else sequences)
        heads, value_dim = len(self.local_heads), self.value_dim
        channels = 2 * len(self.local_key_heads) * self.key_dim + heads * value_dim
        inputs, gate = tp.split(self.projection(x), [channels + 2 * heads, heads * value_dim], -1)
        if isinstance(sequences, SplitSequences):
            mixed = self._mix_over_heads(inputs, sequences)
        else:
            mixed = self._mix(inputs, sequences, self.conv(), self.decay(), len(self.local_key_heads))
        mixed, norm, region = mixed.unflatten(-1, (heads, value_dim)), self.norm, self._heads_region
        normed = region.run(norm, norm, mixed) if region.has_undeclared(norm) else norm(mixed)
        return self.out(kernels.swiglu(gate, normed.flatten(-2).to(gate.dtype)))

    def flops(self, length: float) -> float:
        """Those of forward's matrix products for one sequence, on all ranks together, by the usual chunked form."""
        keys, values = self.key_heads * self.key_dim, self.heads * self.value_dim
        linears = self.hidden * (2 * keys + 3 * values + 2 * self.heads)
        within = CHUNK * (2 * keys + self.heads * self.key_dim + 2 * values)
        return 2 * length * (linears + within + 3 * self.key_dim * values)

    def _mix(
        self,
        inputs: Tensor,
        sequences: Sequences,
        taps: Tensor,
        decay: Tensor,
        key_heads: int,
        read: Tensor | None = None,
    ) -> Tensor:
        """The values' mixture from q, k, v, beta and dt side by side. `read` gives each value head its key head."""
        tokens, heads, device = inputs.shape[:-1], decay.shape[1], inputs.device
        rows = sequences._remember(("delta net", tokens, device), lambda: _Rows.of(sequences, tokens, device))
        tail, state = self._cached(sequences, inputs, len(taps), decay)
        qkv, gates = tp.split(rows.gather(sequences._flatten(inputs)), [len(taps), 2 * heads], -1)
        qkv = short_convolution(qkv, taps, rows.places, tail)
        shapes = [(key_heads, self.key_dim), (key_heads, self.key_dim), (heads, self.value_dim)]
        parts = qkv.split([count * width for count, width in shapes], -1)
        q, k, v = [part.unflatten(-1, shape) for part, shape in zip(parts, shapes, strict=True)]
        if read is not None:
            q, k = q.index_select(2, read), k.index_select(2, read)
        beta, dt = gates.to(decay.dtype).split([heads, heads], -1)
        g = decay[0] * F.softplus(dt + decay[1], threshold=40)  # At torch's 20 it jumps by 2e-9.
        if rows.places is not None:
            g = g.masked_fill(rows.places == 0, -math.inf)
        mixed = rows.scatter(delta_rule(q, k, v, g, beta.sigmoid(), state).flatten(2))
        if sequences.layout != "thd":
            return sequences._unflatten(mixed, tokens)
        return mixed if len(mixed) == tokens[0] else F.pad(mixed, (0, 0, 0, tokens[0] - len(mixed)))

    def _cached(self, sequences: Sequences, like: Tensor, channels: int, decay: Tensor) -> tuple[Any, Any]:
        """In generation, the convolution's tail and the state."""
        if (cache := sequences.cache) is None:
            return None, None
        cache.extend(self)  # It refuses a second use of this layer in one pass.
        return cache.entry(
            self.conv,
            lambda: (
                like.new_zeros(cache.rows, self.conv_size - 1, channels),
                decay.new_zeros(cache.rows, decay.shape[1], self.key_dim, self.value_dim),
            ),
        )

    @_torch.disable_dynamo
    def _mix_over_heads(self, inputs: Tensor, sequences: SplitSequences) -> Tensor:
        """Each cp rank mixes whole sequences with some of the heads. A rank left with none works on empty tensors."""
        sequences._check_mine(inputs.shape[:-1])
        split, per_key = sequences.split, len(self.local_heads) // len(self.local_key_heads)
        values = split_ranges(len(self.local_heads), split.group.size)
        keys = [range(part.start // per_key, -(-part.stop // per_key)) for part in values]
        parts = [
            (keys, self.key_dim),
            (keys, self.key_dim),
            (values, self.value_dim),
            (values, 1),
            (values, 1),
        ]
        shares = [[scaled(part, width) for part in heads] for heads, width in parts]
        sizes, rank = [share[-1].stop for share in shares], split.group.rank
        # Heads differ in width and one message has one, so each feature travels as a head of width 1.
        arrived = MoveHeads.apply(HeadAllToAll(split, shares), True, *inputs[..., None].split(sizes, 1))
        taps = [
            whole[share[rank].start : share[rank].stop]
            for whole, share in zip(self.conv().split(sizes[:3]), shares, strict=False)
        ]
        mine, read = values[rank], None
        if len(keys[rank]) > 1 and (mine.start % per_key or mine.stop % per_key):
            read = torch.arange(mine.start, mine.stop, device=inputs.device) // per_key - keys[rank].start
        decay = self.decay()[:, mine.start : mine.stop]
        inputs = torch.cat(arrived, 1).squeeze(-1)
        mixed = self._mix(inputs, sequences.whole, torch.cat(taps), decay, len(keys[rank]), read)
        return MoveHeads.apply(HeadAllToAll(split, [shares[2]]), False, mixed[..., None])[0].squeeze(-1)

    def extra_repr(self) -> str:
        return f"heads={self.heads}, key_heads={self.key_heads}, conv_size={self.conv_size}"


def _check_supported(sequences: Sequences) -> None:
    for name in ("prefix_lengths", "mask", "position_bias"):
        if getattr(sequences, name) is not None:
            raise InputError(
                f"A GatedDeltaNet reads its tokens in order and has no scores, so it can't follow {name}. "
                "Describe the tokens with a [batch, seq] padding mask and cu_seqlens alone."
            )


class _Rows(NamedTuple):
    """The tokens as the rows of a batch. Masked ones move to the start of their document, where zeros do nothing.

    Attributes:
        shape: (rows, length).
        places: `[rows, length, 1]`: each token's place in its document; or `None` if each row is one.
        padding: If there is a mask: each slot's token, each token's slot, and `[slots, 1]`, True at masked ones.
    """

    shape: tuple[int, int]
    places: Tensor | None
    padding: tuple[Tensor, Tensor, Tensor] | None

    @staticmethod
    def of(sequences: Sequences, tokens: torch.Size, device: torch.device) -> _Rows:
        packing, padding = sequences._packing(tokens), None
        packing.check_total()
        shape = (packing.rows, packing.length)
        documents, places = sequences._places(packing, tokens, device)
        if sequences.padding_mask is not None:
            real = sequences._per_token("padding_mask", sequences.padding_mask, tokens, device) != 0
            real = sequences._flatten(real)[: len(documents)]
            order = (2 * documents + real).argsort(stable=True)
            padding = (order, order.argsort(), ~real[order, None])
        return _Rows(shape, None if packing.cu_seqlens is None else places.view(*shape, 1), padding)

    def gather(self, x: Tensor) -> Tensor:
        """`[tokens, features]`, with any alignment padding, as `[rows, length, features]`."""
        if self.padding is not None:
            x = x.index_select(0, self.padding[0]).masked_fill_(self.padding[2], 0)
        count = self.shape[0] * self.shape[1]
        return (x if len(x) == count else x[:count]).unflatten(0, self.shape)

    def scatter(self, x: Tensor) -> Tensor:
        """`[rows, length, features]` as `[rows * length, features]`, in the tokens' own order."""
        x = x.flatten(0, 1)
        return x if self.padding is None else x.index_select(0, self.padding[1])


class _Taps(DeclaredModule):
    """The convolution's weights for this rank's channels of q, k and v."""

    def __init__(self, ranges: dict[str, list[range]], size: int, *, group: Group, **placed: Any) -> None:
        boxes, offset = [], 0
        for name, parts in ranges.items():
            copied = sum(map(len, parts)) > parts[-1].stop
            where = {"local_start": (offset, 0, 0), "partial_over": group if copied else None}
            boxes.append(
                box_along((parts[-1].stop, 1, size), 0, parts[group.rank], name=f"{name}.weight", **where)
            )
            offset += len(parts[group.rank])
        record = Sharding(tuple(boxes), split_over=(group,), init=Uniform(size**-0.5))
        super().__init__({"weight": record}, copies=group if record._partial_boxes else None, **placed)

    def forward(self) -> Tensor:
        return self._with_grad_reduction("weight").clone()  # FSDP2 may free the parameter when this returns.


class _Decay(DeclaredModule):
    """How fast each of this rank's heads forgets."""

    A_log: nn.Parameter
    dt_bias: nn.Parameter

    def __init__(self, heads: int, mine: range, *, group: Group, **placed: Any) -> None:
        boxes = (box_along((heads,), 0, mine),)
        inits: dict[str, Init] = {"A_log": _log_rate, "dt_bias": _step_bias}
        super().__init__(
            {name: Sharding(boxes, split_over=(group,), init=init) for name, init in inits.items()}, **placed
        )

    def forward(self) -> Tensor:
        """`-exp(A_log)` above `dt_bias`, in at least fp32."""
        wide = wide_dtype(self.A_log)
        return torch.stack([-self.A_log.to(wide).exp(), self.dt_bias.to(wide)])


def _log_rate(draws: Tensor) -> Tensor:
    """The logarithm of a rate from 1 to 16."""
    return (1 + 15 * draws).log()


def _step_bias(draws: Tensor) -> Tensor:
    """What softplus turns into a step from 0.001 to 0.1, evenly in its logarithm."""
    return (1e-3 * 100**draws).expm1().log()
