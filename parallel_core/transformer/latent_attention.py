"""Multi-head latent attention, from DeepSeek-V2 (DeepSeek-AI 2024)."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import accumulate
from typing import Any, Literal

import torch
from einops import rearrange
from torch import Tensor, nn

from parallel_core import tensor_parallel as tp
from parallel_core._autograd.adapters import Adaptable
from parallel_core._autograd.linear import Settings
from parallel_core._weights.boxes import box_along
from parallel_core._weights.declared import DeclaredModule
from parallel_core._weights.dropout import Dropout
from parallel_core._weights.randomness import Constant, Init, Uniform
from parallel_core._weights.sharding import Sharding
from parallel_core.attention import Cache, Sequences, attention
from parallel_core.attention.core import checked_options
from parallel_core.attention.sequences import given_or_plain
from parallel_core.backends.native import HasBackend
from parallel_core.comm.group import Group, GroupLike
from parallel_core.errors import ConfigError, require_bool, require_positive
from parallel_core.transformer.attention import clip_rows, project_heads
from parallel_core.transformer.heads import scaled, split_heads
from parallel_core.transformer.mlp import is_untouched
from parallel_core.transformer.rotary import Rotary


class LatentAttention(nn.Module, HasBackend):
    """Causal attention whose keys and values, and perhaps queries, are expanded from a narrow latent of each token.

    The linears down to the latents, `q_down` and `kv_down`, and their norms, `q_norm` and `kv_norm`, are whole on
    every rank. `q`, `k`, `v` and `out` are split by head. The last `rotary_dim` rows of `kv_down` are no part of
    the latent: they give the end of the key, which all heads share and which alone carries the position.

    Under sequence parallelism a rank compresses its own tokens, so forward all-gathers `q_rank + kv_rank +
    rotary_dim` features of each in place of `hidden`; with no `q_rank`, `hidden` stands for that. Otherwise backward
    all-reduces as many. `out` sends what a row linear does. Context parallelism sends the expanded heads.

    The cache holds `kv_rank + rotary_dim` features of a token, on every rank. A decoding step attends over them as
    they are, with `k` folded into its query and `v` applied to the result. If the linear `kv` has been wrapped or
    hooked, as by an adapter, the cache holds the expanded keys and values instead.

    Args:
        hidden: The width of input and output.
        heads: The number of heads.
        group: The ranks that share the heads.
        kv_rank: The width of the keys' and values' latent.
        head_dim: The width of a head's queries and keys, with `rotary_dim`.
        rotary_dim: How many of those, at the end, are turned, and in a key are shared by all heads.
        value_dim: The width of a head's values.
        q_rank: The width of the queries' latent. By default there is none, and `q` reads the input.
        rotary: Rotary positions, if any.
        norm_eps: The epsilon of the latents' RMSNorms.
        down_bias: Whether `q_down` and `kv_down` have a bias.
        out_bias: Whether `out` has one.
        scale: Multiplies the scores; by default `head_dim ** -0.5`.
        dropout: The probability of dropping an attention weight.
        scores: As for `Attention`.
        sequence_parallel: Dimension 0 of input and output is split over the group.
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
        kv_rank: int,
        head_dim: int,
        rotary_dim: int,
        value_dim: int,
        q_rank: int | None = None,
        rotary: Rotary | None = None,
        norm_eps: float = 1e-6,
        down_bias: bool = False,
        out_bias: bool = False,
        scale: float | None = None,
        dropout: float = 0.0,
        scores: Literal["auto", "fused", "explicit"] = "auto",
        sequence_parallel: bool = False,
        init: Init | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        require_positive(
            hidden=hidden, heads=heads, kv_rank=kv_rank, head_dim=head_dim, rotary_dim=rotary_dim
        )
        require_bool(down_bias=down_bias, out_bias=out_bias)
        if rotary_dim >= head_dim or (rotary is not None and rotary_dim % 2):
            raise ConfigError(
                f"rotary_dim={rotary_dim} must be even, and less than head_dim={head_dim}, which includes it."
            )
        if rotary is not None and rotary.fraction != 1:
            raise ConfigError(f"rotary has fraction={rotary.fraction}. Leave that at 1, and set rotary_dim.")
        own_dim = head_dim - rotary_dim
        require_positive(value_dim=value_dim, q_rank=1 if q_rank is None else q_rank)
        checked_options(window=None, softcap=None, scale=scale, scores=scores, cross=False, causal=True)
        self.group, self.sequence_parallel = Group.of(group), sequence_parallel
        self.hidden, self.heads, self.kv_heads = hidden, heads, heads
        self.q_rank, self.kv_rank = q_rank, kv_rank
        self.head_dim, self.rotary_dim, self.value_dim = head_dim, rotary_dim, value_dim
        self.rotary, self.scores, self.scale = rotary, scores, head_dim**-0.5 if scale is None else scale
        shares, _ = split_heads(heads, heads, self.group.size)
        self.local_heads = shares[self.group.rank]

        def ranges(width: int) -> list[range]:
            return [scaled(share, width) for share in shares]

        placed: dict[str, Any] = {"device": device, "dtype": dtype}
        linear = {"group": self.group, "sequence_parallel": sequence_parallel, "init": init, **placed}
        linear["bias_init"] = init and Constant(0)
        norm = {"eps": norm_eps, "group": self.group if sequence_parallel else None, **placed}
        latents = ({"q_down": q_rank} if q_rank else {}) | {"kv_down": kv_rank + rotary_dim}
        self.down = _ReplicatedLinear(hidden, latents, down_bias, **linear)
        self.q_norm = tp.SequenceParallelRMSNorm(q_rank, **norm) if q_rank else None
        self.kv_norm = tp.SequenceParallelRMSNorm(kv_rank, **norm)
        self.q = tp.ColumnParallelLinear(
            q_rank or hidden, heads * head_dim, False, ranges=ranges(head_dim), **linear
        )
        self.kv = tp.ColumnParallelLinear(
            kv_rank,
            {"k": heads * own_dim, "v": heads * value_dim},
            False,
            ranges={"k": ranges(own_dim), "v": ranges(value_dim)},
            **linear,
        )
        self.dropout = Dropout(dropout, group=group)
        self.out = tp.RowParallelLinear(
            heads * value_dim, hidden, out_bias, ranges=ranges(value_dim), **linear
        )

    def logical_names(self) -> dict[str, str]:
        """Fusing is no part of a name."""
        return {"down": "", "kv": ""}

    def checkpoint_config(self) -> dict[str, int]:
        """What the weights' shapes don't show, and a load must find unchanged."""
        return {"heads": self.heads, "head_dim": self.head_dim}

    def qk_clip_rows(self) -> dict[Tensor, list[tuple[int, float]]]:
        """As `Attention`'s. All heads read the key's rotary part, so that of the query takes the whole factor."""
        own = [0.5] * (self.head_dim - self.rotary_dim)
        return clip_rows(self.q, {"": own + [1.0] * self.rotary_dim}) | clip_rows(self.kv, {"k": own})

    def forward(
        self, x: Tensor, sequences: Sequences | None = None, *, dropout_keys: Tensor | None = None
    ) -> Tensor:
        """Attend within the sequences of `x`. The arguments are as for `Attention`."""
        sequences = given_or_plain(sequences)
        q, latent, shared_key = self._compress(x, sequences)
        cache = sequences.cache
        if cache is None:
            heads = self._attend(q, *self._expand(latent, shared_key), sequences, dropout_keys)
        elif not is_untouched(self.kv, tp.ColumnParallelLinear):
            k, v = cache.extend(self, *self._expand(latent, shared_key))
            heads = self._attend(q, k, v, sequences, dropout_keys)
        else:
            heads = self._attend_with_latents(q, latent, shared_key, cache, sequences, dropout_keys)
        return project_heads(self.out, heads, sequences)

    def flops(self, length: float) -> float:
        """Those of forward's matrix products for one sequence, on all ranks together."""
        q_rank, widths = self.q_rank or 0, self.head_dim + self.value_dim
        down = self.hidden * (q_rank + self.kv_rank + self.rotary_dim)
        up = (q_rank or self.hidden) * self.head_dim + self.kv_rank * (widths - self.rotary_dim)
        return 2 * length * (down + self.heads * (up + length * widths + self.value_dim * self.hidden))

    def _compress(self, x: Tensor, sequences: Sequences) -> tuple[Tensor, Tensor, Tensor]:
        """All tokens' queries, the latents of this rank's tokens, and all tokens' shared keys as one head."""
        if self.q_norm is None:
            latent, shared_key = tp.split(self.down(x), [self.kv_rank, self.rotary_dim], -1)
        else:
            x, latent, shared_key = tp.split(
                self.down(x), [self.q_rank or 0, self.kv_rank, self.rotary_dim], -1
            )
            x = self.q_norm(x).to(x.dtype)
        q = self.q(x).unflatten(-1, (len(self.local_heads), self.head_dim))
        shared_key = self._for_all_heads(shared_key).unsqueeze(-2)
        if self.rotary is not None:
            plain, turned = tp.split(q, [self.head_dim - self.rotary_dim, self.rotary_dim], -1)
            turned, shared_key, _ = self.rotary.rotate(
                turned, shared_key, shared_key.detach(), sequences, training=self.training
            )
            q = torch.cat([plain, turned], -1)
        return q, self.kv_norm(latent).to(latent.dtype), shared_key

    def _for_all_heads(self, x: Tensor) -> Tensor:
        """`x` for all tokens. Each rank's heads give a part of its gradient."""
        if self.sequence_parallel:
            return tp.gather_tokens(x, self.group, partial_grad=True)
        return tp.sum_grads(x, self.group)

    def _expand(self, latent: Tensor, shared_key: Tensor) -> tuple[Tensor, Tensor]:
        heads, own_dim = len(self.local_heads), self.head_dim - self.rotary_dim
        k, v = tp.split(self.kv(latent), [heads * own_dim, heads * self.value_dim], -1)
        shared_key = shared_key.expand(*k.shape[:-1], heads, self.rotary_dim)
        k = torch.cat([k.unflatten(-1, (heads, own_dim)), shared_key], -1)
        return k, v.unflatten(-1, (heads, self.value_dim))

    def _attend_with_latents(
        self,
        q: Tensor,
        latent: Tensor,
        shared_key: Tensor,
        cache: Cache,
        sequences: Sequences,
        dropout_keys: Tensor | None,
    ) -> Tensor:
        (past,) = cache.extend(self, torch.cat([self._for_all_heads(latent).unsqueeze(-2), shared_key], -1))
        if not cache.length:  # For a prompt's many queries, narrow heads save more than expanding costs.
            k, v = (
                x[: cache.rows * cache.new].unflatten(0, (cache.rows, cache.new))
                for x in self._expand(latent, shared_key)
            )
            return self._attend(q, k, v, sequences, dropout_keys)
        to_keys, to_values = (
            rearrange(weight, "(heads width) rank -> heads width rank", heads=len(self.local_heads))
            for weight in self.kv.weight.split(self.kv.local_sizes)
        )
        plain, turned = q.split([self.head_dim - self.rotary_dim, self.rotary_dim], -1)
        q = torch.cat([torch.einsum("thw,hwr->thr", plain, to_keys), turned], -1)
        # Kernels want values as wide as the keys, and padding the latents would copy the cache.
        mixed = self._attend(q, past, past, sequences, dropout_keys)[..., : self.kv_rank]
        return torch.einsum("thr,hwr->thw", mixed, to_values)

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, keys: Tensor | None) -> Tensor:
        return attention(
            q,
            k,
            v,
            sequences,
            scale=self.scale,
            dropout=self.dropout,
            dropout_keys=keys,
            scores=self.scores,
            group=self.group,
            first_head=self.local_heads.start,
            total_heads=self.heads,
            max_logits=self.max_logits,
            _backend=self._backend,
        )


class _ReplicatedLinear(DeclaredModule, HasBackend, Adaptable):
    """Fused linears that are whole on every rank. Under sequence parallelism, backward adds up their gradients."""

    _role = "linear"
    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: Mapping[str, int],
        bias: bool,
        *,
        group: Group,
        sequence_parallel: bool,
        init: Init | None,
        bias_init: Init | None,
        **placed: Any,
    ) -> None:
        def record(parameter: str, trailing: tuple[int, ...], chosen: Init | None) -> Sharding:
            starts = accumulate(out_features.values(), initial=0)
            boxes = [
                box_along(
                    (rows, *trailing),
                    0,
                    range(rows),
                    name=f"{name}.{parameter}",
                    local_start=(start, *[0] * len(trailing)),
                    partial_over=group if sequence_parallel else None,
                )
                for (name, rows), start in zip(out_features.items(), starts, strict=False)
            ]
            return Sharding(tuple(boxes), init=chosen or Uniform(in_features**-0.5))

        records = {
            "weight": record("weight", (in_features,), init),
            "bias": record("bias", (), bias_init) if bias else None,
        }
        super().__init__(records, copies=group, **placed)
        self.in_features, self.out_features, self._alone = in_features, dict(out_features), Group()

    def forward(self, x: Tensor) -> Tensor:
        self._check_width(x, self.in_features)
        weight, bias = self._with_grad_reduction("weight"), self._with_grad_reduction("bias")
        return self._multiply("column", x, weight, bias, Settings(self._alone, backend=self._backend))
