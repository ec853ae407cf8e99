"""Sees what the caller does to `parameter.grad`, which holds only this rank's part of the gradient.

Scaling, masking and adding commute with the sum over the ranks, and clipping does not. An edit that would make
the result depend on the layout is noted, and `step` refuses it on all ranks. Only the caller's own calls come
here: the library works on plain views of the same memory.
"""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from parallel_core import _torch
from parallel_core._devices import capturing, on_host
from parallel_core.comm.group import Group
from parallel_core.errors import InputError

# By name, which covers the method, the function and the foreach form of each.
_MULTIPLY = {"mul_", "multiply_", "__imul__"}
_DIVIDE = {"div_", "divide_", "true_divide_", "__idiv__", "__itruediv__"}
_ADD = {"add_", "sub_", "neg_", "copy_", "__iadd__", "__isub__"}
_FILL = {"__setitem__", "fill_", "index_fill_", "masked_fill_"}
_NORMS = {"norm", "linalg_norm", "linalg_vector_norm", "linalg_matrix_norm", "pow", "__pow__", "square"}
_CLIP_NORMS = (torch.linalg.vector_norm, _torch.foreach_norm)  # Those that torch's clipping takes.
_CLAMPS = {"clamp", "clamp_min", "clamp_max", "clip"}
_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"

_CLIPPED = (
    "was changed after its norm was taken, as torch.nn.utils.clip_grad_norm_ does. That is not the gradient's norm: "
    "step() has yet to join the ranks' parts and to undo any loss scale. Give DistributedOptimizer max_grad_norm= "
    "instead, and read its grad_norm after step()."
)
_NOT_LINEAR = (
    "was edited by an operation, such as clip_grad_value_, that needs the final gradient, but step() has yet to sum "
    "over the data ranks and to undo any loss scale. Only scaling, masking and adding can come before that. To clip, "
    "give DistributedOptimizer max_grad_norm=."
)
_NO_NORM = (
    "This .grad is only a placeholder for a gradient that a DistributedOptimizer keeps, so torch can't take its norm "
    "or clip it. Give the optimizer max_grad_norm= instead, and read its grad_norm after step()."
)
_SUMMED = "was all-reduced over the data ranks, and step() would sum it again. Leave the all-reduce out."
_SENT = (
    "was scaled after last_backward() had sent it to the other ranks. Scale the loss instead, or leave that "
    "context out."
)


@dataclass
class StepEdits:
    """What the gradients of one optimizer share.

    Attributes:
        distributed: There are other ranks.
        scaled: The gradients carry the optimizer's loss scale.
        read_device: This step is checked, so a factor that lies on the device is worth a wait.
        overflow_flags: Where a `GradScaler` will look, in its `update`, to learn whether the step overflowed.
        unscale: A `GradScaler`'s factor that came when the gradients had left, for the step to apply.
    """

    distributed: bool
    scaled: bool = False
    read_device: bool = True
    overflow_flags: list[Tensor] = field(default_factory=list)
    unscale: Tensor | None = None

    def reset(self) -> None:
        self.overflow_flags, self.unscale = [], None


class _Holder(Protocol):
    name: str
    parameter: Tensor
    final: bool

    def parts(self) -> list[Tensor]:
        """The plain tensors in which the gradient so far lies."""


class GradEdits:
    """What has been done to one parameter's gradient since it began.

    Attributes:
        factor: The product of the numbers that it was scaled by.
        refused: The message for an edit that `step` must refuse.
    """

    def __init__(self, holder: _Holder, group: Group, shared: StepEdits) -> None:
        # Weak, so that the buckets' memory does not wait for a collection.
        self._holder, self.group, self.shared = weakref.ref(holder), group, shared
        self.reset()

    @property
    def whole(self) -> bool:
        """Whether the elements are those that the step will use."""
        return self.group.size == 1 and not self.shared.scaled

    def reset(self) -> None:
        self.factor, self._suspect = 1.0, ""
        self.refused: str | None = None

    def assigned(self) -> None:
        """The caller has put values in that may have been computed from the gradient."""
        if self._suspect:
            self._refuse(self._suspect)

    def written(self) -> None:
        """The gradient was changed by something that is not known to commute with a sum."""
        if self._suspect or not self.whole:
            self._refuse(self._suspect or _NOT_LINEAR)

    def _refuse(self, reason: str) -> None:
        if (holder := self._holder()) is not None:
            self.refused = self.refused or f"The .grad of {holder.name} {reason}"

    def _scale(self, parts: list[Tensor], factor: Any, *, divide: bool) -> None:
        holder, number = self._holder(), _number(factor, read_device=self.shared.read_device)
        # A plain number is compared between the ranks, so logging norms before a uniform rescale is allowed.
        if self._suspect and (isinstance(factor, Tensor) or math.isnan(factor) or self.shared.scaled):
            return self._refuse(self._suspect)
        if holder is not None and holder.final:
            return self._refuse(_SENT)
        for part in parts:
            part.div_(factor) if divide else part.mul_(factor)
        if number is not None:
            self.factor *= (1 / number if number else math.inf) if divide else number
        return None


def _number(factor: Any, *, read_device: bool) -> float | None:
    if not isinstance(factor, Tensor):
        return float(factor)
    readable = on_host(factor) or (read_device and not factor.is_meta and not capturing())
    return float(_torch.uncounted_tolist(factor.reshape(1))[0]) if readable and factor.numel() == 1 else None


class Watched(Tensor):
    """The base of what stands in `.grad`. Subclasses say where the values are, and run all other operations."""

    edits: GradEdits

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").removeprefix("_foreach_"), kwargs or {}
        first = args[0] if args else None
        targets: list[Any] = list(first) if isinstance(first, list | tuple) else [first]
        if name == _UNSCALE:
            return _unscale(func, targets, *args[1:])
        if name in _MULTIPLY | _DIVIDE and len(args) == 2 and not kwargs:
            factors = args[1] if isinstance(args[1], list | tuple) else [args[1]] * len(targets)
            if all(not isinstance(x, Tensor) or x.numel() == 1 for x in factors) or not any(
                map(_is_hidden, targets)
            ):
                for target, factor in zip(targets, factors, strict=True):
                    _scale(target, factor, divide=name in _DIVIDE)
                return first
        if func in _CLIP_NORMS and any(map(_is_hidden, targets)):
            raise InputError(_NO_NORM)
        for edits in (target.edits for target in targets if isinstance(target, Watched)):
            if name in _NORMS:
                edits._suspect = _CLIPPED
            elif name in _CLAMPS and not edits.whole:
                edits._suspect = _NOT_LINEAR
            elif func is dist.all_reduce and _sums_data_ranks(kwargs.get("group"), edits.group):
                edits._refuse(_SUMMED)
        return cls._run(func, name, args, kwargs)

    @classmethod
    def _run(cls, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def _parts(self) -> list[Tensor]:
        holder = self.edits._holder()
        return [] if holder is None else holder.parts()


def _is_hidden(x: object) -> bool:
    return isinstance(x, Watched) and not isinstance(x, VisibleGrad)


def _scale(target: Tensor, factor: Any, *, divide: bool) -> None:
    if isinstance(target, Watched):
        target.edits._scale(target._parts(), factor, divide=divide)
    else:
        target.div_(factor) if divide else target.mul_(factor)


def _sums_data_ranks(process_group: dist.ProcessGroup | None, data_group: Group) -> bool:
    ranks = dist.get_process_group_ranks(process_group or dist.group.WORLD)
    return len(set(ranks) & set(data_group.ranks)) > 1


def _unscale(func: Any, grads: list[Tensor], found_inf: Tensor, inverse: Tensor) -> None:
    """What a `GradScaler` does to gradients in `unscale_`, and with a factor of 1 in `step`."""
    watched = [grad for grad in grads if isinstance(grad, Watched)]
    shared = watched[0].edits.shared
    if not any(flag is found_inf for flag in shared.overflow_flags):
        shared.overflow_flags.append(found_inf)
    if any((holder := grad.edits._holder()) is not None and holder.final for grad in watched):
        shared.unscale = inverse
    else:
        parts = [part for grad in grads for part in (grad._parts() if isinstance(grad, Watched) else [grad])]
        func(parts, found_inf, inverse)


class VisibleGrad(Watched):
    """This rank's part of a gradient, or a view of some of it. What is computed from it is a plain tensor."""

    _plain: Tensor

    @staticmethod
    def of(plain: Tensor, edits: GradEdits) -> VisibleGrad:
        grad = plain.as_subclass(VisibleGrad)
        grad._plain, grad.edits = plain, edits
        return grad

    def _parts(self) -> list[Tensor]:
        return [self._plain]

    @classmethod
    def _run(cls, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        grads = [x for x in _torch.tree_leaves((args, kwargs)) if isinstance(x, VisibleGrad)]
        if func == Tensor.data.__set__ and isinstance(args[0], cls):  # type: ignore[attr-defined]
            holder = args[0].edits._holder()
            if holder is not None and holder.parameter.grad is args[0]:
                holder.parameter.grad = args[1].detach()
            return None
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]
            func = Tensor.detach  # A write through a real `.data` would leave no trace.
        versions = [grad._plain._version for grad in grads]
        plain_args, plain_kwargs = _torch.tree_map_only(VisibleGrad, lambda grad: grad._plain, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        value = kwargs.get("value", args[-1] if args else None)
        masks = name == "zero_" or (name in _FILL and not isinstance(value, Tensor) and value == 0)
        for grad, version in zip(grads, versions, strict=True):
            if grad._plain._version != version and not masks:
                adds = name in _ADD or (name in _FILL and isinstance(value, Tensor))
                grad.edits.assigned() if adds else grad.edits.written()
        return _torch.tree_map_only(Tensor, lambda x: _watch_alias(x, grads), result)


def _watch_alias(x: Tensor, grads: list[VisibleGrad]) -> Tensor:
    for grad in grads:
        if x is grad._plain:
            return grad
    if type(x) is Tensor and x.layout == torch.strided:
        for grad in grads:
            if x.untyped_storage() is grad._plain.untyped_storage():
                return VisibleGrad.of(x, grad.edits)
    return x
