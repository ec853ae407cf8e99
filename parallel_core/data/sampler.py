"""Divides each step's samples among the data ranks and their microbatches."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from torch.utils import data

from parallel_core._geometry.partition import split_ranges
from parallel_core.comm.group import Group, GroupLike
from parallel_core.data.ramp import BatchRamp
from parallel_core.errors import ConfigError, LayoutError, require_positive


class Step(NamedTuple):
    """The sample ids of one optimizer step. An id is a position in the run's order.

    Attributes:
        samples: Those of all ranks.
        microbatches: This rank's, for each of its microbatches.
    """

    samples: range
    microbatches: tuple[range, ...]


class Sampler(data.Sampler[Step]):
    """Yields a `Step` for each optimizer step. It does not communicate.

    Every rank gets the same number of microbatches, the fewest that `microbatch_size` allows, so that all run
    the same collectives. Where sizes do not divide, the first ranks and microbatches take one sample more, and a
    microbatch may be empty.

    Args:
        batch_size: The samples of a step over all ranks, or a `BatchRamp`.
        group: The data ranks: `mesh.dp`.
        microbatch_size: The most samples in a microbatch; by default, all of this rank's.
        start: The first sample id.
        stop: The id to stop before. The last step may be short.
    """

    def __init__(
        self,
        batch_size: int | BatchRamp,
        *,
        group: GroupLike,
        microbatch_size: int | None = None,
        start: int = 0,
        stop: int,
    ) -> None:
        if not isinstance(batch_size, BatchRamp):
            require_positive(batch_size=batch_size)
        if microbatch_size is not None:
            require_positive(microbatch_size=microbatch_size)
        if not all(hasattr(end, "__index__") and end >= 0 for end in (start, stop)):
            raise ConfigError(f"start and stop are counts of samples, but are {start!r} and {stop!r}.")
        self._ramp = batch_size if isinstance(batch_size, BatchRamp) else BatchRamp({0: batch_size})
        self._microbatch_size, self._group = microbatch_size, data_group(group)
        self._start, self._stop = start, stop

    def __len__(self) -> int:
        return self._ramp._steps_between(self._start, self._stop)

    def __iter__(self) -> Iterator[Step]:
        for first, size, steps in self._ramp._stages(self._start, self._stop):
            for start in range(first, first + steps * size, size):
                yield self._divide(range(start, min(start + size, self._stop)))

    def _divide(self, samples: range) -> Step:
        shares = split_ranges(len(samples), self._group.size)
        count = -(-len(shares[0]) // (self._microbatch_size or len(samples)))
        mine = samples[shares[self._group.rank].start : shares[self._group.rank].stop]
        return Step(samples, tuple(mine[part.start : part.stop] for part in split_ranges(len(mine), count)))


def data_group(given: GroupLike) -> Group:
    group = Group.of(given)
    if group._data_ranks not in (None, group.ranks):
        raise LayoutError(
            f"group is the mesh's {group.name}, with {group.size} ranks, but samples are divided over its "
            f"{len(group._data_ranks or ())} data ranks only: the tp, cp and pp ranks of each get the same ones. "
            "Pass group=mesh.dp."
        )
    return group
