"""Makes a model's modules, on the meta device, for one layout. Every family takes its parts from here."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel_core import tensor_parallel as tp
from parallel_core._devices import on_host
from parallel_core._weights.declared import DeclaredModule
from parallel_core._weights.dropout import Dropout
from parallel_core._weights.randomness import Constant, Normal
from parallel_core._weights.sharding import Sharding
from parallel_core.comm.group import Group
from parallel_core.comm.mesh import Mesh
from parallel_core.context_parallel.sequences import Method
from parallel_core.errors import ConfigError, InputError, LayoutError, require_choice
from parallel_core.models.tokens import Tokens
from parallel_core.transformer.block import Recompute, local_share, make_norm
from parallel_kernels.checks import check_ids
from parallel_kernels.hardware import capabilities

Scores = Literal["auto", "fused", "explicit"]


class Table(DeclaredModule):
    """A small embedding, whole on every rank. The ranks of `group` look up different tokens."""

    def __init__(self, count: int, hidden: int, *, group: Group | None, std: float, **placed: Any) -> None:
        record = Sharding.replicated((count, hidden), partial_over=group, init=Normal(std))
        super().__init__({"weight": record}, **placed)
        self.count = count

    def forward(self, ids: Tensor) -> Tensor:
        weight = self._with_grad_reduction("weight")
        if torch.compiler.is_exporting():
            # ONNX drops the callers' checks. Unclamped, an id past the table makes the runtime raise.
            return F.embedding(ids, weight)
        # Thousands of tokens add to a row's gradient, and the CPU's kernel sums them in the table's type.
        narrow = weight.element_size() < 4 and not (capabilities(weight.device).gpu or weight.is_meta)
        table = weight.float() if narrow else weight
        return F.embedding(ids.clamp(0, self.count - 1), table).to(weight.dtype)


class Dense(DeclaredModule):
    """A small linear, whole on every rank. The ranks of `group` apply it to different tokens."""

    def __init__(self, inputs: int, outputs: int, *, group: Group | None, std: float, **placed: Any) -> None:
        records: dict[str, Sharding | None] = {
            "weight": Sharding.replicated((outputs, inputs), partial_over=group, init=Normal(std)),
            "bias": Sharding.replicated((outputs,), partial_over=group, init=Constant(0)),
        }
        super().__init__(records, **placed)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self._with_grad_reduction("weight"), self._with_grad_reduction("bias"))


@dataclass(frozen=True)
class BuildOptions:
    """The choices that change speed and memory, and not the result."""

    mesh: Mesh
    dtype: torch.dtype | None
    sequence_parallel: bool
    recompute: Recompute
    recompute_layers: int | None
    scores: Scores
    context: Method

    def check(self, layers: int, *, unused_axes: tuple[str, ...]) -> None:
        require_choice("context_parallel", self.context, get_args(Method))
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


def dropped(hidden: Tensor, dropout: Dropout, tokens: Tokens) -> Tensor:
    """Dropout on hidden states between layers."""
    if not dropout._active:
        return hidden
    keys = tokens.sequences._keys_for(dropout, tuple(tokens.ids.shape), hidden.device)
    return dropout(hidden, local_share(keys, dropout))


def learned_positions(tokens: Tokens, most: int) -> Tensor:
    """Every token's row in a table of `most` positions."""
    sequences, count = tokens.sequences, tuple(tokens.ids.shape)
    # Lengths that the host can't read are left to the check of the positions.
    bounds = sequences._cu_seqlens
    readable = not sequences._is_split and sequences.positions is None and (bounds is None or on_host(bounds))
    if readable and (longest := tokens.packing.longest()) > most:
        raise InputError(f"A sequence has {longest} tokens, but the model has {most} positions. Cut it.")
    positions = sequences._token_positions(count, tokens.ids.device)
    check_ids(positions, most, what="position_ids")
    return positions
