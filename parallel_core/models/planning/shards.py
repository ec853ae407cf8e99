"""Full sharding in a dry run. FSDP2 refuses the meta device, so this takes and frees the buffers that it would.

The model keeps whole parameters, which the count leaves out. Meta tensors stand for the shards and the buffers.
"""

from __future__ import annotations

import math
from collections import Counter
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from parallel_core import _torch
from parallel_core._autograd.grad_owners import set_owner
from parallel_core._weights.full_sharding import FullSharding
from parallel_core.data_parallel.units import Plan, Unit, shard_dtype


def _buffer(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="meta")


class _UnitState:
    """One unit's shards, and the buffers that it has now."""

    def __init__(self, unit: Unit) -> None:
        self.unit, self.held, self.in_backward = unit, False, False
        self.shards: dict[Tensor, Tensor] = {}
        for parameter in unit.parameters:
            shape, dim = list(parameter.shape), unit.shard_dim(parameter)
            shape[dim] = math.ceil(shape[dim] / unit.shards)
            shard = torch.empty(shape, dtype=shard_dtype(parameter), device="meta")
            self.shards[parameter] = shard.requires_grad_(parameter.requires_grad)
            parameter.data = parameter.data.to(unit.gathered_dtype or parameter.dtype)
        self.message: Tensor | None = None
        self.whole: Tensor | None = None
        self.sums: dict[Tensor, Tensor] = {}
        self.forwards: list[int] = []

    def gathered_bytes(self, *, off_dimension_0: bool = False) -> int:
        return self.unit.shards * sum(
            shard.numel() * parameter.element_size()
            for parameter, shard in self.shards.items()
            if not off_dimension_0 or self.unit.shard_dim(parameter)
        )


class CountedSharding(FullSharding):
    """It acts only while a pipeline runs.

    Attributes:
        shards: This rank's, by parameter. They get gradients.
        sent: The bytes so far, by axis.
        outer: How many parameters the root has.
    """

    def __init__(self, plan: Plan) -> None:
        super().__init__([unit.module for unit in plan.units], keeps=plan.keeps, offloaded=plan.offloaded)
        self._states = {unit.module: _UnitState(unit) for unit in plan.units}
        self.shards = {key: shard for state in self._states.values() for key, shard in state.shards.items()}
        self.sent: Counter[str] = Counter()
        self.outer = sum(parameter.numel() for parameter in plan.units[-1].parameters)
        self._order: list[_UnitState] = []
        # FSDP2 keeps the last message of each kind until the next, so that they overlap the computing.
        self._last_gather: Tensor | None = None
        self._last_reduction: Tensor | None = None
        self._queued = False
        for module in self.units:
            module.register_forward_pre_hook(self._before_forward)
            module.register_forward_hook(self._after_forward)

    def check(self, *, training: bool) -> None:
        pass

    def begin(self) -> None:
        for parameter in self.shards:
            set_owner(parameter, None)

    def hold(self, unit: nn.Module) -> None:
        self._states[unit].held = True
        self._gather(self._states[unit])

    def release(self, unit: nn.Module) -> None:
        self._states[unit].held = False

    def flush(self) -> None:
        for state in reversed(self._states.values()):
            self._after_backward(state)
        self._queued = False

    def end(self, *, failed: bool) -> None:
        for unit in self.units:
            self.release(unit)
        self.flush()
        for state in self._states.values():
            state.message, state.forwards = None, []
        self._order, self._last_reduction = [], None
        # Stages that share a weight now add up the gradients of its shards.
        for parameter, shard in self.shards.items():
            owner: Any = SimpleNamespace(buffer=partial(_grad_of, shard), hold=tuple, release=tuple)
            set_owner(parameter, owner)

    def _post(self, state: _UnitState) -> None:
        unit = state.unit
        if state.whole is None and state.message is None and unit.shards > 1:
            size = state.gathered_bytes()
            _input = _buffer(size // unit.shards if unit.gathered_dtype or self.offloaded else 0)
            state.message = _buffer(size)
            self.sent[unit.group.name] += size - size // unit.shards

    def _gather(self, state: _UnitState, *, in_forward: bool = False) -> None:
        if state.whole is not None:
            return
        self._post(state)
        if in_forward:
            self._last_gather = state.message
        state.whole = _buffer(state.gathered_bytes())
        _buffer(state.gathered_bytes(off_dimension_0=True))
        state.message = None

    def _before_forward(self, module: nn.Module, args: Any) -> Any:
        state = self._states[module]
        if not self.running or module is self.units[-1]:
            return None
        self._gather(state, in_forward=True)
        for part in module.modules():
            if part in self._states and self._states[part].unit.group is not state.unit.group:
                self._post(self._states[part])
        return _torch.tree_map_only(
            Tensor,
            lambda x: _Entry.apply(partial(self._after_backward, state), x) if x.requires_grad else x,
            args,
        )

    def _after_forward(self, module: nn.Module, _: Any, output: Any) -> None:
        state = self._states[module]
        if not self.running or _torch.in_backward():
            return
        if module is self.units[-1]:
            self._last_gather = None
        elif not self.keeps:
            state.whole = None
        if state.shards:
            state.forwards.append(len(self._order))
            self._order.append(state)
        for x in _torch.tree_leaves(output):
            if isinstance(x, Tensor) and x.requires_grad:
                x.register_hook(partial(self._before_backward, state))

    def _before_backward(self, state: _UnitState, _: Tensor) -> None:
        if not self._queued:
            self._queued = True
            _torch.after_backward(self.flush)
        if not state.in_backward:
            state.in_backward = True
            self._gather(state)
            if state.forwards and (place := state.forwards.pop()):
                self._post(self._order[place - 1])

    def _after_backward(self, state: _UnitState) -> None:
        unit, state.in_backward = state.unit, False
        for parameter in state.sums:
            parameter.grad = None
        fresh = [parameter for parameter in state.shards if parameter.grad is not None]
        if state.held:
            for parameter in fresh:
                if parameter.element_size() < 4:
                    state.sums[parameter], parameter.grad = _buffer(4 * parameter.numel()), None
            return
        state.whole = None
        if not (reduced := [*state.sums, *fresh]):
            return
        self._last_reduction = None
        size = sum(state.shards[each].numel() * max(4, each.element_size()) for each in reduced)
        self._last_reduction = _buffer(size * unit.shards)
        state.sums.clear()
        for parameter in fresh:
            parameter.grad = None
        if unit.shards == 1:
            _buffer(2 * size)  # FSDP2 divides by 1 into a temporary, and copies that to its result.
        self.sent[unit.group.name] += (
            size * (unit.shards - 1) + 2 * size * (unit.replicas - 1) // unit.replicas
        )
        if self.offloaded or state.shards[reduced[0]].grad is not None:
            _buffer(size)
        else:
            for parameter in reduced:
                _grad_of(state.shards[parameter])


def _grad_of(shard: Tensor) -> Tensor:
    if shard.grad is None:
        shard.grad = torch.empty_like(shard)
    return shard.grad


class _Entry(torch.autograd.Function):
    """Calls a function when backward has passed the unit whose input this is."""

    @staticmethod
    def forward(ctx: Any, then: Any, x: Tensor) -> Tensor:
        ctx.then = then
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        ctx.then()
        return None, grad
