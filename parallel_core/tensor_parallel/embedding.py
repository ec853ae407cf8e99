"""An embedding whose rows are split across a group."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_core._autograd.tables import lookup
from parallel_core._geometry.partition import split_ranges
from parallel_core._weights.declared import DeclaredModule
from parallel_core._weights.randomness import Init, Normal
from parallel_core._weights.sharding import Sharding
from parallel_core.comm.differentiable import sum_partials
from parallel_core.comm.group import Group, GroupLike
from parallel_core.errors import ConfigError, require_bool, require_positive
from parallel_kernels.checks import check_ids


class VocabParallelEmbedding(DeclaredModule):
    """An embedding whose vocabulary is split across a group, with no padding.

    |          | plain          | sequence parallel  |
    |----------|----------------|--------------------|
    | input    | `[T]`          | `[T]`              |
    | output   | `[T, dim]`     | `[T / n, dim]`     |
    | forward  | one all-reduce | one reduce-scatter |
    | backward | nothing sent   | one all-gather     |

    The weight is split as that of a `ColumnParallelLinear(dim, num_embeddings)` is, so the two can be tied.
    An id out of range raises `InputError` on a CPU, and a device-side assertion on a GPU.
    Looking up `padding_idx` gives that row no gradient; unlike in `nn.Embedding`, it does not start at zero.

    Attributes:
        ranges: Every rank's ids.
        local_range: This rank's.
    """

    weight: torch.nn.Parameter

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        group: GroupLike,
        sequence_parallel: bool = False,
        padding_idx: int | None = None,
        init: Init | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        group = Group.of(group)
        require_positive(num_embeddings=num_embeddings, embedding_dim=embedding_dim)
        require_bool(sequence_parallel=sequence_parallel)
        if padding_idx is not None and not 0 <= padding_idx < num_embeddings:
            raise ConfigError(f"padding_idx={padding_idx} is not one of the {num_embeddings} ids.")
        record = Sharding.split(
            (num_embeddings, embedding_dim), 0, group, init=init or Normal(), role="embedding"
        )
        super().__init__({"weight": record}, device=device, dtype=dtype)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.group, self.sequence_parallel = group, sequence_parallel
        self.ranges = split_ranges(num_embeddings, group.size)
        self.local_range = self.ranges[group.rank]
        mine = padding_idx is not None and padding_idx in self.local_range
        self._padding_row = self.local_range.index(padding_idx or 0) if mine else None

    def forward(self, ids: Tensor) -> Tensor:
        """Look up `ids`, which every rank of the group passes whole."""
        check_ids(ids, self.num_embeddings, what="The tensor of token ids")
        if self.group.size == 1:
            # ONNX drops the check above. Unclamped, an id past the table makes the runtime raise.
            return lookup(ids, self.weight, padding_row=self._padding_row)
        # A rank with no rows still looks one up, so that every rank builds the same backward graph.
        weight = self.weight if self.weight.shape[0] else F.pad(self.weight, (0, 0, 0, 1))
        rows = lookup(ids - self.local_range.start, weight, padding_row=self._padding_row, has_gaps=True)
        return sum_partials(rows, self.group, scatter=self.sequence_parallel)

    def extra_repr(self) -> str:
        return (
            f"{self.num_embeddings}, {self.embedding_dim}, group={self.group}, "
            f"sequence_parallel={self.sequence_parallel}"
        )
