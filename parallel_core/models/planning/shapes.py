"""Remembers what shapes each operator gives. torch works them out in Python, at up to a millisecond a call."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

_Recipe = Callable[[tuple[Any, ...], dict[str, Any]], Any]


def form(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.stride(), x.dtype


class ShapeCache:
    """Calls operators. One that has made meta tensors from the same kind of arguments is not run again."""

    def __init__(self) -> None:
        self._recipes: dict[Hashable, _Recipe | None] = {}

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func.is_view or func.namespace != "aten":
            return func(*args, **kwargs)
        if func is torch.ops.aten.addmm.dtype_out and args[0].is_meta:
            return kwargs["out"]  # On the meta device, torch 2.11 takes the type for beta.
        tensors: list[Tensor] = []
        key = func, _describe(args, tensors), *kwargs, _describe(tuple(kwargs.values()), tensors)
        if recipe := self._recipes.get(key):
            return recipe(args, kwargs)
        if key in self._recipes or not all(x.is_meta for x in tensors):
            return func(*args, **kwargs)
        before = [(form(x), x.untyped_storage()) for x in tensors]
        result = func(*args, **kwargs)
        unchanged = before == [(form(x), x.untyped_storage()) for x in tensors]
        self._recipes[key] = _recipe(result, args, kwargs, [at for _, at in before]) if unchanged else None
        return result


def _describe(values: Any, tensors: list[Tensor]) -> Hashable:
    described: list[Any] = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
            described.append((*form(value), value.is_meta))
        elif isinstance(value, list | tuple):
            described.append(_describe(value, tensors))
        else:
            described.append((type(value), value))
    return tuple(described)


def _recipe(result: Any, args: tuple[Any, ...], kwargs: dict[str, Any], inputs: list[Any]) -> _Recipe | None:
    """How to get `result` again, if it is an argument that was written to, or a new meta tensor."""
    if not isinstance(result, Tensor) or not result.is_meta:
        return None
    if result is kwargs.get("out"):
        return lambda _, kwargs: kwargs["out"]
    if args and result is args[0]:
        return lambda args, _: args[0]
    if result.untyped_storage() in inputs:
        return None
    shape, strides, dtype = form(result)
    return lambda *_: torch.empty_strided(shape, strides, dtype=dtype, device="meta")
