"""Runs a model whose parts a user may have replaced with modules that know of no group."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn

from parallel_core import tensor_parallel as tp
from parallel_core.models.build_options import BuildOptions
from parallel_core.models.stages import Stage

T = TypeVar("T")


def run_in_region(model: Any, stage: Stage, function: Callable[[], T]) -> T:
    """Call a function that runs this stage of a model whose `Region` has undeclared parts."""
    units = [0] * stage.first + [1 + index for index in stage.layers] + [-1] * stage.last
    busy = {path for index in units for path in model._units[index]}
    idle = list(model._modules_at(model._held - busy).values())
    return model._region.run(model, function, gives_whole=stage.last, idle=idle)


def embedded(embedding: nn.Module, ids: Tensor, options: BuildOptions) -> Tensor:
    """The embedding's output, with its tokens split as the model's are, whichever way it gave them."""
    hidden, group = embedding(ids), options.mesh.tp
    if group.size == 1 or hidden.shape[0] * options.shards == ids.shape[0]:
        return hidden
    return tp.gather_tokens(hidden, group) if options.shards == 1 else tp.scatter_tokens(hidden, group)
