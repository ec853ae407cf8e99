"""Runs a decoder's decoding step as one CUDA graph, since the host takes longer to launch it than a GPU to run it."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from parallel_core import _devices as devices
from parallel_core import _torch
from parallel_core.attention import Cache
from parallel_core.backends.native import NATIVE
from parallel_core.models.decoder import Decoder
from parallel_core.models.output import ModelOutput
from parallel_core.moe import Experts
from parallel_kernels import backend_for
from parallel_kernels.hardware import capabilities

_FEWEST_TOKENS = 8  # A capture costs a few steps' time.
_CHANGING = ("input_ids", "position_ids")


def can_replay(model: Decoder, tokens: int) -> bool:
    """A replay runs no Python and no collective. So it is for one rank, and for our own layers as we built them."""
    if model.mesh.tp.size * model.mesh.pp.size > 1:
        return False
    wanted = (
        tokens >= _FEWEST_TOKENS
        and capabilities(model._weights_device()).cuda_graphs
        and not devices.capturing()
    )
    return wanted and all(map(_is_plain, model.modules()))


def _is_plain(part: nn.Module) -> bool:
    native = getattr(part, "_backend", NATIVE) is NATIVE
    # Other ranks' experts need collectives, and the twin of the grouped matmul reads the counts on the host.
    if isinstance(part, Experts) and (
        part.group.size * part.expert_tp_group.size > 1 or backend_for(part.up_weight) != "triton"
    ):
        return False
    return _torch.runs_only_ours(part) and native


class ReplayedDecoder:
    """Stands for the model in one call of `generate`: the prompt, one ordinary step, and then replays.

    The logits of a replay are overwritten by the next.
    """

    def __init__(self, model: Decoder) -> None:
        self._model, self._graph = model, devices.Graph(model._weights_device())
        self._arguments: dict[str, Any] = {}
        self._output: ModelOutput | None = None
        self._repeatable: bool | None = None

    def __call__(self, **arguments: Any) -> ModelOutput:
        cache: Cache = arguments["_decoding"].cache
        if (
            not cache.length and self._output is not None
        ):  # The graph would write to the cache before this one.
            self._graph, self._output = devices.Graph(self._model._weights_device()), None
        if not cache.length or self._repeatable is False:
            return self._model(**arguments)
        if self._repeatable is None:
            # This step compiles the kernels, and shows whether attention finds every length on the device.
            reads = cache._host_reads
            with self._graph.warming_up():
                output = self._model(**arguments)
            self._repeatable = cache._host_reads == reads
            return output
        if self._output is None:
            self._arguments = arguments | {name: arguments[name].clone() for name in _CHANGING}
            try:
                with self._graph.recording():
                    self._output = self._model(**self._arguments)
            except torch.OutOfMemoryError:  # A capture can't use the memory that the allocator has cached.
                self._repeatable = False
                cache._begin_pass()
                return self._model(**arguments)
        else:
            for name in _CHANGING:
                self._arguments[name].copy_(arguments[name])
        self._graph.replay()
        return self._output
