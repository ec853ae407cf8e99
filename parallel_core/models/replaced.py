"""Runs a model whose parts a user may have replaced with modules that know of no group."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn

from parallel_core import tensor_parallel as tp
from parallel_core.errors import LayoutError
from parallel_core.models.build_options import BuildOptions
from parallel_core.models.stages import Stage

T = TypeVar("T")


def run_stage(model: Any, stage: Stage, function: Callable[..., T], *args: Any) -> T:
    """`function(stage, *args)`, in the model's `Region`."""
    if model._region.group.size == 1:
        return function(stage, *args)
    head, embedding = model._modules.get("head"), model._modules.get("embedding")
    if (
        isinstance(head, nn.Linear)
        and isinstance(embedding, tp.VocabParallelEmbedding)
        and head.weight is embedding.weight
    ):
        raise LayoutError(
            "The head is an nn.Linear whose weight is this rank's share of the embedding. Build the model "
            "with tie_embeddings=True, or tie a ColumnParallelLinear."
        )
    if not model._region.has_undeclared(model):
        return function(stage, *args)
    units = [0] * stage.first + [1 + index for index in stage.layers] + [-1] * stage.last
    busy = {path for index in units for path in model._units[index]}
    idle = list(model._modules_at(model._held - busy).values())
    return model._region.run(model, function, stage, *args, gives_whole=stage.last, idle=idle)


def embedded(embedding: nn.Module, ids: Tensor, options: BuildOptions) -> Tensor:
    """The embedding's output, with its tokens split as the model's are, whichever way it gave them."""
    hidden, group = embedding(ids), options.mesh.tp
    if group.size == 1 or hidden.shape[0] * options.shards == ids.shape[0]:
        return hidden
    return tp.gather_tokens(hidden, group) if options.shards == 1 else tp.scatter_tokens(hidden, group)
