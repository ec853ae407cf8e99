"""The record of which parts of which logical tensors a local tensor holds."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Literal, get_args

from torch import Tensor

from parallel_core._geometry.partition import split_ranges
from parallel_core._weights.boxes import Box, box_along, partial_boxes
from parallel_core._weights.partial_grads import complete_grads
from parallel_core._weights.randomness import Init
from parallel_core.comm.group import Group, GroupLike
from parallel_core.errors import LayoutError, require_choice

Role = Literal["weight", "router", "head", "embedding"]
ROLES: tuple[Role, ...] = get_args(Role)  # A tensor with several uses has the last of their roles.


@dataclass(frozen=True)
class Sharding:
    """What one parameter or buffer holds on this rank.

    A module declares these in a method `shardings(self) -> dict[str, Sharding]`, keyed by its parameter and
    buffer names. What it leaves out is replicated. Initialisation, gradient reduction and saving read
    nothing else. `split` and `replicated` make the usual records.

    Attributes:
        boxes: The parts that are held. Elements that no box covers are padding.
        split_over: The groups whose ranks, between them, hold all of the logical tensors.
        init: How `initialize` fills the tensor: `Normal`, `Uniform`, `Constant`, or any element-wise function
            of float64 draws in (0, 1). With `None`, the module's `reset_parameters()` does it.
        expert: The gradient is summed over `mesh.expert_dp`, not `mesh.dp_cp`.
        role: `"embedding"` for a table that is looked up, `"head"` for an output layer, `"router"` for what
            chooses experts, or else `"weight"`. Muon and weight decay go by it.
    """

    boxes: tuple[Box, ...]
    _: KW_ONLY
    split_over: tuple[Group, ...] = ()
    init: Init | None = None
    expert: bool = False
    role: Role = "weight"

    def __post_init__(self) -> None:
        require_choice("role", self.role, ROLES)

    @staticmethod
    def split(
        shape: Sequence[int],
        dim: int,
        group: GroupLike,
        *,
        unit: int = 1,
        init: Init | None = None,
        role: Role = "weight",
    ) -> Sharding:
        """A logical tensor of `shape`, cut along `dim` in whole units. The first ranks take one unit more."""
        group = Group.of(group)
        if not -len(shape) <= dim < len(shape):
            raise LayoutError(f"A tensor of shape {tuple(shape)} has no dimension {dim}.")
        mine = split_ranges(shape[dim], group.size, unit=unit)[group.rank]
        return Sharding((box_along(shape, dim, mine),), split_over=(group,), init=init, role=role)

    @staticmethod
    def replicated(
        shape: Sequence[int],
        *,
        partial_over: GroupLike = None,
        init: Init | None = None,
        role: Role = "weight",
    ) -> Sharding:
        """A tensor that is whole on every rank. With `partial_over`, forward must use `complete_grad`."""
        group = None if partial_over is None else Group.of(partial_over)
        box = Box(tuple(shape), (0,) * len(shape), tuple(shape), partial_over=group)
        return Sharding((box,), init=init, role=role)

    @property
    def local_shape(self) -> tuple[int, ...]:
        """The smallest shape that holds all the boxes."""
        ends = [map(sum, zip(*box._local_region, strict=True)) for box in self.boxes]
        return tuple(max(column) for column in zip(*ends, strict=True))

    @property
    def _partial_boxes(self) -> list[Box]:
        return partial_boxes(self.boxes)

    def complete_grad(self, parameter: Tensor) -> Tensor:
        """The parameter, for use in a forward pass whose backward will add up its partial gradients."""
        for box in self.boxes:  # Every layer calls this in every pass, so it builds no list.
            if box.partial_over is not None and box.partial_over.size > 1:
                return complete_grads([(self, parameter)])[0]
        return parameter


def is_for_one_rank(records: Collection[Sharding]) -> bool:
    """Whether these are the records of a layer that takes a group, and was given none."""
    sizes = [group.size for record in records for group in record.split_over]
    sizes += [box.partial_over.size for each in records for box in each.boxes if box.partial_over is not None]
    return bool(sizes) and max(sizes) == 1 and not any(record.expert for record in records)
