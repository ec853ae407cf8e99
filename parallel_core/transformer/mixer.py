"""What a block asks of the layer that mixes its tokens."""

from __future__ import annotations

from typing import Protocol

from torch import Tensor

from parallel_core.attention import Sequences
from parallel_core.comm.group import Group


class Mixer(Protocol):
    """An `nn.Module` that a `Block` takes in the place of attention. `Attention` is one.

    Attributes:
        hidden: The width of input and output.
        group: The tensor-parallel group.
        sequence_parallel: Dimension 0 of input and output is split over the group.
        context_parallel: It is right when `sequences` is a `SplitSequences`, as it is if all its mixing goes
            through `attention.attention`. Without this, a block refuses context parallelism.
    """

    hidden: int
    group: Group
    sequence_parallel: bool
    context_parallel: bool

    def forward(self, x: Tensor, sequences: Sequences, *, dropout_keys: Tensor | None = None) -> Tensor:
        """Mix the tokens within each sequence. `dropout_keys` has a key for each, for `pc.Dropout`.

        In generation, `x` has only the new tokens. Keep what you need of them in `sequences.cache`: a block
        refuses a mixer that never looks there.
        """
        ...

    def flops(self, length: float) -> float:
        """Those of forward's matrix products for one sequence, on all ranks together."""
        ...
