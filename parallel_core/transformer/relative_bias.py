"""T5's learned bias for the distance between a query and a key (Raffel et al. 2020)."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_core._weights.boxes import box_along
from parallel_core._weights.declared import DeclaredModule
from parallel_core._weights.randomness import Init, Normal
from parallel_core._weights.sharding import Sharding
from parallel_core.comm.group import Group, GroupLike
from parallel_core.errors import ConfigError, require_bool, require_positive
from parallel_core.transformer.heads import split_heads
from parallel_kernels.rows import wide_dtype


class RelativeBias(DeclaredModule):
    """A `[buckets, heads]` table of score biases, split by heads as `Attention` is. It sends nothing.

    Short distances have a bucket each, and longer ones share buckets that widen geometrically. Call it once,
    and give the result to all the layers as the `position_bias` of a `Sequences` or a `Memory`.

    Args:
        heads: As for `Attention`.
        group: As for `Attention`.
        kv_heads: As for `Attention`.
        buckets: The number of buckets.
        max_distance: Longer distances share the last bucket.
        bidirectional: Half of the buckets serve keys that come after the query.
        init: The table's distribution; by default that of `nn.Embedding`.
        device: As for `nn.Embedding`.
        dtype: As for `nn.Embedding`.
    """

    weight: torch.nn.Parameter

    def __init__(
        self,
        heads: int,
        *,
        group: GroupLike,
        kv_heads: int | None = None,
        buckets: int = 32,
        max_distance: int = 128,
        bidirectional: bool = True,
        init: Init | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        group = Group.of(group)
        require_positive(heads=heads, buckets=buckets, max_distance=max_distance)
        require_bool(bidirectional=bidirectional)
        each_way = buckets // 2 if bidirectional else buckets
        if not 0 < each_way // 2 < max_distance:
            raise ConfigError(
                f"buckets={buckets} must be at least 4, and few beside max_distance={max_distance}."
            )
        mine = split_heads(heads, kv_heads or heads, group.size)[0][group.rank]
        box = box_along((buckets, heads), 1, mine)
        record = Sharding((box,), split_over=(group,), init=init or Normal(), role="embedding")
        super().__init__({"weight": record}, device=device, dtype=dtype)
        self.each_way, self.max_distance, self.bidirectional = each_way, max_distance, bidirectional

    def forward(self, queries: int, keys: int, *, first_query: int = 0) -> Tensor:
        """`[local heads, queries, keys]`, for queries that begin at the position `first_query`."""
        device = self.weight.device
        ahead = torch.arange(keys, device=device) - (
            torch.arange(queries, device=device)[:, None] + first_query
        )
        distance = ahead.abs() if self.bidirectional else (-ahead).clamp(min=0)
        exact = self.each_way // 2
        # In fp32 whatever the model's type: pretrained tables depend on where that arithmetic puts the edges.
        spread = (distance.clamp(min=exact).float() / exact).log() / math.log(self.max_distance / exact)
        far = (exact + (spread * (self.each_way - exact)).long()).clamp(max=self.each_way - 1)
        bucket = torch.where(distance < exact, distance, far)
        if self.bidirectional:
            bucket = bucket + (ahead > 0) * self.each_way
        # Thousands of scores add to each bucket's gradient, which a 16-bit sum would lose.
        table = self.weight.to(wide_dtype(self.weight))
        return F.embedding(bucket, table).permute(2, 0, 1).to(self.weight.dtype).contiguous()
