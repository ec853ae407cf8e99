"""The options of `build`, and the modules that they make on the meta device."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from numbers import Integral
from typing import Any, Literal, get_args

import torch

from parallel_core import tensor_parallel as tp
from parallel_core._weights.dropout import Dropout
from parallel_core._weights.randomness import Normal
from parallel_core.comm.group import Group
from parallel_core.comm.mesh import Mesh
from parallel_core.context_parallel.sequences import Method
from parallel_core.errors import ConfigError, LayoutError, require_bool, require_choice, require_positive
from parallel_core.models.small_layers import Table
from parallel_core.pipeline_parallel import Schedule
from parallel_core.tensor_parallel.norms import Gain
from parallel_core.transformer.block import Recompute
from parallel_core.transformer.residual import make_norm


@dataclass(frozen=True)
class BuildOptions:
    """The choices that change speed and memory, and not the result."""

    mesh: Mesh
    dtype: torch.dtype | None = None
    sequence_parallel: bool = True
    recompute: Recompute = "none"
    recompute_layers: int | Sequence[int] | None = None
    offload: bool = False
    offload_layers: int | Sequence[int] | None = None
    attention_scores: Literal["auto", "fused", "explicit"] = "auto"
    context_parallel: Method = "ring"
    backend: Any = "native"
    overlap_gather: bool = False
    overlap_scatter: bool = False
    expert_chunks: int = 1
    schedule: str | Schedule = "1f1b"
    chunks: int | None = None
    stage_layers: Sequence[int] | None = None

    def check(self, layers: int, *, unused_axes: tuple[str, ...]) -> None:
        require_choice("context_parallel", self.context_parallel, get_args(Method))
        require_positive(expert_chunks=self.expert_chunks)
        for axis in unused_axes:
            if getattr(self.mesh, axis).size > 1:
                raise LayoutError(
                    f"The mesh has {axis}={getattr(self.mesh, axis).size}, but this model can't be divided "
                    f"over that axis. Make the mesh with {axis}=1."
                )
        require_bool(offload=self.offload, sequence_parallel=self.sequence_parallel)
        require_bool(overlap_gather=self.overlap_gather, overlap_scatter=self.overlap_scatter)
        for name, on, needs in (
            ("recompute_layers", self.recompute != "none", "a recompute mode"),
            ("offload_layers", self.offload, "offload=True"),
        ):
            count = getattr(self, name)
            fits = isinstance(count, Sequence) or (isinstance(count, Integral) and 0 <= int(count) <= layers)
            if count is not None and not (on and fits):
                raise ConfigError(
                    f"{name}={count!r} needs {needs}, and a count from 0 to {layers} or a list with one for "
                    "each stage."
                )

    def layers_not_recomputed(self, stage_layers: Sequence[int]) -> list[int]:
        """The layers that a count for each stage leaves without recompute."""
        counts = self.recompute_layers
        return _left_out("recompute_layers", counts, stage_layers) if isinstance(counts, Sequence) else []

    def layers_offloaded(self, stage_layers: Sequence[int]) -> list[int]:
        counts, layers = self.offload_layers, list(range(sum(stage_layers) if self.offload else 0))
        if isinstance(counts, Sequence):
            return sorted(set(layers).difference(_left_out("offload_layers", counts, stage_layers)))
        return layers[:counts]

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
        """A count for each stage is applied later, by the model, which knows the cut."""
        count = self.recompute_layers
        return self.recompute if count is None or isinstance(count, Sequence) or layer < count else "none"

    def norm(self, kind: str, hidden: int, eps: float, gain: Gain = "weight") -> Any:
        return make_norm(kind, hidden, eps, gain=gain, **self.split, **self.placed)

    def dropout(self, p: float) -> Dropout:
        return Dropout(p, **self.split)

    def table(self, count: int, hidden: int, std: float) -> Table:
        return Table(count, hidden, group=self.token_group, std=std, **self.placed)

    def head(self, hidden: int, vocab_size: int, std: float) -> tp.ColumnParallelLinear:
        return tp.ColumnParallelLinear(hidden, vocab_size, bias=False, **self.weights(std))


def _left_out(name: str, counts: Sequence[int], stage_layers: Sequence[int]) -> list[int]:
    """The layers that come after the first `counts` of each stage."""
    if len(counts) != len(stage_layers) or not all(
        type(count) is int and 0 <= count <= most for count, most in zip(counts, stage_layers, strict=True)
    ):
        raise ConfigError(
            f"{name} is {counts!r}. It needs a count for each stage, from 0 to that stage's number "
            f"of layers. The stages have {list(stage_layers)}."
        )
    spans = pairwise(accumulate(stage_layers, initial=0))
    return [
        layer
        for (start, stop), count in zip(spans, counts, strict=True)
        for layer in range(start + count, stop)
    ]
