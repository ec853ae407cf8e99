"""What stands in `parameter.grad` while the gradient is somewhere that `.grad` can't show."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from parallel_core import _torch
from parallel_core._torch import tree_leaves
from parallel_core.data_parallel.grad_edits import GradEdits, Watched

_ZEROING = (Tensor.zero_, _torch.foreach_zero_)
_ALIASING = (Tensor.detach, Tensor.data.__get__)  # type: ignore[attr-defined]


class _Hidden(Watched):
    """All its elements are one, so only the operation tells `grad.zero_()` from `grad[0].zero_()`."""

    zeroed_at = -1

    @classmethod
    def _run(cls, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in _ALIASING:
            return args[0]  # A write through a real `.data` would leave no trace.
        with _torch.DisableTorchFunctionSubclass():
            if func == Tensor.data.__set__ and isinstance(args[0], cls):  # type: ignore[attr-defined]
                return None if args[1] is args[0] else torch.autograd.graph.increment_version(args[0])
            result = func(*args, **kwargs)
            if func in _ZEROING:
                for tensor in tree_leaves(args):
                    if isinstance(tensor, cls):
                        tensor.zeroed_at = tensor._version
        return result


class Marker:
    """A tensor that reads as NaN, takes one element of memory, and remembers what was done to it."""

    def __init__(self, like: Tensor, edits: GradEdits) -> None:
        self._value = like.new_full((), math.nan)
        self.tensor = self._value.expand(like.shape).as_subclass(_Hidden)
        self.tensor.edits = edits
        self._version = self._value._version

    @property
    def touched(self) -> bool:
        return self._value._version != self._version

    @property
    def zeroed(self) -> bool:
        """The last write zeroed all of it."""
        return self._value._version == self.tensor.zeroed_at

    def fresh(self) -> Tensor:
        """The tensor, with its writes forgotten."""
        if self.touched:
            self._version = self._value.fill_(math.nan)._version
        return self.tensor
