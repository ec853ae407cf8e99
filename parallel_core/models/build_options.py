"""The options of `build`, and the modules that they make on the meta device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch

from parallel_core import tensor_parallel as tp
from parallel_core._weights.dropout import Dropout
from parallel_core._weights.randomness import Normal
from parallel_core.comm.group import Group
from parallel_core.comm.mesh import Mesh
from parallel_core.context_parallel.sequences import Method
from parallel_core.errors import ConfigError, LayoutError, require_choice
from parallel_core.models.small_layers import Table
from parallel_core.pipeline_parallel import Schedule
from parallel_core.transformer.block import Recompute, make_norm


@dataclass(frozen=True)
class BuildOptions:
    """The choices that change speed and memory, and not the result."""

    mesh: Mesh
    dtype: torch.dtype | None = None
    sequence_parallel: bool = True
    recompute: Recompute = "none"
    recompute_layers: int | None = None
    attention_scores: Literal["auto", "fused", "explicit"] = "auto"
    context_parallel: Method = "ring"
    backend: Any = "native"
    overlap_gather: bool = False
    overlap_scatter: bool = False
    schedule: str | Schedule = "1f1b"
    chunks: int | None = None
    stage_layers: Sequence[int] | None = None

    def check(self, layers: int, *, unused_axes: tuple[str, ...]) -> None:
        require_choice("context_parallel", self.context_parallel, get_args(Method))
        for axis in unused_axes:
            if getattr(self.mesh, axis).size > 1:
                raise LayoutError(
                    f"The mesh has {axis}={getattr(self.mesh, axis).size}, but this model can't be divided "
                    f"over that axis. Make the mesh with {axis}=1."
                )
        count = self.recompute_layers
        if count is not None and (self.recompute == "none" or not 0 <= count <= layers):
            raise ConfigError(
                f"recompute_layers={count} needs a recompute mode, and a count from 0 to {layers}."
            )

    @property
    def token_group(self) -> Group | None:
        """The ranks that divide the tokens between layers."""
        return self.mesh.tp if self.sequence_parallel and self.mesh.tp.size > 1 else None

    @property
    def shards(self) -> int:
        return 1 if self.token_group is None else self.token_group.size

    @property
    def split(self) -> dict[str, Any]:
        return {"group": self.mesh.tp, "sequence_parallel": self.token_group is not None}

    @property
    def placed(self) -> dict[str, Any]:
        return {"device": "meta", "dtype": self.dtype}

    def weights(self, std: float) -> dict[str, Any]:
        """The options of a tensor-parallel layer."""
        return {"init": Normal(std), **self.split, **self.placed}

    def mode(self, layer: int) -> Recompute:
        return self.recompute if self.recompute_layers is None or layer < self.recompute_layers else "none"

    def norm(self, kind: str, hidden: int, eps: float) -> Any:
        return make_norm(kind, hidden, eps, **self.split, **self.placed)

    def dropout(self, p: float) -> Dropout:
        return Dropout(p, **self.split)

    def table(self, count: int, hidden: int, std: float) -> Table:
        return Table(count, hidden, group=self.token_group, std=std, **self.placed)

    def head(self, hidden: int, vocab_size: int, std: float) -> tp.ColumnParallelLinear:
        return tp.ColumnParallelLinear(hidden, vocab_size, bias=False, **self.weights(std))
