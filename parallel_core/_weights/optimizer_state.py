"""How checkpoints read and write, parameter by parameter, the state of an optimizer that shards it.

To save: `_parameter_states()`, the entries of `param_groups` other than `"params"`, and `_extra_state()`.
To load: `_allocate_state()`, then write into `_parameter_states()` and `param_groups` in place, then
`_load_extra_state()`. None of these calls is collective.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

from torch import Tensor

from parallel_core._geometry.regions import Region, regions_of_span
from parallel_core._weights.boxes import Box
from parallel_core._weights.dtensors import local_part


@dataclass(frozen=True)
class ParameterState:
    """This rank's share of one parameter's state. Every tensor is a view: writing to it changes the optimizer.

    The spans of a parameter's data ranks tile it, or are all whole. A box that has copies on other ranks, over
    tp or pp, has copies of its state there too.

    Attributes:
        span: The elements of `parameter.flatten()` that this rank owns. It may be empty.
        master: Their fp32 master weights, flat; `None` if the parameter is wide enough to be its own master.
            Where a master does not round to the parameter's value at the next step, the parameter wins. So
            masters and weights can be loaded in either order, and masters can be left out.
        moments: The state that has a value for each element, such as `exp_avg`; flat, of `len(span)`.
        scalars: The rest, such as `step`: tensors or plain values that are equal on all the data ranks,
            whatever their span. Assigning to a key changes the optimizer too. Both mappings are empty
            until the parameter's first step.
    """

    span: range
    master: Tensor | None
    moments: Mapping[str, Tensor]
    scalars: MutableMapping[str, Any]


class BoxSlice(NamedTuple):
    """A region of a logical tensor, and the way to it from a tensor of state."""

    box: Box
    region: Region
    block: Region | None = None  # For flat state: the contiguous region of the parameter around the part,
    offset: int = 0  # where that begins in the flat state,
    inside: tuple[slice, ...] = ()  # and where the part lies in it.

    def view(self, state: Tensor) -> Tensor:
        if self.block is None:
            return self.box.view(local_part(state))
        block = state.detach()[self.offset : self.offset + self.block.numel].view(self.block.size)
        return block[self.inside].view(self.region.size)


def box_slices(boxes: Sequence[Box], shape: Sequence[int], span: range | None) -> list[BoxSlice]:
    """The parts of the boxes in a tensor of the parameter's `shape` or, given a span, in that span of it flattened."""
    if span is None:
        return [BoxSlice(box, box._region) for box in boxes]
    parts, offset = [], 0
    for block in regions_of_span(tuple(shape), span.start, span.stop):
        for box in boxes:
            local = box._local_region
            if common := block.overlap(local):
                stacked = len(local.size) - len(box.size)
                shifts = [at - base for at, base in zip(common.start, local.start, strict=True)][stacked:]
                start = tuple(at + shift for at, shift in zip(box.start, shifts, strict=True))
                region = Region(start, common.size[stacked:])
                parts.append(BoxSlice(box, region, block, offset, common.within(block)))
        offset += block.numel
    return parts


@runtime_checkable
class ShardedOptimizer(Protocol):
    """An optimizer whose `param_groups` list the model's own parameters, and whose state is sharded."""

    param_groups: list[dict[str, Any]]

    @property
    def optimizer_class(self) -> type:
        """The plain optimizer whose state this one shards."""

    def _parameter_states(self) -> dict[Tensor, ParameterState]:
        """The state of each trained parameter, keyed by the model's own `Parameter`."""

    def _allocate_state(self, parameters: Iterable[Tensor]) -> None:
        """Forget all moments and scalars, and make room for those of `parameters`, which must then be written.

        The others are left as if they had never been stepped. Weights and masters do not change.
        """

    def _extra_state(self) -> dict[str, Any]:
        """What belongs to no parameter, such as the loss scale: JSON values that are equal on all ranks."""

    def _load_extra_state(self, state: Mapping[str, Any]) -> None:
        """Restore what `_extra_state` gave."""
