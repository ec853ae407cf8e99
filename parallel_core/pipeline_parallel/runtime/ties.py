"""Parameters that several stages share, such as an embedding and the output layer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from parallel_core._autograd.grad_owners import accumulated_grad, owner_of
from parallel_core._weights.dtensors import is_dtensor, local_part, under_fsdp
from parallel_core._weights.full_sharding import full_sharding_of
from parallel_core._weights.logical import ShardedTensorInfo, held_tensors
from parallel_core._weights.sharding import ROLES, Role
from parallel_core.comm.group import Group
from parallel_core.comm.point_to_point import exchange
from parallel_core.comm.values import gather_values
from parallel_core.errors import LayoutError


class Ties:
    """Checks the stages' global names, and keeps the copies of tied tensors equal. Making one is collective.

    On one rank, tied tensors become one object. Between ranks they are copies whose gradients are summed.

    Attributes:
        equalized: The names that `equalize` has dealt with, and from then on skips.
    """

    def __init__(
        self, stages: Mapping[int, nn.Module], tied: Collection[str], group: Group, side: Group
    ) -> None:
        self.group = group
        self.equalized: set[str] = set()
        held = {stage: held_tensors(module) for stage, module in stages.items()}
        mine = [
            [stage, each.declared.role, *_signature(each)]
            for stage, entries in held.items()
            for each in entries
        ]
        found: dict[str, list[tuple[int, int, list[object]]]] = defaultdict(list)
        self._roles: dict[str, Role] = {}
        for rank, rows in enumerate(gather_values(mine, side)):
            for stage, role, names, form in rows:
                for name in names:
                    self._roles[name] = max(role, self._roles.get(name, role), key=ROLES.index)
                    found[name].append((stage, rank, form))
        _check(found, tied)
        first: dict[str, ShardedTensorInfo] = {}
        for entry in (entry for entries in held.values() for entry in entries):
            for box in entry.declared.boxes[:1]:
                for module, attribute in entry.places:
                    setattr(module, attribute, first.setdefault(box.name, entry).tensor)
        # A place, not the tensor: `initialize` replaces those that are on the meta device.
        self._copies = {
            name: (first[name].places[0], holders)
            for name in sorted(first)
            if len(holders := sorted({rank for _, rank, _ in found[name]})) > 1
        }

    def copies(self) -> dict[str, tuple[Tensor, list[int]]]:
        """This rank's copies by name, each with the ranks that hold one."""
        return {name: (getattr(*place), holders) for name, (place, holders) in self._copies.items()}

    def roles(self) -> dict[Tensor, Role]:
        """A copy has the role that its uses on all the ranks add up to."""
        return {tensor: self._roles[name] for name, (tensor, _) in self.copies().items()}

    def check_current(self, stages: nn.Module) -> None:
        """Refuse copies that have left the stages or been sharded by hand: nothing would sum their gradients."""
        parts = set(stages.modules()) if self._copies else set()
        for name, (place, _) in self._copies.items():
            if place[0] not in parts or (under_fsdp(place[0]) and full_sharding_of(place[0]) is None):
                raise LayoutError(
                    f"{name!r} is tied between ranks, and its module was replaced or sharded after the pipeline "
                    "was made. Make the pipeline again."
                )

    def equalize(self) -> None:
        """Give every copy the values of the first."""
        for name, (tensor, holders) in self.copies().items():
            if name in self.equalized:
                continue
            mine = local_part(tensor)
            first = self._gather(mine, holders)[0]
            # An optimizer takes a write for new weights, and would drop the precision of its master copy.
            if not torch.equal(first, mine):
                mine.copy_(first)
            self.equalized.add(name)

    @contextmanager
    def summing(self) -> Iterator[None]:
        """Add up over the copies the gradients that arise in this context, and none from before."""
        copies = [copy for copy in self.copies().values() if copy[0].requires_grad]
        earlier = [_take_grad(tensor) for tensor, _ in copies]
        try:
            yield
            for tensor, holders in copies:
                grad = local_part(_grad(tensor))  # Copies are sharded alike.
                parts = self._gather(grad, holders)
                for part in parts[1:]:  # In one order on all ranks, so that the sums agree to the bit.
                    parts[0].add_(part)
                if parts[0] is not grad:
                    grad.copy_(parts[0])
        finally:
            for (tensor, _), grad_before in zip(copies, earlier, strict=True):
                if grad_before is not None:
                    _grad(tensor).add_(grad_before)

    def _gather(self, mine: Tensor, holders: list[int]) -> list[Tensor]:
        parts = [mine if rank == self.group.rank else mine.new_empty(mine.shape) for rank in holders]
        theirs = [(part, rank) for part, rank in zip(parts, holders, strict=True) if part is not mine]
        exchange([(mine, rank) for _, rank in theirs], theirs, self.group).wait()
        return parts


def _take_grad(parameter: Tensor) -> Tensor | None:
    if parameter.grad is None or owner_of(parameter) is None:
        grad, parameter.grad = parameter.grad, None
        return grad
    earlier = _grad(parameter).clone()
    _grad(parameter).zero_()
    return earlier


def _grad(parameter: Tensor) -> Tensor:
    grad = accumulated_grad(parameter)
    if grad is None or grad.is_sparse:
        grad = parameter.grad = torch.zeros_like(parameter) if grad is None else grad.to_dense()
    return grad


def _signature(entry: ShardedTensorInfo) -> list[object]:
    """The logical names, and what copies must have in common: `None` for a tensor that can have none."""
    boxes = [[box.name, box.shape, box.start, box.size] for box in entry.declared.boxes]
    form = [str(entry.tensor.dtype), entry.tensor.shape, boxes]
    # Copies are sharded alike, and are one object on one rank, only if one call of `fully_shard` had all the stages.
    sharding = full_sharding_of(entry.places[0][0])
    alone = is_dtensor(entry.tensor) and (sharding is None or not hasattr(sharding.units[-1], "spread_over"))
    return [[box.name for box in entry.declared.boxes], None if alone else form]


def _check(found: Mapping[str, list[tuple[int, int, list[object]]]], tied: Collection[str]) -> None:
    for name in tied:
        if name not in found:
            raise LayoutError(f"tied names {name!r}, which no stage has. Some that exist: {list(found)[:6]}.")
    for name, holders in found.items():
        first, _, form = holders[0]
        for stage, _, other in holders[1:]:
            if stage != first and name not in tied:
                raise LayoutError(
                    f"Stages {first} and {stage} both have a tensor named {name!r}. If they share it, list the "
                    "name in tied=; otherwise name layers by their index in the whole model."
                )
            if stage != first and (form is None or other is None):
                raise LayoutError(
                    f"{name!r} is tied between stages {first} and {stage}, and is a DTensor that its stage "
                    "manages alone. Give the whole model or pipeline to data_parallel.fully_shard instead."
                )
            if other != form:
                raise LayoutError(
                    f"{name!r} is tied, but its type, shape and boxes are {form} on stage {first} and {other} "
                    f"on stage {stage}. Build both alike."
                )
