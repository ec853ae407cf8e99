"""A decoder's call under context parallelism."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from parallel_core.context_parallel.sequences import SplitSequences
from parallel_core.data.objective import IGNORED
from parallel_core.errors import LayoutError
from parallel_core.models.build_options import BuildOptions
from parallel_core.models.config import DecoderConfig
from parallel_core.models.small_layers import learned_positions
from parallel_core.models.tokens import Tokens
from parallel_kernels.checks import check_ids


class SplitTokens(Tokens):
    """`Tokens` of which this rank works on its part of every sequence. `targets` and `shape` stay whole."""

    def __init__(self, config: DecoderConfig, options: BuildOptions, **arguments: Any) -> None:
        if arguments.get("_decoding") is not None:
            raise LayoutError(
                f"Generation can't split its sequences, but the mesh has cp={options.mesh.cp.size}. Load the "
                "model on a mesh with cp=1."
            )
        super().__init__(**arguments, shards=1)
        # The layers see only this rank's values, so a bad one would leave the other ranks waiting.
        check_ids(self.ids, config.vocab_size, what="input_ids")
        if self.targets is not None:
            check_ids(self.targets, config.vocab_size, what="targets", ignore_index=IGNORED)
        if not config.rotary:
            learned_positions(self, config.max_positions)
        mine = SplitSequences(
            self.sequences, group=options.mesh.cp, method=options.context_parallel, multiple=options.shards
        )
        self.sequences, self.split, self.ids = mine, mine.split, mine.split.shard(self.ids)

    def flatten(self, x: Tensor, fill: int) -> Tensor:
        return self.split.shard(x.flatten(0, min(x.ndim - 1, 1)), fill=fill)

    def unflatten(self, x: Tensor) -> Tensor:
        return self.split.gather(x).unflatten(0, self.shape)
